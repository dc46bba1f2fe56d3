"""Parallel programs from programs for one replica."""

from xljax.parallel.partitioning import partition
from xljax.parallel.specs import constrain

__all__ = ["constrain", "partition"]
