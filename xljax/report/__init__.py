"""Ways to look at a program without running it."""

from xljax.report.estimation import Report, estimate
from xljax.report.picture import Picture, draw
from xljax.report.results import IpuUsage, RemoteUsage, ShardingGroup, Traffic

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
