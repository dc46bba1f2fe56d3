"""PopART's older ways to name a group of replicas and a reduction."""

from __future__ import annotations

from popart import CommGroup, CommGroupType
from xljax.ops.collectives.combining import CollectiveOps, check_op

__all__ = ["CommGroup", "CommGroupType", "to_collective_op"]


def to_collective_op(op: CollectiveOps) -> CollectiveOps:
    """Return a reduction as the low-level ops take it, which is by its name."""
    check_op(op)
    return op
