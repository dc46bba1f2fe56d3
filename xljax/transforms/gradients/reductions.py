"""The exact gradients of reductions, written as ops that can be differentiated again.

Each starts from the gradient of the whole reduced value, which is the sum or the concatenation of
the members' gradients. Unless the reduction is a sum, this is then multiplied by the derivative of
the reduction with respect to the member's own value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.settings import Placement
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce, AllReduceGrad
from xljax.ops.collectives.combining import FOLDS, CollectiveOps, fold_rows
from xljax.ops.collectives.gathering import ReplicatedAllGather, TiledAllGather, TiledSlice
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import ReduceScatter, TiledReduceScatter
from xljax.ops.precision import as_number
from xljax.ops.shapes import Reshape
from xljax.transforms.gradients.writer import Writer

_LINEAR = ("mean", "and", "or")
"""The reductions other than the sum whose derivatives are constant."""


def across_replicas(
    op: Op, dy: Tensor, writer: Writer, saved: Callable[[Tensor], Tensor]
) -> Tensor:
    """Write the gradient of an all-reduce or a reduce-scatter, and return it."""

    def then(operator: Operator, *inputs: Tensor) -> Tensor:
        return writer.append(operator, inputs)[0]

    reduction, x = op.operator, op.operand(0)
    assert isinstance(reduction, ReplicatedAllReduce | ReduceScatter)
    group, fields = reduction.groups_among(op.graph.ir.replication_factor), reduction.inherited
    if isinstance(reduction, TiledReduceScatter):
        total = then(TiledAllGather(group, reduction.axis, **fields), dy)
    elif isinstance(reduction, ReduceScatter):
        total = then(ReplicatedAllGather(group, x.shape, **fields), dy)
    elif reduction.op == "mean":
        return then(ReplicatedAllReduce(reduction.group, "mean", **fields), dy)
    else:
        total = then(ReplicatedAllReduce(reduction.group, "add", **fields), dy)

    weigh = ReductionGrad(reduction.op, group.size)
    if reduction.op == "add":
        return total
    if reduction.op in _LINEAR:
        return then(weigh, total)
    if reduction.op == "square_add":
        return then(weigh, total, saved(x))
    rows = then(TiledAllGather(group, 0, **fields), then(Reshape((1, *x.shape)), saved(x)))
    return then(Reshape(x.shape), then(TiledSlice(group, 0, **fields), then(weigh, total, rows)))


def across_ipus(
    op: Op, dys: Sequence[Tensor], writer: Writer, saved: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Write the gradients of an all-reduce within a replica, and return them."""
    reduction = op.operator
    assert isinstance(reduction, AllReduce)
    total = writer.append(AllReduceGrad("add", reduction.ipus, reason=reduction.reason), dys)[0]
    weigh = ReductionGradAcrossIpus(reduction.op, reduction.ipus)
    return writer.append(weigh, [total, *map(saved, op.operands)])


@dataclass(frozen=True)
class ReductionGrad(Operator):
    """Multiplies the gradient of a reduction of `size` values by the reduction's derivative.

    The second operand is what that derivative depends on. It is absent if the derivative is
    constant, one member's value for a sum of squares, and otherwise all members' values as rows.
    """

    op: CollectiveOps
    size: int
    operands = ("gradient", "values")

    @property
    def saves(self) -> Saves:
        return Saves.NOTHING if self.op in _LINEAR else Saves.INPUTS

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        return inputs[-1]

    def apply(self, *inputs: Array) -> Array:
        return _weighed(self.op, self.size, inputs[0], inputs[-1])


@dataclass(frozen=True)
class ReductionGradAcrossIpus(Operator):
    """Takes the gradient of a reduction and then its operands. Returns each operand's gradient."""

    op: CollectiveOps
    ipus: tuple[int, ...]
    operands = unplaced = ("ts",)

    def infer(self, total: TensorSpec, *ts: TensorSpec) -> Sequence[TensorSpec]:
        return ts

    def apply(self, total: Array, *xs: Array) -> list[Array]:
        rows = jnp.stack(xs)
        return [*jnp.broadcast_to(_weighed(self.op, len(xs), total, rows), rows.shape)]

    def input_placement(self, op: Op, index: int) -> Placement:
        return self.output_placement(op, max(index - 1, 0))

    def output_placement(self, op: Op, index: int) -> Placement:
        return op.placement._replace(ipu=self.ipus[index])


def _weighed(op: CollectiveOps, size: int, total: Array, values: Array) -> Array:
    total, values = as_number(total), as_number(values)
    if op == "mean":
        return lax.div(total, jnp.asarray(size, total.dtype))
    if op == "square_add":
        return 2 * values * total
    if op == "mul":  # the product of the other members, as dividing would fail on a zero
        ones = jnp.ones_like(values[:1])
        before = jnp.concatenate([ones, values[:-1]]).cumprod(0)
        after = jnp.concatenate([ones, values[:0:-1]]).cumprod(0)[::-1]
        return total * before * after
    if op in ("min", "max"):  # a tie shares the gradient equally
        wins = values == fold_rows(FOLDS[op], values)
        return jnp.where(wins, lax.div(total, wins.sum(0).clip(1).astype(total.dtype)), 0)
    return jnp.zeros_like(total)
