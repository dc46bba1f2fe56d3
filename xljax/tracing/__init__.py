"""Tracing graphs, with their in-place ops and state, into pure jaxprs."""

from xljax.jax_config import neutral_config
from xljax.tracing.program import Program, Signature, check, trace, trace_phases

__all__ = ["Program", "Signature", "check", "neutral_config", "trace", "trace_phases"]
