"""The all-gather and the slice, each of which is the other's gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from jax import Array

from xljax import primitives
from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require, require_choice
from xljax.ops.bases import resized
from xljax.ops.collectives.base import (
    ReplicaCollective,
    Scattering,
    abstract_piece,
    check_integer,
    checked_axis,
    current_ipu,
    define,
    groups_of,
    move_axis,
)
from xljax.ops.collectives.transport import Groups, Transport
from xljax.ops.shapes import reshape

OutputShape: TypeAlias = Literal["auto", "concat", "new_axis", "meta_shape"]


def _all_gather(transport: Transport, x: Array, *, group: Groups, shape: Shape, **_: Any) -> Array:
    return transport.gather(x, group).ravel()[: math.prod(shape)].reshape(shape)


def _slice(transport: Transport, x: Array, *, group: Groups, **_: Any) -> Array:
    return transport.own_piece(x, group)


all_gather_p = define(
    "replicated_all_gather", _all_gather, lambda x, *, shape, **_: primitives.reshaped(x, shape)
)
slice_p = define("replicated_slice", _slice, abstract_piece)


@dataclass(frozen=True)
class ReplicatedAllGather(ReplicaCollective):
    """Joins the members' elements in order of rank, and keeps as many as fill `shape`."""

    group: Groups
    shape: Shape
    depends_on_rank = False
    suffix = "all_gathered"

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, t.dtype)

    def apply(self, x: Array) -> Array:
        # This is not in `validate`, so that `check_shard_order` can first name the scatter.
        if self.group.size * x.size < math.prod(self.shape):
            raise ProgramError(
                f"The shards of {self.group.size} replicas are too few to fill {self.shape}. "
                "Gather over the grouping that the tensor is sharded over."
            )
        return all_gather_p.bind(x, shape=self.shape, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        return ReplicatedSlice(self.group, bool(op.operand(0).meta_shape), ipu=self.ipu)


class ReplicatedSlice(Scattering):
    communicates = False
    suffix = "sharded_slice"

    @property
    def name(self) -> str:
        return "replica_sharded_slice" if self.sharded else "replicated_slice"

    def apply(self, x: Array) -> Array:
        return slice_p.bind(x, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        return ReplicatedAllGather(self.group, op.operand(0).shape, ipu=self.ipu)


def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: OutputShape = "auto",
) -> Tensor:
    """Return all members' values of `t`, in order of rank.

    The gradient is this member's part of its own output gradient: it is not summed over the group.

    Args:
        t: This member's value.
        axis: Where the values are joined, for `"concat"` and `"new_axis"`.
        group: The replicas that gather together.
        output_shape: `"concat"` concatenates and `"new_axis"` stacks. `"meta_shape"` joins shards
            into their whole, and other tensors into one flat axis. `"auto"` is `"meta_shape"` for
            a shard and `"concat"` otherwise.
    """
    require(t=t)
    groups = groups_of(group)
    require_choice("output_shape", output_shape, OutputShape)
    flat = (groups.size * t.nelms,)
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        check_integer(axis, t)
        return ReplicatedAllGather(groups, tuple(t.meta_shape or flat), ipu=current_ipu())(t)

    if output_shape == "new_axis" or not t.rank:
        axis = checked_axis(axis, t.rank + 1, t)
        shape = (*t.shape[:axis], groups.size, *t.shape[axis:])
    else:
        axis = checked_axis(axis, t.rank, t)
        shape = resized(t.shape, axis, groups.size * t.shape[axis])
    gather = ReplicatedAllGather(groups, flat, ipu=current_ipu())
    joined = gather(reshape(t, (t.nelms,)), name=f"{t.name}_{gather.suffix}")
    if axis:
        joined = move_axis(reshape(joined, (groups.size, *t.shape)), 0, axis)
    return reshape(joined, shape)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Return this member's shard of its own `t`, without communication.

    The gradient is gathered from all members.
    """
    return ReplicatedSlice(groups_of(group), sharded=True, ipu=current_ipu())(t)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Cut `t` along `axis` into a block for each member, and return this member's.

    An axis as long as the group is removed. The gradient is gathered from all members.
    """
    require(t=t)
    groups = groups_of(group)
    axis = checked_axis(axis, t.rank, t)
    length, rest = divmod(t.shape[axis], groups.size)
    if rest:
        raise ValueError(
            f"The group size {groups.size} must divide axis {axis} of {t.describe()} "
            f"({get_current_context().source()})."
        )
    shape = resized(t.shape, axis) if length == 1 else resized(t.shape, axis, length)
    name = f"{t.name}_replicated_slice"
    if axis:
        t = move_axis(reshape(t, resized(t.shape, axis, groups.size, length)), axis, 0)
    return reshape(
        ReplicatedSlice(groups, ipu=current_ipu())(reshape(t, (t.nelms,)), name=name), shape
    )
