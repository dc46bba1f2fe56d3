"""Ops that go by the order of a tensor's elements: positions, ranks and counts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import index

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.operator import Operator, SavesOnly
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.bases import resized, resolve_axis
from xljax.ops.precision import as_number, is_inexact, scalar_like
from xljax.ops.reductions import Axes, Reduction

__all__ = ["argmax", "argmin", "histogram", "median", "topk"]


class Position(Reduction):
    """A reduction of one axis to an index into it."""

    differentiable = ()

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(super().infer(t).shape, dtypes.int32)


class Argmax(Position):
    def apply(self, x: Array) -> Array:
        return jnp.argmax(as_number(x), self.axes(x.ndim)[0], keepdims=self.keepdims)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the int32 index of the first maximum along an axis."""
    return Argmax.over(t, index(dim), keepdim)


class Argmin(Position):
    def apply(self, x: Array) -> Array:
        return jnp.argmin(as_number(x), self.axes(x.ndim)[0], keepdims=self.keepdims)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the int32 index of the first minimum along an axis."""
    return Argmin.over(t, index(dim), keepdim)


@dataclass(frozen=True)
class Median(Reduction):
    """Its second output is the chosen element's row-major index within the reduced axes."""

    input_shape: Shape
    """For the gradient, which saves only the indices."""
    saves = SavesOnly(inputs=(), outputs=(1,))

    def infer(self, t: TensorSpec) -> list[TensorSpec]:
        values = super().infer(t)
        return [values, TensorSpec(values.shape, dtypes.int32)]

    def apply(self, x: Array) -> list[Array]:
        axes = self.axes(x.ndim)
        if not (count := math.prod(x.shape[axis] for axis in axes)):
            raise ValueError("There is no median of no elements.")
        last = range(x.ndim - len(axes), x.ndim)
        pooled = jnp.moveaxis(as_number(x), axes, last)
        pooled = pooled.reshape(*pooled.shape[: last.start], count)
        positions = lax.broadcasted_iota(jnp.int32, pooled.shape, last.start)
        ordered = lax.sort_key_val(pooled, positions)
        has_nan = jnp.isnan(ordered[0][..., -1])  # it sorts last
        middle = [jnp.where(has_nan, y[..., -1], y[..., (count - 1) // 2]) for y in ordered]
        return [jnp.expand_dims(y, axes) for y in middle] if self.keepdims else middle

    def grad(self, dy: Array, unused: Array, indices: Array) -> Array:
        axes = self.axes(len(self.input_shape))
        pool = [size if axis in axes else 1 for axis, size in enumerate(self.input_shape)]
        positions = jnp.arange(math.prod(pool)).reshape(pool)
        return jnp.where(
            positions == self.spread(indices, positions), self.spread(dy, positions), 0
        )


def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the median over some axes, by default all. Of two middle values it is the lower."""
    require(t=t)
    return Median.over(t, axis, keepdims, t.shape)


@dataclass(frozen=True)
class Topk(Operator):
    k: int
    axis: int
    largest: bool
    sorted: bool
    available_memory_proportion: float | None
    input_shape: Shape
    """For the gradient, which saves only the indices."""
    saves = SavesOnly(inputs=(), outputs=(1,))

    def infer(self, t: TensorSpec) -> list[TensorSpec]:
        axis = resolve_axis(self.axis, t.rank)
        if not 0 <= self.k <= t.shape[axis]:
            raise ProgramError(f"Cannot take k = {self.k} of {t.shape[axis]} on axis {axis}.")
        shape = resized(t.shape, axis, self.k)
        return [TensorSpec(shape, t.dtype), TensorSpec(shape, dtypes.int32)]

    def apply(self, x: Array) -> list[Array]:
        key = as_number(x)
        if is_inexact(key):
            # XLA ranks by bits, which would tell the signs of NaN and of zero apart.
            key = jnp.where(jnp.isnan(key), jnp.inf, key)
            key = jnp.where(key == 0, 0, key if self.largest else -key)
        elif not self.largest:
            key = ~key
        _, indices = lax.top_k(key, self.k, axis=self.axis % x.ndim)
        return [jnp.take_along_axis(x, indices, self.axis), indices]

    def grad(self, dy: Array, unused: Array, indices: Array) -> Array:
        zeros = jnp.zeros(self.input_shape, dy.dtype)
        return jnp.put_along_axis(zeros, indices, dy, self.axis, inplace=False)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest or smallest values along an axis, and their int32 indices.

    The most extreme comes first, and among equals the lowest index. NaN ranks as infinity.
    `sorted` and `available_memory_proportion` are hints, with no effect on results.
    """
    require(t=t)
    hints = bool(sorted), available_memory_proportion
    values, indices = Topk(index(k), index(axis), bool(largest), *hints, t.shape).emit(t).results
    return values, indices


@dataclass(frozen=True)
class Histogram(Operator):
    levels: tuple[float, ...]
    absolute_of_input: bool
    differentiable = ()

    def infer(self, t: TensorSpec) -> TensorSpec:
        if not all(low < high for low, high in itertools.pairwise(self.levels)):
            raise ValueError(f"The levels must be strictly increasing, but are {self.levels}.")
        if t.dtype not in (dtypes.bfloat16, dtypes.float16, dtypes.float32):
            raise ProgramError(
                f"The input must be bfloat16, float16 or float32, but is {t.dtype.name}."
            )
        return TensorSpec((len(self.levels) + 1,), dtypes.uint32)

    def apply(self, x: Array) -> Array:
        levels = np.array([scalar_like(x, level) for level in self.levels], np.float32)
        values = as_number(jnp.abs(x) if self.absolute_of_input else x).ravel()
        return jnp.bincount(jnp.searchsorted(levels, values, "right"), length=len(levels) + 1)


def histogram(t: Tensor, levels: Iterable[float], absolute_of_input: bool) -> Tensor:
    """Count the elements, or their absolute values, in the `len(levels) + 1` bins around levels.

    Bin `i` holds `levels[i - 1] <= x < levels[i]`, with the levels rounded to the dtype of `t`.
    The first and the last bin are open-ended. The counts are uint32.
    """
    return Histogram(tuple(map(float, levels)), bool(absolute_of_input))(t)
