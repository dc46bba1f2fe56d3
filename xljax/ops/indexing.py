"""Slices and windows at indices that are known only at run time. Indices never wrap."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.context import get_current_context
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import Shape, TensorSpec, as_shape
from xljax.ir.tensor import Tensor
from xljax.ir.variables import DataTensor
from xljax.ops.bases import as_tuple, require, resized, resolve_axis, widened
from xljax.ops.indices import check_groups, check_indices, take, unwrapped

__all__ = [
    "dynamic_slice",
    "dynamic_update",
    "dynamic_update_",
    "gather",
    "groupedgather",
    "onehot",
    "tied_gather",
]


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
    """Take slices along an axis, as `np.take` does. A negative or too large index gives zeros.

    An IPU promises those zeros only with `zero_OOR`. Here that and `available_memory_proportion`
    are hints with no effect on results.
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
    """Do as `gather`. With a `group_size` above 1, `out[g]` takes `indices[g]` from `t[g]`.

    `axis` is an axis of the whole of `t`, so with groups it cannot be 0.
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
    """Do as `gather`, from a table that is also the weight of a matmul."""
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
            raise ProgramError(f"num_classes cannot be negative, but is {self.num_classes}.")
        axis = resolve_axis(self.axis, t.rank + 1)
        return TensorSpec((*t.shape[:axis], self.num_classes, *t.shape[axis:]), values.dtype)

    def validate(self, op: Op) -> None:
        check_indices(op.operand(0))
        if op.operand(1).nelms != 2:
            raise ProgramError("values must have two elements, [off, on].")

    def apply(self, indices: Array, values: Array) -> Array:
        off, on = widened(values).ravel()
        is_hot = jax.nn.one_hot(unwrapped(indices), self.num_classes, dtype=bool, axis=self.axis)
        return jnp.where(is_hot, on, off)


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """Return `values[1]` at index `t` of a new axis of classes, and `values[0]` elsewhere.

    `num_classes` is a constant, or a variable whose present value is read. `axis` is an axis of
    the result. An index out of range marks no class.
    """
    require(t=t, num_classes=num_classes, values=values)
    if not isinstance(num_classes, DataTensor) or num_classes.host_data.size != 1:
        raise ProgramError(
            f"num_classes {num_classes.describe()} sets the shape of `onehot` "
            f"({get_current_context().source()}), so it must be a constant or a variable with one "
            "element."
        )
    return Onehot(int(num_classes.host_data.item()), axis)(t, values)


@dataclass(frozen=True)
class Windowed(Operator):
    """An operator on the window of input 0 that starts at input 1."""

    axes: Shape
    sizes: Shape
    no_overlap: bool
    saves = Saves.CONTROLS

    def window(self, shape: Shape) -> Shape:
        """Return the window's shape."""
        sizes = {resolve_axis(axis, len(shape)): size for axis, size in zip(self.axes, self.sizes)}
        if not len(sizes) == len(self.axes) == len(self.sizes):
            raise ProgramError(f"The sizes {self.sizes} need one axis each, but got {self.axes}.")
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

    def corner(self, index: Array, rank: int) -> list[Array]:
        """Return where the window starts on every axis."""
        starts = dict(zip((axis % rank for axis in self.axes), unwrapped(index).ravel()))
        return [starts.get(axis, jnp.uint32(0)) for axis in range(rank)]

    def validate(self, op: Op) -> None:
        t, index = op.operand(0), op.operand(1)
        if index.nelms != len(self.axes):
            raise ProgramError(f"index must have one element for each of the axes {self.axes}.")
        if not all(0 <= size <= whole for size, whole in zip(self.window(t.shape), t.shape)):
            raise ProgramError(f"A window of the shape {self.window(t.shape)} does not fit in t.")


class DynamicSlice(Windowed):
    operands = ("t", "index")
    differentiable = (0,)

    def infer(self, t: TensorSpec, index: TensorSpec) -> TensorSpec:
        return TensorSpec(self.window(t.shape), t.dtype)

    def apply(self, x: Array, index: Array) -> Array:
        return lax.dynamic_slice(x, self.corner(index, x.ndim), self.window(x.shape))


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    """Return a copy of the window `index[i] : index[i] + sizes[i]` on each of `axes`.

    A window that would leave `t` is moved to its end. `no_overlap` is a hint with no effect on
    results.
    """
    return DynamicSlice(_integers(axes), _integers(sizes), no_overlap)(t, index)


class DynamicUpdate(Windowed):
    operands = ("t", "index", "t_update")
    differentiable = (0, 2)

    @property
    def only_target_is_ordered(self) -> bool:  # type: ignore[override]
        return self.in_place

    def infer(self, t: TensorSpec, index: TensorSpec, update: TensorSpec) -> TensorSpec:
        return t

    def validate(self, op: Op) -> None:
        super().validate(op)
        t, _, update = op.operands
        window = self.window(t.shape)
        if _squeezed(update.shape) != _squeezed(window) or update.dtype is not t.dtype:
            raise ProgramError(f"t_update must have the dtype of t and the shape {window}.")

    def apply(self, x: Array, index: Array, update: Array) -> Array:
        update = update.reshape(self.window(x.shape))
        return lax.dynamic_update_slice(x, update, self.corner(index, x.ndim))


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """Return a copy of `t` with `t_update` in the window that `dynamic_slice` would take.

    `t_update` may leave out axes of size 1.
    """
    return DynamicUpdate(_integers(axes), _integers(sizes), no_overlap)(t, index, t_update)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """Do as `dynamic_update`, in place."""
    operator = DynamicUpdate(_integers(axes), _integers(sizes), no_overlap, in_place=True)
    return operator(t, index, t_update)


def _integers(values: Sequence[int]) -> Shape:
    return as_shape(as_tuple(values))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
