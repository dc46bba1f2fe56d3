"""Low-level replica groupings."""

from __future__ import annotations

import xljax
from popart._internal.ir.view_base import View


class ReplicaGrouping(View[xljax.ReplicaGrouping]):
    def getNumReplicas(self) -> int:
        return self.target.num_replicas

    def getStride(self) -> int:
        return self.target.stride

    def getGroupSize(self) -> int:
        return self.target.group_size

    def getNumGroups(self) -> int:
        return self.target.num_groups
