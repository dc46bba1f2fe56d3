"""Finding the arrays in safetensors files, as xljax and other tools leave them on disk."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from xljax.errors import CheckpointError
from xljax.runtime.checkpoints import format

# safetensors checks a file, but cannot give NumPy its float8 arrays. So the data is read here.
_DTYPES = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "BF16": jnp.bfloat16},
    **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E4M3FNUZ": jnp.float8_e4m3fnuz},
    **{"F8_E5M2": jnp.float8_e5m2, "F8_E5M2FNUZ": jnp.float8_e5m2fnuz},
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_IN_A_FOLDER = (
    *("model.safetensors", "model.safetensors.index.json"),  # in the order of transformers
    *("[!.]*.safetensors.index*.json", "[!.]*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),  # to say why they do not load
)
_CONVERT = "Convert it with `safetensors.torch.save_file`"
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"PK\x03\x04": f"a zip archive, such as the pickles that PyTorch saves. {_CONVERT}",
    b"\x80": f"a pickle, as PyTorch used to save. {_CONVERT}",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"<": "a web page. Download the file again",
}


class StoredArray(NamedTuple):
    """An array in an open file, whose data is not read until it is asked for."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: BinaryIO
    offset: int
    entry: format.Entry | None
    """The metadata that xljax saved with it, or None if another tool wrote the file."""

    def read(self) -> np.ndarray:
        """Return the data. Raise CheckpointError if it has a checksum and does not match it."""
        if self.dtype not in _DTYPES:
            raise CheckpointError(f"`{self.name}` has the dtype {self.dtype}, which is not read.")
        self.file.seek(self.offset)
        array = np.fromfile(self.file, np.dtype(_DTYPES[self.dtype]), math.prod(self.shape))
        if self.entry and self.entry.checksum and self.entry.checksum != format.checksum(array):
            raise CheckpointError(f"The data of `{self.name}` is damaged: its checksum is wrong.")
        return array.reshape(self.shape)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Open a file, an index or a folder, and yield its arrays by name, tied names included."""
    source = _choose_file(path) if path.is_dir() else path
    with contextlib.ExitStack() as stack:

        def arrays_in(file_path: Path) -> tuple[dict[str, StoredArray], dict[str, Any]]:
            with _blaming(file_path, unless=path):
                return _read_header(stack.enter_context(file_path.open("rb")))

        if _is_index(source):
            with _blaming(source, unless=path):
                shard_of, notes = _read_index(source)
            arrays: dict[str, StoredArray] = {}
            for shard in dict.fromkeys(shard_of.values()):
                held, metadata = arrays_in(source.parent / shard)
                if lost := [n for n, s in shard_of.items() if s == shard and n not in held]:
                    raise CheckpointError(f"{shard!r} lacks `{lost[0]}`, which the index lists.")
                arrays |= {n: array for n, array in held.items() if shard_of.get(n, shard) == shard}
                notes |= metadata
        else:
            arrays, notes = arrays_in(source)
        # Of the names of a tied tensor, safetensors' `save_model` keeps one and notes the others.
        ties = {name: kept for name, kept in notes.items() if isinstance(kept, str)}
        yield {name: arrays[kept] for name, kept in ties.items() if kept in arrays} | arrays


@contextlib.contextmanager
def _blaming(path: Path, unless: Path) -> Iterator[None]:
    """Say which file an error is about, unless it is the one that the user named."""
    try:
        yield
    except CheckpointError as error:
        culprit = f"The fault is in {path.name!r}. " * (path != unless)
        raise CheckpointError(f"{culprit}{error}") from None


def _choose_file(folder: Path) -> Path:
    names = sorted(os.listdir(folder))
    for pattern in _IN_A_FOLDER:
        if len(found := fnmatch.filter(names, pattern)) > 1:
            raise CheckpointError(
                "It has no model.safetensors, and no model.safetensors.index.json to list shards. "
                f"Name the file to load, such as {found[0]!r} or {found[1]!r}."
            )
        if found:
            return folder / found[0]
    reason = "Is a directory with no model.safetensors, index or other safetensors file"
    raise IsADirectoryError(errno.EISDIR, reason, str(folder))


def _is_index(path: Path) -> bool:
    with path.open("rb") as file:  # a checkpoint named *.json begins with a small 64-bit size
        return path.suffix == ".json" and file.read(8)[4:] != bytes(4)


def _read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the file that holds each array, and the metadata."""
    try:
        index = json.loads(path.read_bytes())
        shard_of, metadata = index["weight_map"], dict(index.get("metadata") or {})
        shards = {shard: PureWindowsPath(shard) for shard in shard_of.values()}  # for / and \
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = error if isinstance(error, ValueError) else "it needs a `weight_map` of file names"
        raise CheckpointError(f"It is not an index of safetensors files: {reason}.") from None
    for shard, written in shards.items():
        # Links may lead outside, as those in Hugging Face's cache do.
        if written.anchor or ".." in written.parts:
            raise CheckpointError(f"It lists {shard!r}, which is outside its folder.")
        if not (path.parent / shard).is_file():
            raise CheckpointError(f"It lists {shard!r}, which is missing.")
    return shard_of, metadata


def _read_header(file: BinaryIO) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Return the arrays and the metadata of one file."""
    try:
        safetensors.safe_open(file.name, "numpy")
    except safetensors.SafetensorError as error:
        reason = _diagnose(file) or f"It is not a whole safetensors file: {error}."
        raise CheckpointError(reason) from None
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, start = header.pop(format.METADATA, None) or {}, file.tell()
    entries = format.from_metadata(metadata, header)
    arrays = {
        name: StoredArray(
            name, h["dtype"], (*h["shape"],), file, start + h["data_offsets"][0], entries.get(name)
        )
        for name, h in header.items()
    }
    return arrays, metadata


def _diagnose(file: BinaryIO) -> str | None:
    """Say what a file is if it is not safetensors, or else in which array it is cut off."""
    size, beginning = os.fstat(file.fileno()).st_size, file.read(32)
    if (length := int.from_bytes(beginning[:8], "little")) >= 2**32:
        kinds = (kind for magic, kind in _OTHER_FORMATS.items() if beginning.startswith(magic))
        return next((f"It is not a safetensors file, but {kind}." for kind in kinds), None)
    try:
        file.seek(8)
        header = json.loads(file.read(length if 8 + length <= size else 0))
        ends = {name: h["data_offsets"][1] for name, h in header.items() if name != format.METADATA}
        _, cut = min((end, name) for name, end in ends.items() if 8 + length + end > size)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return f"It is truncated: it ends in the data of `{cut}`."
