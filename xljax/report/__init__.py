"""Ways to look at a program without running it."""

from xljax.report.estimation import estimate
from xljax.report.figures import IpuUsage, RemoteUsage, Report, ShardingGroup, Traffic

__all__ = ["IpuUsage", "RemoteUsage", "Report", "ShardingGroup", "Traffic", "estimate"]
