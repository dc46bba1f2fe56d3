"""Replicas on XLA devices: one CPU device for each, under `jax.pmap`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xljax.device.cache import compile_cached
from xljax.primitives import REPLICA_AXIS

# XLA aborts the process when a replica is a minute late to a collective, as on a busy machine.
# It reads its flags once, when JAX first computes, so this cannot wait until we need it.
_TIMEOUT_FLAG = "--xla_cpu_collective_call_terminate_timeout_seconds"
if _TIMEOUT_FLAG not in (_flags := os.environ.get("XLA_FLAGS", "")):
    os.environ["XLA_FLAGS"] = f"{_flags} {_TIMEOUT_FLAG}={7 * 24 * 3600}".strip()


@functools.cache
def cpu_devices(count: int) -> tuple[Any, ...]:
    """Return the devices of a CPU client of our own.

    JAX fixes its number of CPU devices when it starts, and that number is the user's to choose.
    This is the only use of an API that JAX does not make public.
    """
    from jaxlib import xla_client

    return tuple(xla_client.make_cpu_client(num_devices=count).devices())


class Replicas:
    """Compiles for the replicas and moves arrays, whose first axis is the replica, to and fro."""

    def __init__(self, count: int) -> None:
        self.count = count
        # A client and its threads are never freed, so similar counts share one.
        self._devices = cpu_devices(1 << (count - 1).bit_length())[:count]
        mesh = Mesh(np.array(self._devices), (REPLICA_AXIS,))
        self._sharding = NamedSharding(mesh, PartitionSpec(REPLICA_AXIS))

    def compile(
        self, jaxpr: ClosedJaxpr, donated: Sequence[int], cache: str | None
    ) -> jax.stages.Compiled:
        """Return a jaxpr as a compiled function that runs it on each replica.

        If the jaxpr has no arguments, the function takes a bool: `pmap` needs one to map over.
        """
        types = [self._type(aval.shape, aval.dtype) for aval in jaxpr.in_avals]

        def function(*arguments: jax.Array) -> Any:
            return jaxpr_as_fun(jaxpr)(*arguments[: len(types)])

        mapped = jax.pmap(function, REPLICA_AXIS, devices=self._devices, donate_argnums=donated)
        lowered = mapped.lower(*types or [self._type((), np.bool_)])
        return lowered.compile() if cache is None else compile_cached(lowered, cache)

    def put(self, array: np.ndarray) -> jax.Array:
        """Place an array. The device may use its memory, so the caller must not keep it."""
        return jax.device_put(array, self._sharding)

    def get(
        self, array: jax.Array, replicas: Iterable[int] | None = None, part: Any = ...
    ) -> np.ndarray:
        """Return a fresh copy of a part of some replicas' values, by default all of all."""
        # Reading the array as a whole would stop it from being donated.
        shards = array.addressable_shards
        chosen = shards if replicas is None else [shards[replica] for replica in replicas]
        return np.concatenate([np.asarray(shard.data)[:, part] for shard in chosen])

    def _type(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.count, *shape), dtype, sharding=self._sharding)
