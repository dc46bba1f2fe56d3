"""Sessions, which compile a program, run it, and move its weights to and from the host."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from xljax.device import Device, Engine, compile
from xljax.device.interrupts import uninterrupted
from xljax.ir.host.copies import HostValue
from xljax.ir.host.data import HostTensor
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream
from xljax.ir.storage.variables import Constant, DataTensor, Variable
from xljax.ir.tensor import Tensor
from xljax.runtime import checkpoints, drift, variable_data
from xljax.runtime.descriptors import device_for


class Session:
    """Compiles an Ir, once, and runs it inside `with session:`.

    Entering uploads the variables' host copies, which the Ir owns. They then stay on the device
    until they are asked for, or the block ends.

    Args:
        ir: The program. Later changes to it have no effect on this session.
        device_desc: A Device, `"cpu"`, `"ipu_model"`, `"ipu_hw"` or the name of a system such as
            `"ipu2"`. All are emulated in the same way, but `"cpu"` has room for only one IPU of
            one replica. The environment variable `POPXL_OFFLINE_DEVICE` overrides any string.
        weights_to_host_on_exit: Whether the host copies are updated when the block ends normally
            or by Ctrl-C. Any other exception that leaves the block discards what the device has
            computed since the last download. It is off if any variable is a read-only memmap.
        watch: Tensors of any graph, or their names, whose values `watched` gives after a run.
        debug_nans: Whether a run raises `FloatingPointError` for the first op that gives NaN, or
            makes an infinity from finite operands.
        check_replicas: Whether a run raises `RunError`, and is undone, if a value that should be
            equal within a group of replicas is not. The message traces the difference to its
            source. The values are each variable at the end of the run; the operands of
            `replicated_all_reduce_identical_inputs`, `replicated_slice` and
            `replica_sharded_slice`; and the gradients that reach
            `replicated_all_reduce_identical_grad_inputs` or, unless they are exact,
            `replicated_all_gather`. If this is a list of variables, other variables are not
            checked, but operands and gradients still are.
        platform: One of JAX's, such as `"gpu"`, whose devices then hold the replicas: one each if
            there are enough. By default they run on CPU devices of xljax's own.

    Raises:
        ProgramError: The program is invalid, or does not fit in the machine's memory.
        RuntimeError: It has no ops, and `device_desc` is a string.
        TypeError: `ir` is not an Ir, or `watch` or `check_replicas` holds something of the wrong
            type.
        ValueError: The device or the platform is unknown, `"cpu"` is too small, or a name in
            `watch` does not identify exactly one tensor.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     steps = xljax.variable(0)
        ...     steps += 1
        >>> with xljax.Session(ir) as session:
        ...     for _ in range(3):
        ...         outputs = session.run()
        >>> session.get_tensor_data(steps).item()
        3
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str | Device = "cpu",
        weights_to_host_on_exit: bool = True,
        *,
        watch: Iterable[Tensor | str] = (),
        debug_nans: bool = False,
        check_replicas: bool | Iterable[Variable] = False,
        platform: str | None = None,
    ) -> None:
        if not isinstance(ir, Ir):
            raise TypeError(f"A Session ({user_source()}) takes an Ir, but got {ir!r}.")
        self._ir, self._copies = ir, ir._host_copies
        self._handles = ir._handles
        self._originals = {own: original for original, own in ir._handles.items()}
        self._device = device_for(ir, device_desc)
        self._engine = Engine(
            compile(
                ir,
                self._device.target,
                watch=watch,
                debug_nans=debug_nans,
                check_replicas=check_replicas,
                platform=platform,
            )
        )
        writable = all(v.host_data.flags.writeable for v in ir.main_graph.variables)
        self.weights_to_host_on_exit = weights_to_host_on_exit and writable
        self._last_op_id = ir._last_op_id
        self._discarded_runs = False
        self._was_attached_stack: list[bool] = []
        self._uploading_only: Collection[Variable] | None = None
        if self.is_attached:
            self.weights_from_host()

    @property
    def ir(self) -> Ir:
        """The program."""
        return self._ir

    @property
    def device(self) -> Device:
        """The device that the program runs on."""
        return self._device

    @property
    def is_attached(self) -> bool:
        """Whether the session can run."""
        return self._device.is_attached

    @property
    def watched(self) -> Mapping[Tensor | str, np.ndarray]:
        """For each item of `watch`, its values in the last run, even if that run failed.

        The array for a tensor of shape `s` has the shape `(executions, replicas, *s)`, without
        either leading axis if its size would be 1. If a conditional can skip the tensor, it is a
        masked array. Raises RunError if tensors are watched but nothing has run yet.
        """
        return self._engine.watched

    def __enter__(self) -> Self:
        if added := self._ir.main_graph.ops_after(self._last_op_id):
            self._ir._warn(
                f"This session will not run {added[0].describe()}, which was added after it was "
                "made. Make a new Session."
            )
        with self._copies.lock:
            was_attached = self.is_attached
            if not was_attached:
                self._device.attach()
                try:
                    self.weights_from_host()
                except BaseException:
                    self._detach()
                    raise
            self._was_attached_stack.append(was_attached)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._copies.lock, self._engine._lock:  # so that no run follows the last download
            if self._was_attached_stack.pop():
                return
            try:
                saves = kind is None or issubclass(kind, KeyboardInterrupt)
                if saves and self.weights_to_host_on_exit and self.is_attached:
                    with uninterrupted():  # so that a second Ctrl-C loses nothing either
                        self._download()
            except Exception as problem:
                if error is None:
                    raise
                error.add_note(f"The weights could not be downloaded: {problem}")
            finally:
                self._detach()

    def expected_inputs(self) -> set[HostToDeviceStream]:
        """Return the streams that each run needs data for: those that the program loads from."""
        return {self._originals.get(stream, stream) for stream in self._engine.executable.inputs}

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        """Return a fresh array of zeros for each output stream, for `run_with_outputs`."""
        return _rekeyed(self._engine._io.new_outputs(), self._originals)

    def run(
        self,
        inputs: Mapping[HostToDeviceStream, HostTensor] | None = None,
        downcast_inputs: bool = True,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Execute the main graph once. If the run raises, the variables keep their earlier values.

        The array for a stream of shape `s` has the shape `(transfers, replicas, *s)`, without
        either leading axis if its size would be 1. `transfers` is `ir.num_host_transfers`.

        Args:
            inputs: An array for each stream of `expected_inputs`, in the stream's dtype.
            downcast_inputs: Whether float64 and uint64 data is converted for a 32-bit stream.
                An int32 stream always takes int64 data whose values fit.

        Returns:
            A new array for each output stream.

        Raises:
            ValueError: The session is not attached, a stream is missing or unexpected, or an array
                has the wrong shape or a value that the device cannot hold.
            TypeError: `inputs` is not a mapping, or some data is not numbers or an array.
            RunError: An array has the wrong dtype, a stream or a remote buffer is used out of
                range, a host callback raises, or `check_replicas` finds a difference.
            DeviceError: The `log2_scale` of a float8 op is out of range.
            FloatingPointError: `debug_nans` finds a NaN or a new infinity.

        Examples:
            >>> ir = xljax.Ir(replication=2)
            >>> with ir.main_graph:
            ...     x = xljax.h2d_stream((3,), xljax.int32)
            ...     y = xljax.d2h_stream((3,), xljax.int32)
            ...     ops.host_store(y, ops.host_load(x) * 10)
            >>> with xljax.Session(ir, "ipu_model") as session:
            ...     outputs = session.run({x: np.array([[1, 2, 3], [4, 5, 6]])})
            >>> outputs[y].tolist()
            [[10, 20, 30], [40, 50, 60]]
        """
        inputs = _rekeyed(inputs, self._handles)
        outputs = self._loaded_engine().run(inputs, downcast_inputs=downcast_inputs)
        return _rekeyed(outputs, self._originals)

    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, HostTensor] | None = None,
        outputs: Mapping[DeviceToHostStream, np.ndarray] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Execute the main graph once, and put the output streams into the caller's arrays.

        Args:
            inputs: An array for each input stream, as for `run`.
            outputs: A writable, C-contiguous NumPy array for each output stream, such as
                `create_host_outputs` returns. Rows that the run does not store keep their values.
            downcast_inputs: Whether 64-bit inputs are converted, as for `run`.

        Raises:
            ValueError: As for `run`, which includes a missing or misshapen output.
            RunError: As for `run`, which includes an output of the wrong dtype.
            ProgramError: An output is not a writable, C-contiguous NumPy array.
        """
        inputs = _rekeyed(inputs, self._handles)
        outputs = {} if outputs is None else _rekeyed(outputs, self._handles)
        self._loaded_engine().run(inputs, outputs, downcast_inputs=downcast_inputs)

    def weights_from_host(self) -> None:
        """Overwrite the variables on the device with their host copies.

        Entering the session does this already. Raises ValueError outside `with session:`.
        """
        self._require_attached()
        with self._copies.lock:
            if self._engine.is_loaded:
                self._engine.upload(self._uploading_only)
            else:
                self._engine.load(self._device)

    def weights_to_host(self) -> None:
        """Overwrite the variables' host copies with their values on the device.

        `get_tensor_data` and `save` do this when they need to. Raises ValueError outside
        `with session:`, and a plain Exception if any variable is a read-only memmap.
        """
        self._loaded_engine().download()

    def get_tensor_data(self, tensor: Variable | Constant) -> np.ndarray:
        """Return the current value of a variable or constant, and download it first if need be.

        If the members of a replica group differ and only the first one's value is returned, there
        is a `ProgramWarning`.

        Args:
            tensor: A variable or constant of the program. To see any other tensor, `watch` it.

        Returns:
            Usually a view of the host's copy, which later downloads and writes change, so copy it
            to keep it. It has a leading axis for the groups if there are several and the variable
            is not split. With `retrieval_mode="all_replicas"`, that axis is for the replicas.

        Raises:
            TypeError: The tensor is neither a variable nor a constant.
            ValueError: It belongs to another Ir.
        """
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(
        self, tensors: Iterable[Variable | Constant]
    ) -> dict[Variable | Constant, np.ndarray]:
        """Return what `get_tensor_data` gives for each of `tensors`, with at most one download."""
        asked = list(tensors)
        tensors = [*map(self._own, asked)]
        for tensor in tensors:
            ir = tensor.ir if self._is_of_original(tensor) else self._ir
            variable_data.check_holder(ir, tensor, DataTensor)
        with self._copies.lock:
            own = self._refresh() if any(isinstance(t, Variable) for t in tensors) else {}
            drift.warn_of_reading(self._ir, (t for t in tensors if t not in own))
            return {key: variable_data.read(t, own.get(t)) for key, t in zip(asked, tensors)}

    def write_variable_data(self, tensor: Variable, data: HostTensor) -> None:
        """Give a variable a new value on the host and, if the session is attached, on the device.

        Args:
            tensor: A variable of the program.
            data: The value, in the shape that `get_tensor_data` returns. Python numbers and lists
                are converted to the variable's dtype. An array must have that dtype, with these
                exceptions: 64-bit integers for 32-bit ones, float32 for bfloat16, and bfloat16 or
                a type that no tensor has, such as int4, for another type of its kind.

        Raises:
            TypeError: The tensor is not a variable, or the array has the wrong dtype.
            ValueError: The shape is wrong, a value does not fit, or the variable belongs to another
                Ir or is a read-only memmap.
            NotImplementedError: The variable has `retrieval_mode="all_replicas"`, and the data has
                one value for each group instead of one for each replica.

        Examples:
            >>> ir = xljax.Ir()
            >>> with ir.main_graph:
            ...     total = xljax.variable([0, 0])
            ...     total += 1
            >>> with xljax.Session(ir) as session:
            ...     session.write_variable_data(total, [10, 20])
            ...     _ = session.run()
            >>> session.get_tensor_data(total).tolist()
            [11, 21]
        """
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, HostTensor]) -> None:
        """Give each variable in `tensors` the value that it maps to. See `write_variable_data`.

        If one value does not fit, no variable changes.
        """
        if not hasattr(tensors, "items"):
            raise TypeError(f"The data ({user_source()}) must be a dict from variables to arrays.")
        values = {}
        for variable, data in _rekeyed(tensors, self._handles).items():
            variable_data.check_holder(self._ir, variable, Variable)
            values[variable] = variable_data.checked_value(variable, data)
        self._write(values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the current values of all variables to a safetensors file, which `load` reads.

        The file holds one value for each group of replicas, and there is a `ProgramWarning` if the
        members of a group differ. Under `xljax run`, all instances must call this, and the first
        one writes the file.

        Args:
            path: The file. Missing folders are made, and an earlier file of that name stays whole
                until the new one is complete.

        Raises:
            OSError: The file cannot be written, as when the disk is full.
            CheckpointError: The variables cannot be stored as safetensors.

        Examples:
            >>> ir = xljax.Ir()
            >>> with ir.main_graph:
            ...     steps = xljax.variable(0, name="steps")
            ...     steps += 1
            >>> with xljax.Session(ir) as session:
            ...     session.save("start.safetensors")
            ...     _ = session.run()
            ...     session.load("start.safetensors")
            LoadResult(missing=[], unused=[])
            >>> session.get_tensor_data(steps).item()
            0
        """
        if self._discarded_runs and not self._engine.is_loaded:
            self._ir._warn(
                "This checkpoint lacks the session's last runs, as its `with` block ended without "
                "downloading the weights. Save inside the block."
            )
        with self._copies.lock:
            own = self._refresh()
            with self._together("saves a checkpoint") as is_first:
                drift.warn_of_saving(self._ir)
                if is_first:
                    checkpoints.write(self._ir, Path(path), own)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        strict: bool = True,
        names: checkpoints.Names | None = None,
    ) -> checkpoints.LoadResult:
        """Give the variables the values in safetensors files, matching them by name.

        A file from `save` may come from another number of replicas, if each variable has the dtype
        and, unless it is split, the number of replica groups that it had. float32 and bfloat16 load
        as each other. Other tools' arrays are converted to the variables' dtypes.

        Args:
            path: A file, an index such as `model.safetensors.index.json`, or a folder with either.
            strict: If false, variables that only the file or only the program has are left alone.
                At least one must match. If both sides have unmatched names, there is a
                `ProgramWarning`, as a name is probably mistaken.
            names: A mapping or a function from a variable's name to its name in the file, or to
                None if it is not to be loaded. Variables that a mapping leaves out keep their
                names, and several variables may take the same array.

        Returns:
            The names of the variables that got no value, and of the arrays that were not used.

        Raises:
            CheckpointError: A file is damaged or does not fit. No variable has changed.
            OSError: A file cannot be opened.
            ValueError: A key of `names` is not the name of a variable.
        """
        return self._load(path, {}, strict, names)

    def _load(
        self,
        path: str | os.PathLike[str],
        optional: Mapping[str, Any],
        strict: bool = True,
        names: checkpoints.Names | None = None,
    ) -> checkpoints.LoadResult:
        with self._together("loads a checkpoint"):
            values, result = checkpoints.read(self._ir, Path(path), strict, names, optional)
        self._write(values)
        return result

    def _own(self, tensor: Any) -> Any:
        """Map a variable of the unpartitioned program to this program's. Others pass through."""
        return self._handles.get(tensor, tensor) if isinstance(tensor, Tensor) else tensor

    def _is_of_original(self, t: Any) -> bool:
        """Return whether `t` is a tensor of the unpartitioned program other than a variable."""
        original = next((key.ir for key in self._handles), None)
        return isinstance(t, Tensor) and not isinstance(t, Variable) and t.ir is original

    def _together(self, what: str) -> AbstractContextManager[bool]:
        return self._engine.executable.replicas.together(what)

    def _refresh(self) -> Mapping[Any, HostValue]:
        """Download if the host copies may be stale, and return the values that were not stored."""
        return (
            self._download() if self._engine.is_loaded and not self._engine._matches_host() else {}
        )

    def _download(self) -> Mapping[Any, HostValue]:
        """Download the weights, without overwriting what another session has computed since.

        If a variable's host copy is newer, and no run of this session has changed the variable, its
        value on the device is returned instead of being stored.
        """
        with self._copies.lock:
            if self._engine.is_loaded and (superseded := self._engine._superseded()):
                return self._engine._download(sparing=superseded)
            self.weights_to_host()
        return {}

    def _write(self, values: Mapping[Variable, np.ndarray]) -> None:
        with self._copies.lock, uninterrupted():
            self._discarded_runs = False
            for variable, value in values.items():
                self._copies.write(variable, HostValue(value))
            if self.is_attached:
                self._uploading_only = values  # the other host copies may be stale
                try:
                    self.weights_from_host()
                finally:
                    self._uploading_only = None

    def _loaded_engine(self) -> Engine:
        if not self._engine.is_loaded:  # as when something else attached the device
            with self._copies.lock:
                self._require_attached()
                if not self._engine.is_loaded:
                    self._engine.load(self._device)
        return self._engine

    def _require_attached(self) -> None:
        if not self.is_attached:
            raise ValueError(
                f"Must be attached to device ({user_source()}). Do this inside `with session:`."
            )

    def _detach(self) -> None:
        self._discarded_runs = self._engine._has_unsaved_runs
        self._device.detach()
        self._engine.unload()


def _rekeyed(arrays: Any, keys: Mapping[Any, Any]) -> Any:
    if not keys or not isinstance(arrays, Mapping):
        return arrays
    return {keys.get(key, key): array for key, array in arrays.items()}
