"""The recordings of watched tensors, as arrays on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from xljax.device.executable import Executable
from xljax.errors import RunError
from xljax.ir.host.data import to_host_type
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.tensor import Tensor
from xljax.tracing.state import Cursor, Key, Recording


class Watcher:
    """Keeps the last run's recordings on the device until they are asked for."""

    def __init__(self, executable: Executable) -> None:
        recordings = executable.phases[ExecutionContext.Normal].program.recordings
        self._recordings = {item: recordings[t] for item, t in executable.watched.items()}
        self._replicas = executable.replicas
        self._results: dict[Key, Any] | None = None
        self._values: dict[Tensor | str, np.ndarray] | None = None

    def keep(self, results: Mapping[Key, Any]) -> None:
        """Take the recordings from the results of a run."""
        self._results = {k: v for k, v in results.items() if isinstance(k, Recording | Cursor)}
        self._values = None

    def values(self) -> dict[Tensor | str, np.ndarray]:
        """Return an array for each tensor or name that the user gave."""
        if self._results is None and self._recordings:
            raise RunError(f"Watched tensors have values only after a run ({user_source()}).")
        if self._values is None:
            results = self._results or {}
            self._values = {item: self._read(r, results) for item, r in self._recordings.items()}
        return self._values

    def _read(self, recording: Recording, results: Mapping[Key, Any]) -> np.ndarray:
        t, replicas = recording.tensor, self._replicas
        shape = (recording.rows, replicas.count, *t.shape)
        if recording in results:
            rows = replicas.get(recording, results[recording]).swapaxes(0, 1)
            array = to_host_type(np.ascontiguousarray(rows), t.dtype)
        else:
            array = np.zeros(shape, t.dtype.as_numpy())  # an empty array is not among the results
        if not recording.is_filled:
            counts = replicas.get(Cursor(recording), results[Cursor(recording)])
            mask = np.zeros(shape, bool)
            mask[np.arange(recording.rows)[:, None] >= counts] = True
            array = np.ma.masked_array(array, mask)
        return array.reshape((*(size for size in shape[:2] if size != 1), *t.shape))
