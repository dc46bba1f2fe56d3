"""Ops that depend on the order of a tensor's elements: positions, ranks and counts."""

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
from xljax.ir.op import Op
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

    def validate(self, op: Op) -> None:
        if op.operand(0).dtype.is_complex:
            raise ProgramError("Complex numbers have no order.")


class Argmax(Position):
    def apply(self, x: Array) -> Array:
        return jnp.argmax(as_number(x), self.axes(x.ndim)[0], keepdims=self.keepdims)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the index of the maximum along an axis.

    Of tied maxima it picks the first. A NaN counts as the maximum.

    Args:
        t: The tensor to search.
        dim: The axis to search along. Unlike NumPy's default, 0 does not flatten `t`.
        keepdim: Whether that axis stays in the result, with size 1.

    Returns:
        An int32 tensor.

    Raises:
        ProgramError: If `dim` is out of range.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.argmax(xljax.variable([[1, 9, 9], [7, 2, 3]]), dim=1)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [1, 0]
    """
    return Argmax.over(t, index(dim), keepdim)


class Argmin(Position):
    def apply(self, x: Array) -> Array:
        return jnp.argmin(as_number(x), self.axes(x.ndim)[0], keepdims=self.keepdims)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the index of the minimum along an axis.

    Of tied minima it picks the first. A NaN counts as the minimum.

    Args:
        t: The tensor to search.
        dim: The axis to search along. Unlike NumPy's default, 0 does not flatten `t`.
        keepdim: Whether that axis stays in the result, with size 1.

    Returns:
        An int32 tensor.

    Raises:
        ProgramError: If `dim` is out of range.
    """
    return Argmin.over(t, index(dim), keepdim)


@dataclass(frozen=True)
class Median(Reduction):
    """Outputs the medians, and the row-major index of each within the reduced axes."""

    input_shape: Shape
    """The gradient needs this shape, but saves only the indices."""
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
    """Return the median over some axes. Of two middle values it is the lower, as in PyTorch.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The medians, in the dtype of `t`. The median of values that include a NaN is NaN.

    Raises:
        ProgramError: If an axis is out of range.
    """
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
    """The gradient needs this shape, but saves only the indices."""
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
    """Return the `k` largest or smallest values along an axis, and their indices.

    The most extreme value comes first, and of equal values the one with the lowest index. NaN ranks
    as infinity.

    Args:
        t: The tensor to search.
        k: The number of values to take.
        axis: The axis to search along.
        largest: Whether to take the largest values or the smallest.
        sorted: A hint with no effect on results: the values are always sorted.
        available_memory_proportion: A hint with no effect on results.

    Returns:
        The values and their int32 indices. Both have the shape of `t`, with size `k` on `axis`.

    Raises:
        ProgramError: If `axis` is out of range, or `k` is negative or larger than that axis.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     t = xljax.variable([3, 8, 1, 5])
        ...     values, indices = ops.topk(t, 2, axis=0, largest=True, sorted=True)
        >>> with xljax.Session(main.ir, watch=[values, indices]) as session:
        ...     _ = session.run()
        >>> session.watched[values].tolist(), session.watched[indices].tolist()
        ([8, 5], [1, 3])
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
    """Count the elements of a tensor that fall into each bin.

    Bin `i` holds `levels[i - 1] <= x < levels[i]`. The first and the last bin are open-ended, and
    a NaN counts towards the last.

    Args:
        t: A bfloat16, float16 or float32 tensor of any shape.
        levels: The boundaries between the bins. They are rounded to the dtype of `t`.
        absolute_of_input: Whether to count the absolute values of the elements.

    Returns:
        A uint32 vector of `len(levels) + 1` counts.

    Raises:
        ValueError: If the levels are not strictly increasing.
        ProgramError: If `t` has another dtype.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     counts = ops.histogram(xljax.variable([-3.0, 0.0, 0.5, 7.0]), [0, 1], False)
        >>> with xljax.Session(main.ir, watch=[counts]) as session:
        ...     _ = session.run()
        >>> session.watched[counts].tolist()
        [1, 2, 1]
    """
    return Histogram(tuple(map(float, levels)), bool(absolute_of_input))(t)
