"""Reading a GPT-2 model from a folder, or by name from Hugging Face."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

import config
import xljax
from model import GPT2

DEFAULT = "distilbert/distilgpt2"
_WEIGHTS, _OUTPUT = "model.safetensors", "lm_head.weight"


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
    with _reading(path := _fetch(name, "config.json")):
        model = config.model_of(json.loads(path.read_bytes()), decoding)
    with _reading(path := _fetch(name, "tokenizer.json")):
        tokenizer = Tokenizer.from_file(str(path))
        # From version 1 of `tokenizers`, only a compiled one can encode.
        return model, tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()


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

    with _reading(folder := _fetch_weights(name)):
        # transformers saves names with or without a prefix. One small array shows which.
        probe, unused = _read(folder, dict.fromkeys(["ln_f.bias", "transformer.ln_f.bias"], width))
        prefix = next(iter(probe)).removesuffix("ln_f.bias")
        shapes = {prefix + key: shape for key, shape in shapes.items()}
        if not model.tied or _OUTPUT in unused:
            shapes[_OUTPUT] = table
        arrays, _ = _read(folder, shapes)
        if missing := [key for key in shapes if key not in arrays]:
            key = "tie_word_embeddings" if missing == [_OUTPUT] else "n_layer"
            raise ValueError(f"It lacks `{missing[0]}`. Is `{key}` right in config.json?")
        output = arrays.pop(_OUTPUT, None)
        tokens, positions, *inner, gain, shift = arrays.values()
        if model.tied and output is not None and not np.array_equal(output, tokens):
            raise ValueError(f"`tie_word_embeddings` is true, but `{_OUTPUT}` has its own values.")
    blocks = [inner[start : start + 12] for start in range(0, len(inner), 12)]
    return Weights([tokens, positions], blocks, [gain, shift], () if model.tied else [output])


def _read(folder: Path, shapes: dict) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return those of some arrays that a folder has, and the names of its others."""
    with xljax.Ir().main_graph as graph:
        variables = {
            name: xljax.variable(np.zeros(shape, np.float32), name=name)
            for name, shape in shapes.items()
        }
        xljax.ops.init((), xljax.int32)  # a session needs an op
    session = xljax.Session(graph.ir)
    with warnings.catch_warnings(action="ignore", category=xljax.errors.ProgramWarning):
        missing, unused = session.load(folder, strict=False)
    return {n: session.get_tensor_data(v) for n, v in variables.items() if n not in missing}, unused


def _fetch_weights(name: str) -> Path:
    """Return a folder with the weights, which are in one file or in the shards of an index."""
    path = _fetch(name, _WEIGHTS, f"{_WEIGHTS}.index.json")
    if path.name != _WEIGHTS:
        with _reading(path):
            for shard in {*json.loads(path.read_bytes())["weight_map"].values()}:
                _fetch(name, shard)
    return path.parent


def _fetch(name: str, file: str, alternative: str | None = None) -> Path:
    """Return the path of a model's file, which is downloaded once, or else of the alternative."""
    if Path(name).is_dir():
        return Path(name, file)
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # those of the hub, of HTTP and of files share no other base
        if alternative and isinstance(error, EntryNotFoundError):
            return _fetch(name, alternative)
        reason = type(error).__name__
        sys.exit(f"{name} is not a folder, and Hugging Face gave no {file} for it ({reason}).")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Exit with one line if the block cannot read a file."""
    try:
        yield
    except Exception as error:  # `tokenizers` raises just that
        sys.exit(f"Cannot read a GPT-2 model from {path}: {' '.join(str(error).split())}")
