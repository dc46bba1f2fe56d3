"""The generator behind the random ops: Threefry-2x32 of a counter, with the seed as its key.

`jax.random` is not used, because its numbers depend on settings that are read at compilation,
and on a CPU it runs the rounds as a loop, with a pass over memory for each.

XLA would repeat the rounds in every kernel that uses their result, so barriers enclose them.
All draws of one shape are then the same kernel, which is compiled once.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from xljax import primitives
from xljax.ir.spec import Shape

# The counter's second word separates the numbers that a seed draws from the seeds derived from it.
_NUMBERS, _CHILDREN = 0, 1

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def child_seed(seed: Array, modifier: Array) -> Array:
    """Return a new seed. For one parent, different modifiers never give the same child."""
    return _child(*lax.optimization_barrier((_key(seed), modifier)))


@jax.jit
def _child(key: Array, modifier: Array) -> Array:
    first, second = _threefry(key, jnp.broadcast_to(modifier, (2,)), _CHILDREN)
    return lax.optimization_barrier(jnp.where(lax.iota(jnp.uint32, 2) == 0, first, second))


def _key(seed: Array) -> Array:
    return seed.ravel().astype(jnp.uint32)


def _counters(shape: Shape) -> Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _threefry(key: Any, counters: Array, purpose: Array | int) -> tuple[Array, Array]:
    """Return two independent arrays of random uint32."""
    k0, k1 = key
    keys = (k0, k1, k0 ^ k1 ^ _PARITY)
    a, b = counters + k0, purpose + k1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


@functools.partial(jax.jit, static_argnums=(1, 2))
def fractions(seed: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Return uniform numbers strictly between 0 and 1, as float32 unless `dtype` is float64."""
    high, low = _threefry(_key(seed), _counters(shape), _NUMBERS)
    if dtype == jnp.float64:
        drawn = (high.astype(dtype) * 2.0**20 + (low >> 12).astype(dtype) + 0.5) * 2.0**-52
    else:
        drawn = ((high >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return lax.optimization_barrier(drawn)


@functools.partial(jax.jit, static_argnums=(1, 2))
def survivors(seed: Array, shape: Shape, p: float) -> Array:
    """Return a dropout mask, in which each element is false with a probability `p` below 1."""
    drawn, _ = _threefry(_key(seed), _counters(shape), _NUMBERS)
    return lax.optimization_barrier(drawn >= jnp.uint32(int(p * 2**32)))


def _jax_bits(k0: Array, k1: Array, positions: Array) -> Array:
    first, second = _threefry((k0, k1), jnp.zeros_like(positions), positions)
    return lax.optimization_barrier(first ^ second)


jax_bits_p = primitives.define("threefry_bits", _jax_bits, lambda k0, k1, positions: positions)
"""Computes only some elements of `jax.random.bits`, so that the partitioner can split a draw. Its
operands are the two words of the key, and the elements' flat positions."""
