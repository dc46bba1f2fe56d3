"""The collectives of tensor parallelism and of sharded optimisers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from jax import Array

from popxl._addons.bases import WithoutGradient
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ops.collectives.base import ReplicaCollective, Side
from xljax.ops.collectives.combining import CollectiveOps
from xljax.ops.collectives.gathering import ReplicatedAllGather
from xljax.ops.collectives.reducing import ReplicatedAllReduce, all_reduce_p
from xljax.ops.collectives.scattering import ReplicatedReduceScatter
from xljax.ops.collectives.transport import Groups


@dataclass(frozen=True)
class ReplicatedAllReduceStrided(ReplicatedAllReduce):
    """An all-reduce that does nothing if the members' inputs are known to be identical."""

    identical_inputs: bool
    identical_grad_inputs: bool
    stops_gradient_unexpectedly = False

    @property
    def communicates(self) -> bool:
        return not self.identical_inputs

    @property
    def shared(self) -> Side | None:
        return (
            "operand" if self.identical_inputs else "result" if self.identical_grad_inputs else None
        )

    def apply(self, x: Array) -> Array:
        return x if self.identical_inputs else super().apply(x)

    def adjoint(self, op: Op) -> Operator:
        return dataclasses.replace(
            self,
            identical_inputs=self.identical_grad_inputs,
            identical_grad_inputs=self.identical_inputs,
            in_place=False,
        )


class ReplicatedAllReduceTp(ReplicatedAllReduceStrided):
    pass


class ReplicatedAllGatherStrided(WithoutGradient, ReplicatedAllGather):
    def with_exact_gradient(self) -> Operator:
        return ReplicatedAllGather(self.group, self.shape, ipu=self.ipu, exact=True)


class ReplicatedReduceScatterStrided(ReplicatedReduceScatter):
    pass


@dataclass(frozen=True)
class AcrossGroup(ReplicaCollective):
    """An operator on a tensor of which each member of a group holds some columns."""

    group: Groups

    def reduced(self, x: Array, op: CollectiveOps) -> Array:
        """Return a value reduced over the group."""
        return all_reduce_p.bind(x, op=op, group=self.group, ipu=self.ipu)
