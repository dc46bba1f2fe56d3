"""Graphs as jaxprs. Mutation ends here: what comes out is pure."""

from xljax.tracing.config import neutral_config
from xljax.tracing.program import Program, trace

__all__ = ["Program", "neutral_config", "trace"]
