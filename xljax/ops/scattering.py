"""Writing at indices that are known only at run time. Those out of range are dropped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves, SavesRule
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import check_choice, require
from xljax.ops.bases import resized, resolve_axis
from xljax.ops.indices import check_groups, check_indices, unwrapped
from xljax.ops.precision import widened

__all__ = ["grouped_scatter_reduce", "scatter", "scatter_reduce"]

ScatterReduction: TypeAlias = Literal["sum", "min", "max", "none"]


@dataclass(frozen=True)
class IndexedWrite(Operator):
    """An operator that writes data into its output, at indexed positions along `axis`."""

    axis: int
    data_shape: Shape
    """The gradient needs this shape, but does not always save the data."""
    available_memory_proportion: float | None

    def moves_slices(self, indices: Shape) -> bool:
        """Return whether each index stands for a whole slice, and not for one element."""
        return False

    def block(self, indices: Shape) -> Shape:
        """Return the shape of the leading block of the data that the indices cover."""
        return self.data_shape if self.moves_slices(indices) else indices

    def sent(self, data: Array, indices: Array) -> Array:
        """Return the leading block of the data that the indices cover. The rest is not written."""
        return data[tuple(map(slice, self.block(indices.shape)))]

    def destinations(self, indices: Array) -> tuple[Any, ...]:
        """Return the index into the output, for `y.at[...]`, at which the data is written."""
        key: list[Any] = [*jnp.indices(indices.shape, jnp.uint32, sparse=True)]
        key[self.axis] = unwrapped(indices)
        return tuple(key)

    def received(self, y: Array, indices: Array) -> Array:
        """Gather `y` at each data element's destination, with zero for those that have none."""
        if not y.size or not indices.size:
            return jnp.zeros(self.data_shape, y.dtype)
        block = y.at[self.destinations(indices)].get(mode="fill", fill_value=0)
        return jnp.pad(block, [(0, n - sent) for n, sent in zip(self.data_shape, block.shape)])

    def overwritten(self, y: Array, indices: Array, values: Array | int) -> Array:
        """Return a copy of `y` with `values` written at the destinations."""
        return y.at[self.destinations(indices)].set(values, mode="drop") if y.size else y

    def check_fit(self, indices: Shape, output: Shape) -> None:
        """Raise unless the indices cover a block of the data, for which the output has room."""
        block = self.block(indices)
        axis = resolve_axis(self.axis, len(output))
        if not _fits(block, self.data_shape):
            raise ProgramError(
                f"The indices must have the rank of {self.data_shape} and fit in it."
            )
        if len(block) != len(output) or not _fits(resized(block, axis), resized(output, axis)):
            raise ProgramError(f"Apart from axis {axis}, {block} must fit in the output, {output}.")


def _fits(part: Shape, whole: Shape) -> bool:
    return len(part) == len(whole) and all(size <= room for size, room in zip(part, whole))


class Scatter(IndexedWrite):
    operands = ("t", "indices", "values")
    takes_widest_float = True
    differentiable = (0, 2)
    saves = Saves.CONTROLS

    def infer(self, t: TensorSpec, indices: TensorSpec, values: TensorSpec) -> TensorSpec:
        return t

    def validate(self, op: Op) -> None:
        t, indices, values = op.operands
        check_indices(indices)
        self.check_fit(indices.shape, t.shape)
        if values.dtype is not t.dtype:
            raise ProgramError("`values` must have the dtype of `t`.")

    def apply(self, x: Array, indices: Array, values: Array) -> Array:
        return self.overwritten(x, indices, self.sent(values, indices))

    def grad(self, dy: Array, indices: Array) -> tuple[Array, Array]:
        return self.overwritten(dy, indices, 0), self.received(dy, indices)


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Return a copy of a tensor with values written at given indices, as `torch.scatter` does.

    For a matrix and axis 0, `out[indices[i, j], j] = values[i, j]`. If several values have one
    destination, any of them may be written, and each gets its gradient.

    Args:
        t: The tensor to copy.
        indices: The integer position along `axis` of each value. It has the rank of `t`, and is no
            larger on the other axes. Values whose index is negative or too large are dropped.
        values: The values, in the dtype of `t`. If it is larger than `indices`, only its leading
            block is used.
        axis: The axis that the indices refer to.
        available_memory_proportion: A hint with no effect on results.

    Returns:
        A new tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: At compile, if `axis` is out of range, or the shapes or dtypes do not fit.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     t = xljax.variable([0, 0, 0, 0])
        ...     y = ops.scatter(t, xljax.constant([3, 1]), xljax.constant([7, 8]))
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [0, 8, 0, 7]
    """
    require(t=t, indices=indices, values=values)
    return Scatter(axis, values.shape, available_memory_proportion)(t, indices, values)


@dataclass(frozen=True)
class ScatterReduce(IndexedWrite):
    reduction: ScatterReduction
    axis_size: int | None
    group_size: int
    enable_index_broadcast: bool
    operands = ("data", "indices", "initial_values")
    optional = ("initial_values",)
    differentiable = (0, 2)

    @property
    def saves(self) -> SavesRule:
        return Saves.INPUTS | Saves.RESULT if self.reduction in ("min", "max") else Saves.CONTROLS

    @property
    def _kept_axes(self) -> list[int]:
        """The axes that indices of whole slices vary along: 0 if there are groups, and `axis`."""
        return [0] * (self.group_size > 1) + [self.axis % len(self.data_shape)]

    def moves_slices(self, indices: Shape) -> bool:
        kept, rank = self._kept_axes, len(self.data_shape)
        vector = tuple(self.data_shape[axis] for axis in kept)
        spread = tuple(size if axis in kept else 1 for axis, size in enumerate(self.data_shape))
        padded = indices + (1,) * (rank - len(indices))
        return self.enable_index_broadcast and (indices == vector or padded == spread)

    def destinations(self, indices: Array) -> tuple[Any, ...]:
        if not self.moves_slices(indices.shape):
            return super().destinations(indices)
        *groups, axis = self._kept_axes
        if groups and axis > 1:  # NumPy's rules would move index arrays that lie apart to the front
            shape = [size if a in (0, axis) else 1 for a, size in enumerate(self.data_shape)]
            return super().destinations(jnp.broadcast_to(indices.reshape(shape), self.data_shape))
        key: list[Any] = [*map(slice, self.data_shape)]
        key[axis] = unwrapped(indices).reshape([self.data_shape[a] for a in self._kept_axes])
        if groups:
            key[0] = lax.broadcasted_iota(jnp.uint32, (self.group_size, 1), 0)
        return tuple(key)

    def infer(
        self, data: TensorSpec, indices: TensorSpec, initial: TensorSpec | None
    ) -> TensorSpec:
        check_choice("reduction", self.reduction, ScatterReduction)
        if initial is None and self.axis_size is None:
            raise ValueError("Give `initial_values` or `axis_size`, to set the size of the output.")
        axis, block = resolve_axis(self.axis, data.rank), self.block(indices.shape)
        if self.enable_index_broadcast and block != data.shape:
            raise ProgramError(
                f"`indices` must have the shape of `data`, or be a vector along its axis {axis}."
            )
        if not _fits(block, data.shape):
            raise ProgramError("`indices` must have the rank of `data`, and be no larger.")
        if initial is not None:
            return initial
        if self.axis_size is None or self.axis_size < 0:
            raise ProgramError(f"`axis_size` cannot be negative, but is {self.axis_size}.")
        return TensorSpec(resized(block, axis, self.axis_size), data.dtype)

    def validate(self, op: Op) -> None:
        check_indices(op.operand(1))
        check_groups(self.group_size, op.operands)
        if self._kept_axes == [0, 0]:
            raise ProgramError("Axis 0 holds the groups, so it cannot be scattered along.")
        self.check_fit(op.operand(1).shape, op.results[0].shape)

    def apply(self, data: Array, indices: Array, initial: Array | None) -> Array:
        data = self.sent(data, indices)
        if initial is not None:
            y = initial
        else:
            y = jnp.zeros(resized(data.shape, self._kept_axes[-1], self.axis_size or 0), data.dtype)
        if not y.size:
            return y
        if self.reduction == "sum":
            y = widened(y)
            return y.at[self.destinations(indices)].add(data.astype(y.dtype), mode="drop")
        data = data.astype(y.dtype)
        if self.reduction == "none":
            return self.overwritten(y, indices, data)
        if initial is None:  # the zeros must not count towards a minimum or maximum
            y = self.overwritten(y, indices, data)
        at = y.at[self.destinations(indices)]
        return (at.min if self.reduction == "min" else at.max)(data, mode="drop")

    def grad(self, dy: Array, *saved: Array) -> tuple[Array, Array]:
        if self.reduction in ("sum", "none"):
            (indices,) = saved
            d_initial = dy if self.reduction == "sum" else self.overwritten(dy, indices, 0)
            return self.received(dy, indices), d_initial
        data, indices, *initial, y = saved
        has_won = data.astype(y.dtype) == self.received(y, indices)
        d_initial = jnp.where(initial[0] == y, dy, 0) if initial else dy
        return jnp.where(has_won, self.received(dy, indices), 0), d_initial


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Combine the elements of `data` that `indices` sends to the same position along an axis.

    Args:
        data: The values to send.
        indices: A position for each element, or a vector with one for each slice along `axis`.
            Values whose position is negative or too large are dropped.
        reduction: `"sum"`, `"min"`, `"max"`, or `"none"` to overwrite. With `"min"` and `"max"`,
            every value that equals the result gets its full gradient.
        initial_values: Values that take part too, and give the result its shape and dtype. Without
            them, a position that receives nothing is 0.
        axis: The axis that the positions lie on.
        axis_size: The result's size on that axis, if there are no `initial_values`.
        enable_index_broadcast: If false, `indices` has the rank of `data` and may be smaller. Then
            only that leading block of `data` is sent.
        available_memory_proportion: A hint with no effect on results.

    Returns:
        A new tensor with the shape and dtype of `initial_values`. Without them, it has the dtype
        and shape of the data that is sent, but the size `axis_size` on `axis`.

    Raises:
        ValueError: If `reduction` is unknown, or neither `initial_values` nor `axis_size` is given.
        ProgramError: If `axis` is out of range or `indices` does not fit `data`. At compile, if the
            indices are not integers or the data does not fit `initial_values`.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     data, bins = xljax.variable([1, 2, 4]), xljax.constant([2, 0, 2])
        ...     y = ops.scatter_reduce(data, bins, "sum", axis_size=3)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [2, 0, 5]
    """
    options = (enable_index_broadcast, available_memory_proportion)
    return grouped_scatter_reduce(
        data, indices, reduction, initial_values, axis, axis_size, 1, *options
    )


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Apply `scatter_reduce` separately to each of several groups, which lie along axis 0.

    Args:
        data: The values to send.
        indices: For each group, a position for each element or for each slice along `axis`.
        reduction: `"sum"`, `"min"`, `"max"`, or `"none"` to overwrite.
        initial_values: Values that take part too, and give the result its shape and dtype.
        axis: The axis that the positions lie on. It is an axis of the whole of `data`, so it cannot
            be 0 if there are several groups.
        axis_size: The result's size on that axis, if there are no `initial_values`.
        group_size: The number of groups, which is the size of axis 0 of each operand. With 1, the
            operands have no axis of groups, and the op is `scatter_reduce`.
        enable_index_broadcast: If false, `indices` has the rank of `data` and may be smaller.
        available_memory_proportion: A hint with no effect on results.

    Returns:
        The groups' results, stacked along axis 0.

    Raises:
        ValueError: As for `scatter_reduce`.
        ProgramError: As for `scatter_reduce`. At compile, also if there are several groups and
            `axis` is 0 or an operand lacks their axis.
    """
    require(data=data)
    operator = ScatterReduce(
        axis,
        data.shape,
        available_memory_proportion,
        reduction,
        axis_size,
        group_size,
        enable_index_broadcast,
    )
    return operator(data, indices, initial_values)
