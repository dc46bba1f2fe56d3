"""Collectives among replicas that `jax.vmap` has packed into one array.

There, gathering from all replicas is free, and what does not depend on the replica is held and
computed once. But `vmap` has no collectives over groups, so all are built on that gather.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from xljax.device.rewrites.interpreter import Value
from xljax.device.rewrites.products import sum_of_products
from xljax.ops.collectives import lowering
from xljax.ops.collectives.combining import CollectiveOps, Fold, combine, fold_rows
from xljax.ops.collectives.lowering import Groups
from xljax.primitives import DEFINITIONS, REPLICA_AXIS

Rules: TypeAlias = Mapping[Primitive, Callable[..., Array]]
"""For each primitive that involves other replicas, a function of its operands and parameters."""


def by_rank(x: Array, group: Groups) -> Array:
    """Return all replicas' values, indexed by rank and then by group."""
    everyone = lax.all_gather(x, REPLICA_AXIS)
    blocks = group.replicas // (group.size * group.stride)
    ranked = everyone.reshape(blocks, group.size, group.stride, *x.shape).swapaxes(0, 1)
    return ranked.reshape(group.size, blocks * group.stride, *x.shape)


def own_row(by_group: Array, group: Groups) -> Array:
    """Return the row of this replica's group."""
    if len(by_group) == 1:
        return by_group[0]
    replica = lax.axis_index(REPLICA_AXIS)
    index = replica // (group.size * group.stride) * group.stride + replica % group.stride
    return lax.dynamic_index_in_dim(by_group, index, keepdims=False)


def _all_reduce(operand: Value, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
    def over(fold: Fold, terms: Array) -> Array:
        return (
            terms if group.size == 1 else own_row(fold_each(operand, op, group, fold, terms), group)
        )

    return combine(op, jnp.asarray(operand.array), group.size, over)


def fold_each(operand: Value, op: CollectiveOps, group: Groups, fold: Fold, terms: Array) -> Array:
    """Return a row for each group, with the fold of the terms that `op` makes of an operand."""
    is_total = op in ("add", "mean") and group.size == group.replicas
    if is_total and (total := sum_of_products(operand)) is not None:
        return total[None]
    return fold_rows(fold, by_rank(terms, group))


def _reduce_scatter(operand: Value, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
    return DEFINITIONS[lowering.slice_p](_all_reduce(operand, op=op, group=group), group=group)


def _all_gather(operand: Value, *, group: Groups, shape: tuple[int, ...], **_: Any) -> Array:
    x = jnp.asarray(operand.array)
    joined = x if group.size == 1 else own_row(by_rank(x, group).swapaxes(0, 1), group)
    return joined.ravel()[: math.prod(shape)].reshape(shape)


def _poll(condition: Value, *, groups: Sequence[Groups], **_: Any) -> Array:
    votes = lax.all_gather(1 + jnp.asarray(condition.array, jnp.int32), REPLICA_AXIS)
    connected = np.zeros((len(votes), len(votes)), bool)
    for members in lowering.connected(groups):
        connected[np.ix_(members, members)] = True
    if connected.all():
        return votes
    return jnp.where(jnp.asarray(connected)[lax.axis_index(REPLICA_AXIS)], votes, 0)


ON_ONE_DEVICE: Rules = {
    lowering.all_reduce_p: _all_reduce,
    lowering.reduce_scatter_p: _reduce_scatter,
    lowering.all_gather_p: _all_gather,
    lowering.poll_p: _poll,
}
"""The rules for replicas that are all on one device."""
