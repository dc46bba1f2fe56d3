"""Reading at indices that are known only at run time. Indices never wrap."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import DataTensor
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.bases import resized, resolve_axis
from xljax.ops.indices import check_groups, check_indices, take, unwrapped
from xljax.ops.precision import widened

__all__ = ["gather", "groupedgather", "onehot", "tied_gather"]


@dataclass(frozen=True)
class Gather(Operator):
    axis: int
    group_size: int = 1
    available_memory_proportion: float | None = None
    zero_OOR: bool = False
    operands = ("t", "indices")
    differentiable = (0,)
    saves = Saves.CONTROLS

    def infer(self, t: TensorSpec, indices: TensorSpec) -> TensorSpec:
        axis, is_grouped = resolve_axis(self.axis, t.rank), self.group_size > 1
        if is_grouped and axis == 0:
            raise ProgramError("Axis 0 holds the groups, so it cannot be gathered along.")
        return TensorSpec(resized(t.shape, axis, *indices.shape[is_grouped:]), t.dtype)

    def validate(self, op: Op) -> None:
        check_indices(op.operand(1))
        check_groups(self.group_size, op.operands)

    def apply(self, x: Array, indices: Array) -> Array:
        axis = self.axis % x.ndim
        if self.group_size > 1:
            return jax.vmap(functools.partial(take, axis=axis - 1))(x, indices)
        return take(x, indices, axis)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Take slices of a tensor along an axis, as `np.take` does. This is an embedding lookup.

    Args:
        t: The tensor to read from. The gradients of slices that are taken repeatedly add up.
        indices: An integer tensor of any shape. A negative or too large index gives zeros.
        axis: The axis of `t` to index. A negative axis counts from the end.
        available_memory_proportion: A hint with no effect on results.
        zero_OOR: A hint with no effect on results. An IPU needs it to give zeros for an index that
            is out of range.

    Returns:
        A tensor with the dtype and shape of `t`, but with the axes of `indices` in place of `axis`.

    Raises:
        ProgramError: If `axis` is out of range or, at compile time, the indices are not integers.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     table = xljax.constant([[1, 2], [3, 4], [5, 6]])
        ...     rows = ops.gather(table, xljax.constant([2, 0, -1]))
        >>> with xljax.Session(ir, watch=[rows]) as session:
        ...     _ = session.run()
        >>> session.watched[rows].tolist()
        [[5, 6], [1, 2], [0, 0]]
    """
    return Gather(axis, 1, available_memory_proportion, zero_OOR)(t, indices)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Take slices along an axis as `gather` does, separately for each group.

    With a `group_size` above 1, axis 0 of both operands holds the groups, and group `g` of the
    result is `gather(t[g], indices[g])` along the same axis. With 1, this is a plain `gather`.

    Args:
        t: The tensor to read from.
        indices: An integer tensor. A negative or too large index gives zeros.
        axis: The axis to index, counted in the whole of `t`. With groups, it cannot be 0.
        group_size: The number of groups.
        available_memory_proportion: A hint with no effect on results.
        zero_OOR: A hint with no effect on results.

    Returns:
        A tensor with the dtype and shape of `t`, but with the axes of one group's indices in place
        of `axis`.

    Raises:
        ProgramError: If `axis` is out of range or holds the groups. At compile time, if the indices
            are not integers, or `group_size` is neither 1 nor the size of axis 0 of both operands.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     tables, indices = xljax.constant([[1, 2, 3], [4, 5, 6]]), xljax.constant([[2], [0]])
        ...     y = ops.groupedgather(tables, indices, axis=1, group_size=2)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[3], [4]]
    """
    return Gather(axis, group_size, available_memory_proportion, zero_OOR)(t, indices)


class TiedGather(Gather):
    """On an IPU, a gather whose table is laid out for a matmul that shares it."""


def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Take slices from a table that is also the weight of a matmul, as in a tied embedding.

    On an IPU, this changes the layout of the table. Here, the result and errors are those of
    `gather`.

    Args:
        t: The table.
        indices: An integer tensor of any shape. A negative or too large index gives zeros.
        axis: The axis of `t` to index.
        available_memory_proportion: A hint with no effect on results.
        zero_OOR: A hint with no effect on results.
    """
    return TiedGather(axis, 1, available_memory_proportion, zero_OOR)(t, indices)


@dataclass(frozen=True)
class Onehot(Operator):
    num_classes: int
    axis: int
    operands = ("t", "values")
    differentiable = (1,)
    saves = Saves.CONTROLS

    def infer(self, t: TensorSpec, values: TensorSpec) -> TensorSpec:
        if self.num_classes < 0:
            raise ProgramError(f"`num_classes` cannot be negative, but is {self.num_classes}.")
        axis = resolve_axis(self.axis, t.rank + 1)
        return TensorSpec((*t.shape[:axis], self.num_classes, *t.shape[axis:]), values.dtype)

    def validate(self, op: Op) -> None:
        check_indices(op.operand(0))
        if op.operand(1).nelms != 2:
            raise ProgramError("`values` must have two elements, [off, on].")

    def apply(self, indices: Array, values: Array) -> Array:
        off, on = widened(values).ravel()
        is_hot = jax.nn.one_hot(unwrapped(indices), self.num_classes, dtype=bool, axis=self.axis)
        return jnp.where(is_hot, on, off)


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """Encode class indices as one-hot vectors along a new axis.

    Args:
        t: The integer indices. A negative or too large index marks no class.
        num_classes: The length of the new axis, as a constant or variable with one element. Its
            value is read now, so later changes to a variable have no effect.
        values: A tensor `[off, on]`. The result holds `on` at each index, and `off` elsewhere.
        axis: The position of the new axis in the result. Use -1 to put it last.

    Returns:
        A tensor with the dtype of `values`, and the shape of `t` with the new axis inserted.

    Raises:
        ProgramError: If `num_classes` is negative or not such a tensor, or `axis` is out of range.
            At compile time, if `t` does not hold integers or `values` does not have two elements.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     labels, off_on = xljax.constant([2, 0]), xljax.constant([0.0, 1.0])
        ...     y = ops.onehot(labels, xljax.constant(3), off_on, axis=-1)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    require(t=t, num_classes=num_classes, values=values)
    if not isinstance(num_classes, DataTensor) or num_classes.host_data.size != 1:
        raise ProgramError(
            f"`num_classes` {num_classes.describe()} sets the shape of `onehot` "
            f"({get_current_context().source()}), so it must be a constant or a variable with one "
            "element."
        )
    return Onehot(int(num_classes.host_data.item()), axis)(t, values)
