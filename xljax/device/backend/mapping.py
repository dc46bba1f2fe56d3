"""Mapping a function over the devices of a mesh, with `jax.pmap` or else `jax.shard_map`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xljax.device.boundary import Function
from xljax.primitives import REPLICA_AXIS


class Place(NamedTuple):
    """The axis along which an array is divided among the devices, or None if each has it all."""

    axis: int | None
    squeezed: bool = True
    """Whether each device has one row, so that the axis is removed before the function runs."""

    @property
    def spec(self) -> PartitionSpec:
        """This place as JAX's PartitionSpec."""
        return PartitionSpec(*() if self.axis is None else (*[None] * self.axis, REPLICA_AXIS))


def map_over(
    mesh: Mesh,
    function: Function,
    ins: Sequence[Place],
    outs: Sequence[Place],
    donated: Sequence[int],
) -> Any:
    """Return a function for all devices, ready to be lowered."""
    has_blocks = any(place.axis is not None and not place.squeezed for place in (*ins, *outs))
    if not has_blocks and not jax.distributed.is_initialized():
        return jax.pmap(
            function,
            REPLICA_AXIS,
            in_axes=tuple(place.axis for place in ins),
            out_axes=[place.axis for place in outs],
            devices=[*mesh.devices],
            donate_argnums=donated,
        )

    # `pmap` gives a device one row and, among several processes, cannot compile ahead of time.
    # So use the `shard_map` that it is built on.
    def on_device(*blocks: Array) -> list[Array]:
        values = function(*(x.squeeze(p.axis) if p.squeezed else x for p, x in zip(ins, blocks)))
        return [jnp.expand_dims(y, p.axis or 0) if p.squeezed else y for p, y in zip(outs, values)]

    in_specs, out_specs = tuple(place.spec for place in ins), [place.spec for place in outs]
    return jax.jit(
        jax.shard_map(
            on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        ),
        out_shardings=[NamedSharding(mesh, spec) for spec in out_specs],
        donate_argnums=donated,
    )
