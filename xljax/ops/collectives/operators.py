"""The operators for collectives across replicas. Their gradients are PopXL's, not transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from jax import Array

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves, SavesRule
from xljax.ir.remote_variables import shard_size
from xljax.ir.spec import Shape, TensorSpec, as_meta_shape
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Elementwise
from xljax.ops.collectives import lowering
from xljax.ops.collectives.combining import (
    CollectiveOps,
    check_differentiable,
    check_op,
    check_reducible,
)
from xljax.ops.collectives.lowering import Groups


@dataclass(frozen=True)
class ReplicaCollective(Operator):
    """An operator that each group of replicas applies together."""

    group: Groups | None
    """None stands for all replicas, however many there are when the program is compiled."""
    ipu: int | None = field(default=0, kw_only=True)
    """The op's IPU, for the jaxpr to show."""
    gradient_communicates: ClassVar[bool] = False
    """Whether `grad` holds collectives too."""
    suffix: ClassVar[str] = "all_reduce"
    """What the result's name adds to the operand's."""

    @property
    def saves(self) -> SavesRule:
        return Saves.NOTHING

    @property
    def communicates(self) -> bool:
        """Whether a member waits for the others."""
        return True

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_{self.suffix}"

    def groups_among(self, replicas: int) -> Groups:
        """Return the groups in a program of so many replicas."""
        return self.group or Groups.whole(replicas)

    def validate(self, op: Op) -> None:
        replicas = op.graph.ir.replication_factor
        if (expected := self.groups_among(replicas).replicas) != replicas:
            raise ProgramError(
                f"The collective has a grouping of {expected} replicas, but there are {replicas}. "
                "Set the replication factor before making groupings and collectives."
            )


@dataclass(frozen=True)
class ReplicatedAllReduce(ReplicaCollective, Elementwise):
    op: CollectiveOps
    differentiable: ClassVar[tuple[int, ...]] = ()
    stops_gradient_unexpectedly = True

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return t

    def validate(self, op: Op) -> None:
        super().validate(op)
        check_reducible(self.op, op.operand(0).dtype)

    def apply(self, x: Array) -> Array:
        group = self.groups_among(lowering.replica_count())
        return lowering.all_reduce_p.bind(x, op=self.op, group=group, ipu=self.ipu)


class ReplicatedAllReduceIdenticalGradInputs(ReplicatedAllReduce):
    """A reduction whose result all members use alike, so that each has its whole gradient."""

    differentiable = (0,)
    stops_gradient_unexpectedly = False

    def adjoint(self, op: Op) -> Operator:
        check_differentiable(self.op, op)
        return ReplicatedAllReduceIdenticalInputs(self.group, self.op, ipu=self.ipu)


@dataclass(frozen=True)
class ReplicatedAllReduceIdenticalInputs(ReplicaCollective, Elementwise):
    """A copy of a value that each member has, and of whose gradient each finds a part."""

    op: CollectiveOps
    communicates = False

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return t

    def apply(self, x: Array) -> Array:
        return x

    def adjoint(self, op: Op) -> Operator:
        check_differentiable(self.op, op)
        return ReplicatedAllReduceIdenticalGradInputs(self.group, self.op, ipu=self.ipu)


@dataclass(frozen=True)
class Scattering(ReplicaCollective):
    """An operator that leaves each member one piece of a flattened and padded value."""

    group: Groups
    sharded: bool = False
    """Whether the output has the input's shape as its meta shape."""

    def infer(self, t: TensorSpec) -> TensorSpec:
        length = shard_size(t.nelms, self.group.size)
        return TensorSpec((length,), t.dtype, as_meta_shape(t.shape) if self.sharded else ())


@dataclass(frozen=True)
class ReplicatedReduceScatter(Scattering):
    op: CollectiveOps = field(kw_only=True)
    suffix = "reduce_scattered"

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return super().infer(t)

    def validate(self, op: Op) -> None:
        super().validate(op)
        check_reducible(self.op, op.operand(0).dtype)

    def apply(self, x: Array) -> Array:
        return lowering.reduce_scatter_p.bind(x, op=self.op, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        raise ProgramError(
            f"{op.describe()} of {op.operand(0).describe()} cannot be differentiated. "
            "Apply it outside the graph, or supply the graph's gradient."
        )


class ReplicatedSlice(Scattering):
    communicates = False
    suffix = "sharded_slice"

    @property
    def name(self) -> str:
        return "replica_sharded_slice" if self.sharded else "replicated_slice"

    def apply(self, x: Array) -> Array:
        return lowering.slice_p.bind(x, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        return ReplicatedAllGather(self.group, op.operand(0).shape, ipu=self.ipu)


@dataclass(frozen=True)
class ReplicatedAllGather(ReplicaCollective):
    """Joins the members' elements in order of rank, and keeps as many as fill `shape`."""

    group: Groups
    shape: Shape
    suffix = "all_gathered"

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, t.dtype)

    def apply(self, x: Array) -> Array:
        # This is not in `validate`, so that `check_sharding` can first name the scatter to blame.
        if self.group.size * x.size < math.prod(self.shape):
            raise ProgramError(
                f"The shards of {self.group.size} replicas are too few to fill {self.shape}. "
                "Gather over the grouping that the tensor is sharded over."
            )
        return lowering.all_gather_p.bind(x, shape=self.shape, group=self.group, ipu=self.ipu)

    def adjoint(self, op: Op) -> Operator:
        return ReplicatedSlice(self.group, bool(op.operand(0).meta_shape), ipu=self.ipu)
