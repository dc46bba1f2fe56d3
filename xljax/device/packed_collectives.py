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
from jax.extend.core import Primitive, primitives

from xljax.device.rewriting import Value
from xljax.ops.collectives import lowering
from xljax.ops.collectives.combining import CollectiveOps, Fold, combine, fold_rows
from xljax.ops.collectives.lowering import Groups
from xljax.ops.precision import widened
from xljax.primitives import DEFINITIONS, REPLICA_AXIS

Rules: TypeAlias = Mapping[Primitive, Callable[..., Array]]
"""For each primitive that involves other replicas, a function of its operands and parameters."""

_DEEPEST_PRODUCT = 32
"""How many steps back from an all-reduce to look for matrix products."""


def by_rank(x: Array, group: Groups) -> Array:
    """Return all replicas' values, indexed by rank and then by group."""
    everyone = lax.all_gather(x, REPLICA_AXIS)
    blocks = group.replicas // (group.size * group.stride)
    ranked = everyone.reshape(blocks, group.size, group.stride, *x.shape).swapaxes(0, 1)
    return ranked.reshape(group.size, blocks * group.stride, *x.shape)


def own(by_group: Array, group: Groups) -> Array:
    """Return the row of this replica's group."""
    if len(by_group) == 1:
        return by_group[0]
    replica = lax.axis_index(REPLICA_AXIS)
    index = replica // (group.size * group.stride) * group.stride + replica % group.stride
    return lax.dynamic_index_in_dim(by_group, index, keepdims=False)


def _all_reduce(operand: Value, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
    def over(fold: Fold, terms: Array) -> Array:
        return terms if group.size == 1 else own(fold_each(operand, op, group, fold, terms), group)

    return combine(op, jnp.asarray(operand.array), group.size, over)


def fold_each(operand: Value, op: CollectiveOps, group: Groups, fold: Fold, terms: Array) -> Array:
    """Return a row for each group, with the fold of the terms that `op` makes of an operand."""
    is_total = op in ("add", "mean") and group.size == group.replicas
    if is_total and (total := _sum_of_products(operand, _DEEPEST_PRODUCT, {})) is not None:
        return total[None]
    return fold_rows(fold, by_rank(terms, group))


def _sum_of_products(value: Value, depth: int, known: dict[Value, Array | None]) -> Array | None:
    """Return a value summed over all replicas, if matrix products can do that on the way.

    A weight's gradient is a product for each replica. Their sum is one product that contracts the
    replicas too, and that never holds each replica's gradient.
    """
    if (step := value.producer) is None or not depth or not _is_float(value):
        return None
    primitive, params = step.equation.primitive, step.equation.params
    if primitive is primitives.dot_general_p:
        return _summed_product(step.arrays, params["dimension_numbers"])

    is_sum = primitive in (primitives.add_p, primitives.add_jaxvals_p)
    if not is_sum and primitive not in _SEEN_THROUGH:
        return None
    for operand in step.inputs:
        if operand not in known:  # each use of a shared term would double the work
            known[operand] = _sum_of_products(operand, depth - 1, known)
    totals = [known[operand] for operand in step.inputs]
    if all(total is None for total in totals):
        return None
    if not is_sum:
        rounds = primitive is primitives.convert_element_type_p  # which is left until the end
        return totals[0] if rounds else primitive.bind(*totals, **params)
    lhs, rhs = (
        _total(widened(jnp.asarray(array))) if total is None else total
        for total, array in zip(totals, step.arrays)
    )
    return lhs + rhs


def _total(x: Array) -> Array:
    return fold_rows(jnp.add, lax.all_gather(x, REPLICA_AXIS))


def _summed_product(operands: Sequence[Array], dimensions: Any) -> Array | None:
    """Contract the replicas as part of the first contracted axis, which XLA does without copies."""
    contracted, _ = dimensions
    if not contracted[0]:
        return None
    lhs, rhs = (
        lax.all_gather(widened(jnp.asarray(x)), REPLICA_AXIS, axis=axes[0], tiled=True)
        for x, axes in zip(operands, contracted)
    )
    return lax.dot_general(lhs, rhs, dimensions)


_SEEN_THROUGH = (primitives.convert_element_type_p, primitives.reshape_p, primitives.transpose_p)


def _is_float(value: Value) -> bool:
    """Return whether a value is a float so wide that skipping its rounding only adds accuracy."""
    return jnp.issubdtype(value.array.dtype, jnp.floating) and value.array.dtype.itemsize > 1


def _reduce_scatter(operand: Value, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
    return DEFINITIONS[lowering.slice_p](_all_reduce(operand, op=op, group=group), group=group)


def _all_gather(operand: Value, *, group: Groups, shape: tuple[int, ...], **_: Any) -> Array:
    x = jnp.asarray(operand.array)
    joined = x if group.size == 1 else own(by_rank(x, group).swapaxes(0, 1), group)
    return joined.ravel()[: math.prod(shape)].reshape(shape)


def _poll(condition: Value, *, groups: Sequence[Groups], **_: Any) -> Array:
    votes = lax.all_gather(1 + jnp.asarray(condition.array, jnp.int32), REPLICA_AXIS)
    connected = np.zeros((len(votes), len(votes)), bool)
    for members in lowering.connected(groups):
        connected[np.ix_(members, members)] = True
    if connected.all():
        return votes
    return jnp.where(jnp.asarray(connected)[lax.axis_index(REPLICA_AXIS)], votes, 0)


PACKED: Rules = {
    lowering.all_reduce_p: _all_reduce,
    lowering.reduce_scatter_p: _reduce_scatter,
    lowering.all_gather_p: _all_gather,
    lowering.poll_p: _poll,
}
"""The rules for replicas that are all on one device."""
