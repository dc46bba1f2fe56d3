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
    """An operator that takes each element of its output from one of its `count` inputs."""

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
    """Return the largest of the tensors `ts`, element by element. The shapes broadcast.

    A NaN in any operand gives NaN. Operands that tie each get the full gradient. For the largest
    element within one tensor, use `ops.max`.

    Raises:
        ValueError: If no tensor is given.
        ProgramError: If the dtypes differ or the shapes do not broadcast.
    """
    return Maximum(len(ts))(*ts)


class Minimum(Extremum):
    def apply(self, *xs: Array) -> Array:
        return functools.reduce(smaller, xs)


def minimum(*ts: Tensor) -> Tensor:
    """Return the smallest of the tensors `ts`, element by element. The shapes broadcast.

    A NaN in any operand gives NaN. Operands that tie each get the full gradient. For the smallest
    element within one tensor, use `ops.min`.

    Raises:
        ValueError: If no tensor is given.
        ProgramError: If the dtypes differ or the shapes do not broadcast.
    """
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
    """Limit each element of a tensor to the range from `min` to `max`.

    A NaN stays NaN. The gradient is 0 on a bound, as well as beyond it.

    Args:
        t: The tensor to limit.
        min: The lower bound, a number that is converted to the dtype of `t`.
        max: The upper bound, converted in the same way. If it is below `min`, it wins.

    Returns:
        A tensor with the shape and dtype of `t`.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     y = ops.clip(xljax.constant([-3.0, 0.5, 3.0]), min=-1, max=1)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [-1.0, 0.5, 1.0]
    """
    require(t=t)
    low, high = float(min), float(max)
    # A bound that the dtype cannot hold moves towards zero. That lets extra values through only
    # for a positive `min` or a negative `max`, so only those are checked.
    warn_unless_fit(t.dtype, min=low if low > 0 else 0, max=high if high < 0 else 0)
    return Clip(low, high)(t)


clamp = clip
"""Another name for `clip`."""
