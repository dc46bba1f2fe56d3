"""The types that ops compute in. The tracer rounds each result back to its tensor's dtype, once."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def is_inexact(x: Array) -> bool:
    """Return whether `x` is floating-point or complex."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_integer(x: Array) -> bool:
    """Return whether `x` holds integers. Booleans do not count."""
    return jnp.issubdtype(x.dtype, jnp.integer)


def is_narrow_float(x: Array) -> bool:
    """Return whether `x` is a float of 16 or 8 bits, which is too coarse to accumulate in."""
    return x.dtype.itemsize < 4 and is_inexact(x)


def widened(x: Array) -> Array:
    """Return floats of 16 or 8 bits as float32, and others as they are."""
    return x.astype(jnp.float32) if is_narrow_float(x) else x


def as_number(x: Array) -> Array:
    """Return narrow floats as float32, and booleans and integers of under 32 bits as int32."""
    return widened(x) if is_inexact(x) or x.dtype.itemsize >= 4 else x.astype(jnp.int32)


def as_float(x: Array) -> Array:
    """Return narrow floats, booleans and integers as float32, and others as they are."""
    return widened(x) if is_inexact(x) else x.astype(jnp.float32)


def matched(x: Array, like: Array) -> Array:
    """Return an elementwise operand in the shape and dtype of another."""
    return x.reshape(like.shape).astype(like.dtype)


def scalar_like(x: Array, value: float) -> Any:
    """Return a number in the dtype of `x`. For integers, it is truncated and saturates."""
    if is_integer(x):
        limits = np.iinfo(x.dtype)
        value = min(max(value, limits.min), limits.max)
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(x.dtype)
