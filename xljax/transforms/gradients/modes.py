"""The two meanings of a collective's gradient, and the warning against mixing them."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Literal, TypeAlias

from xljax.ir.op import Op
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.collectives.transport import Groups

CollectiveGradients: TypeAlias = Literal["popxl", "exact"]
"""Whether collectives get PopXL's gradients, or their transposes."""


def as_differentiated(op: Op, collectives: CollectiveGradients) -> Op:
    """Return the op or, if this mode changes its gradient, a copy that is not in the graph."""
    if collectives == "popxl" or (operator := op.operator.with_exact_gradient()) is op.operator:
        return op
    stand_in = copy.copy(op)
    stand_in.operator = operator
    return stand_in


def warn_of_mixing(crossed: Collection[Op]) -> None:
    """Warn if one collective counts a group's loss once, and another once for each member."""
    once: dict[Groups, Op] = {}
    summing: list[tuple[Groups, Op]] = []
    for op in crossed:
        if not isinstance(operator := op.operator, ReplicaCollective):
            continue
        groups = operator.groups_among(op.graph.ir.replication_factor)
        if operator.always_shares:
            once.setdefault(groups, op)
        elif operator.exact and not operator.depends_on_rank and groups.size > 1:
            summing.append((groups, op))
    for groups, op in summing:
        if groups in once:
            op.graph.ir._warn(
                f"The exact gradient of {op.describe()} of {op.operand(0).describe()} adds up the "
                f"losses of all {groups.size} members of its group, but {once[groups].describe()} "
                "counts once a loss that they all repeat. Mixed like this, gradients can be "
                f"{groups.size} times too large. Over one group, use either the `identical` "
                "all-reduces with PopXL's gradients, or exact gradients without them.",
                op.source,
            )
