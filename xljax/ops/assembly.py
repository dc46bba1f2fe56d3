"""Joining, splitting and padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.operator import Operator, Saves, View
from xljax.ir.spec import Shape, TensorSpec, as_shape
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_integers, check_choice, is_several, require, warn_unless_fit
from xljax.ops.bases import resized, resolve_axis
from xljax.ops.precision import scalar_like, widened

__all__ = ["concat", "concat_", "pad", "split", "stack"]

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


@dataclass(frozen=True)
class Concat(View):
    axis: int
    operands = ("ts",)

    def infer(self, *ts: TensorSpec) -> TensorSpec:
        if not ts:
            raise ValueError("There is nothing to concatenate.")
        if len({t.dtype for t in ts}) > 1:
            raise TypeError("All tensors to concatenate must have the same dtype.")
        axis = resolve_axis(self.axis, ts[0].rank)
        if len({(t.rank, resized(t.shape, axis)) for t in ts}) > 1:
            raise ProgramError(f"The shapes must agree on all axes but {axis}.")
        return TensorSpec(resized(ts[0].shape, axis, sum(t.shape[axis] for t in ts)), ts[0].dtype)

    def select(self, *xs: Any) -> Any:
        return xs[0].__array_namespace__().concat(xs, axis=self.axis)

    def write_back(self, new: Array, *xs: Array) -> list[Array]:
        return jnp.split(new, np.cumsum([x.shape[self.axis] for x in xs])[:-1], self.axis)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an existing axis, as `np.concatenate` does.

    Args:
        ts: One or more tensors of one dtype, whose shapes agree on every axis but `axis`.
        axis: The axis to join along. A negative axis counts from the end.

    Returns:
        A new tensor, whose size on `axis` is the sum of those of `ts`.

    Raises:
        ValueError: If `ts` is empty.
        TypeError: If the dtypes differ.
        ProgramError: If the shapes do not agree, or `axis` is out of range.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     left, right = xljax.constant([[1], [2]]), xljax.constant([[3, 4], [5, 6]])
        ...     y = ops.concat([left, right], axis=1)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[1, 3, 4], [2, 5, 6]]
    """
    return Concat(axis)(*ts)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors as `concat` does, but return a view: writing to it writes to those in `ts`."""
    return Concat(axis, in_place=True)(*ts)


@dataclass(frozen=True)
class Stack(Operator):
    axis: int
    operands = ("ts",)
    saves = Saves.NOTHING

    def infer(self, *ts: TensorSpec) -> TensorSpec:
        if not ts:
            raise ValueError("There is nothing to stack.")
        if len({t.dtype for t in ts}) > 1:
            raise TypeError("All tensors to stack must have the same dtype.")
        if len({t.shape for t in ts}) > 1:
            raise ProgramError("All tensors to stack must have the same shape.")
        shape = list(ts[0].shape)
        shape.insert(resolve_axis(self.axis, len(shape) + 1), len(ts))
        return TensorSpec(shape, ts[0].dtype)

    def apply(self, *xs: Array) -> Array:
        return jnp.stack(xs, self.axis)

    def grad(self, dy: Array) -> Sequence[Array]:
        return jnp.unstack(dy, axis=self.axis)


def stack(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along a new axis, as `np.stack` does.

    Args:
        ts: One or more tensors of one shape and dtype.
        axis: The position of the new axis in the result. A negative axis counts from the end.

    Returns:
        A new tensor, whose size on `axis` is the number of tensors.

    Raises:
        ValueError: If `ts` is empty.
        TypeError: If the dtypes differ.
        ProgramError: If the shapes differ, or `axis` is out of range.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     y = ops.stack([xljax.constant([1, 2]), xljax.constant([3, 4])], axis=1)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[1, 3], [2, 4]]
    """
    return Stack(axis)(*ts)


@dataclass(frozen=True)
class Split(Operator):
    splits: int | Shape
    axis: int
    saves = Saves.NOTHING

    def sizes(self, length: int) -> Shape:
        """Return the parts' sizes on an axis of this length."""
        if isinstance(self.splits, int):
            if self.splits < 1 or length % self.splits:
                raise ValueError(f"An axis of {length} has no {self.splits} equal parts.")
            return (length // self.splits,) * self.splits
        if min(self.splits, default=-1) < 0 or sum(self.splits) != length:
            raise ProgramError(
                f"Parts of the sizes {self.splits} do not sum to an axis of {length}."
            )
        return self.splits

    def infer(self, t: TensorSpec) -> list[TensorSpec]:
        axis = resolve_axis(self.axis, t.rank)
        return [TensorSpec(resized(t.shape, axis, n), t.dtype) for n in self.sizes(t.shape[axis])]

    def apply(self, x: Array) -> Sequence[Array]:
        return lax.split(x, self.sizes(x.shape[self.axis]), self.axis % x.ndim)

    def grad(self, *dys: Array) -> Array:
        return jnp.concatenate(dys, self.axis)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_split_{index}"


def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Cut a tensor into parts along an axis.

    Args:
        t: The tensor to cut.
        splits: The number of equal parts, or a list of the parts' sizes. Unlike in `np.split`, a
            list does not hold offsets.
        axis: The axis to cut along. A negative axis counts from the end.

    Returns:
        A list of the parts, in order. They are copies.

    Raises:
        ValueError: If the number of parts is not positive or does not divide the axis.
        ProgramError: If the sizes are negative or do not sum to the length of the axis, or `axis`
            is out of range.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     x = xljax.constant(np.zeros((2, 6)))
        ...     print([part.shape for part in ops.split(x, 3, axis=1)])
        ...     print([part.shape for part in ops.split(x, [1, 5], axis=1)])
        [(2, 2), (2, 2), (2, 2)]
        [(2, 1), (2, 5)]
    """
    sizes = as_integers(splits)
    operator = Split(sizes if is_several(splits) else sizes[0], axis)
    return list(operator.emit(t).results)


@dataclass(frozen=True)
class Pad(Operator):
    pad_width: tuple[Shape, ...]
    mode: PadMode
    value: float
    saves = Saves.NOTHING

    def widths(self, rank: int) -> tuple[Shape, ...]:
        """Return `(before, after)` for each axis."""
        return self.pad_width * rank if len(self.pad_width) == 1 else self.pad_width

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_choice("mode", self.mode, PadMode)
        if self.value and self.mode != "constant":
            raise ValueError(f"The mode {self.mode!r} takes no `value`.")
        widths = self.widths(t.rank)
        if len(widths) != t.rank or any(len(pair) != 2 or min(pair) < 0 for pair in widths):
            raise ValueError(
                f"`pad_width` needs two sizes of at least 0 for each axis, but is {self.pad_width}."
            )
        return TensorSpec([size + sum(pair) for size, pair in zip(t.shape, widths)], t.dtype)

    def apply(self, x: Array) -> Array:
        if self.mode == "constant" or not x.ndim:
            config = [(before, after, 0) for before, after in self.widths(x.ndim)]
            return lax.pad(x, scalar_like(x, self.value), config)
        # Widen, so that the gradients of an element's copies are summed in float32.
        return jnp.pad(widened(x), self.widths(x.ndim), self.mode)


def pad(t: Tensor, pad_width: Any, mode: PadMode = "constant", value: float = 0) -> Tensor:
    """Add borders to a tensor, as `np.pad` does.

    Args:
        t: The tensor to pad.
        pad_width: A pair `(before, after)` for each axis. One pair or one int applies to all axes.
        mode: What the borders hold: `value` (`"constant"`), the nearest element (`"edge"`), a
            mirror image of `t` (`"reflect"`) or its opposite end (`"wrap"`).
        value: The number for `"constant"`, which is converted to the dtype of `t`.

    Returns:
        A new tensor with the dtype of `t`, each axis of which is longer by `before + after`.

    Raises:
        ValueError: If a width is negative, the number of pairs is wrong, `mode` is unknown, or a
            `value` other than 0 is given with a mode that does not use it.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     x = xljax.constant([1, 2, 3])
        ...     zeros, mirrored = ops.pad(x, (1, 2)), ops.pad(x, (1, 2), "reflect")
        >>> with xljax.Session(ir, watch=[zeros, mirrored]) as session:
        ...     _ = session.run()
        >>> session.watched[zeros].tolist()
        [0, 1, 2, 3, 0, 0]
        >>> session.watched[mirrored].tolist()
        [2, 1, 2, 3, 2, 1]
    """
    require(t=t)
    warn_unless_fit(t.dtype, value=float(value))
    widths = np.atleast_2d(pad_width)
    pairs = widths.repeat(2, axis=1) if widths.shape[1] == 1 else widths
    return Pad(tuple(map(as_shape, pairs.tolist())), mode, float(value))(t)
