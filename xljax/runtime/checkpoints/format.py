"""What xljax adds to safetensors: names for variables, and metadata that describes each."""

from __future__ import annotations

import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from xljax.errors import CheckpointError
from xljax.ir.ir import Ir
from xljax.ir.storage.variables import Variable

VERSION = "1"
METADATA = "__metadata__"
"""The one name in a file's header that is not an array's."""
_VERSION_KEY = "xljax.format_version"
_VARIABLES_KEY = "xljax.variables"
_CHECKSUMS_KEY = "xljax.checksums"  # a separate key, as xljax 0.1.0 refuses unknown fields


class Entry(NamedTuple):
    """What the metadata says of one variable."""

    dtype: str
    groups: int
    checksum: str | None


def by_name(ir: Ir) -> dict[str, Variable]:
    """Return the variables by their names in a file: `w`, then `w#2` for a second called `w`.

    Their ids would not do, as the number that makes an id unique depends on all ops before it.
    """
    tensors = ir.main_graph._tensors
    suffixes: dict[str, Iterator[str]] = {}
    keyed: dict[str, Variable] = {}
    for t in tensors.values():
        if isinstance(t, Variable):
            stem = re.sub(r"__t\d+$", "", t.id)
            name = stem if stem in tensors else t.id
            fresh = itertools.chain([""], (f"#{n}" for n in itertools.count(2)))
            keys = (name + suffix for suffix in suffixes.setdefault(name, fresh))
            keyed[next(key for key in keys if key not in keyed and key != METADATA)] = t
    return keyed


def as_stored(data: np.ndarray) -> np.ndarray:
    """Return a host copy as a C-contiguous array, in a dtype that safetensors' readers support."""
    array = np.asarray(data, order="C")  # safetensors writes the memory as it lies
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    return array.view(np.uint8) if array.dtype.names else array


def checksum(array: np.ndarray) -> str:
    """Return the CRC-32 of an array's bytes."""
    return f"{zlib.crc32(array.reshape(-1).view(np.uint8).data):08x}"


def to_metadata(
    variables: Mapping[str, Variable], arrays: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Return the metadata of a file that holds these arrays for these variables."""
    table = {
        name: {"dtype": v.dtype.name, "groups": v._values_on_host} for name, v in variables.items()
    }
    checksums = {name: checksum(array) for name, array in arrays.items()}
    return {
        _VERSION_KEY: VERSION,
        _VARIABLES_KEY: json.dumps(table),
        _CHECKSUMS_KEY: json.dumps(checksums),
    }


def from_metadata(metadata: Mapping[str, str], names: Iterable[str]) -> dict[str, Entry]:
    """Return the entry of each array, or no entries if another tool wrote the file."""
    if not metadata.keys() & {_VERSION_KEY, _VARIABLES_KEY}:
        return {}
    if (version := metadata.get(_VERSION_KEY, VERSION)) != VERSION:
        raise CheckpointError(
            f"Its format version is {version}, and this xljax reads version {VERSION}. "
            "Upgrade xljax."
        )
    try:
        table = json.loads(metadata[_VARIABLES_KEY])
        sums = json.loads(metadata.get(_CHECKSUMS_KEY, "null"))
        return {name: Entry(**table[name], checksum=sums and sums[name]) for name in names}
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"Its table of variables is damaged: {error!r}.") from None
