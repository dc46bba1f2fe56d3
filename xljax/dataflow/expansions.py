"""Primitives that are read as several simpler ones, for which the partitioner has rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xljax.dataflow.nodes import Step
from xljax.ops.random_bits import jax_bits_p


def of(step: Step) -> Callable[..., Any] | None:
    """Return a function to read in place of a step, with the same results, or else None."""
    params = step.params
    match step.name:
        case "argmax" | "argmin":
            return functools.partial(
                _first_extreme, step.name, params["axes"][0], step.outputs[0][1]
            )
        case "optimization_barrier" if len(step.inputs) > 1:
            return lambda *xs: [*map(lax.optimization_barrier, xs)]
        case "random_bits" if str(step.inputs[0].dtype) == "key<fry>":
            is_plain = params.get("num_streams", 1) == 1 and params["bit_width"] <= 32
            if is_plain and 1 < math.prod(params["shape"]) < 2**32:
                return functools.partial(_random_bits, params["shape"], step.outputs[0].dtype)
    return None


def wrap_key(dtype: Any, bits: Array) -> Array:
    """Return the random key of a dtype whose raw data is `bits`."""
    return jax.random.wrap_key_data(bits, dtype=dtype)


def _first_extreme(name: str, axis: int, dtype: Any, x: Array) -> Array:
    """Compute `argmax` or `argmin` with plain reductions. The first NaN wins, as in JAX."""
    extreme = (jnp.max if name == "argmax" else jnp.min)(x, axis, keepdims=True)
    has_nan = (x != x).any(axis, keepdims=True)
    positions = lax.broadcasted_iota(dtype, x.shape, axis)
    is_extreme = jnp.where(has_nan, x != x, x == extreme)
    return jnp.where(is_extreme, positions, jnp.iinfo(dtype).max).min(axis).astype(dtype)


def _random_bits(shape: tuple[int, ...], dtype: Any, key: Array) -> Array:
    """Return the same bits as JAX's Threefry, as an elementwise function of key and position.

    A replica can then generate only its own shard.
    """
    full, words = (*key.shape, *shape), jax.random.key_data(key)
    positions = functools.reduce(
        lambda so_far, axis: so_far * full[axis] + lax.broadcasted_iota(jnp.uint32, full, axis),
        range(key.ndim, len(full)),
        jnp.zeros(full, jnp.uint32),
    )
    halves = (words[..., i].reshape(*key.shape, *[1] * len(shape)) for i in range(2))
    return jax_bits_p.bind(*halves, positions).astype(dtype)
