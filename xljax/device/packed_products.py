"""Matrix products among replicas that `jax.vmap` has packed into one array."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from xljax import primitives


def dot_general(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Do as the primitive, without moving a large `rhs` of which each replica has its own.

    Given one `lhs` for all, as in tensor parallelism, XLA would copy those into one wide matrix
    in every run. Given one for each replica, it multiplies them where they lie.
    """
    (_, contracted), _ = params["dimension_numbers"]
    if 0 in contracted and lhs.size < rhs.size:
        lhs = _unshare_like_p.bind(lhs, rhs)
    return lax.dot_general_p.bind(lhs, rhs, **params)


def _unshare(operands: Any, axes: Any) -> tuple[Array, int]:
    (x, other), (axis, other_axis) = operands, axes
    if axis is not None:
        return x, axis
    return jnp.broadcast_to(x, (other.shape[other_axis], *x.shape)), 0


_unshare_like_p = primitives.define("unshare_like", lambda x, _: x, lambda x, _: x)
"""Returns its first operand, which `vmap` then holds for each replica if it so holds the second."""
batching.primitive_batchers[_unshare_like_p] = _unshare
