"""Elementwise maxima, minima and clipping."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from xljax.ir.operator import Saves, SavesRule
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require, warn_unless_fit
from xljax.ops.bases import Elementwise, Unary, broadcast, check_same_dtype
from xljax.ops.precision import scalar_like

__all__ = ["clamp", "clip", "maximum", "minimum"]


def larger(a: Array, b: ArrayLike) -> Array:
    """Return the maximum. `jnp.maximum` loses a NaN when XLA fuses it into a large reduction."""
    return jnp.where((a > b) | jnp.isnan(a), a, b)


def smaller(a: Array, b: ArrayLike) -> Array:
    """Return the minimum, or NaN where either operand is NaN."""
    return jnp.where((a < b) | jnp.isnan(a), a, b)


@dataclass(frozen=True)
class Extremum(Elementwise):
    """An operator that picks, at each position, from `count` inputs."""

    count: int
    operands = ("ts",)

    @property
    def saves(self) -> SavesRule:
        return (Saves.OPERAND | Saves.RESULT,) * self.count

    def infer(self, *ts: TensorSpec) -> TensorSpec:
        if not ts:
            raise ValueError("At least one tensor is needed.")
        check_same_dtype(*ts)
        return broadcast(*ts)

    def grad(self, dy: Array, x: Array, y: Array, *, wrt: int) -> Array:
        return jnp.where(x == y, dy, 0)


class Maximum(Extremum):
    def apply(self, *xs: Array) -> Array:
        return functools.reduce(larger, xs)


def maximum(*ts: Tensor) -> Tensor:
    """Return the largest of the tensors, element by element. Ties each get the full gradient."""
    return Maximum(len(ts))(*ts)


class Minimum(Extremum):
    def apply(self, *xs: Array) -> Array:
        return functools.reduce(smaller, xs)


def minimum(*ts: Tensor) -> Tensor:
    """Return the smallest of the tensors, element by element. Ties each get the full gradient."""
    return Minimum(len(ts))(*ts)


@dataclass(frozen=True)
class Clip(Unary):
    min: float
    max: float
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        if x.dtype == bool:
            return (x | (self.min > 0)) & (self.max > 0)
        return smaller(larger(x, scalar_like(x, self.min)), scalar_like(x, self.max))

    def grad(self, dy: Array, y: Array) -> Array:
        return jnp.where((y == scalar_like(y, self.min)) | (y == scalar_like(y, self.max)), 0, dy)


def clip(t: Tensor, min: float = float("-inf"), max: float = float("inf")) -> Tensor:
    """Limit `t` to two numbers, taken in its dtype. The gradient is 0 on and beyond them."""
    require(t=t)
    low, high = float(min), float(max)
    # Truncation moves a bound towards zero, which lets values past only if it moves outwards.
    warn_unless_fit(t.dtype, min=low if low > 0 else 0, max=high if high < 0 else 0)
    return Clip(low, high)(t)


clamp = clip
"""Another name for `clip`."""
