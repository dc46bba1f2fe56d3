"""Size five plans for training Llama at its 7B and 70B shapes, without making any weights."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import xljax
from llama.finetune import optimizer, split
from llama.model import LLAMA_7B, LLAMA_70B, Config, loss, outline
from xljax import parallel

SHAPES = {"7B": LLAMA_7B, "70B": LLAMA_70B}
BATCH = 64


def plans(config: Config) -> dict[str, parallel.Plan]:
    """Return five ways to use 64 IPUs."""
    data = parallel.Plan(mesh={"data": 64})
    tensor = parallel.Plan(mesh={"data": 8, "tensor": 8}, split=split(config, 8))
    return {
        "data": data,
        "sharded parameters": replace(data, shard="parameters"),
        "data and tensor": tensor,
        "pipelined too": replace(tensor, mesh={"data": 2, "tensor": 8}, stages=4, micro_batches=32),
        "offloaded, bfloat16": replace(
            tensor,
            shard="parameters",
            offload=True,
            micro_batches=8,
            recompute=True,
            dtype=xljax.bfloat16,
        ),
    }


def costs(config: Config, length: int) -> parallel.Comparison:
    """Return what a step on `BATCH` sequences takes under each plan."""
    batch = jax.ShapeDtypeStruct((BATCH, length + 1), np.int32)
    return parallel.compare(loss, outline(config), optimizer(5e-5), batch, plans(config))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, type=str.upper, help="by default, both")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    options = parser.parse_args(arguments)
    if options.length < 1:
        sys.exit("--length must be at least 1.")
    for name in [options.shape] if options.shape else SHAPES:
        print(f"Llama {name}, on {BATCH} sequences of {options.length} tokens")
        print(costs(SHAPES[name], options.length), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
