"""The types that ops compute in. The tracer rounds each result back to its tensor's dtype, once."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def as_number(x: Array) -> Array:
    """Widen what has fewer than 32 bits: floats to float32, integers and booleans to int32."""
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32 if is_inexact(x) else jnp.int32)


def as_float(x: Array) -> Array:
    """Convert to float32, unless `x` is floating-point and at least that wide already."""
    return as_number(x) if is_inexact(x) else x.astype(jnp.float32)


def is_inexact(x: Array) -> bool:
    """Return whether `x` is floating-point or complex."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def scalar_like(x: Array, value: float) -> Any:
    """Return a number in the dtype of `x`. For integers it truncates, and stops at their limits."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = np.iinfo(x.dtype)
        value = min(max(value, limits.min), limits.max)
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(x.dtype)
