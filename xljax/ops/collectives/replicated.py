"""Collectives across replicas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array, lax

from xljax import primitives
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Unary, widened
from xljax.primitives import REPLICA_AXIS

CollectiveOps: TypeAlias = Literal["add", "mean"]


def _all_reduce(x: Array, *, op: CollectiveOps, group: tuple[tuple[int, ...], ...]) -> Array:
    total = lax.psum(widened(x), REPLICA_AXIS, axis_index_groups=group)
    if op == "mean":
        total = lax.div(total, jnp.asarray(len(group[0]), total.dtype))
    return total.astype(x.dtype)


_all_reduce_p = primitives.define("replicated_all_reduce", _all_reduce)


@dataclass(frozen=True)
class ReplicatedAllReduce(Unary):
    op: CollectiveOps
    group: ReplicaGrouping | None
    differentiable = ()
    stops_gradient_unexpectedly = True

    def __post_init__(self) -> None:
        if self.op not in get_args(CollectiveOps):
            raise ValueError(f"Not a valid op: {self.op!r}. Use one of {get_args(CollectiveOps)}.")

    def apply(self, x: Array) -> Array:
        everyone = (tuple(range(lax.axis_size(REPLICA_AXIS))),)
        return _all_reduce_p.bind(
            x, op=self.op, group=self.group.groups if self.group else everyone
        )


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return `t` reduced, element by element, over each group of replicas (by default, all)."""
    return ReplicatedAllReduce(op, group)(t)


def replicated_all_reduce_(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Apply `replicated_all_reduce` in place."""
    return ReplicatedAllReduce(op, group, in_place=True)(t)
