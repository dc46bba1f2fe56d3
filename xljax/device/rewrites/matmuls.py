"""Matrix products among replicas that `jax.vmap` has packed into one array."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives
from jax.interpreters import batching

from xljax.device.rewrites.interpreter import Step, Value, linear_operands
from xljax.ops.collectives.combining import fold_rows
from xljax.primitives import REPLICA_AXIS, define

PRODUCTS = (primitives.dot_general_p, primitives.conv_general_dilated_p)
_DEEPEST_PRODUCT = 32
"""How many steps back from an all-reduce to look for matrix products."""


def dot_general(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Bind `lax.dot_general` so that XLA does not copy a large `rhs` that differs between replicas.

    If the replicas share `lhs`, as in tensor parallelism, XLA would copy their `rhs` into one wide
    matrix in every run. With `lhs` broadcast to each replica, it multiplies them where they lie.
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
"""Returns its first operand, which `vmap` broadcasts to each replica if the second is batched."""
batching.primitive_batchers[_unshare_like_p] = _unshare


def sum_of_products(value: Value) -> Array | None:
    """Return a value's sum over a pack if that can be folded into matrix products, or None.

    A weight's gradient is a product for each replica. Their sum is one product that contracts the
    replicas too, and that never holds each replica's gradient.
    """
    return _sum_of_products(value, _DEEPEST_PRODUCT, {})


def _sum_of_products(value: Value, depth: int, known: dict[Value, Array | None]) -> Array | None:
    if (step := value.producer) is None or not depth or not value.is_wide_float:
        return None
    primitive, params = step.equation.primitive, step.equation.params
    if primitive in PRODUCTS:
        is_uniform = all(operand.dtype == value.dtype for operand in step.inputs)
        return _summed_product(step) if is_uniform else None
    for operand in (terms := linear_operands(value)):
        if operand not in known:  # each use of a shared term would double the work
            known[operand] = _sum_of_products(operand, depth - 1, known)
    if all(known[term] is None for term in terms):
        return None

    def total(operand: Value) -> Any:
        if operand not in terms:
            return operand.array
        return _total(jnp.asarray(operand.array)) if known[operand] is None else known[operand]

    return primitive.bind(*map(total, step.inputs), **params)


def _total(x: Array) -> Array:
    return fold_rows(jnp.add, lax.all_gather(x, REPLICA_AXIS))


def _summed_product(step: Step) -> Array | None:
    """Contract the replicas as part of the first contracted axis, which XLA does without copies."""
    primitive, params = step.equation.primitive, step.equation.params
    if primitive is primitives.dot_general_p:
        contracted, _ = params["dimension_numbers"]
    elif params["feature_group_count"] == params["batch_group_count"] == 1:
        contracted = [spec[1:] for spec in params["dimension_numbers"][:2]]
    else:
        return None
    if not contracted[0]:
        return None
    lhs, rhs = (
        lax.all_gather(jnp.asarray(x), REPLICA_AXIS, axis=axes[0], tiled=True)
        for x, axes in zip(step.arrays, contracted)
    )
    is_plain = primitive is primitives.dot_general_p and not params["dimension_numbers"][1][0]
    if not (is_plain and 0 in contracted[0] and 0 in contracted[1] and lhs.size > rhs.size):
        return primitive.bind(lhs, rhs, **params)
    # XLA copies an `lhs` whose first axis is contracted, so the smaller operand goes there.
    precision = params["precision"] and params["precision"][::-1]
    swapped = {"dimension_numbers": (contracted[::-1], ((), ())), "precision": precision}
    product, moved = primitive.bind(rhs, lhs, **params | swapped), rhs.ndim - len(contracted[1])
    return lax.transpose(product, [*range(moved, product.ndim), *range(moved)])


def _in_turns(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    """Batch a convolution. With two batched operands, `vmap` makes a slow, grouped one."""
    convolve = functools.partial(lax.conv_general_dilated_p.bind, **params)
    if None in axes:
        return jax.vmap(convolve, tuple(axes))(*operands), 0
    return lax.map(lambda pair: convolve(*pair), [*map(jnp.moveaxis, operands, axes, (0, 0))]), 0


conv_p = define(
    "packed_conv",
    lax.conv_general_dilated_p.bind,
    lambda *xs, **params: lax.conv_general_dilated_p.abstract_eval(*xs, **params)[0],
)
"""Stands in for `lax.conv_general_dilated` under `vmap`."""
batching.primitive_batchers[conv_p] = _in_turns
