"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import as_tuple, resolve_axis, widened

__all__ = ["mean", "sum"]

Axes: TypeAlias = int | Iterable[int] | None


@dataclass(frozen=True)
class Reduction(Operator):
    """An operator that reduces some axes, by default all."""

    axis: tuple[int, ...] | None
    keepdims: bool

    @classmethod
    def over(cls, t: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        """Add the op, with the arguments as users give them."""
        return cls(None if axis is None else as_tuple(axis), bool(keepdims))(t)

    def axes(self, rank: int) -> tuple[int, ...]:
        """Return the reduced axes, counted from the front and in order."""
        given = range(rank) if self.axis is None else self.axis
        return tuple(sorted({resolve_axis(axis, rank) for axis in given}))

    def infer(self, t: TensorSpec) -> TensorSpec:
        axes = self.axes(t.rank)
        kept = [1 if axis in axes else size for axis, size in enumerate(t.shape)]
        shape = [size for axis, size in enumerate(kept) if self.keepdims or axis not in axes]
        return TensorSpec(shape, t.dtype)

    def total(self, x: Array) -> Array:
        """Return the sum over the reduced axes, without widening integers."""
        return jnp.sum(
            widened(x), self.axes(x.ndim), keepdims=self.keepdims, promote_integers=False
        )


class Sum(Reduction):
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        return self.total(x)


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum over some axes, by default all."""
    return Sum.over(t, axis, keepdims)


class Mean(Reduction):
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        total = self.total(x)
        count = math.prod(x.shape[axis] for axis in self.axes(x.ndim))
        return lax.div(total, jnp.asarray(count, total.dtype))


def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the mean over some axes, by default all. Integers truncate."""
    return Mean.over(t, axis, keepdims)
