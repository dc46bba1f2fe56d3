"""Reading a GPT-2 model from a folder, or by name from Hugging Face."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from model import GPT2

DEFAULT = "distilbert/distilgpt2"
_SIZES = "vocab_size n_positions n_embd n_head n_layer layer_norm_epsilon eos_token_id"
_BLOCK = "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"


class Weights(NamedTuple):
    """The arrays of a model. `GPT2.head` takes the table of tokens, and then `norm`."""

    embedding: list[np.ndarray]
    """The tables of tokens and of positions."""
    blocks: list[list[np.ndarray]]
    norm: list[np.ndarray]


def load(name: str) -> tuple[GPT2, Tokenizer]:
    """Return the parts of a model that are quick to read."""
    with _fetched(name, "config.json") as path:
        config = json.loads(path.read_bytes())
        if (kind := config["model_type"]) != "gpt2":
            sys.exit(f"The model {name} is of the type {kind}, not gpt2.")
        model = GPT2(*(config[size] for size in _SIZES.split()))
    with _fetched(name, "tokenizer.json") as path:
        tokenizer = Tokenizer.from_file(str(path))
        # From version 1 of `tokenizers`, only a compiled one can encode.
        return model, tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()


def load_weights(name: str, model: GPT2) -> Weights:
    """Return the weights of a model."""

    def pairs(*layers: str) -> list[np.ndarray]:
        return [arrays[f"{layer}.{kind}"] for layer in layers for kind in ("weight", "bias")]

    with _fetched(name, "model.safetensors") as path:
        stored = safetensors.numpy.load_file(path)
        arrays = {key.removeprefix("transformer."): array for key, array in stored.items()}
        blocks = [pairs(*(f"h.{i}.{part}" for part in _BLOCK.split())) for i in range(model.layers)]
        return Weights([arrays["wte.weight"], arrays["wpe.weight"]], blocks, pairs("ln_f"))


@contextlib.contextmanager
def _fetched(name: str, file: str) -> Iterator[Path]:
    """Give the path of a model's file, which is downloaded once. Exit if it cannot be read."""
    path = Path(name, file)
    if not path.parent.is_dir():
        try:
            path = Path(huggingface_hub.hf_hub_download(name, file))
        except Exception as error:  # those of the hub, of HTTP and of files share no other base
            reason = type(error).__name__
            sys.exit(f"{name} is not a folder, and Hugging Face gave no {file} for it ({reason}).")
    try:
        yield path
    except Exception as error:  # `tokenizers` raises just that
        sys.exit(f"Cannot read a GPT-2 model from {path}: {error!r}")
