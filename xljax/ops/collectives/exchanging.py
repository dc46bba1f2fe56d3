"""The all-to-all and the permute, which move values between members and change none."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import index
from typing import Any

from jax import Array

from xljax import primitives
from xljax.ir.building.context import get_current_context
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.collectives.base import (
    ReplicaCollective,
    block_shape,
    checked_axis,
    current_ipu,
    define,
    groups_of,
    whole_shape,
)
from xljax.ops.collectives.transport import Groups, Pairs, Transport, cut, join


def _exchanged(shape: Shape, split_axis: int, concat_axis: int, group: Groups, **_: Any) -> Shape:
    return whole_shape(block_shape(shape, split_axis, group.size), concat_axis, group.size)


def _all_to_all(
    transport: Transport, x: Array, *, split_axis: int, concat_axis: int, group: Groups, **_: Any
) -> Array:
    blocks = cut(x, group.size, block_shape(x.shape, split_axis, group.size), split_axis)
    shape = _exchanged(x.shape, split_axis, concat_axis, group)
    return join(transport.exchange(blocks, group), shape, concat_axis)


def _permute(transport: Transport, x: Array, *, pairs: Pairs, group: Groups, **_: Any) -> Array:
    return transport.permute(x, pairs, group)


all_to_all_p = define(
    "replicated_all_to_all",
    _all_to_all,
    lambda x, **params: primitives.reshaped(x, _exchanged(x.shape, **params)),
)
_permute_p = define("replicated_permute", _permute)


@dataclass(frozen=True)
class ReplicatedAllToAll(ReplicaCollective):
    """Sends block `k` along one axis to member `k`, and joins what arrives along another."""

    group: Groups
    split_axis: int
    concat_axis: int
    suffix = "all_to_all"

    def infer(self, t: TensorSpec) -> TensorSpec:
        shape = _exchanged(t.shape, self.split_axis, self.concat_axis, self.group)
        return TensorSpec(shape, t.dtype)

    def apply(self, x: Array) -> Array:
        axes = {"split_axis": self.split_axis, "concat_axis": self.concat_axis}
        return all_to_all_p.bind(x, **axes, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        return replace(self, split_axis=self.concat_axis, concat_axis=self.split_axis)


@dataclass(frozen=True)
class ReplicatedPermute(ReplicaCollective):
    """Sends values between pairs of ranks. A member to which none is sent gets zeros."""

    group: Groups
    pairs: Pairs
    suffix = "permuted"

    def infer(self, t: TensorSpec) -> TensorSpec:
        for verb, ranks in zip(("sends", "receives"), zip(*self.pairs)):
            for rank in ranks:
                if not 0 <= rank < self.group.size:
                    raise ValueError(
                        f"Rank {rank} in `pairs` is out of range for groups of {self.group.size}."
                    )
                if ranks.count(rank) > 1:
                    raise ValueError(f"Rank {rank} {verb} more than once in `pairs`.")
        return t

    def apply(self, x: Array) -> Array:
        return _permute_p.bind(x, pairs=self.pairs, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        return replace(self, pairs=tuple((to, start) for start, to in self.pairs))


def replicated_all_to_all(
    t: Tensor, split_axis: int, concat_axis: int, group: ReplicaGrouping | None = None
) -> Tensor:
    """Send one block of `t` to each member of the group, and join the blocks that arrive.

    This is `jax.lax.all_to_all` with `tiled=True`. It turns a value that is split over the group
    along `concat_axis` into the same value split along `split_axis`. The gradient is the
    all-to-all with the two axes swapped, in both modes of `autodiff`.

    Args:
        t: This member's value, of any dtype.
        split_axis: The axis that is cut into equal blocks. Block `k` goes to rank `k`.
        concat_axis: The axis along which the blocks are joined, in order of their senders' ranks.
        group: The replicas that exchange blocks. By default, all do.

    Returns:
        A tensor that is shorter along `split_axis`, and longer along `concat_axis`, by a factor of
        the group's size.

    Raises:
        ValueError: If an axis is out of range, or the group's size does not divide `split_axis`.

    Examples:
        >>> with xljax.Ir(replication=4).main_graph:
        ...     ops.collectives.replicated_all_to_all(xljax.constant(np.zeros((8, 3))), 0, 1).shape
        (2, 12)
    """
    require(t=t)
    axes = checked_axis(split_axis, t.rank, t), checked_axis(concat_axis, t.rank, t)
    return ReplicatedAllToAll(groups_of(group), *axes, ipu=current_ipu())(t)


def replicated_permute(
    t: Tensor, pairs: Iterable[tuple[int, int]], group: ReplicaGrouping | None = None
) -> Tensor:
    """Send `t` from some members of the group to others, as `jax.lax.ppermute` does.

    The gradient travels the opposite way, in both modes of `autodiff`.

    Args:
        t: This member's value, of any dtype.
        pairs: For each value that travels, the rank that sends it and the rank that receives it.
        group: The replicas within which the ranks count. By default, these are all replicas.

    Returns:
        The value that was sent to this member, or zeros if none was.

    Raises:
        TypeError: If `pairs` holds anything but pairs of integers.
        ValueError: If a rank is out of range, sends twice or receives twice.

    Examples:
        >>> with xljax.Ir(replication=3).main_graph:
        ...     rank = ops.collectives.replica_index()
        ...     previous = ops.collectives.replicated_permute(rank, [(0, 1), (1, 2), (2, 0)])
        >>> with xljax.Session(rank.ir, "ipu_model", watch=[previous]) as session:
        ...     _ = session.run()
        >>> session.watched[previous].tolist()
        [2, 0, 1]
    """
    require(t=t)
    return ReplicatedPermute(groups_of(group), _as_pairs(pairs, t), ipu=current_ipu())(t)


def _as_pairs(pairs: Any, t: Tensor) -> Pairs:
    try:
        return tuple((index(start), index(to)) for start, to in pairs)
    except (TypeError, ValueError):
        raise TypeError(
            f"`pairs` for {t.describe()} ({get_current_context().source()}) must hold pairs of "
            f"ranks, as in `[(0, 1), (1, 0)]`, but is {pairs!r:.60}."
        ) from None
