"""Collectives across replicas."""

from __future__ import annotations

import numbers
from typing import Any, Literal, TypeAlias

from xljax.ir.context import get_current_context, get_ir
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require, require_choice
from xljax.ops.bases import resized
from xljax.ops.collectives.combining import CollectiveOps
from xljax.ops.collectives.lowering import Groups
from xljax.ops.collectives.operators import (
    ReplicatedAllGather,
    ReplicatedAllReduce,
    ReplicatedAllReduceIdenticalGradInputs,
    ReplicatedAllReduceIdenticalInputs,
    ReplicatedReduceScatter,
    ReplicatedSlice,
)
from xljax.ops.shapes import reshape, transpose

OutputShape: TypeAlias = Literal["auto", "concat", "new_axis", "meta_shape"]


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return `t` reduced over the group, element by element. No gradient flows back.

    `"and"` and `"or"` are logical, and `"square_add"` is the sum of squares. The `"mean"` of
    integers is their 32-bit sum divided towards zero.
    """
    return ReplicatedAllReduce(None if group is None else _groups(group), op, ipu=_ipu())(t)


def replicated_all_reduce_(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Apply `replicated_all_reduce` in place."""
    groups = None if group is None else _groups(group)
    return ReplicatedAllReduce(groups, op, ipu=_ipu(), in_place=True)(t)


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return a copy of `t`, whose gradient is summed over the group. Only `"add"` has a gradient.

    Use it where a value that all members have enters a computation that is split over them.
    """
    return ReplicatedAllReduceIdenticalInputs(_groups(group), op, ipu=_ipu())(t)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return `t` reduced over the group. With `"add"`, `t` gets the gradient of the result.

    Use it where the parts of a split computation meet, and all members go on alike.
    """
    return ReplicatedAllReduceIdenticalGradInputs(_groups(group), op, ipu=_ipu())(t)


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Reduce `t` over the group, and return this member's piece. `autodiff` refuses the op.

    The result is flattened, padded with zeros and cut into equal pieces, in order of rank. With the
    last argument, the piece is a shard: it has the shape of `t` as its meta shape.
    """
    sharded = bool(configure_output_for_replicated_tensor_sharding)
    return ReplicatedReduceScatter(_groups(group), sharded, op=op, ipu=_ipu())(t)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Return this member's shard of its own `t`, without communication.

    The gradient is gathered from all members.
    """
    return ReplicatedSlice(_groups(group), sharded=True, ipu=_ipu())(t)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Cut `t` along `axis` into a block for each member, and return this member's.

    An axis as long as the group is removed. The gradient is gathered from all members.
    """
    require(t=t)
    groups = _groups(group)
    axis = _resolve(axis, t.rank, t)
    length, rest = divmod(t.shape[axis], groups.size)
    if rest:
        raise ValueError(
            f"The group size {groups.size} must divide axis {axis} of {t.describe()} "
            f"({get_current_context().source()})."
        )
    shape = resized(t.shape, axis) if length == 1 else resized(t.shape, axis, length)
    name = f"{t.name}_replicated_slice"
    if axis:
        t = _move_axis(reshape(t, resized(t.shape, axis, groups.size, length)), axis, 0)
    return reshape(ReplicatedSlice(groups, ipu=_ipu())(reshape(t, (t.nelms,)), name=name), shape)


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
    groups = _groups(group)
    require_choice("output_shape", output_shape, OutputShape)
    flat = (groups.size * t.nelms,)
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        _check_integer(axis, t)
        return ReplicatedAllGather(groups, tuple(t.meta_shape or flat), ipu=_ipu())(t)

    if output_shape == "new_axis" or not t.rank:
        axis = _resolve(axis, t.rank + 1, t)
        shape = (*t.shape[:axis], groups.size, *t.shape[axis:])
    else:
        axis = _resolve(axis, t.rank, t)
        shape = resized(t.shape, axis, groups.size * t.shape[axis])
    gather = ReplicatedAllGather(groups, flat, ipu=_ipu())
    joined = gather(reshape(t, (t.nelms,)), name=f"{t.name}_{gather.suffix}")
    if axis:
        joined = _move_axis(reshape(joined, (groups.size, *t.shape)), 0, axis)
    return reshape(joined, shape)


def _groups(group: ReplicaGrouping | None) -> Groups:
    ir = get_ir()
    if group is None:
        return Groups.whole(ir.replication_factor)
    where = f"`group` ({get_current_context().source()})"
    if not isinstance(group, ReplicaGrouping):
        raise TypeError(f"{where} must come from `ir.replica_grouping`, but is {group!r}.")
    if group.ir is not ir:
        raise ValueError(f"{where} belongs to another Ir. Make it again in this one.")
    if not group.is_const:
        raise NotImplementedError(f"{where} must have a constant stride, unlike {group!r}.")
    return Groups(group.num_replicas, group.stride, group.group_size)


def _ipu() -> int | None:
    return get_current_context().settings().placement.ipu


def _check_integer(axis: Any, t: Tensor) -> None:
    if not isinstance(axis, numbers.Integral):
        raise ValueError(
            f"The axis for {t.describe()} ({get_current_context().source()}) must be an integer, "
            f"not {axis!r}."
        )


def _resolve(axis: int, rank: int, t: Tensor) -> int:
    _check_integer(axis, t)
    if not -rank <= axis < rank:
        raise ValueError(
            f"Axis {axis} ({get_current_context().source()}) is out of range for {t.describe()}."
        )
    return int(axis) % rank


def _move_axis(t: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(t.rank) if axis != source]
    order.insert(destination, source)
    return transpose(t, order)
