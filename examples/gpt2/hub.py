"""Reading the files of any model of transformers, from a folder or by name from Hugging Face."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

import xljax

WEIGHTS = "model.safetensors"


def fetch(name: str, file: str) -> Path:
    """Return the path of a model's file, which is downloaded once."""
    if Path(name).is_dir():
        return Path(name, file)
    return fetch_optional(name, file) or sys.exit(_not_given(name, file))


def fetch_optional(name: str, file: str) -> Path | None:
    """Return the path of a model's file, if it has that file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).exists() else None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except EntryNotFoundError:
        return None
    except Exception as error:  # those of the hub, of HTTP and of files share no other base
        sys.exit(_not_given(name, f"{file} ({type(error).__name__})"))


def fetch_weights(name: str) -> Path:
    """Return a folder with the weights, which are in one file or in the shards of an index."""
    path = fetch_optional(name, WEIGHTS) or fetch(name, f"{WEIGHTS}.index.json")
    if path.name != WEIGHTS and not Path(name).is_dir():
        with reading(path):
            for shard in {*json.loads(path.read_bytes())["weight_map"].values()}:
                fetch(name, shard)
    return path.parent


def read_arrays(folder: Path, shapes: dict) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return those of some arrays that a folder has, in float32, and the names of its others."""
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


def load_tokenizer(name: str) -> Tokenizer:
    """Return a model's tokenizer."""
    with reading(path := fetch(name, "tokenizer.json")):
        tokenizer = Tokenizer.from_file(str(path))
        # A saved tokenizer may keep the length to which it last cut or padded its texts.
        for switch_off in ("no_truncation", "no_padding"):
            if hasattr(tokenizer, switch_off):
                getattr(tokenizer, switch_off)()
        # From version 1 of `tokenizers`, only a compiled one can encode.
        return tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Exit with one line if the block cannot read a file."""
    try:
        yield
    except Exception as error:  # `tokenizers` raises just that
        sys.exit(f"Cannot read a model from {path}: {' '.join(str(error).split())}")


def _not_given(name: str, file: str) -> str:
    return f"{name} is not a folder, and Hugging Face gave no {file} for it."
