"""PopART's names for xljax's exceptions, and for the internals that PopXL programs reach into."""

import xljax
from popart import _internal
from xljax.errors import InternalError, ProgramError, RunError

__all__ = [
    "_internal",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "versionString",
]

popart_exception = ProgramError
popart_internal_exception = InternalError
popart_runtime_error = RunError


def versionString() -> str:
    return f"xljax {xljax.__version__}"
