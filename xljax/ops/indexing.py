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
    """Take slices along an axis as `gather` does, separately for each group.

    With a `group_size` above 1, `out[g]` takes `indices[g]` from `t[g]`.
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
    """Take slices as `gather` does, from a table that is also the weight of a matmul."""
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
    """Return `values[1]` at index `t` of a new axis of classes, and `values[0]` elsewhere.

    `num_classes` is a constant, or a variable whose present value is read. `axis` is an axis of
    the result. An index out of range marks no class.
    """
    require(t=t, num_classes=num_classes, values=values)
    if not isinstance(num_classes, DataTensor) or num_classes.host_data.size != 1:
        raise ProgramError(
            f"`num_classes` {num_classes.describe()} sets the shape of `onehot` "
            f"({get_current_context().source()}), so it must be a constant or a variable with one "
            "element."
        )
    return Onehot(int(num_classes.host_data.item()), axis)(t, values)
