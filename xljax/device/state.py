"""The arrays that a loaded program keeps on the device, and the calls that replace them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from xljax import tracing
from xljax.device.executable import Executable, Phase
from xljax.device.interrupts import uninterrupted
from xljax.ir.settings import ExecutionContext
from xljax.tracing.printouts import Printer
from xljax.tracing.state import Key, Signal

_NO_CONTEXT = contextlib.nullcontext()
# The settings that reach a compiled call. The checks for NaN would raise when the old state is
# gone and the new not yet returned. Shutting settings out is too slow to do in every run.
_DISRUPTIVE = ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit")


class _Call(NamedTuple):
    """A call that may not have finished, with what it takes to undo it."""

    phase: Phase
    results: dict[Key, Any]
    old_arrays: dict[Key, Any]
    old_entries: dict[Key, np.ndarray]


class DeviceState:
    """The variables and remote buffers of all replicas. They are always those of a whole run."""

    def __init__(self, executable: Executable) -> None:
        self.arrays: dict[Key, Any] = {}
        self._executable, self._replicas = executable, executable.replicas
        self._printer = Printer()
        self._in_flight: _Call | None = None

    def read(self, key: Key, replicas: Sequence[int] | None = None, part: Any = ...) -> np.ndarray:
        """Return a copy of a part of some state, or of its initial value if it has no other."""
        if key in self.arrays:
            return self._replicas.get(key, self.arrays[key], replicas, part)
        like = self._executable.state_types[key]
        count = self._replicas.holders(key) if replicas is None else len(replicas)
        if key is Signal.PRINTS:
            return self._printer.queue(count)
        initial = np.ones if key is Signal.LIVE else np.zeros
        return initial((count, *like.shape), like.dtype)[:, part]

    def write(self, key: Key, array: np.ndarray) -> None:
        """Replace some state with an array that the caller gives up."""
        if array.size:
            with tracing.neutral_config(array.dtype in (np.float64, np.complex128)):
                self.arrays[key] = self._replicas.put(key, array)

    def run(self, which: ExecutionContext, inputs: Mapping[Any, Any]) -> dict[Key, Any]:
        """Run a phase, if the program has it, and return its results when they are ready."""
        if (phase := self._executable.phases.get(which)) is None:
            return {}
        program, arrays = phase.program, self.arrays
        arguments = [arrays[key] if key in arrays else inputs[key] for key in program.arguments]
        old_arrays = {key: arrays[key] for key in phase.restored}
        old_entries = {key: self.read(key, part=at) for key, at in phase.restored_entries.items()}
        special = program.uses_float64 or any(getattr(jax.config, name) for name in _DISRUPTIVE)
        config = tracing.neutral_config(program.uses_float64) if special else _NO_CONTEXT
        with uninterrupted(), config:
            results = dict(zip(program.results, phase.function(self._replicas.token, *arguments)))
            for key in phase.kept:
                arrays[key] = results[key]
            self._in_flight = _Call(phase, results, old_arrays, old_entries)
        if (error := self.settle()) is not None:
            raise error
        return results

    def settle(self) -> Exception | None:
        """Wait for the last call. If it recorded a fault, undo it and return the exception.

        After Ctrl-C this is left to the next use: calls that overlap can deadlock in XLA.
        """
        if (call := self._in_flight) is None:
            return None
        error = None
        try:
            for result in itertools.islice(call.results.values(), 1):  # all are ready together
                result.block_until_ready()
        except Exception:
            self._in_flight = None
            raise
        if Signal.FAULT in call.results:
            records = self._replicas.get(Signal.FAULT, call.results[Signal.FAULT])
            # One replica's fault can cause others further on, so report the earliest check.
            for replica in sorted(np.flatnonzero(records[:, 0]), key=lambda r: records[r, 0])[:1]:
                number, value = records[replica]
                error = call.phase.program.faults[number - 1].exception(value, replica)
                self._undo(call)
        self._in_flight = None
        self._printer.flush()
        return error

    def _undo(self, call: _Call) -> None:
        self.arrays.update(call.old_arrays)
        for buffer, entries in call.old_entries.items():
            whole = self.read(buffer)
            whole[:, call.phase.restored_entries[buffer]] = entries
            self.write(buffer, whole)
