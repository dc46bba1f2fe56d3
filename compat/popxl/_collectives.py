"""PopART's older ways to name a group of replicas and a reduction."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from xljax.ops.collectives.combining import CollectiveOps, check_op

__all__ = ["CommGroup", "CommGroupType", "to_collective_op"]


class CommGroupType(enum.Enum):
    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass
class CommGroup:
    """A description that programs can still make. Collectives take a `ReplicaGrouping` instead."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


def to_collective_op(op: CollectiveOps) -> CollectiveOps:
    """Return a reduction as the low-level ops take it, which is by its name."""
    check_op(op)
    return op
