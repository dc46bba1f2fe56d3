"""The all-reduce, in each of its forms."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from jax import Array, lax

from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Elementwise
from xljax.ops.collectives.base import ReplicaCollective, current_ipu, define, groups_of
from xljax.ops.collectives.combining import (
    CollectiveOps,
    check_differentiable,
    check_op,
    check_reducible,
    combine,
)
from xljax.ops.collectives.transport import Groups, Transport
from xljax.primitives import REPLICA_AXIS


def _all_reduce(
    transport: Transport, x: Array, *, op: CollectiveOps, group: Groups, **_: Any
) -> Array:
    return combine(op, x, group.size, functools.partial(transport.reduce, group=group))


all_reduce_p = define("replicated_all_reduce", _all_reduce)


@dataclass(frozen=True)
class ReplicatedAllReduce(ReplicaCollective, Elementwise):
    """Reduces over each group. `transforms/gradients/reductions.py` has its exact gradient."""

    op: CollectiveOps
    depends_on_rank = False

    @property
    def stops_gradient_unexpectedly(self) -> bool:
        return not self.exact

    def has_gradient(self, index: int, spec: TensorSpec) -> bool:
        return not self.stops_gradient_unexpectedly

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return t

    def validate(self, op: Op) -> None:
        super().validate(op)
        check_reducible(self.op, op.operand(0).dtype)

    def apply(self, x: Array) -> Array:
        group = self.groups_among(lax.axis_size(REPLICA_AXIS))
        return all_reduce_p.bind(x, op=self.op, group=group, ipu=self.ipu)


class ReplicatedAllReduceIdenticalGradInputs(ReplicatedAllReduce):
    """A reduction whose result all members use alike, so its gradient needs no communication."""

    stops_gradient_unexpectedly = False
    shared = "result"

    def adjoint(self, op: Op) -> Operator:
        check_differentiable(self.op, op)
        return ReplicatedAllReduceIdenticalInputs(
            self.group, self.op, ipu=self.ipu, reason=self.reason
        )


@dataclass(frozen=True)
class ReplicatedAllReduceIdenticalInputs(ReplicaCollective, Elementwise):
    """A copy of a value that all members have. Its gradient sums their partial gradients."""

    op: CollectiveOps
    communicates = depends_on_rank = False
    shared = "operand"

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return t

    def apply(self, x: Array) -> Array:
        return x

    def adjoint(self, op: Op) -> Operator:
        check_differentiable(self.op, op)
        return ReplicatedAllReduceIdenticalGradInputs(
            self.group, self.op, ipu=self.ipu, reason=self.reason
        )


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Reduce a tensor over a group of replicas, element by element, and give each the result.

    No gradient flows back, unless `autodiff` is given `collectives="exact"`.

    Args:
        t: This member's value.
        op: `"add"`, `"mean"`, `"mul"`, `"min"`, `"max"`, the logical `"and"` and `"or"`, or
            `"square_add"` for the sum of squares. The mean of integers is truncated towards zero.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.

    Returns:
        A tensor with the shape and dtype of `t`, which is the same on every member.

    Raises:
        ValueError: If `op` is unknown.
        NotImplementedError: If the grouping has no constant stride.
        ProgramError: At compile, for float8, or for the minimum or maximum of complex numbers.

    Examples:
        >>> with xljax.Ir(replication=4).main_graph as main:
        ...     rank = ops.collectives.replica_index()
        ...     pairs = main.ir.replica_grouping(group_size=2)
        ...     y = ops.collectives.replicated_all_reduce(rank, group=pairs)
        >>> with xljax.Session(main.ir, "ipu_model", watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [1, 1, 5, 5]
    """
    groups = None if group is None else groups_of(group)
    return ReplicatedAllReduce(groups, op, ipu=current_ipu())(t)


def replicated_all_reduce_(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Overwrite `t` with the result of `replicated_all_reduce`, and return an alias of it."""
    groups = None if group is None else groups_of(group)
    return ReplicatedAllReduce(groups, op, ipu=current_ipu(), in_place=True)(t)


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return a copy of `t`, whose gradient is summed over a group of replicas.

    Use it where a value that all members have enters a computation that is split over them, as at
    the start of a tensor-parallel layer. Only the gradient communicates.

    Args:
        t: A value that is the same on every member.
        op: The reduction of the gradients. Only `"add"` can be differentiated.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.

    Raises:
        ValueError: If `op` is unknown.
        NotImplementedError: If the grouping has no constant stride.
    """
    return ReplicatedAllReduceIdenticalInputs(groups_of(group), op, ipu=current_ipu())(t)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return `t` reduced over a group of replicas, and pass the gradient back unchanged.

    Use it where the parts of a split computation meet and every member then computes the same, as
    at the end of a tensor-parallel layer. It raises the errors of `replicated_all_reduce`.

    Args:
        t: This member's part, which has the shape and dtype of the result.
        op: A reduction, as for `replicated_all_reduce`. Only `"add"` can be differentiated.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.
    """
    return ReplicatedAllReduceIdenticalGradInputs(groups_of(group), op, ipu=current_ipu())(t)
