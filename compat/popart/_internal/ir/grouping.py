"""Low-level replica groupings."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import get_args

import xljax
from popart._internal.ir.view_base import View
from xljax.errors import ProgramError
from xljax.ir.source import user_source
from xljax.ir.storage.variables import RetrievalMode


class CommGroupType(enum.Enum):
    """The kinds of `CommGroup`: all replicas, consecutive ones, strided ones, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass
class CommGroup:
    """PopART's older description of a group. No op takes it: use a `ReplicaGrouping` instead."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


class ReplicaGrouping(View[xljax.ReplicaGrouping]):
    def getNumReplicas(self) -> int:
        return self.target.num_replicas

    def getStride(self) -> int:
        return self.target.stride

    def getGroupSize(self) -> int:
        return self.target.group_size

    def getNumGroups(self) -> int:
        return self.target.num_groups


class VariableSettings:
    """A grouping, as PopART's variables hold it."""

    def __init__(
        self, grouping: xljax.ReplicaGrouping, retrieval_mode: RetrievalMode | None = None
    ) -> None:
        if retrieval_mode not in (None, *(modes := get_args(RetrievalMode))):
            raise ValueError(
                f"`retrieval_mode` ({user_source()}) is one of {modes}, not {retrieval_mode!r}."
            )
        self._grouping = grouping

    def groups(self, replicaCount: int) -> list[list[int]]:
        """Return the replicas of each group, which are the same in either retrieval mode."""
        if replicaCount != self._grouping.num_replicas:
            raise ProgramError(
                f"{self._grouping!r} is no grouping of {replicaCount} replicas ({user_source()})."
            )
        return [list(group) for group in self._grouping.groups]
