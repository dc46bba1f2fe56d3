"""The reduce-scatter."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from jax import Array

from xljax.errors import ProgramError
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import (
    ReplicaCollective,
    Scattering,
    Tiled,
    abstract_result,
    block_shape,
    current_ipu,
    define,
    groups_of,
)
from xljax.ops.collectives.combining import CollectiveOps, check_op, check_reducible, combine
from xljax.ops.collectives.transport import Groups, Transport


def _reduce_scatter(
    transport: Transport, x: Array, *, op: CollectiveOps, group: Groups, ipu: Any, **piece: Any
) -> Array:
    return combine(op, x, group.size, functools.partial(transport.scatter, group=group, **piece))


reduce_scatter_p = define("replicated_reduce_scatter", _reduce_scatter, abstract_result)


@dataclass(frozen=True)
class ReduceScatter(ReplicaCollective):
    """An operator that leaves each member a piece of a reduction.

    It has only an exact gradient, which is in `transforms/gradients/reductions.py`.
    """

    op: CollectiveOps = field(default="add", kw_only=True)
    suffix = "reduce_scattered"

    def validate(self, op: Op) -> None:
        super().validate(op)
        check_reducible(self.op, op.operand(0).dtype)

    def adjoint(self, op: Op) -> Operator:
        raise ProgramError(
            f"{op.describe()} of {op.operand(0).describe()} cannot be differentiated as in PopXL. "
            'Pass `collectives="exact"`, apply it outside the graph, or supply a gradient.'
        )


@dataclass(frozen=True)
class ReplicatedReduceScatter(ReduceScatter, Scattering):
    group: Groups
    op: CollectiveOps = field(kw_only=True)

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return super().infer(t)

    def apply(self, x: Array) -> Array:
        return reduce_scatter_p.bind(x, op=self.op, group=self.group, ipu=self.ipu, **self.piece)


@dataclass(frozen=True)
class TiledReduceScatter(ReduceScatter, Tiled):
    """Leaves each member a block of the reduction, as `lax.psum_scatter` does with `tiled=True`."""

    group: Groups
    name = "replicated_reduce_scatter"

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_op(self.op)
        return TensorSpec(block_shape(t.shape, self.axis, self.group.size), t.dtype)

    def apply(self, x: Array) -> Array:
        shape = block_shape(x.shape, self.axis, self.group.size)
        return reduce_scatter_p.bind(
            x, op=self.op, shape=shape, axis=self.axis, group=self.group, ipu=self.ipu
        )


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Reduce a tensor over a group of replicas, and give each member one piece of the result.

    The result is flattened, padded with zeros and cut into equal pieces, in order of rank.
    `autodiff` refuses the op, unless it is given `collectives="exact"`.

    Args:
        t: This member's value.
        op: `"add"`, `"mean"`, `"mul"`, `"min"`, `"max"`, the logical `"and"` and `"or"`, or
            `"square_add"` for the sum of squares.
        group: The groups of replicas, each of which acts separately. By default, all replicas form
            one group.
        configure_output_for_replicated_tensor_sharding: Whether the piece is a shard, which has the
            shape of `t` as its meta shape. `replicated_all_gather` then restores that shape.

    Returns:
        A vector of `ceil(t.nelms / group_size)` elements, in the dtype of `t`.

    Raises:
        ValueError: If `op` is unknown.
        NotImplementedError: If the grouping has no constant stride.
        ProgramError: At compile, for float8, or for the minimum or maximum of complex numbers.

    Examples:
        >>> with xljax.Ir(replication=2).main_graph as main:
        ...     y = ops.collectives.replicated_reduce_scatter(xljax.variable([1, 2, 3]))
        >>> with xljax.Session(main.ir, "ipu_model", watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()  # a row for each replica
        [[2, 4], [6, 0]]
    """
    sharded = bool(configure_output_for_replicated_tensor_sharding)
    return ReplicatedReduceScatter(groups_of(group), sharded, op=op, ipu=current_ipu())(t)
