"""Reductions over axes, and running sums. `axis` is an int, several, or None for all."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import index
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from xljax.ir import dtypes
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_integers, as_operand
from xljax.ops.bases import resolve_axis
from xljax.ops.elementary import abs_grad
from xljax.ops.precision import as_float, as_number, is_inexact, widened

__all__ = [
    "cumsum",
    "l1",
    "l2",
    "lamb_square",
    "logsum",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "sum",
    "sumsquare",
]

Axes: TypeAlias = int | Iterable[int] | None


@dataclass(frozen=True)
class Reduction(Operator):
    """An operator that reduces some axes, by default all."""

    axis: tuple[int, ...] | None
    keepdims: bool

    @classmethod
    def over(cls, t: Tensor, axis: Axes, keepdims: bool, *attributes: Any) -> Tensor:
        """Convert a user's arguments, add the op and return its first output."""
        return cls(None if axis is None else as_integers(axis), bool(keepdims), *attributes)(t)

    def axes(self, rank: int) -> tuple[int, ...]:
        """Return the reduced axes, counted from the front and in order."""
        given = range(rank) if self.axis is None else self.axis
        return tuple(sorted({resolve_axis(axis, rank) for axis in given}))

    def infer(self, t: TensorSpec) -> Any:
        axes = self.axes(t.rank)
        kept = [1 if axis in axes else size for axis, size in enumerate(t.shape)]
        shape = [size for axis, size in enumerate(kept) if self.keepdims or axis not in axes]
        return TensorSpec(shape, t.dtype)

    def reduce(self, function: Any, x: Array, **options: Any) -> Array:
        """Reduce `x` over the operator's axes with a function such as `jnp.sum`."""
        return function(x, self.axes(x.ndim), keepdims=self.keepdims, **options)

    def total(self, x: Array) -> Array:
        """Return the sum over the reduced axes, without widening integers."""
        return self.reduce(jnp.sum, widened(x), promote_integers=False)

    def spread(self, y: Array, x: Array) -> Array:
        """Return a result, or its gradient, in a shape that broadcasts against the input."""
        return as_number(y if self.keepdims else jnp.expand_dims(y, self.axes(x.ndim)))


class Sum(Reduction):
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        return self.total(x)


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum over some axes, by default all.

    The result has the dtype of `t`, so integers can wrap. 16-bit floats are added up in float32.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     t = xljax.variable([[1, 2], [3, 4]])
        ...     total, rows = ops.sum(t), ops.sum(t, axis=-1, keepdims=True)
        >>> with xljax.Session(main.ir, watch=[total, rows]) as session:
        ...     _ = session.run()
        >>> session.watched[total].tolist(), session.watched[rows].tolist()
        (10, [[3], [7]])
    """
    return Sum.over(t, axis, keepdims)


class Mean(Reduction):
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        total = self.total(x)
        count = math.prod(x.shape[axis] for axis in self.axes(x.ndim))
        if not is_inexact(total) and count > jnp.iinfo(total.dtype).max:
            total = as_number(total)
        return lax.div(total, jnp.asarray(count, total.dtype))


def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the mean over some axes, by default all.

    The result has the dtype of `t`, so the mean of integers is truncated towards zero. Their sum
    has that dtype too and can wrap, so cast narrow integers, such as uint8 pixels, first.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.mean(xljax.variable([[1.0, 2.0], [3.0, 5.0]]), axis=0)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [2.0, 3.5]
    """
    return Mean.over(t, axis, keepdims)


class Prod(Reduction):
    def apply(self, x: Array) -> Array:
        return self.reduce(jnp.prod, as_number(x), promote_integers=False)


def prod(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the product over some axes, by default all, in the dtype of `t`.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return Prod.over(t, axis, keepdims)


class Extreme(Reduction):
    """A reduction whose result is one of the elements. All that equal it get the full gradient."""

    saves = Saves.INPUTS | Saves.RESULT

    def pick(self, function: Any, x: Array) -> Array:
        """Reduce with `jnp.max` or `jnp.min`, and pass on NaNs, which XLA skips in large inputs."""
        y = self.reduce(function, as_number(x))
        return jnp.where(self.reduce(jnp.any, jnp.isnan(x)), jnp.nan, y) if is_inexact(x) else y

    def grad(self, dy: Array, x: Array, y: Array) -> Array:
        return jnp.where(as_number(x) == self.spread(y, x), self.spread(dy, x), 0)


class Max(Extreme):
    def apply(self, x: Array) -> Array:
        return self.pick(jnp.max, x)


def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the maximum over some axes, by default all.

    A NaN is passed on, and tied maxima each get the full gradient. For the larger of two tensors,
    use `maximum`.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return Max.over(t, axis, keepdims)


class Min(Extreme):
    def apply(self, x: Array) -> Array:
        return self.pick(jnp.min, x)


def min(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the minimum over some axes, by default all.

    A NaN is passed on, and tied minima each get the full gradient. For the smaller of two tensors,
    use `minimum`.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return Min.over(t, axis, keepdims)


class L1(Reduction):
    def apply(self, x: Array) -> Array:
        return self.total(jnp.abs(x))

    def grad(self, dy: Array, x: Array) -> Array:
        return abs_grad(self.spread(dy, x), as_number(x))


def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of absolute values over some axes, by default all, in the dtype of `t`.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return L1.over(t, axis, keepdims)


def _squared_magnitude(x: Array) -> Array:
    x = as_float(x)
    return jnp.square(jnp.abs(x) if jnp.iscomplexobj(x) else x)


class L2(Reduction):
    saves = Saves.INPUTS | Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.sqrt(self.total(_squared_magnitude(x)))

    def grad(self, dy: Array, x: Array, y: Array) -> Array:
        norm, dy = jnp.real(self.spread(y, x)), jnp.real(self.spread(dy, x))
        return jnp.where(norm == 0, 0, dy * jnp.conj(as_float(x)) / norm)


def l2(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the Euclidean norm over some axes, by default all, in the dtype of `t`.

    Where the norm is 0, the gradient is 0.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return L2.over(t, axis, keepdims)


class Sumsquare(Reduction):
    def apply(self, x: Array) -> Array:
        return self.total(jnp.square(as_number(x)))

    def grad(self, dy: Array, x: Array) -> Array:
        return 2 * self.spread(dy, x) * as_number(x)


def sumsquare(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of squares over some axes, by default all, in the dtype of `t`.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return Sumsquare.over(t, axis, keepdims)


class Logsum(Reduction):
    def apply(self, x: Array) -> Array:
        return jnp.log(self.total(as_float(x)))


def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `log(sum(t))` over some axes, by default all, in the dtype of `t`.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return Logsum.over(t, axis, keepdims)


class Logsumexp(Reduction):
    def apply(self, x: Array) -> Array:
        return self.reduce(jax.nn.logsumexp, as_float(x))


def logsumexp(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(t)))` over some axes, by default all, in the dtype of `t`.

    The maximum is subtracted first, so that large elements do not overflow.

    Args:
        t: The tensor to reduce.
        axis: An axis or several, where negative ones count from the end. None stands for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Raises:
        ProgramError: If an axis is out of range.
    """
    return Logsumexp.over(t, axis, keepdims)


class LambSquare(Operator):
    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec((), dtypes.float32)

    def apply(self, x: Array) -> Array:
        return jnp.sum(_squared_magnitude(x))


def lamb_square(t: Tensor) -> Tensor:
    """Return the sum of the squared magnitudes of all elements of `t`, as a float32 scalar.

    This is the squared norm that `var_updates.adam_var_update` takes. For a shard, it covers only
    this replica's elements.
    """
    return LambSquare()(t)


@dataclass(frozen=True)
class Cumsum(Operator):
    dim: int
    operands = ("t", "dim")  # as in PopXL, since programs may count a graph's constants
    differentiable = (0,)
    saves = Saves.NOTHING

    def infer(self, t: TensorSpec, dim: TensorSpec) -> TensorSpec:
        resolve_axis(self.dim, t.rank)
        return t

    def apply(self, x: Array, dim: Array) -> Array:
        return lax.cumsum(as_number(x), self.dim % x.ndim)

    def grad(self, dy: Array) -> Array:
        return lax.cumsum(as_number(dy), self.dim % dy.ndim, reverse=True)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """Return the running sums along an axis, each of which includes its own element.

    Args:
        t: The tensor to sum. The result has its shape and dtype.
        dim: The axis to sum along. Unlike NumPy's default, 0 does not flatten `t`.

    Raises:
        ProgramError: If `dim` is out of range.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.cumsum(xljax.variable([1, 2, 3]))
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [1, 3, 6]
    """
    operator = Cumsum(index(dim))
    with as_operand(operator.dim, dtypes.int64, "dim") as axis:
        return operator(t, axis)
