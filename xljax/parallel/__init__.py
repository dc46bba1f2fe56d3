"""Parallel programs from programs for one replica, and training under a plan."""

from xljax.parallel.comparison import Comparison, Cost, compare
from xljax.parallel.partitioning import partition
from xljax.parallel.plan import Loss, Plan, stage_boundary
from xljax.parallel.specs import constrain
from xljax.parallel.trainer import Trainer

__all__ = [
    "Comparison",
    "Cost",
    "Loss",
    "Plan",
    "Trainer",
    "compare",
    "constrain",
    "partition",
    "stage_boundary",
]
