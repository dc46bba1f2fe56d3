"""Replicas in equal blocks on the devices of a mesh, which may belong to several processes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from xljax.device.backend.mapping import Place
from xljax.device.boundary import Boundary, Function
from xljax.device.distributed import meetings
from xljax.device.distributed.exchange import merge
from xljax.device.replicas.placement import Compiled, Replicas
from xljax.ir.streams import Stream
from xljax.primitives import REPLICA_AXIS
from xljax.tracing import Program
from xljax.tracing.state import Key, Signal

_numbers = itertools.count(1)


class ReplicasInBlocks(Replicas):
    """`per_device` consecutive replicas on each device.

    An array holds the rows of all instances, and each instance sees its own. State that a device's
    replicas share has a row for each device.
    """

    def __init__(
        self, count: int, per_device: int, shared: Collection[Key], devices: Sequence[Any]
    ) -> None:
        super().__init__(count, True, shared, False, devices)
        self.per_device, self._total = per_device, per_device * len(devices)
        self._own = self._mesh.local_devices
        self.first = per_device * self._devices.index(self._own[0])

    def compile(
        self,
        function: Function,
        program: Program,
        boundary: Boundary,
        donated: Sequence[int],
        cache: str | None,
    ) -> Compiled:
        boundary = boundary._replace(replicas=self._total)
        arguments, results = (
            {key: axis or 0 for key, axis in zip(keys, boundary.axes(keys))}
            for keys in (program.arguments, program.results)
        )
        types = []
        for (key, axis), like in zip(arguments.items(), boundary.types(program.arguments)):
            shape = (len(self._devices), *like.shape) if key in self.shared else like.shape
            types.append(jax.ShapeDtypeStruct(shape, like.dtype, sharding=self._sharding(axis)))

        def on_device(*values: Array) -> list[Array]:
            # All instances have to undo a run in which any replica failed.
            return [
                lax.all_gather(y, REPLICA_AXIS, tiled=self.per_device > 1)
                if key is Signal.FAULT
                else y
                for key, y in zip(program.results, function(*values))
            ]

        ins, outs = ([*map(self._place, axes, axes.values())] for axes in (arguments, results))
        compiled = self._compile(on_device, types, ins, outs, donated, cache)
        return _Call(self, compiled, arguments, results)

    def holders(self, key: Key) -> int:
        return len(self._own) if key in self.shared else self.count

    def put(self, key: Key, array: np.ndarray, axis: int = 0) -> Array:
        blocks = jax.device_put(np.split(array, len(self._own), axis), self._own)
        shape = list(blocks[0].shape)
        shape[axis] *= len(self._devices)
        return jax.make_array_from_single_device_arrays(tuple(shape), self._sharding(axis), blocks)

    def get(
        self, key: Key, array: Array, replicas: Sequence[int] | None = None, part: Any = ...
    ) -> np.ndarray:
        """Return this instance's copies or, if all instances ask for them, those of any replicas.

        The record of faults is always that of all replicas.
        """
        if key is Signal.FAULT:
            return np.array(array.addressable_data(0))
        blocks = _blocks(array, 0)
        if replicas is None:
            return np.concatenate([block[:, part] for block in blocks])
        rows = np.zeros((len(replicas), *blocks[0][:, part].shape[1:]), array.dtype)
        for index, replica in enumerate(replicas):
            if 0 <= replica - self.first < self.count:
                device, row = divmod(replica - self.first, self.per_device)
                rows[index] = blocks[device][:, part][0 if key in self.shared else row]
        if self.spans_instances:
            merge(rows)
        return rows

    @property
    def spans_instances(self) -> bool:
        """Whether other processes hold some of the replicas."""
        return self.count < self._total

    def in_step(self, what: str) -> AbstractContextManager[None]:
        if not self.spans_instances:
            return super().in_step(what)
        return meetings.in_step(f"{what} session {self._number}")

    @functools.cached_property
    def _number(self) -> int:
        """The same in all instances, being given at the first upload, which they make together."""
        return next(_numbers)

    def _place(self, key: Key, axis: int) -> Place:
        if key is Signal.FAULT:
            return Place(None, False)
        return Place(axis, self.per_device == 1 or key in self.shared)


class _Call:
    """A compiled program that takes and gives this instance's rows of each stream."""

    def __init__(
        self,
        replicas: ReplicasInBlocks,
        compiled: jax.stages.Compiled,
        arguments: dict[Key, int],
        results: dict[Key, int],
    ) -> None:
        self._replicas, self._compiled = replicas, compiled
        self._arguments, self._results = arguments, results

    def __call__(self, token: Any, /, *arguments: Any) -> list[Any]:
        replicas, placed = self._replicas, list(arguments)
        alone = replicas.count == 1  # and then the host's arrays have no axis for the replicas
        for index, (key, axis) in enumerate(self._arguments.items()):
            if isinstance(key, Stream):
                rows = np.expand_dims(placed[index], axis) if alone else placed[index]
                placed[index] = replicas.put(key, rows, axis)
        with replicas.in_step("runs"):
            results = self._compiled(token, *placed)
        return [
            _OwnRows(result, axis, alone) if isinstance(key, Stream) else result
            for (key, axis), result in zip(self._results.items(), results)
        ]

    def memory_analysis(self) -> Any:
        return self._compiled.memory_analysis()


class _OwnRows:
    """An output stream, which NumPy reads as the array that this instance's host expects."""

    def __init__(self, array: Array, axis: int, alone: bool) -> None:
        self._array, self._axis, self._alone = array, axis, alone
        self.block_until_ready = array.block_until_ready

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = np.concatenate(_blocks(self._array, self._axis), self._axis, dtype=dtype)
        return rows.squeeze(self._axis) if self._alone else rows


def _blocks(array: Array, axis: int) -> list[np.ndarray]:
    """Return views of the blocks that this process holds, in order."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[axis].start)
    return [np.asarray(shard.data) for shard in shards]
