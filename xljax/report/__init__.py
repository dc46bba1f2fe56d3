"""Ways to look at a program without running it."""

from xljax.report.estimation import estimate
from xljax.report.figures import IpuUsage, RemoteUsage, Report, ShardingGroup, Traffic
from xljax.report.picture import Picture, draw

__all__ = [
    "IpuUsage",
    "Picture",
    "RemoteUsage",
    "Report",
    "ShardingGroup",
    "Traffic",
    "draw",
    "estimate",
]
