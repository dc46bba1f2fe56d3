"""Ops that run other graphs."""

from xljax.ops.control_flow.calls import call, call_with_info
from xljax.ops.control_flow.conditionals import conditional, conditional_with_info
from xljax.ops.control_flow.loops import repeat, repeat_with_info
from xljax.ops.control_flow.sites import CallSiteInfo, ConditionalSiteInfo

__all__ = [
    "CallSiteInfo",
    "ConditionalSiteInfo",
    "call",
    "call_with_info",
    "conditional",
    "conditional_with_info",
    "repeat",
    "repeat_with_info",
]
