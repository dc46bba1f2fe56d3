"""Keeping the replicas of a collective on the same side of each conditional.

XLA pairs collectives by who takes part and in what order, not by where they stand. A group that
splits at a conditional would wait for ever, or pair a collective with an unrelated one.

So before a conditional that holds collectives, the replicas compare their conditions. All that
the collectives' groups connect, directly or through one another, then enter one branch together
or skip both. That makes the comparison safe too, although it is a collective: each enclosing
conditional holds the same groups, so it lets in all of those replicas or none.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from xljax.errors import RunError
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Check
from xljax.ops.collectives.lowering import Groups, poll_p
from xljax.ops.collectives.operators import ReplicaCollective
from xljax.ops.control_flow.operators import Conditional, Repeat
from xljax.transforms.gradients.operators import Grad

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame


class Agreements:
    """The groups of replicas that must agree on each of a program's conditionals."""

    def __init__(self, schedules: Mapping[Graph, Sequence[Op]]) -> None:
        self._of_graphs: dict[Graph, dict[Groups, Op]] = {}
        for graph, ops in schedules.items():
            self._of_graphs[graph] = self._collectives(ops)

    def needed_by(self, op: Op) -> dict[Groups, Op]:
        """Return each grouping that must agree on an op, with the first collective that uses it."""
        return self._collectives([op]) if isinstance(op.operator, Conditional) else {}

    def _collectives(self, ops: Iterable[Op]) -> dict[Groups, Op]:
        found: dict[Groups, Op] = {}
        for op in ops:
            match op.operator:
                case (ReplicaCollective(communicates=True) as collective) | Grad(
                    forward=ReplicaCollective(gradient_communicates=True) as collective
                ):
                    groups = collective.groups_among(op.graph.ir.replication_factor)
                    if groups.size > 1:
                        found.setdefault(groups, op)
                case Repeat(count=0):
                    pass
                case operator:
                    for callee in operator.callees:
                        for groups, inner in self._of_graphs[callee.graph].items():
                            found.setdefault(groups, inner)
        return found


def verify(frame: Frame, op: Op, condition: Array, collectives: Mapping[Groups, Op]) -> Array:
    """Return whether the connected replicas agree on a condition, and record a fault if not."""
    votes = poll_p.bind(condition, groups=tuple(collectives), ipu=op.placement.ipu)
    agreed = jnp.bool_(True)
    for groups, collective in collectives.items():
        members = groups.members()
        split = votes[members].min(axis=1) != votes[members].max(axis=1)
        problem = (
            f"Replicas disagree on the condition {op.operand(0).describe()} of {op.describe()}, "
            f"but {collective.describe()} inside it needs all {groups.size} members of the group "
            "of replica {value} to take the same branch. Reduce the condition over the group "
            'first, as in `replicated_all_reduce(cond, "or", group)`, or move the collective out.'
        )
        first = jnp.asarray(members[:, 0], jnp.int32)[split.argmax()]
        frame.check(Check(~split.any(), first, problem, RunError))
        agreed &= ~split.any()
    return agreed
