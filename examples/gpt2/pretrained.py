"""Reading a GPT-2 model from a folder, or by name from Hugging Face."""

import json
import sys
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
    config = json.loads(fetch(name, "config.json").read_bytes())
    if (kind := config.get("model_type")) != "gpt2":
        sys.exit(f"The model {name} is of the type {kind}, not gpt2.")
    model = GPT2(*(config[size] for size in _SIZES.split()))
    return model, Tokenizer.from_file(str(fetch(name, "tokenizer.json")))


def load_weights(name: str, model: GPT2) -> Weights:
    """Return the weights of a model."""
    stored = safetensors.numpy.load_file(fetch(name, "model.safetensors"))
    arrays = {key.removeprefix("transformer."): array for key, array in stored.items()}

    def pairs(*layers: str) -> list[np.ndarray]:
        return [arrays[f"{layer}.{kind}"] for layer in layers for kind in ("weight", "bias")]

    blocks = [pairs(*(f"h.{i}.{part}" for part in _BLOCK.split())) for i in range(model.layers)]
    return Weights([arrays["wte.weight"], arrays["wpe.weight"]], blocks, pairs("ln_f"))


def fetch(name: str, file: str) -> Path:
    """Return the path of one of a model's files, which is downloaded only once."""
    if Path(name).is_dir():
        if not (path := Path(name, file)).is_file():
            sys.exit(f"The folder {name} is no model: it has no {file}.")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        reason = type(error).__name__
        sys.exit(f"{name} is not a folder, and Hugging Face gave no {file} for it ({reason}).")
