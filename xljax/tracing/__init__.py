"""Graphs as jaxprs. Mutation ends here: what comes out is pure."""

from xljax.tracing.program import Program, neutral_config, trace

__all__ = ["Program", "neutral_config", "trace"]
