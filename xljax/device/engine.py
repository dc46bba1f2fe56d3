"""A compiled program on a device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from xljax.analysis.equality import classes_of, labels_of
from xljax.analysis.variable_layout import Layout
from xljax.device.devices import Device
from xljax.device.executable import Executable
from xljax.device.running.checking import differences
from xljax.device.running.host_io import HostIO
from xljax.device.running.state import DeviceState
from xljax.device.running.watcher import Watcher
from xljax.errors import RunError, TargetError
from xljax.ir.host.copies import HostValue
from xljax.ir.host.data import HostTensor
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream, Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.tracing.state import Cursor, Key


class Engine:
    """Runs an Executable. Each engine has state of its own, even on a shared device.

    A `Session` makes and drives one by itself. Use an Engine to compile once and load many times.

    Args:
        executable: The result of `compile`.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     result = xljax.d2h_stream((), xljax.int32)
        ...     ops.host_store(result, xljax.variable(6) * 7)
        >>> executable = xljax.device.compile(ir)
        >>> engine = xljax.device.Engine(executable)
        >>> with xljax.device.Device(executable.target) as device:
        ...     engine.load(device)
        ...     engine.run()[result].item()
        42
    """

    def __init__(self, executable: Executable) -> None:
        if not isinstance(executable, Executable):
            raise TypeError(f"An Engine takes the result of `compile`, but got {executable!r}.")
        self._executable, self._ir = executable, executable.ir
        self._io = HostIO(executable)
        self._main = executable.phases[ExecutionContext.Normal]
        self._watcher = Watcher(executable)
        self._state = DeviceState(executable, self._watcher)
        self._device: Device | None = None
        self._attachment: object | None = None
        self._lock = threading.RLock()
        self._copies = self._ir._host_copies
        self._matched: dict[Variable, int] = {}
        """The version of each host copy that last matched the device's value."""
        self._trained: frozenset[Variable] = frozenset()
        """The variables that a run may have changed since they last matched their host copies."""
        self._has_unsaved_runs = False

    @property
    def executable(self) -> Executable:
        """The program."""
        return self._executable

    @property
    def is_loaded(self) -> bool:
        """Whether the engine was loaded on a device that has stayed attached since."""
        return self._device is not None and self._device._attachment is self._attachment

    @property
    def watched(self) -> Mapping[Tensor | str, np.ndarray]:
        """The values that the watched tensors had in the last run. See `Session.watched`."""
        with self._lock:
            return self._watcher.values()

    def load(self, device: Device) -> None:
        """Attach to `device`, discard any earlier state and upload the variables' host copies.

        Raises:
            TargetError: The device's target is not the executable's. Nothing has changed.
            ProgramError: The device is offline.
        """
        if not isinstance(device, Device):
            raise TypeError(f"An Engine loads on a Device ({user_source()}), not on {device!r}.")
        if device.target != self._executable.target:
            raise TargetError(
                f"The program cannot be loaded on this device ({user_source()})."
                f"\n  It was compiled for: {self._executable.target}"
                f"\n  The device has:      {device.target}"
            )
        with self._copies.lock, self._lock:
            device.attach()
            self.unload()
            self._device, self._attachment = device, device._attachment
            try:
                self.upload()
            except BaseException:
                self.unload()
                raise

    def unload(self) -> None:
        """Free the state on the device, without downloading it. The device stays attached."""
        with self._lock:
            state, self._device = self._state, None
            self._state = DeviceState(self._executable, self._watcher)
            state.settle()

    def upload(self, only: Collection[Variable] | None = None) -> None:
        """Overwrite the variables on the device with their host copies.

        Args:
            only: The variables to upload, by default all. No other variable then changes. Of the
                tensors that the program computes during an upload, such as shards, only those that
                depend on these variables are computed again.

        Raises:
            RunError: The engine is not loaded.
            TypeError: An item of `only` is not a variable.
            ValueError: It belongs to another Ir.
        """
        layouts, replicas = self._executable.layouts, self._executable.replicas
        with self._copies.lock, self._lock:
            self._settled_state()
            chosen = [*layouts] if only is None else [v for v in only if self._holds(v)]
            # All values are made before any is placed, as the device may be unable to hold one.
            values = {
                layouts[v]: layouts[v].spread(replicas.holders(v._home), replicas.first)
                for v in chosen
            }
            with replicas.in_step("uploads the weights of"):
                self._trained, unsaved = self._trained.difference(chosen), self._has_unsaved_runs
                for variable in chosen:
                    variable.replica_data = None
                    self._copies.differences.pop(variable, None)
                    self._matched[variable] = self._copies.versions.setdefault(variable, 0)
                self._has_unsaved_runs = True  # so that a read downloads if the upload fails
                if only is None:
                    self._place(values)
                    self._run_if_any(ExecutionContext.WeightsFromHostFragment)
                else:
                    self._place_some(values)
                self._has_unsaved_runs = unsaved and only is not None

    def download(self) -> None:
        """Overwrite the variables' host copies with their values on the device.

        Raises:
            RunError: The engine is not loaded.
            Exception: The host copy of some variable is a read-only memmap.
        """
        self._download(sparing=())

    def run(
        self,
        inputs: Mapping[HostToDeviceStream, HostTensor] | None = None,
        outputs: Mapping[DeviceToHostStream, np.ndarray] | None = None,
        *,
        downcast_inputs: bool = True,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Execute the main graph once. See `Session.run` for the arrays' shapes and more errors.

        Args:
            inputs: An array for each input stream.
            outputs: An array to fill for each output stream. By default, new ones are made.
            downcast_inputs: Whether float64 and uint64 data is converted for a 32-bit stream.

        Returns:
            The array of each output stream.

        Raises:
            RunError: The engine is not loaded, or a check fails during the run.
        """
        io = self._io
        with self._lock:
            state = self._settled_state()
            rows = io.feed({} if inputs is None else inputs, downcast_inputs)
            if outputs is not None:
                io.check_outputs(outputs)
            self._copies.in_sync, self._has_unsaved_runs = False, True
            before, self._trained = self._trained, self._executable.updated
            try:
                results = state.run(self._main, rows)
            except Exception:  # the run has been undone, which is not so after Ctrl-C
                self._trained = before
                raise
            stored = io.receive(results)
            if outputs is None:
                return stored
            for stream, array in stored.items():
                io.deliver(stream, array, self._rows_stored(stream, results), outputs[stream])
        return dict(outputs)

    def _holds(self, variable: Any) -> bool:
        """Return whether a variable existed at compile time. Raise unless it is one of the Ir's."""
        if not isinstance(variable, Variable):
            raise TypeError(f"`only` ({user_source()}) takes variables, but got {variable!r}.")
        if variable.ir is not self._ir:
            raise ValueError(f"{variable.describe()} belongs to another Ir ({user_source()}).")
        return variable in self._executable.layouts

    def _download(self, sparing: Collection[Variable]) -> dict[Variable, HostValue]:
        """Download the variables, but return those in `sparing` instead of storing them."""
        layouts, copies, spared = self._executable.layouts, self._copies, {}
        with copies.lock, self._lock:
            self._settled_state()
            for variable in layouts:
                if not variable.host_data.flags.writeable:
                    raise Exception(
                        f"Weights cannot be read back ({user_source()}), as "
                        f"{variable.describe()} is a read-only memmap."
                    )
            with self._executable.replicas.in_step("downloads the weights of"):
                self._run_if_any(ExecutionContext.WeightsToHostFragment)
                for variable, layout in layouts.items():
                    value = layout.gather(functools.partial(self._read_variable, layout))
                    if variable in sparing:
                        spared[variable] = value
                    else:
                        is_new = variable in self._trained or self._is_outdated(variable)
                        self._matched[variable] = copies.write(variable, value, is_new)
                        self._note_difference(layout)
                copies.in_sync, self._has_unsaved_runs = True, False
                self._trained = frozenset()
        return spared

    def _note_difference(self, layout: Layout) -> None:
        """Record whether a variable differs within a group, so that reading it can warn."""
        equality, labels = self._main.program.usage.equality, labels_of(layout.pieces.tolist())
        if equality is None or equality.between_runs(layout.variable).within(classes_of(labels)):
            return
        if found := differences.find(functools.partial(self._read_variable, layout), labels):
            self._copies.differences[layout.variable] = str(found)

    def _matches_host(self) -> bool:
        """Return whether the host copies are known to be what a download would make them."""
        unchanged = self._matched.items() <= self._copies.versions.items()
        return self._copies.in_sync and not self._has_unsaved_runs and unchanged

    def _superseded(self) -> set[Variable]:
        """Return the variables that no run here has changed, but whose host copies are newer."""
        return {v for v in self._matched if v not in self._trained and self._is_outdated(v)}

    def _is_outdated(self, variable: Variable) -> bool:
        return self._matched[variable] != self._copies.versions[variable]

    def _settled_state(self) -> DeviceState:
        if not self.is_loaded:
            raise RunError(
                f"The engine is not loaded on an attached device ({user_source()}). Call `load`."
            )
        self._state.settle()
        return self._state

    def _run_if_any(self, which: ExecutionContext) -> None:
        if which in self._executable.phases:
            self._state.run(self._executable.phases[which], {})

    def _rows_stored(self, stream: Stream, results: Mapping[Key, Any]) -> Sequence[int]:
        """Return how many rows of a stream each replica has filled."""
        replicas = self._executable.replicas
        if (cursor := Cursor(stream)) in results:
            return replicas.get(cursor, results[cursor]).tolist()
        return [self._main.program.rows_stored[stream]] * replicas.count

    def _place_some(self, values: dict[Layout, np.ndarray]) -> None:
        """Upload some variables and the state that is computed from them. Keep all other state."""
        written = {layout.variable for layout in values}
        homes = {variable._home for variable in written}
        derived = {
            key
            for key, sources in self._executable.derived.items()
            if not sources.isdisjoint(written) and (key in homes or not isinstance(key, Variable))
        }
        if not derived:
            return self._place(values)
        before, renewed = dict(self._state.arrays), set()
        try:
            # The upload phase loads shards from their buffers, so they have to be saved there.
            self._run_if_any(ExecutionContext.WeightsToHostFragment)
            self._place(values)
            self._run_if_any(ExecutionContext.WeightsFromHostFragment)
            renewed = derived | homes
        finally:
            self._state.arrays |= {key: old for key, old in before.items() if key not in renewed}

    def _place(self, values: dict[Layout, np.ndarray]) -> None:
        """Move values to the device. Each is dropped once it is there, to keep peak memory low."""
        state = self._state
        new: dict[Key, np.ndarray] = {}
        for layout in list(values):
            value = values.pop(layout)
            if (slot := layout.slot) is None:
                # The device may alias the array, so it must not be a view of the host's copy.
                new[layout.variable] = value if value.flags.owndata else value.copy()
            else:
                if slot.buffer not in new:
                    new[slot.buffer] = state.read(slot.buffer)
                new[slot.buffer][:, slot.offset] = value.view(new[slot.buffer].dtype)
        for key in self._executable.state_types:
            if key in new or key not in state.arrays:
                state.write(key, new.pop(key) if key in new else state.read(key))

    def _read_variable(self, layout: Layout, replicas: Sequence[int]) -> np.ndarray:
        if (slot := layout.slot) is None:
            return self._state.read(layout.variable, replicas)
        entry = self._state.read(slot.buffer, replicas, slot.offset)
        return entry.view(layout.variable.dtype.as_jax())
