"""The arrays that a loaded program keeps on the device, and the calls that replace them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from xljax import tracing
from xljax.device.executable import Executable, Phase
from xljax.device.interrupts import uninterrupted
from xljax.device.running.checking.diagnosis import diagnose
from xljax.device.running.checking.trust import Trust
from xljax.device.running.watcher import Watcher
from xljax.ir.settings import ExecutionContext
from xljax.tracing.faults import Unequal, first_error
from xljax.tracing.state import Key, Signal, UndoOffsets

_AS_IS = contextlib.nullcontext()
# The settings that affect a compiled call. JAX's checks for NaN would raise when the old state is
# gone and the new not yet returned. Overriding settings is slow, so it is done only if one is on.
_disruptive_settings = operator.attrgetter("jax_debug_nans", "jax_debug_infs", "jax_disable_jit")


class DeviceState:
    """The variables and remote buffers of all replicas. They never show a partly finished run."""

    def __init__(self, executable: Executable, watcher: Watcher) -> None:
        self.arrays: dict[Key, Any] = {}
        self._watcher = watcher
        self._executable, self._replicas = executable, executable.replicas
        self._in_flight: tuple[Phase, dict[Key, Any], dict[Key, Any]] | None = None
        self._is_trusted = False
        main = executable.phases[ExecutionContext.Normal].program
        # An instance sees only its own replicas' data.
        can_trust = Signal.TRUSTED in main.arguments and not self._replicas.spans_instances
        self._trust = Trust(main) if can_trust else None

    def read(self, key: Key, replicas: Sequence[int] | None = None, part: Any = ...) -> np.ndarray:
        """Return a copy of some state, indexed by `part`. Unwritten state has its initial value."""
        if key in self.arrays:
            return self._replicas.get(key, self.arrays[key], replicas, part)
        like = self._executable.state_types[key]
        count = self._replicas.holders(key) if replicas is None else len(replicas)
        initial = np.ones if key is Signal.LIVE else np.zeros
        return initial((count, *like.shape), like.dtype)[:, part]

    def write(self, key: Key, array: np.ndarray) -> None:
        """Replace some state. The device may alias `array`, so the caller must not reuse it."""
        if array.size:
            with tracing.neutral_config(array.dtype in (np.float64, np.complex128)):
                self.arrays[key] = self._replicas.put(key, array)

    def run(self, phase: Phase, inputs: Mapping[Any, Any]) -> dict[Key, Any]:
        """Run a phase, and return its results when they are ready. If it fails, it is undone."""
        if self._trust is not None and phase.program.phase is ExecutionContext.Normal:
            self._update_trust(self._trust, inputs)
        if not phase.calls_out:
            return self._run(phase, inputs)
        with phase.program.mailbox.lock, uninterrupted():  # a program's engines share its mailbox
            return self._run(phase, inputs)

    def settle(self) -> Exception | None:
        """Wait for the last call. If it failed, undo it and return the exception.

        Ctrl-C can leave a call running, and overlapping calls can deadlock. So every use of the
        state begins with this.
        """
        if self._in_flight is None:
            return None
        phase, results, before = self._in_flight
        try:
            if results:
                next(iter(results.values())).block_until_ready()  # all are ready together
            if phase.calls_out:
                with self._replicas.together("ends a run"):
                    phase.program.mailbox.empty()
            error = None
            if phase.may_fault and (phase.program.usage.has_other_checks or not self._is_trusted):
                records = self._replicas.get(Signal.FAULT, results[Signal.FAULT])
                error = first_error(phase.program.faults, records)
        except Exception as raised:
            error = raised
        if error is not None:
            self._restore(phase, results, before)
        self._in_flight = None
        return error

    def _update_trust(self, trust: Trust, inputs: Mapping[Any, Any]) -> None:
        trust.update(inputs)
        if trust.holds != self._is_trusted:
            with uninterrupted():
                self._is_trusted = bool(trust.holds)
                holders = self._replicas.holders(Signal.TRUSTED)
                self.write(Signal.TRUSTED, np.full(holders, self._is_trusted))

    def _run(self, phase: Phase, inputs: Mapping[Any, Any]) -> dict[Key, Any]:
        program, arrays = phase.program, self.arrays
        arguments = [arrays[key] if key in arrays else inputs[key] for key in program.arguments]
        before = {key: arrays[key] for key in phase.restored}
        special = program.uses_float64 or any(_disruptive_settings(jax.config))
        with uninterrupted(), tracing.neutral_config(program.uses_float64) if special else _AS_IS:
            results = dict(
                zip(program.results, self._replicas.call(phase.function, program, arguments))
            )
            for key in phase.kept:
                arrays[key] = results[key]
            if program.recordings:
                self._watcher.keep(results)
            self._in_flight = phase, results, before
        if (error := self.settle()) is not None:
            if isinstance(error, Unequal):
                error = diagnose(error, program, self._replicas, {**inputs, **self.arrays}, results)
            raise error
        return results

    def _restore(self, phase: Phase, results: Mapping[Key, Any], before: Mapping[Key, Any]) -> None:
        """Undo a failed run, from the arrays that it started with or from its undo logs."""
        get, logs = self._replicas.get, phase.program.usage.logs
        self.arrays |= {k: old for k, old in before.items() if k not in phase.restored_entries}
        for buffer, entries in phase.restored_entries.items():
            whole = self.read(buffer)
            if buffer in before:
                whole[:, entries] = get(buffer, before[buffer], part=entries)
            else:
                keys: list[Key] = [logs[buffer], UndoOffsets(logs[buffer])]
                rows, offsets = (get(key, results[key]) for key in keys)
                offsets = offsets[: len(whole)].astype(int) - 1
                for replica, row in np.argwhere(np.isin(offsets, entries))[::-1]:
                    whole[replica, offsets[replica, row]] = rows[replica, row]
            self.write(buffer, whole)
