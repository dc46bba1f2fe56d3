"""Matrix products among replicas that `jax.vmap` has packed into one array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives
from jax.interpreters import batching

from xljax.device.rewrites.interpreter import LINEAR, SUMS, Value
from xljax.ops.collectives.combining import fold_rows
from xljax.primitives import REPLICA_AXIS, define

_DEEPEST_PRODUCT = 32
"""How many steps back from an all-reduce to look for matrix products."""


def dot_general(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Do as the primitive, without moving a large `rhs` of which each replica has its own.

    Given one `lhs` for all, as in tensor parallelism, XLA would copy those into one wide matrix
    in every run. Given one for each replica, it multiplies them where they lie.
    """
    return lax.dot_general_p.bind(_unshare_like_p.bind(lhs, rhs), rhs, **params)


def may_move_weights(equation: JaxprEqn) -> bool:
    """Return whether an equation is a product that `dot_general` has to replace."""
    if equation.primitive is not lax.dot_general_p:
        return False
    lhs, rhs = (math.prod(v.aval.shape) for v in equation.invars)  # type: ignore[attr-defined]
    return 0 in equation.params["dimension_numbers"][0][1] and lhs < rhs


def _unshare(operands: Any, axes: Any) -> tuple[Array, int]:
    (x, other), (axis, other_axis) = operands, axes
    if axis is not None:
        return x, axis
    return jnp.broadcast_to(x, (other.shape[other_axis], *x.shape)), 0


_unshare_like_p = define("unshare_like", lambda x, _: x, lambda x, _: x)
"""Returns its first operand, which `vmap` then holds for each replica if it so holds the second."""
batching.primitive_batchers[_unshare_like_p] = _unshare


def sum_of_products(value: Value) -> Array | None:
    """Return a value summed over all replicas, if matrix products can do that on the way.

    A weight's gradient is a product for each replica. Their sum is one product that contracts the
    replicas too, and that never holds each replica's gradient.
    """
    return _sum_of_products(value, _DEEPEST_PRODUCT, {})


def _sum_of_products(value: Value, depth: int, known: dict[Value, Array | None]) -> Array | None:
    if (step := value.producer) is None or not depth or not _is_wide_float(value):
        return None
    primitive, params = step.equation.primitive, step.equation.params
    if any(array.dtype != value.array.dtype for array in map(jnp.asarray, step.arrays)):
        return None  # each replica rounds or widens its own part before the sum
    if primitive is primitives.dot_general_p:
        return _summed_product(step.arrays, params)

    is_sum = primitive in SUMS
    if primitive not in LINEAR:
        return None
    for operand in step.inputs:
        if operand not in known:  # each use of a shared term would double the work
            known[operand] = _sum_of_products(operand, depth - 1, known)
    totals = [known[operand] for operand in step.inputs]
    if all(total is None for total in totals):
        return None
    if not is_sum:
        return primitive.bind(*totals, **params)
    lhs, rhs = (
        _total(jnp.asarray(array)) if total is None else total
        for total, array in zip(totals, step.arrays)
    )
    return lhs + rhs


def _total(x: Array) -> Array:
    return fold_rows(jnp.add, lax.all_gather(x, REPLICA_AXIS))


def _summed_product(operands: Sequence[Array], params: Any) -> Array | None:
    """Contract the replicas as part of the first contracted axis, which XLA does without copies."""
    contracted, _ = params["dimension_numbers"]
    if not contracted[0]:
        return None
    lhs, rhs = (
        lax.all_gather(jnp.asarray(x), REPLICA_AXIS, axis=axes[0], tiled=True)
        for x, axes in zip(operands, contracted)
    )
    return lax.dot_general(lhs, rhs, params["dimension_numbers"], params["precision"])


def _is_wide_float(value: Value) -> bool:
    """Return whether a value has the type that an all-reduce would accumulate it in."""
    return jnp.issubdtype(value.array.dtype, jnp.floating) and value.array.dtype.itemsize >= 4
