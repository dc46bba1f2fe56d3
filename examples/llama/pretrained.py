"""Reading a Llama from transformers' files, and writing it back as such files."""

import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from gpt2 import hub
from llama.config import config_of
from llama.model import Config, Llama, outline

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def load_config(name: str) -> Config:
    """Return the sizes of a model, which is a folder or a name on Hugging Face."""
    with hub.reading(path := hub.fetch(name, "config.json")):
        return config_of(json.loads(path.read_bytes()))


def load(name: str) -> Llama:
    """Return a model with NumPy's arrays in float32, or exit with one line that says why not."""
    model = outline(load_config(name))
    shapes = {key: leaf.shape for key, leaf in by_name(model).items()}
    with hub.reading(folder := hub.fetch_weights(name)):
        # A file may repeat a tied table, and old ones hold the rotary frequencies.
        arrays, unused = hub.read_arrays(folder, shapes | {_HEAD: shapes[_TABLE]})
        unused = [key for key in unused if not key.endswith("rotary_emb.inv_freq")]
        if odd := [key for key in shapes if key not in arrays] or unused:
            verb = "lacks" if odd[0] in shapes else "has an unexpected"
            key = "tie_word_embeddings" if odd == [_HEAD] else "num_hidden_layers"
            raise ValueError(f"It {verb} `{odd[0]}`. Is `{key}` right in config.json?")
        table = arrays[_TABLE]
        if model.config.tied and not np.array_equal(arrays.get(_HEAD, table), table):
            raise ValueError(f"`tie_word_embeddings` is true, but `{_HEAD}` has its own values.")
    return jax.tree.unflatten(jax.tree.structure(model), [arrays[key] for key in shapes])


def companions(name: str) -> dict[str, bytes]:
    """Return the files that go with the weights of a model once those are in float32."""
    paths = {file: hub.fetch_optional(name, file) for file in _COMPANIONS}
    settings = json.loads(hub.fetch(name, "config.json").read_bytes())
    settings |= dict.fromkeys({"torch_dtype"} & settings.keys() | {"dtype"}, "float32")
    files = {file: path.read_bytes() for file, path in paths.items() if path}
    return files | {"config.json": json.dumps(settings, indent=2).encode()}


def export(model: Llama, files: dict[str, bytes], folder: Path) -> None:
    """Write a folder that transformers loads, with the `companions` of the original model."""
    arrays = {key: np.ascontiguousarray(leaf, np.float32) for key, leaf in by_name(model).items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(arrays, folder / hub.WEIGHTS, {"format": "pt"})
    for file, content in files.items():
        (folder / file).write_bytes(content)


def by_name(model: Llama) -> dict:
    """Return the leaves of a model by their names in transformers."""
    leaves = jax.tree.leaves_with_path(model)
    paths = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    return {_HEAD if p == "lm_head" else f"model.{p}.weight": leaf for p, leaf in paths.items()}
