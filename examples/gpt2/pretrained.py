"""Reading a GPT-2 model from a folder, or by name from Hugging Face."""

import json
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

import config
import hub
from model import GPT2

DEFAULT = "distilbert/distilgpt2"
_OUTPUT = "lm_head.weight"


class Weights(NamedTuple):
    """The arrays of a model."""

    embedding: list[np.ndarray]
    """The tables of tokens and of positions."""
    blocks: list[list[np.ndarray]]
    norm: list[np.ndarray]
    untied: Sequence[np.ndarray] = ()
    """The head's own table of tokens, if it does not share the embedding's."""

    @property
    def head(self) -> list[np.ndarray]:
        """The weights of `GPT2.head`."""
        return [(self.untied or self.embedding)[0], *self.norm]


def load(name: str, decoding: bool = False) -> tuple[GPT2, Tokenizer]:
    """Return the parts of a model that are quick to read. `decoding` checks those settings too."""
    with hub.reading(path := hub.fetch(name, "config.json")):
        model = config.model_of(json.loads(path.read_bytes()), decoding)
    return model, hub.load_tokenizer(name)


def check_tokens(model: GPT2, tokens: Sequence[int] | np.ndarray) -> None:
    """Exit unless the model has a row for each token."""
    if (last := np.max(tokens)) >= model.vocabulary:
        sys.exit(f"The token {last} is beyond the model's `vocab_size` of {model.vocabulary}.")


def load_weights(name: str, model: GPT2) -> Weights:
    """Return the weights of a model, whole and in float32, for each program to lay out its way."""
    width, table = model.width, (model.vocabulary, model.width)
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, model.hidden),
        "mlp.c_proj": (model.hidden, width),
    }
    layers = {f"h.{i}.{part}": shape for i in range(model.layers) for part, shape in block.items()}
    shapes = {"wte.weight": table, "wpe.weight": (model.context, width)}
    for layer, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[-1:]}

    with hub.reading(folder := hub.fetch_weights(name)):
        # transformers saves names with or without a prefix. One small array shows which.
        names = "ln_f.bias", "transformer.ln_f.bias"
        probe, unused = hub.read_arrays(folder, dict.fromkeys(names, width))
        prefix = next(iter(probe)).removesuffix("ln_f.bias")
        shapes = {prefix + key: shape for key, shape in shapes.items()}
        if not model.tied or _OUTPUT in unused:
            shapes[_OUTPUT] = table
        arrays, _ = hub.read_arrays(folder, shapes)
        if missing := [key for key in shapes if key not in arrays]:
            key = "tie_word_embeddings" if missing == [_OUTPUT] else "n_layer"
            raise ValueError(f"It lacks `{missing[0]}`. Is `{key}` right in config.json?")
        output = arrays.pop(_OUTPUT, None)
        tokens, positions, *inner, gain, shift = arrays.values()
        if model.tied and output is not None and not np.array_equal(output, tokens):
            raise ValueError(f"`tie_word_embeddings` is true, but `{_OUTPUT}` has its own values.")
    blocks = [inner[start : start + 12] for start in range(0, len(inner), 12)]
    return Weights([tokens, positions], blocks, [gain, shift], () if model.tied else [output])
