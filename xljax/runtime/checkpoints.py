"""The variables' host copies in a safetensors file. docs/checkpoints.md gives the format."""

from __future__ import annotations

import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from xljax.errors import CheckpointError
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.ir.variables import Variable
from xljax.runtime import host_copies

FORMAT_VERSION = "1"
_VERSION_KEY, _VARIABLES_KEY = "xljax.format_version", "xljax.variables"
_METADATA = "__metadata__"

Names: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
"""For a variable's name, its name in a file."""


class LoadResult(NamedTuple):
    """What `Session.load` could not match. Both lists are empty after a strict load."""

    missing: list[str]
    """The names of the variables that got no value."""
    unused: list[str]
    """The names of the file's arrays that no variable took."""


class _Entry(NamedTuple):
    """What the metadata says of one variable."""

    dtype: str
    groups: int

    @classmethod
    def of(cls, variable: Variable) -> _Entry:
        return cls(variable.dtype.name, variable.replica_grouping.num_groups)


def write(ir: Ir, path: Path) -> None:
    """Replace the file, in one step, with one that holds the host copies."""
    variables = by_key(ir)
    for variable in variables.values():
        _warn_if_replicas_differ(variable)
    arrays = {key: _as_stored(np.asarray(v.host_data)) for key, v in variables.items()}
    table = {key: _Entry.of(variable)._asdict() for key, variable in variables.items()}
    metadata = {_VERSION_KEY: FORMAT_VERSION, _VARIABLES_KEY: json.dumps(table)}

    path = path.resolve()  # so that a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        safetensors.numpy.save_file(arrays, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def read(
    ir: Ir, path: Path, strict: bool, names: Names | None
) -> tuple[dict[Variable, np.ndarray], LoadResult]:
    """Return the values in a file, once all are known to fit their variables."""
    variables = by_key(ir)
    wanted = {k: names(k) if callable(names) else (names or {}).get(k, k) for k in variables}
    try:
        # Python's errors for a file that cannot be opened are the clearer ones.
        with path.open("rb"), safetensors.safe_open(path, "numpy") as file:
            table = _table(file.metadata() or {}, file.keys())
            _common_keys({wanted[k] or "": v for k, v in variables.items()}, table, strict)
            found = {variables[k]: name for k, name in wanted.items() if name and name in table}
            values = {v: _fit(v, table[name], file.get_tensor(name)) for v, name in found.items()}
            missing = [key for key, variable in variables.items() if variable not in found]
            return values, LoadResult(missing, sorted(table.keys() - found.values()))
    except safetensors.SafetensorError as error:
        problem = _truncation(path) or f"It is not a whole safetensors file: {error}."
    except CheckpointError as error:
        problem = str(error)
    raise CheckpointError(f"Nothing was loaded from {str(path)!r} ({user_source()}). {problem}")


def by_key(ir: Ir) -> dict[str, Variable]:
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
            keyed[next(key for key in keys if key not in keyed and key != _METADATA)] = t
    return keyed


def _as_stored(array: np.ndarray) -> np.ndarray:
    """Return an array in a type that every reader of safetensors has."""
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    return array.view(np.uint8) if array.dtype.kind == "V" else array


def _warn_if_replicas_differ(variable: Variable) -> None:
    each, groups = variable.replica_data, variable.replica_grouping.groups
    if each is not None and any(
        each[r].tobytes() != each[g[0]].tobytes() for g in groups for r in g
    ):
        variable.ir._warn(
            f"The replicas of {variable.describe()} differ within a group, and a checkpoint holds "
            "only the first. To save each, make it with "
            "`replica_grouping=ir.replica_grouping(group_size=1)`."
        )


def _table(metadata: Mapping[str, str], keys: Collection[str]) -> dict[str, _Entry]:
    """Return the entry of each array in a file."""
    if _VERSION_KEY not in metadata:
        raise CheckpointError(
            "`Session.save` did not write it. Read its arrays with `safetensors.numpy.load_file`, "
            "and give them to `Session.write_variables_data`."
        )
    if metadata[_VERSION_KEY] != FORMAT_VERSION:
        raise CheckpointError(
            f"Its format version is {metadata[_VERSION_KEY]}, and this xljax reads version "
            f"{FORMAT_VERSION}. Upgrade xljax."
        )
    try:
        table = json.loads(metadata[_VARIABLES_KEY])
        return {key: _Entry(**table[key]) for key in keys}
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"Its table of variables is damaged: {error!r}.") from None


def _common_keys(
    variables: Mapping[str, Variable], saved: Collection[str], strict: bool
) -> list[str]:
    common = [key for key in variables if key in saved]
    missing = [v.describe() for key, v in variables.items() if key not in saved]
    extra = [f"`{key}`" for key in saved if key not in variables]
    if (missing or extra) and (strict or not common):
        raise CheckpointError(
            "Its variables are not the program's."
            + " To load those that both have, pass `strict=False`." * bool(common)
            + f"\n  Not in the file: {_some(missing)}\n  Not in the program: {_some(extra)}"
        )
    return common


def _some(names: list[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(names[:most]) + more or "none"


def _fit(variable: Variable, saved: _Entry, stored: np.ndarray) -> np.ndarray:
    """Return a stored array as the host's copy of a variable would hold it."""
    wanted, like = _Entry.of(variable), _as_stored(np.asarray(variable.host_data))
    if saved.groups != wanted.groups:
        problem = f"has {wanted.groups} replica groups, but was saved with {saved.groups}"
    elif (saved.dtype, stored.dtype) != (wanted.dtype, like.dtype):
        found = stored.dtype if saved.dtype == wanted.dtype else saved.dtype
        problem = f"was saved as {found}"
    elif stored.shape != like.shape:
        problem = f"needs an array of shape {like.shape}, but the file's is {stored.shape}"
    else:
        value = stored.view(variable.host_data.dtype).reshape(variable.shape_on_host)
        host_copies.check_writable(variable, value)
        return value
    raise CheckpointError(f"{variable.describe()} {problem}.")


def _truncation(path: Path) -> str | None:
    """If a file ends after its header but before its data does, say in which variable."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length if length <= size - file.tell() else 0))
            ends = {k: v["data_offsets"][1] for k, v in header.items() if k != _METADATA}
            cut = [
                key for key in sorted(ends, key=ends.__getitem__) if ends[key] > size - file.tell()
            ]
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
    return f"It is truncated: it ends in the data of `{cut[0]}`." if cut else None
