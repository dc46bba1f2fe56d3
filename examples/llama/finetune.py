"""Fine-tune a Llama on a text. A plan spreads the work, and the model stays as it is."""

import argparse
import sys
from pathlib import Path

import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))

import xljax
from gpt2 import corpus, hub
from llama import pretrained
from llama.model import Config, loss
from xljax import parallel


def split(config: Config, parts: int) -> dict[str, P]:
    """Return the patterns that share out heads, hidden units and, if they divide, tokens."""
    rows = ["*.[qkv]_proj", "*.gate_proj", "*.up_proj"]
    if config.vocabulary % parts == 0:
        rows += ["embed_tokens"] if config.tied else ["embed_tokens", "lm_head"]
    columns = ["*.o_proj", "*.down_proj"]
    return dict.fromkeys(rows, P("tensor")) | dict.fromkeys(columns, P(None, "tensor"))


def optimizer(learning_rate: float) -> optax.GradientTransformation:
    """Return Adam on gradients whose global norm is clipped to 1."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))


def batch_at(step: int, text: np.ndarray, size: int, length: int) -> np.ndarray:
    """Return a step's sequences, each with the token that follows it. A text starts again."""
    firsts = (step * size + np.arange(size)[:, None]) * length
    return text[(firsts + np.arange(length + 1)) % len(text)]


def mesh(text: str) -> dict[str, int]:
    """Read a mesh such as `data=2,tensor=3`."""
    axes = [part.replace(" ", "").partition("=") for part in text.split(",")]
    sizes = {name: int(n) for name, _, n in axes if name in ("data", "tensor") and n.isdecimal()}
    if len(sizes) < len(axes):
        raise argparse.ArgumentTypeError(f"{text!r} is not like data=2,tensor=3, or one of those")
    return sizes


def loss_scale(text: str) -> float | str:
    return text if text == "dynamic" else float(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file; by default Python's own help")
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name or a folder")
    parser.add_argument("--export", type=Path, help="a folder to write for transformers")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step, in all")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    plan = parser.add_argument_group("the plan")
    plan.add_argument("--mesh", type=mesh, default={}, help="such as data=2,tensor=3")
    plan.add_argument("--shard", choices=("optimizer", "parameters"), help="over the axis `data`")
    plan.add_argument("--offload", action="store_true", help="keep the weights in remote memory")
    plan.add_argument("--stages", type=int, default=1, help="IPUs in each replica's pipeline")
    plan.add_argument("--micro-batches", type=int, default=1, help="that a batch is cut into")
    plan.add_argument("--recompute", action="store_true", help="rather than keep activations")
    plan.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    plan.add_argument("--loss-scale", type=loss_scale, help="a number, or `dynamic`")
    return parser.parse_args(arguments)


def plan_of(options: argparse.Namespace, config: Config) -> parallel.Plan:
    parts = options.mesh.get("tensor", 1)
    return parallel.Plan(
        mesh=options.mesh,
        split=split(config, parts) if parts > 1 else {},
        shard=options.shard,
        offload=options.offload,
        stages=options.stages,
        micro_batches=options.micro_batches,
        recompute=options.recompute,
        dtype=None if options.dtype == "float32" else getattr(xljax, options.dtype),
        loss_scale=options.loss_scale,
    )


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    shape = options.batch, options.length
    if min(options.steps, *shape) < 1 or not 0 <= options.learning_rate < np.inf:
        sys.exit("--steps, --batch and --length must be at least 1, and --learning-rate 0 or more.")
    config = pretrained.load_config(options.model)
    if options.length > config.context:
        sys.exit(f"--length is beyond the model's context length of {config.context}.")
    text = corpus.read(options.text, hub.load_tokenizer(options.model), least=options.length + 1)
    if text.max() >= config.vocabulary:
        sys.exit(f"The token {text.max()} is beyond the `vocab_size` of {config.vocabulary}.")

    try:
        plan, model = plan_of(options, config), pretrained.load(options.model)
        adam, first = optimizer(options.learning_rate), batch_at(0, text, *shape)
        trainer = parallel.Trainer(loss, model, adam, first, plan)
        del model  # the trainer has a copy
        if options.export:  # what can fail should do so before the training
            files = pretrained.companions(options.model)
            options.export.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        sys.exit(str(error))

    with tqdm(range(options.steps), unit="step", disable=None) as progress:
        for step in progress:
            value = trainer.step(batch_at(step, text, *shape))
            progress.write(f"Step {step + 1}: loss {float(value):.6f}")
    if options.export:
        pretrained.export(trainer.model, files, options.export)


if __name__ == "__main__":
    main()
