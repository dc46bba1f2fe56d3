"""Keeping the replicas of a collective on the same side of each conditional.

XLA matches collectives by their participants and their order, not by their place in the program. A
group that splits at a conditional would wait for ever, or match two unrelated collectives.

So before a conditional that holds collectives, the replicas compare their conditions. Replicas
that the collectives' groups connect, even indirectly, then all enter one branch or all skip both.
The comparison is itself a collective, but a safe one: each enclosing conditional holds the same
groups, so either all of those replicas reach it or none does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax import primitives
from xljax.analysis import Tally
from xljax.analysis.equality import Equality
from xljax.errors import RunError
from xljax.ir.op import Op
from xljax.ir.operator import Check
from xljax.ir.schedule import Schedules, ops_called_by
from xljax.ops.collectives.base import define
from xljax.ops.collectives.transport import Groups, Transport
from xljax.ops.control_flow.operators import Conditional

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame


class Agreements:
    """The groups of replicas that must agree on each of a program's conditionals."""

    def __init__(self, schedules: Schedules) -> None:
        self._groups = Tally(schedules, _waits_for)
        self.equality: Equality | None = None
        """Once this is set, conditions that it proves equal are not compared in a run."""

    def needed_by(self, op: Op) -> list[Groups]:
        """Return the groupings whose groups must each take one branch of an op, but might not."""
        if not isinstance(op.operator, Conditional) or self.is_unanimous(op):
            return []
        return [*self._groups.of([op])]

    def is_unanimous(self, op: Op) -> bool:
        """Return whether all of several replicas certainly take the same branch of an op."""
        return self.equality is not None and self.equality.of_input(op, 0).everywhere


def _waits_for(op: Op) -> list[Groups]:
    if (collective := op.operator.collective) is None or not collective.communicates:
        return []
    groups = collective.groups_among(op.graph.ir.replication_factor)
    return [groups] * (groups.size > 1)


def verify(frame: Frame, op: Op, condition: Array, groupings: Sequence[Groups]) -> Array:
    """Return whether the connected replicas agree on a condition, and record a fault if not."""
    votes = _poll_p.bind(condition, groups=tuple(groupings), ipu=op.placement.ipu)
    agreed = jnp.bool_(True)
    for groups in groupings:
        collective = next(inner for inner in ops_called_by(op) if groups in _waits_for(inner))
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


def _poll(transport: Transport, condition: Array, *, groups: Sequence[Groups], **_: Any) -> Array:
    """Share a condition among the replicas that `groups` connect, directly or through one another.

    The result has an entry for each replica: 1 for false, 2 for true, and 0 if it is not connected.
    """
    labels = np.arange(groups[0].replicas)
    vote = jnp.where(labels == transport.replica(), 1 + condition.astype(jnp.int32), 0)
    for members in (row for group in groups for row in group.members()):
        labels = np.where(np.isin(labels, labels[members]), labels[members].min(), labels)
    return transport.add_within(
        vote, [np.flatnonzero(labels == n).tolist() for n in np.unique(labels)]
    )


def _abstract_poll(condition: Any, *, groups: Sequence[Groups], **_: Any) -> Any:
    return primitives.reshaped(condition, (groups[0].replicas,)).update(dtype=np.dtype(np.int32))


_poll_p = define("replicated_poll", _poll, _abstract_poll)
