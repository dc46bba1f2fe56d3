"""The variables' values on the host, which all sessions of an Ir share."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from xljax.ir.storage.variables import DataTensor, Variable


class HostValue(NamedTuple):
    """A variable's value on the host."""

    data: np.ndarray
    """The value of each group's first member."""
    each: np.ndarray | None = None
    """For `"all_replicas"`, the value of every replica, if it was read from a device."""

    @classmethod
    def of(cls, tensor: DataTensor) -> HostValue:
        """Return the host's copy of a variable or a constant."""
        return cls(tensor.host_data, getattr(tensor, "replica_data", None))


class HostCopies:
    """The owner of the variables' values on the host. Every change to them goes through it.

    Each copy has a version. An engine notes the versions that match its own state, and so can tell
    when another engine or a write has put something newer there.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while several copies are read or changed. Take it before any engine's lock."""
        self.in_sync = True
        """Whether no engine has run since the last download."""
        self.versions: dict[Variable, int] = {}
        self.differences: dict[Variable, str] = {}
        """For each variable whose replicas differed when it was read back, a sentence on how."""

    def write(self, variable: Variable, value: HostValue, is_new: bool = True) -> int:
        """Overwrite a copy in place, so that earlier views and any file follow. Return its version.

        Args:
            variable: The variable whose copy is written.
            value: The new value.
            is_new: False keeps the version, for a value that is known to equal the last one.
        """
        with self.lock:
            variable.host_data[...], variable.replica_data = value
            self.differences.pop(variable, None)
            if isinstance(variable.host_data, np.memmap):
                variable.host_data.flush()
            self.versions[variable] = self.versions.get(variable, 0) + is_new
            return self.versions[variable]
