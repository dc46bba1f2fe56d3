"""Reading values for the variables from a checkpoint, or from another tool's weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xljax.errors import CheckpointError
from xljax.ir.host import data as host_data
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.ir.storage.variables import Variable
from xljax.runtime import variable_data
from xljax.runtime.checkpoints import files, format, matching


def read(
    ir: Ir, path: Path, strict: bool, names: matching.Names | None, optional: Mapping[str, Any]
) -> tuple[dict[Variable, np.ndarray], matching.LoadResult]:
    """Return a checked value for each matched variable, and the names that were not matched.

    The names in `optional` may be missing from the file or from the program. If the file lacks
    one, that variable gets the value in `optional`.
    """
    variables = format.by_name(ir)
    sought = matching.names_in_file(variables, names)
    try:
        with files.open_arrays(path) as arrays:
            absent = {
                name: variables.pop(name)
                for name in optional.keys() & variables.keys() - arrays.keys()
            }
            sought = {name: theirs for name, theirs in sought.items() if name not in absent}
            used = {k: array for k, array in arrays.items() if k in variables or k not in optional}
            match = matching.Matching(variables, sought, used)
            match.check(strict)
            values = {variable: _value(variable, array) for variable, array in match.pairs.items()}
    except ValueError as error:
        message = f"Nothing was loaded from {str(path)!r} ({user_source()}). {error}"
        raise CheckpointError(message) from None
    values |= {t: variable_data.checked_value(t, optional[name]) for name, t in absent.items()}
    match.warn_if_misnamed(str(path))
    return values, match.result


def _value(variable: Variable, stored: files.StoredArray) -> np.ndarray:
    """Return a stored array as the host's copy of a variable would hold it."""
    if stored.entry is None:
        value = _converted(variable, stored)
    else:
        value = _restored(variable, stored, stored.entry)
    variable_data.check_writable(variable, value)
    return value


def _restored(variable: Variable, stored: files.StoredArray, saved: format.Entry) -> np.ndarray:
    """Read an array that xljax saved, which must have the variable's dtype and groups."""
    groups, like = variable._values_on_host, format.as_stored(variable.host_data)
    if saved.groups != groups:
        problem = f"has {groups} replica groups, but was saved with {saved.groups}"
        if variable._split:
            problem = f"is split, so it needs a whole value, not one for {saved.groups} groups"
    elif {saved.dtype, variable.dtype.name} == {"bfloat16", "float32"}:
        # Earlier versions held bfloat16 data and state in float32, and saved it so.
        return _converted(variable, stored)
    elif saved.dtype != variable.dtype.name:
        problem = f"was saved as {saved.dtype}"
    elif (array := _read(variable, stored, like.shape)).dtype != like.dtype:
        problem = f"was saved as {array.dtype}"
    else:
        return array.view(variable.host_data.dtype).reshape(variable.shape_on_host)
    raise CheckpointError(f"{variable.describe()} {problem}.")


def _converted(variable: Variable, stored: files.StoredArray) -> np.ndarray:
    """Read an array that another tool saved, in any dtype whose values fit."""
    if variable.dtype.is_float8 and stored.dtype == "U8":
        raise CheckpointError(
            f"{variable.describe()} cannot take the file's `{stored.name}`, whose bytes may be "
            "numbers or the bits of float8."
        )
    array = _read(variable, stored, variable.shape_on_host)
    try:
        return host_data.convert(array, variable.dtype)
    except (TypeError, ValueError) as error:
        problem = f"cannot take the file's `{stored.name}`, of dtype {stored.dtype}. {error}"
        raise CheckpointError(f"{variable.describe()} {problem}") from None


def _read(variable: Variable, stored: files.StoredArray, shape: tuple[int, ...]) -> np.ndarray:
    if stored.shape != shape:
        raise CheckpointError(
            f"{variable.describe()} needs an array of shape {shape}, but the file's "
            f"`{stored.name}` is {stored.shape}."
        )
    return stored.read()
