"""The replicas of one process on XLA devices: one device for each, or all on one."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from xljax.device.backend import timeouts
from xljax.device.backend.cache import compile_afresh, compile_cached
from xljax.device.backend.cpu_client import make_cpu_client
from xljax.device.backend.mapping import Place, map_over
from xljax.device.boundary import Boundary, Function
from xljax.device.interrupts import uninterrupted
from xljax.primitives import REPLICA_AXIS
from xljax.tracing import Program
from xljax.tracing.state import Key

# XLA aborts the process when a replica is a minute late to a collective, as on a busy machine.
# The user's JAX may start before we first compile, so this cannot wait until then.
timeouts.lift("--xla_cpu_collective_call_terminate_timeout_seconds")


@functools.cache
def cpu_devices(count: int, asynchronous: bool = True) -> tuple[Any, ...]:
    """Return the devices of a CPU client of our own, which leaves the user's JAX as it is."""
    return tuple(make_cpu_client(count, asynchronous).devices())


class Compiled(Protocol):
    """A function of `Replicas.token` and a program's arguments."""

    def __call__(self, token: Any, /, *arguments: Any) -> Sequence[Any]: ...

    def memory_analysis(self) -> Any: ...


class Replicas:
    """Compiles for the replicas, and moves their state to and fro.

    Args:
        count: The number of replicas in this process.
        spread: Whether each has a device of its own. Otherwise one device holds them all.
        shared: The state of which that device holds one copy, without an axis for the replicas.
        brief: Whether runs are so short that handing them to another thread would show. They
            then run in the caller's, where Ctrl-C has to wait for them.
        devices: Those to use in place of our own CPU devices.
    """

    first = 0
    """The index of this process's first replica among those of all instances."""

    def __init__(
        self,
        count: int,
        spread: bool,
        shared: Collection[Key],
        brief: bool,
        devices: Sequence[Any] | None = None,
    ) -> None:
        self.count, self.spread, self.shared = count, spread, shared
        self.runs_in_caller = brief and not spread and devices is None
        self.per_device = 1 if spread else count
        if devices is not None:
            self._devices = tuple(devices)
        elif spread:
            # A client and its threads are never freed, so similar counts share one.
            self._devices = cpu_devices(1 << (count - 1).bit_length())[:count]
        else:
            self._devices = cpu_devices(1, not brief)
        self._mesh = Mesh(np.array(self._devices), (REPLICA_AXIS,))
        self.token = jax.make_array_from_callback(
            (len(self._devices),), self._sharding(0), lambda _: np.ones(1, bool)
        )
        """The first argument of every compiled function, as `pmap` needs one to map over."""

    def compile(
        self,
        function: Function,
        program: Program,
        boundary: Boundary,
        donated: Sequence[int],
        cache: str | None,
    ) -> Compiled:
        """Compile the function that each device runs for a program."""
        in_axes, out_axes = (
            boundary.axes(keys) if self.spread else [None] * len(keys)
            for keys in (program.arguments, program.results)
        )
        types = [
            jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=self._sharding(axis))
            for like, axis in zip(boundary.types(program.arguments), in_axes)
        ]
        ins, outs = (
            [Place(axis, axis is not None) for axis in axes] for axes in (in_axes, out_axes)
        )
        return self._compile(function, types, ins, outs, donated, cache)

    def _compile(
        self,
        function: Function,
        types: Sequence[jax.ShapeDtypeStruct],
        ins: Sequence[Place],
        outs: Sequence[Place],
        donated: Sequence[int],
        cache: str | None,
    ) -> jax.stages.Compiled:
        # JAX caches a mapped function for good, which would keep the Ir and its weights alive.
        lent = [function]
        mapped = map_over(
            self._mesh,
            lambda _, *values: list(lent[0](*values)),
            [Place(0), *ins],
            outs,
            [1 + index for index in donated],
        )
        lowered = mapped.lower(self.token, *types)
        lent.clear()
        if self._mesh.is_multi_process:
            return compile_afresh(lowered)
        return lowered.compile() if cache is None else compile_cached(lowered, cache)

    def holders(self, key: Key) -> int:
        """Return the number of copies of some state."""
        return 1 if key in self.shared else self.count

    def put(self, key: Key, array: np.ndarray) -> jax.Array:
        """Place an array with a row for each of `holders`. The caller must not keep it."""
        if key in self.shared:
            array = array[0, ...]
        return jax.device_put(array, self._sharding(0 if self.spread else None))

    def get(
        self, key: Key, array: jax.Array, replicas: Sequence[int] | None = None, part: Any = ...
    ) -> np.ndarray:
        """Return a fresh copy of a part of some replicas' values, by default of each copy."""
        # Reading the array as a whole would stop it from being donated.
        shards = array.addressable_shards
        replicas = range(self.holders(key)) if replicas is None else replicas
        if self.spread:
            return np.concatenate([np.asarray(shards[r].data)[:, part] for r in replicas])
        whole = np.asarray(shards[0].data)
        return np.stack([(whole if key in self.shared else whole[r, ...])[part] for r in replicas])

    def in_step(self, what: str) -> AbstractContextManager[None]:
        """Give a block without Ctrl-C, once each instance that holds replicas `what` them."""
        return uninterrupted()

    def _sharding(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self._mesh, Place(axis).spec)
