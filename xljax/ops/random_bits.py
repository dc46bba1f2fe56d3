"""The generator behind the random ops: Threefry-2x32 of a counter, with the seed as its key.

`jax.random` would not do. Its numbers depend on settings that are read as late as compilation,
and on a CPU it runs the rounds as a loop, which XLA cannot fuse with the op that uses them.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry_2x32
from jax.typing import DTypeLike

from xljax.ir.spec import Shape

# The counter's second word keeps a seed's numbers apart from its children.
_NUMBERS, _CHILDREN = 0, 1

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def child_seed(seed: Array, modifier: Array) -> Array:
    """Return a new seed. For one parent, different modifiers never give the same child."""
    return _unfused(seed, modifier, _CHILDREN)


def _unfused(seed: Array, counters: Array, purpose: int) -> Array:
    """Use JAX's loop, for words that a fused op would work out again each time it reads them."""
    blocks = jnp.stack([counters, jnp.full_like(counters, purpose)])
    return threefry_2x32(seed.ravel().astype(jnp.uint32), blocks)


def _counters(shape: Shape) -> Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def words(seed: Array, shape: Shape) -> tuple[Array, Array]:
    """Return two independent arrays of random uint32."""
    k0, k1 = seed.ravel().astype(jnp.uint32)
    keys = (k0, k1, k0 ^ k1 ^ _PARITY)
    a, b = _counters(shape) + k0, _NUMBERS + k1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def fractions(seed: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Return uniform numbers strictly between 0 and 1, as float32 unless `dtype` is float64."""
    high, low = words(seed, shape)
    if dtype == jnp.float64:
        return (high.astype(dtype) * 2.0**20 + (low >> 12).astype(dtype) + 0.5) * 2.0**-52
    return ((high >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def survivors(seed: Array, shape: Shape, p: float, *, is_broadcast: bool) -> Array:
    """Return booleans, each of which is false with probability `p`, which is below 1."""
    drawn = _unfused(seed, _counters(shape), _NUMBERS) if is_broadcast else words(seed, shape)
    return drawn[0] >= jnp.uint32(int(p * 2**32))
