"""A compiled program on a device, with the state that it keeps there."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from xljax.device.devices import Device
from xljax.device.executable import Executable, Phase
from xljax.device.interrupts import uninterrupted
from xljax.device.layout import Layout
from xljax.errors import RunError
from xljax.ir.settings import ExecutionContext
from xljax.ir.streams import Stream
from xljax.ir.variables import Variable
from xljax.tracing.state import Cursor, Key, Signal


class Engine:
    """Runs an Executable. Each engine has state of its own, even on a shared device."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self._replicas = executable.replicas
        self._device: Device | None = None
        self._attachment: object | None = None
        self._state: dict[Key, Any] = {}
        self._in_flight: tuple[Phase, dict[Key, Any], dict[Key, Any]] | None = None

    @property
    def is_loaded(self) -> bool:
        """Whether the engine was loaded on a device that has stayed attached since."""
        return self._device is not None and self._device.attachment is self._attachment

    def load(self, device: Device) -> None:
        """Attach to a device and start afresh on it, with the variables' host copies."""
        self.unload()
        device.attach()
        self._device, self._attachment = device, device.attachment
        try:
            self.upload()
        except BaseException:
            self.unload()
            raise

    def unload(self) -> None:
        """Free the state."""
        self._settle()
        self._device, self._state = None, {}

    def upload(self, only: Collection[Variable] | None = None) -> None:
        """Overwrite the device's variables, all or `only` some, with their host copies."""
        self._require_loaded()
        executable = self.executable
        if only is not None and ExecutionContext.WeightsFromHostFragment in executable.phases:
            # The upload phase is about to load shards from their buffers, so save them there.
            self._run_phase(ExecutionContext.WeightsToHostFragment, {})
        layouts = [layout for v, layout in executable.layouts.items() if only is None or v in only]
        new: dict[Key, np.ndarray] = {}
        for layout in layouts:
            if (slot := layout.slot) is None:
                new[layout.variable] = layout.spread()
            else:
                if slot.buffer not in new:
                    new[slot.buffer] = self._read(slot.buffer)
                new[slot.buffer][:, slot.offset] = layout.spread().view(new[slot.buffer].dtype)
        for key in executable.state_types.keys() - self._state.keys() - new.keys():
            new[key] = self._read(key)
        with jax.enable_x64(True):  # which keeps float64, and changes no other type
            placed = {key: self._replicas.put(a) for key, a in new.items() if a.size}
        self._state.update(placed)
        for layout in layouts:
            layout.variable.replica_data = None
        self._run_phase(ExecutionContext.WeightsFromHostFragment, {})

    def download(self) -> None:
        """Overwrite the variables' host copies with their values on the device."""
        self._require_loaded()
        self._run_phase(ExecutionContext.WeightsToHostFragment, {})
        for layout in self.executable.layouts.values():
            layout.gather(functools.partial(self._read_variable, layout))

    def run(self, inputs: Mapping[Stream, np.ndarray] | None = None) -> dict[Stream, Sequence[Any]]:
        """Run the main graph once, and wait for it.

        Args:
            inputs: For each input stream, an array of shape `(replicas, transfers, *shape)` in the
                device's type, which the caller must not change afterwards.

        Returns:
            For each output stream and each replica, the rows that were stored.
        """
        self._require_loaded()
        results = self._run_phase(ExecutionContext.Normal, inputs or {})
        program = self.executable.phases[ExecutionContext.Normal].program
        outputs: dict[Stream, Sequence[Any]] = {}
        for stream, count in program.rows_stored.items():
            if stream in results:
                rows = self._replicas.get(results[stream])
                if Cursor(stream) in results:
                    counts = self._replicas.get(results[Cursor(stream)])
                    outputs[stream] = [own[:n] for own, n in zip(rows, counts)]
                else:
                    outputs[stream] = rows[:, :count]  # type: ignore[assignment]
        return outputs

    def _run_phase(self, which: ExecutionContext, inputs: Mapping[Any, Any]) -> dict[Key, Any]:
        if (phase := self.executable.phases.get(which)) is None:
            return {}
        program, state = phase.program, self._state
        arguments = [state[key] if key in state else inputs[key] for key in program.arguments]
        before = {key: state[key] for key in phase.restored}
        # The call consumes the old state, so the new one must be bound whatever happens.
        with uninterrupted(), jax.enable_x64(True) if program.uses_float64 else _NO_CONTEXT:
            results = dict(zip(program.results, phase.function(*arguments)))
            state.update((key, results[key]) for key in phase.kept)
            self._in_flight = phase, results, before
        if (error := self._settle()) is not None:
            raise error
        return results

    def _settle(self) -> Exception | None:
        """Wait for the last call. If it recorded a fault, undo it and return the exception.

        After Ctrl-C this is left to the next use: calls that overlap can deadlock in XLA.
        """
        if self._in_flight is None:
            return None
        phase, results, before = self._in_flight
        jax.block_until_ready(list(results.values()))
        error = None
        if Signal.FAULT in results:
            records = self._replicas.get(results[Signal.FAULT])
            for replica in np.flatnonzero(records[:, 0])[:1]:
                number, value = records[replica]
                error = phase.program.faults[number - 1].exception(value, replica)
                self._state.update(before)
        self._in_flight = None
        return error

    def _require_loaded(self) -> None:
        if not self.is_loaded:
            raise RunError("The engine is not loaded on an attached device. Call `load` first.")
        self._settle()

    def _read(self, key: Key, replicas: Sequence[int] | None = None) -> np.ndarray:
        """Return a copy of some state, or its initial value if the device holds none yet."""
        if key in self._state:
            return self._replicas.get(self._state[key], replicas)
        like = self.executable.state_types[key]
        count = self._replicas.count if replicas is None else len(replicas)
        return (np.ones if key is Signal.LIVE else np.zeros)((count, *like.shape), like.dtype)

    def _read_variable(self, layout: Layout, replicas: Sequence[int] | None) -> np.ndarray:
        if (slot := layout.slot) is None or slot.buffer not in self._state:
            return self._read(layout.variable if slot is None else slot.buffer, replicas)
        entry = self._replicas.get(self._state[slot.buffer], replicas, slot.offset)
        return entry.view(layout.variable.dtype.as_jax())


_NO_CONTEXT = contextlib.nullcontext()
