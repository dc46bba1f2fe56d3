"""The all-gather and the slice, each of which is the other's gradient in PopXL.

Each has a flat form, for shards, and a tiled one, which works along an axis. The exact gradient of
the all-gather is the reduce-scatter, and that of the slice is padding with zeros.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jax import Array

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
    Tiled,
    abstract_result,
    block_shape,
    check_integer,
    checked_axis,
    current_ipu,
    define,
    groups_of,
    whole_shape,
)
from xljax.ops.collectives.scattering import ReplicatedReduceScatter, TiledReduceScatter
from xljax.ops.collectives.transport import Groups, Transport, join
from xljax.ops.shapes import reshape

OutputShape: TypeAlias = Literal["auto", "concat", "new_axis", "meta_shape"]


def _all_gather(
    transport: Transport, x: Array, *, group: Groups, shape: Shape, axis: int = 0, **_: Any
) -> Array:
    return join(transport.gather(x, group), shape, axis) if x.size else jnp.zeros(shape, x.dtype)


def _slice(transport: Transport, x: Array, *, group: Groups, ipu: Any = 0, **piece: Any) -> Array:
    return transport.own_piece(x, group, **piece)


def _pad(
    transport: Transport, x: Array, *, group: Groups, shape: Shape, axis: int, **_: Any
) -> Array:
    is_own = jnp.arange(group.size) == group.rank_of(transport.replica())
    return join(jnp.where(is_own.reshape(-1, *[1] * x.ndim), x, jnp.zeros_like(x)), shape, axis)


all_gather_p = define("replicated_all_gather", _all_gather, abstract_result)
slice_p = define("replicated_slice", _slice, abstract_result)
_pad_p = define("replicated_pad", _pad, abstract_result)


@dataclass(frozen=True)
class ReplicatedAllGather(ReplicaCollective):
    """Joins the members' elements in order of rank, and keeps as many as fill `shape`."""

    group: Groups
    shape: Shape
    depends_on_rank = False
    popxl_shares = "result"
    suffix = "all_gathered"

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, t.dtype)

    def apply(self, x: Array) -> Array:
        # `validate` would run before `check_shard_order`, whose error also names the scatter.
        if self.group.size * x.size < math.prod(self.shape):
            raise ProgramError(
                f"The shards of {self.group.size} replicas are too few to fill {self.shape}. "
                "Gather over the grouping that the tensor is sharded over."
            )
        return all_gather_p.bind(x, shape=self.shape, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        shape, sharded = op.operand(0).shape, bool(op.operand(0).meta_shape)
        if self.exact:
            return ReplicatedReduceScatter(
                self.group, sharded, op="add", shape=shape, **self.inherited
            )
        is_flattened = len(shape) != 1 and self.shape == (self.group.size * math.prod(shape),)
        piece = shape if is_flattened else None
        return ReplicatedSlice(self.group, sharded, shape=piece, **self.inherited)


class TiledAllGather(Tiled):
    """Concatenates the members' blocks, as `lax.all_gather` does with `tiled=True`."""

    name = "replicated_all_gather"
    depends_on_rank = False
    popxl_shares = "result"
    suffix = "all_gathered"

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(whole_shape(t.shape, self.axis, self.group.size), t.dtype)

    def apply(self, x: Array) -> Array:
        shape = whole_shape(x.shape, self.axis, self.group.size)
        return all_gather_p.bind(x, shape=shape, axis=self.axis, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        kind = TiledReduceScatter if self.exact else TiledSlice
        return kind(self.group, self.axis, **self.inherited)


class ReplicatedSlice(Scattering):
    """Takes this member's flat piece. PopXL's gradient assumes equal operands on all members."""

    communicates = False
    popxl_shares = "operand"
    suffix = "sharded_slice"

    @property
    def name(self) -> str:
        return "replica_sharded_slice" if self.sharded else "replicated_slice"

    def apply(self, x: Array) -> Array:
        return slice_p.bind(x, group=self.group, ipu=self.ipu, **self.piece)

    def adjoint(self, op: Op) -> Operator:
        kind = ReplicatedPad if self.exact else ReplicatedAllGather
        return kind(self.group, op.operand(0).shape, **self.inherited)


class TiledSlice(Tiled):
    """Takes this member's block. PopXL's gradient assumes equal operands on all members."""

    name = suffix = "replicated_slice"
    communicates = False
    popxl_shares = "operand"

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(block_shape(t.shape, self.axis, self.group.size), t.dtype)

    def apply(self, x: Array) -> Array:
        shape = block_shape(x.shape, self.axis, self.group.size)
        return slice_p.bind(x, shape=shape, axis=self.axis, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        if self.exact:
            return ReplicatedPad(self.group, op.operand(0).shape, self.axis, **self.inherited)
        return TiledAllGather(self.group, self.axis, **self.inherited)


@dataclass(frozen=True)
class ReplicatedPad(ReplicaCollective):
    """Places this member's piece in zeros of `shape`. Its gradient is always the exact one."""

    group: Groups
    shape: Shape
    axis: int = 0
    communicates = False
    suffix = "padded"

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, t.dtype)

    def apply(self, x: Array) -> Array:
        return _pad_p.bind(x, shape=self.shape, axis=self.axis, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        fields, t = replace(self, exact=True).inherited, op.operand(0)
        if self.axis:
            return TiledSlice(self.group, self.axis, **fields)
        return ReplicatedSlice(self.group, bool(t.meta_shape), shape=t.shape, **fields)


def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: OutputShape = "auto",
) -> Tensor:
    """Give each member of a group the values of all its members, in order of rank.

    By default, the gradient is this member's part of its own output gradient, and is not summed
    over the group. If `autodiff` is given `collectives="exact"`, it is that part of the sum.

    Args:
        t: This member's value.
        axis: Where the values are joined, for `"concat"` and `"new_axis"`.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.
        output_shape: `"concat"` concatenates and `"new_axis"` stacks. `"meta_shape"` joins shards
            into their whole, and other tensors into one flat axis. `"auto"` is `"meta_shape"` for a
            shard and `"concat"` otherwise. Scalars are stacked.

    Returns:
        The joined values, which are the same on every member.

    Raises:
        ValueError: If `axis` is out of range or `output_shape` is unknown.
        NotImplementedError: If the grouping has no constant stride.
        ProgramError: At compile, if `t` is a shard and the group's shards do not make up its whole.

    Examples:
        >>> with xljax.Ir(replication=2).main_graph as main:
        ...     y = ops.collectives.replicated_all_gather(ops.collectives.replica_index() + 5)
        >>> with xljax.Session(main.ir, "ipu_model", watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()  # a row for each replica
        [[5, 6], [5, 6]]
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
        shape = whole_shape(t.shape, axis, groups.size)
    name = f"{t.name}_{ReplicatedAllGather.suffix}"
    if not axis:  # programs may expect PopXL's three ops, and the reshapes cost nothing
        gather = ReplicatedAllGather(groups, flat, ipu=current_ipu())
        return reshape(gather(reshape(t, (t.nelms,)), name=name), shape)
    if len(shape) > t.rank:
        t = reshape(t, resized(shape, axis, 1))
    return reshape(TiledAllGather(groups, axis, ipu=current_ipu())(t, name=name), shape)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Return this member's shard of its own `t`. Nothing is communicated.

    `t` is flattened, padded with zeros and cut into equal shards, in order of rank. By default, the
    gradient is gathered from all members. If `autodiff` is given `collectives="exact"`, it is this
    member's own, padded with zeros.

    Args:
        t: The whole value, which is usually the same on every member.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.

    Returns:
        A vector whose meta shape is the shape of `t`.

    Raises:
        NotImplementedError: If the grouping has no constant stride.
    """
    return ReplicatedSlice(groups_of(group), sharded=True, ipu=current_ipu())(t)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Cut `t` into a block for each member, and return this member's. Nothing is communicated.

    By default, the gradient is gathered from all members. If `autodiff` is given
    `collectives="exact"`, it is this member's own, padded with zeros.

    Args:
        t: The whole value, which is usually the same on every member.
        axis: The axis that is cut into equal blocks. Rank `k` takes block `k`.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.

    Returns:
        The block. If it would have size 1 on `axis`, that axis is removed.

    Raises:
        ValueError: If `axis` is out of range, or the group's size does not divide it.
        NotImplementedError: If the grouping has no constant stride.

    Examples:
        >>> with xljax.Ir(replication=2).main_graph as main:
        ...     y = ops.collectives.replicated_slice(xljax.variable([1, 2, 3, 4]))
        >>> with xljax.Session(main.ir, "ipu_model", watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()  # a row for each replica
        [[1, 2], [3, 4]]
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
        return reshape(TiledSlice(groups, axis, ipu=current_ipu())(t), shape)
    return reshape(
        ReplicatedSlice(groups, ipu=current_ipu())(reshape(t, (t.nelms,)), name=name), shape
    )
