"""Translating JAX's collectives over the axis of replicas into xljax's own operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array, lax

from xljax.dataflow.nodes import Origin, Step, Type, Value
from xljax.errors import ProgramError
from xljax.ir.spec import Shape
from xljax.ops.collectives.base import ReplicaCollective, block_shape
from xljax.ops.collectives.exchanging import ReplicatedAllToAll, ReplicatedPermute
from xljax.ops.collectives.gathering import TiledAllGather
from xljax.ops.collectives.ranks import ReplicaIndex
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import TiledReduceScatter
from xljax.ops.collectives.transport import Groups
from xljax.primitives import REPLICA_AXIS

if TYPE_CHECKING:
    from xljax.dataflow.building import Builder

_REDUCTIONS: dict[str, Any] = {"psum": "add", "pmax": "max", "pmin": "min"}
COLLECTIVES = {*_REDUCTIONS, "all_gather", "reduce_scatter", "all_to_all", "ppermute", "axis_index"}
"""The names of the JAX primitives that `as_operator` translates."""


def uses_replicas(jaxpr_or_equation: Any) -> bool:
    """Return whether a jaxpr or an equation contains a collective over the axis of replicas."""
    return any(getattr(e, "name", None) == REPLICA_AXIS for e in jaxpr_or_equation.effects)


def as_operator(
    builder: Builder, step: Step, inputs: Sequence[Value], origin: Origin
) -> list[Value]:
    """Add the nodes for one of the `COLLECTIVES`, and return their results."""
    params, ipu = step.params, origin.settings.placement.ipu
    group = _groups(params.get("axis_index_groups"), builder.reader.replicas, origin)
    if step.name == "axis_index":
        return builder.add(ReplicaIndex(group, ipu=ipu), [], step.outputs, origin)

    def exchange(x: Value, result: Type) -> Value:
        shape = result.shape
        operator: ReplicaCollective
        match step.name:
            case "all_gather":
                axis = params["all_gather_dimension"]
                x = reshaped(builder, x, block_shape(shape, axis, group.size), origin)
                operator = TiledAllGather(group, axis, ipu=ipu)
            case "reduce_scatter":
                shape = block_shape(x.type.shape, axis := params["scatter_dimension"], group.size)
                operator = TiledReduceScatter(group, axis, ipu=ipu)
            case "all_to_all":
                operator = ReplicatedAllToAll(
                    group, params["split_axis"], params["concat_axis"], ipu=ipu
                )
            case "ppermute":
                operator = ReplicatedPermute(group, tuple(map(tuple, params["perm"])), ipu=ipu)
            case _:
                # The axis of a `vmap` inside the function has become one of the array's.
                if axes := tuple(axis for axis in params["axes"] if isinstance(axis, int)):
                    (x,) = builder.apply(_reduce, [x], origin, step.name, axes)
                if not step.uses_replicas:
                    return x
                operator = ReplicatedAllReduce(group, _REDUCTIONS[step.name], ipu=ipu)
        (y,) = builder.add(operator, [x], [Type(shape, result.dtype)], origin)
        return reshaped(builder, y, result.shape, origin)

    return [*map(exchange, inputs, step.outputs)]


def reshaped(builder: Builder, x: Value, shape: Shape, origin: Origin) -> Value:
    """Return a value reshaped to `shape`. No node is added if it has that shape already."""
    return x if x.type.shape == shape else builder.apply(_reshape, [x], origin, shape)[0]


def _reduce(name: str, axes: tuple[int, ...], x: Array) -> Array:
    return {"psum": lax.reduce_sum, "pmax": lax.reduce_max, "pmin": lax.reduce_min}[name](x, axes)


def _reshape(shape: Shape, x: Array) -> Array:
    return lax.reshape(x, shape)


def _groups(members: Sequence[Sequence[int]] | None, replicas: int, origin: Origin) -> Groups:
    """Return the `Groups` for a collective's `axis_index_groups`, which must be evenly strided."""
    if members is None:
        return Groups.whole(replicas)
    rows = sorted(map(list, members))
    group = Groups(replicas, rows[0][1] - rows[0][0] if rows[0][1:] else 1, len(rows[0]))
    fits = group.stride > 0 and replicas % (group.stride * group.size) == 0
    if not fits or np.asarray(group.members()).tolist() != rows:
        raise ProgramError(
            f"The `axis_index_groups` of {origin.describe()} must list replicas that are the same "
            f"distance apart, in rising order, unlike {rows}."
        )
    return group
