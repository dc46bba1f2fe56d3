"""Writing a checkpoint so that no failure harms the file that it replaces."""

from __future__ import annotations

import errno
import os
import re
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from xljax.errors import CheckpointError
from xljax.ir.host.copies import HostValue
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.ir.storage.variables import Variable
from xljax.runtime.checkpoints import format


def write(ir: Ir, path: Path, values: Mapping[Variable, HostValue]) -> None:
    """Save all variables atomically, from `values` if they are there and else from host copies."""
    variables, arrays = format.by_name(ir), {}
    for name, variable in variables.items():
        data, _ = values.get(variable) or HostValue.of(variable)
        arrays[name] = format.as_stored(data)
    try:
        # Through `realpath`, so that a link stays a link.
        _replace(Path(os.path.realpath(path)), arrays, format.to_metadata(variables, arrays))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        # Name the user's path, not the draft. safetensors gives the errno only in its text.
        quoted = re.search(r"\(os error (\d+)\)", str(error))
        if code := int(quoted[1]) if quoted else getattr(error, "errno", None):
            raise OSError(code, os.strerror(code), str(path)) from error
        message = f"Nothing was saved to {str(path)!r} ({user_source()}). {error}"
        raise CheckpointError(message) from error


def _replace(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = _mode_of_old_file(path)
    with tempfile.TemporaryDirectory(".partial", f".{path.name:.50}.", path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = mode or draft.stat().st_mode  # safetensors makes its files private
        safetensors.numpy.save_file(arrays, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def _mode_of_old_file(path: Path) -> int | None:
    """Return None if there is no such file, and raise if something else is in its place."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise ValueError("It is a pipe or a device, not a file.")
    return mode
