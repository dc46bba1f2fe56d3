"""The replicas on their XLA devices: compiling for them, and moving arrays there and back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding

from xljax.device.backend import timeouts
from xljax.device.backend.cache import compile_afresh, compile_cached
from xljax.device.backend.compiler import compile_plainly
from xljax.device.backend.cpu_client import make_cpu_client
from xljax.device.backend.mapping import Place, map_over
from xljax.device.boundary import Boundary, Function
from xljax.device.distributed import meetings
from xljax.device.distributed.exchange import merge
from xljax.device.interrupts import uninterrupted
from xljax.device.rewrites.all_reduce_buckets import Bucketing
from xljax.device.rewrites.ordered_effects import ordered_by_device, ordered_effects
from xljax.device.rewrites.packing import pack
from xljax.ir.ir import Ir
from xljax.ir.storage.streams import Stream
from xljax.primitives import REPLICA_AXIS
from xljax.tracing import Program, Signature
from xljax.tracing.state import Key, Signal

# XLA aborts the process when a replica is a minute late to a collective, as on a busy machine.
# The user's JAX may start before we first compile, so this cannot wait until then.
timeouts.lift("--xla_cpu_collective_call_terminate_timeout_seconds")

_numbers = itertools.count(1)


@functools.cache
def cpu_devices(count: int, asynchronous: bool = True) -> tuple[Any, ...]:
    """Return the devices of a CPU client of our own, which leaves the user's JAX as it is."""
    return tuple(make_cpu_client(count, asynchronous).devices())


class Replicas:
    """A program's replicas on the XLA devices of all instances.

    Each device holds a pack of consecutive replicas. An array on the devices has a row for each
    replica, and each instance sees its own rows.

    Args:
        ir: The program.
        devices: The XLA device of each pack.
        per_device: The number of replicas in a pack.
        shared: The state that is equal on all replicas, of which a pack holds one copy.
        runs_in_caller: Whether runs are so short that they are made in the caller's thread.
    """

    def __init__(
        self,
        ir: Ir,
        devices: Sequence[Any],
        per_device: int,
        shared: Collection[Key],
        runs_in_caller: bool = False,
    ) -> None:
        self.count, self._total = ir.instance_replication_factor, ir.replication_factor
        self.per_device, self.shared, self.runs_in_caller = per_device, shared, runs_in_caller
        self.spans_instances = self.count < self._total
        self.devices = devices
        self._mesh = Mesh(np.array(devices), (REPLICA_AXIS,))
        self._boundary = Boundary(self._total, ir.num_host_transfers, shared)
        self.first = per_device * [*devices].index(self._mesh.local_devices[0])
        """The index of this process's first replica among those of all instances."""
        self._token = jax.make_array_from_callback(
            (len(devices),), NamedSharding(self._mesh, Place(0).spec), lambda _: np.ones(1, bool)
        )

    def function_of(self, program: Program) -> Function:
        """Return the function that one device runs for its pack of replicas."""
        boundary, devices = self._boundary._replace(replicas=self.per_device), self._mesh.size
        if self._total == 1:
            return boundary.adapt(program, jaxpr_as_fun(program.jaxpr))
        if devices == 1:
            return pack(program, boundary, devices)
        if self.per_device == 1:
            merged = boundary.adapt(program, functools.partial(Bucketing().evaluate, program.jaxpr))
        else:
            packed = jax.make_jaxpr(pack(program, boundary, devices))
            merged = functools.partial(
                Bucketing().evaluate, packed(*boundary.types(program.arguments))
            )
        return ordered_by_device(merged) if ordered_effects(program.jaxpr) else merged

    def lower(self, program: Program, donated: Collection[Key]) -> jax.stages.Lowered:
        """Lower a program for all devices. The `donated` arguments may be overwritten by a run."""
        # JAX caches a mapped function for ever, which would keep the Ir and its weights alive.
        # So the function is reached through a list, which is cleared after lowering.
        lent = [self.function_of(program)]
        # All instances have to undo a run in which any replica failed.
        pooled = [self._is_pooled(key) for key in program.results]
        tiled = self.per_device > 1

        def on_device(_: Array, *values: Array) -> list[Array]:
            results = zip(lent[0](*values), pooled)
            return [
                lax.all_gather(y, REPLICA_AXIS, tiled=tiled) if is_pooled else y
                for y, is_pooled in results
            ]

        # The token is there because `pmap` needs at least one argument to map over.
        ins, outs = (
            [Place(0), *map(self._place, program.arguments)],
            [*map(self._place, program.results)],
        )
        given_up = [index for index, key in enumerate(program.arguments, 1) if key in donated]
        types = [
            jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=self._sharding(key))
            for key, like in zip(program.arguments, self._boundary.types(program.arguments))
        ]
        lowered = map_over(self._mesh, on_device, ins, outs, given_up).lower(self._token, *types)
        lent.clear()
        return lowered

    def compile(self, lowered: jax.stages.Lowered, cache: str | None) -> jax.stages.Compiled:
        """Compile a program for `call`. If `cache` is a directory, JAX's cache there is used."""
        platform = self.devices[0].platform
        if self._mesh.is_multi_process:
            return compile_afresh(lowered, platform)
        if cache is None:
            return compile_plainly(lowered, platform)
        return compile_cached(lowered, platform, cache)

    def call(self, compiled: Any, program: Signature, arguments: Sequence[Any]) -> Sequence[Array]:
        """Start a compiled program on its state and on this instance's rows of each stream."""
        if not self.spans_instances:
            return compiled(self._token, *arguments)
        pairs = zip(program.arguments, arguments)
        placed = [self._put_stream(k, x) if isinstance(k, Stream) else x for k, x in pairs]
        with self.in_step("runs"):
            return compiled(self._token, *placed)

    def holders(self, key: Key) -> int:
        """Return the number of different copies of some state in this process."""
        return 1 if key in self.shared else self.count

    def put(self, key: Key, rows: np.ndarray) -> Array:
        """Move an array with one row for each of `holders` to the devices, which may alias it."""
        if self._boundary.axis(key) is None:
            rows = rows[0, ...]
        if self.spans_instances:
            return jax.make_array_from_process_local_data(self._sharding(key), rows)
        # Otherwise JAX would hold all of an upload's arrays until the first run had ended.
        return jax.device_put(rows, self._sharding(key)).block_until_ready()

    def get(
        self, key: Key, array: Array, replicas: Sequence[int] | None = None, part: Any = ...
    ) -> np.ndarray:
        """Return a copy of the state `array`, with a row for each of `replicas`, indexed by `part`.

        By default there is a row for each of `holders`. All instances must ask for the same
        replicas. The record of faults has the rows of all instances.
        """
        blocks = self._blocks(key, array)
        if self._boundary.axis(key) is None:
            return np.stack([blocks[0][part]] * (1 if replicas is None else len(replicas)))
        if replicas is None:
            return np.concatenate([block[:, part] for block in blocks])
        rows = np.zeros((len(replicas), *blocks[0][:1, part].shape[1:]), array.dtype)
        for index, replica in enumerate(replicas):
            if 0 <= replica - self.first < self.count:
                device, row = divmod(replica - self.first, self.per_device)
                rows[index] = blocks[device][row, part]
        if self.spans_instances:
            merge(rows)
        return rows

    def get_stream(self, stream: Stream, array: Array) -> np.ndarray:
        """Return a fresh array with this instance's rows of an output stream."""
        if not self.spans_instances:
            return np.array(array)
        rows = np.concatenate(self._blocks(stream, array), axis := self._boundary.axis(stream))
        return rows.squeeze(axis) if self.count == 1 else rows

    def in_step(self, what: str) -> AbstractContextManager[None]:
        """Return a context manager that defers Ctrl-C, after a barrier among any instances.

        Args:
            what: The action, as in "uploads the weights of", which all instances must agree on.
        """
        if not self.spans_instances:
            return uninterrupted()
        return meetings.in_step(f"{what} session {self._number}")

    def together(self, what: str) -> AbstractContextManager[bool]:
        """Return `meetings.together(what)` if the replicas span instances, and else a no-op."""
        return meetings.together(what) if self.spans_instances else nullcontext(True)

    @functools.cached_property
    def _number(self) -> int:
        """A number for the session, assigned at the first upload so that all instances agree."""
        return next(_numbers)

    def _put_stream(self, stream: Stream, rows: np.ndarray) -> Array:
        # The host's arrays have no axis for a single replica.
        axis: Any = self._boundary.axis(stream)
        return self.put(stream, np.expand_dims(rows, axis) if self.count == 1 else rows)

    def _is_pooled(self, key: Key) -> bool:
        return key is Signal.FAULT and self.spans_instances

    def _place(self, key: Key) -> Place:
        if self._mesh.size == 1 or key in self.shared or self._is_pooled(key):
            return Place(None, squeezed=False)
        return Place(self._boundary.axis(key), squeezed=self.per_device == 1)

    def _sharding(self, key: Key) -> NamedSharding:
        return NamedSharding(self._mesh, self._place(key).spec)

    def _blocks(self, key: Key, array: Array) -> list[np.ndarray]:
        """Return views of the different blocks that this process holds, in order."""
        # Reading the array as a whole would stop it from being donated.
        shards, axis = array.addressable_shards, self._place(key).axis
        shards = shards[:1] if axis is None else sorted(shards, key=lambda s: s.index[axis].start)
        return [np.asarray(shard.data) for shard in shards]
