"""The arrays that feed and receive streams."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from xljax.device.executable import Executable
from xljax.errors import ProgramError, RunError
from xljax.ir import dtypes
from xljax.ir.host.data import (
    DOWNCASTS,
    HostTensor,
    as_array,
    convert,
    stands_for,
    to_device_type,
    to_host_type,
)
from xljax.ir.source import user_source
from xljax.ir.spec import Shape
from xljax.ir.storage.splits import Split
from xljax.ir.storage.streams import DeviceToHostStream, Stream


class HostIO:
    """Checks the host's arrays, and converts between their types and the device's.

    An array has an axis for the transfers and then one for the replicas, each only if there are
    several. The array of a split stream holds the whole value, and has no axis for the replicas.
    """

    def __init__(self, executable: Executable) -> None:
        self._transfers, self._replicas = executable.num_host_transfers, executable.replicas.count
        self._first = executable.replicas.first
        self._inputs, self._outputs = executable.inputs, executable.outputs
        self._get_stream = executable.replicas.get_stream
        self._copies_inputs = not executable.replicas.runs_in_caller
        # The arrays that need no conversion, by their dtypes and shapes.
        self._ready = {
            stream: (stream.dtype.as_jax(), self.full_shape(stream.shape, stream._split))
            for stream in (*self._inputs, *self._outputs)
            if stream.dtype.as_jax() == stream.dtype.as_numpy() and not stream._split
        }

    def full_shape(self, shape: Shape, split: Split | None = None) -> Shape:
        """Return the shape of the host's array for a stream of this shape."""
        return (*self._leading(split), *(split.whole(shape) if split else shape))

    def new_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        """Return arrays of zeros that can receive the output streams."""
        return {stream: self._zeros(stream) for stream in self._outputs}

    def feed(self, inputs: Mapping[Any, HostTensor], downcast: bool) -> dict[Stream, np.ndarray]:
        """Check the inputs, and return them as the device takes them."""
        _check_streams("inputs", self._inputs, inputs)
        arrays = dict(inputs)
        unready = {}
        for stream, data in arrays.items():
            if type(data) is not np.ndarray or (data.dtype, data.shape) != self._ready.get(stream):
                unready[stream] = self._rows(stream, _as_array(stream, data))
        for stream, array in unready.items():  # a wrong shape is reported before a wrong dtype
            arrays[stream] = self._divided(stream, _for_device(stream, array, downcast))
        # After Ctrl-C, a run on another thread goes on reading while the caller may write.
        return {s: array.copy() for s, array in arrays.items()} if self._copies_inputs else arrays

    def receive(self, results: Mapping[Any, jax.Array]) -> dict[DeviceToHostStream, np.ndarray]:
        """Return fresh arrays with what a run stored. Streams without elements have no result."""
        arrays, get = {}, self._get_stream
        for stream in self._outputs:
            if stream not in results:
                arrays[stream] = self._zeros(stream)
            elif stream in self._ready:
                arrays[stream] = get(stream, results[stream])
            else:
                rows = self._joined(stream, get(stream, results[stream]))
                arrays[stream] = to_host_type(rows, stream.dtype)
        return arrays

    def check_outputs(self, outputs: Mapping[Any, Any]) -> None:
        """Raise unless the caller's arrays can receive the streams."""
        _check_streams("outputs", self._outputs, outputs)
        for stream, array in outputs.items():
            if not isinstance(array, np.ndarray):
                raise ProgramError(f"The output {_given(stream)} must be a NumPy array.")
            self._rows(stream, np.asarray(array))
            if not (array.flags.c_contiguous and array.flags.writeable):
                raise ProgramError(f"The array {_given(stream)} must be C-contiguous and writable.")
            if array.dtype != stream.dtype.as_numpy() and not _is_raw_float8(stream, array):
                raise _wrong_dtype(stream, array)

    def deliver(
        self, stream: Stream, stored: np.ndarray, counts: Sequence[int], output: np.ndarray
    ) -> None:
        """Copy each replica's first rows into the caller's array, and leave its other rows."""
        rows = self._rows(stream, np.asarray(output).view(stream.dtype.as_numpy()))
        counts = counts[:1] if stream._split else counts
        shape = (self._transfers, len(counts), stored.size // (self._transfers * len(counts)))
        rows, stored = rows.reshape(shape), stored.reshape(shape)
        for replica, count in enumerate(counts):
            rows[:count, replica] = stored[:count, replica]

    def _leading(self, split: Split | None) -> Shape:
        sizes = (self._transfers, 1 if split else self._replicas)
        return tuple(size for size in sizes if size > 1)

    def _divided(self, stream: Stream, whole: np.ndarray) -> np.ndarray:
        """Cut a split stream's array into a block for each replica. Other arrays pass through."""
        if not (split := stream._split) or (not split.cuts and self._replicas == 1):
            return whole
        axis, held = int(self._transfers > 1), split.grouping.assignment[self._first :]
        chosen = held[0] if self._replicas == 1 else held[: self._replicas]
        return split.divide(whole, axis).take(chosen, axis)

    def _joined(self, stream: Stream, rows: np.ndarray) -> np.ndarray:
        """Join the blocks of a split output stream, which all lie in this process."""
        if not (split := stream._split) or self._replicas == 1:
            return rows
        axis = int(self._transfers > 1)
        blocks = rows.take([group[0] for group in split.grouping.groups], axis)
        return np.asarray(split.join(blocks, axis), order="C")

    def _zeros(self, stream: Stream) -> np.ndarray:
        return np.zeros(self.full_shape(stream.shape, stream._split), stream.dtype.as_numpy())

    def _rows(self, stream: Stream, array: np.ndarray) -> np.ndarray:
        """Check the shape of a host array, and return the part of it that a run uses."""
        shape, count = (
            self.full_shape(stream.shape, stream._split),
            len(self._leading(stream._split)),
        )
        transfers, replicas = self._transfers, 1 if stream._split else self._replicas
        leading, rest = array.shape[:count], array.shape[count:]
        if transfers > 1 and (not leading or leading[0] < transfers):
            problem = f"axis 0 must have a row for each of the {transfers} `num_host_transfers`"
        elif replicas > 1 and (len(leading) < count or leading[-1] != replicas):
            problem = f"axis {int(transfers > 1)} must have a row for each of {replicas} replicas"
        elif rest != shape[count:] and not math.prod(rest) == math.prod(shape[count:]) == 1:
            problem = f"the last axes must be the stream's shape, {shape[count:]}"
        else:
            used = array[:transfers] if transfers > 1 else array
            return used.reshape(shape)
        raise ValueError(
            f"Shape mismatch in the array {_given(stream)}: {problem}. "
            f"Expected {shape}, but got {array.shape}."
        )


def _check_streams(what: str, expected: Collection[Stream], given: Mapping[Any, Any]) -> None:
    if not isinstance(given, (dict, Mapping)):  # the first is much the quicker test
        raise TypeError(f"The {what} ({user_source()}) must be a dict from streams to arrays.")
    if given.keys() == expected:
        return
    missing = [stream.describe() for stream in expected if stream not in given]
    unexpected = [
        key.describe() if isinstance(key, Stream) else repr(key)
        for key in given
        if key not in expected
    ]
    if missing or unexpected:
        raise ValueError(
            f"Unexpected/Missing {what} ({user_source()}). They must be exactly the streams that "
            f"the program uses.\n  Unexpected: {', '.join(unexpected) or 'none'}"
            f"\n  Missing: {', '.join(missing) or 'none'}" + _likely_cause(expected, given)
        )


def _likely_cause(expected: Collection[Stream], given: Collection[Any]) -> str:
    """Return a hint at why the wrong streams were given, or an empty string."""
    streams = [key for key in given if isinstance(key, Stream)]
    if len(streams) < len(given):
        return "\nThe keys are the streams themselves, not names or tensors."
    if len({stream.ir for stream in (*expected, *streams)}) > 1:
        return "\nSome belong to another Ir. If you built the program again, make a new Session."
    lines = {stream.tensor.source for stream in streams}
    if any(stream not in given and stream.tensor.source in lines for stream in expected):
        return "\nOne line made several of these. If a cell ran twice, start from a new Ir."
    if any(stream not in expected for stream in streams):
        return "\nA stream counts only if the main graph, or a graph that it calls, uses it."
    return ""


def _as_array(stream: Stream, data: HostTensor) -> np.ndarray:
    try:
        return as_array(data)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"The data {_given(stream)} cannot be used. {error}") from None


def _for_device(stream: Stream, array: np.ndarray, downcast: bool) -> np.ndarray:
    dtype = stream.dtype
    if _is_raw_float8(stream, array):
        return to_device_type(array, dtype)
    try:
        if array.dtype in DOWNCASTS and DOWNCASTS[array.dtype] == dtype.as_numpy():
            is_taken = downcast or dtype is dtypes.int32
        else:
            is_taken = stands_for(array.dtype, dtype)
        if not is_taken:
            raise _wrong_dtype(stream, array)
        return to_device_type(convert(array, dtype), dtype)
    except ValueError as error:
        raise ValueError(f"The device cannot hold the data {_given(stream)}. {error}") from None


def _is_raw_float8(stream: Stream, array: np.ndarray) -> bool:
    return stream.dtype.is_float8 and array.dtype in (np.uint8, stream.dtype.as_jax())


def _wrong_dtype(stream: Stream, array: np.ndarray) -> RunError:
    narrowed = f" ({DOWNCASTS[array.dtype]} if downcast)" if array.dtype in DOWNCASTS else ""
    return RunError(
        f"The array {_given(stream)} is of type {array.dtype}{narrowed}, "
        f"but must be {stream.dtype.name}. "
        "Only 64-bit types, bfloat16 and types that no stream can have are converted, "
        "and float32 for a bfloat16 input."
    )


def _given(stream: Stream) -> str:
    return f"given at {user_source()} for the {stream.describe()}"
