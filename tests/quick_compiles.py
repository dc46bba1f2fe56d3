"""Most of the tests' time goes to XLA, so `make test` has it generate code in the cheapest way.

`JAX_DISABLE_MOST_OPTIMIZATIONS=1` turns this on. A test with the mark `real_compiler` is compiled
as a user's program is all the same.
"""

import contextlib
import os
from unittest import mock

import jax

_NO_OPTIMIZATIONS = "jax_disable_most_optimizations"

# Each option has its quick value, and then XLA's default.
_OPTIONS = {}
if jax.config.read(_NO_OPTIMIZATIONS) and jax.__version_info__ < (0, 11):
    _OPTIONS = {
        # The older emitters take a third of the time for a small kernel. Newer XLAs lack them.
        "xla_cpu_use_fusion_emitters": (False, True),
        "xla_cpu_parallel_codegen_split_count": (1, 32),
    }

QUICK_FLAGS = " ".join(f"--{name}={str(quick).lower()}" for name, (quick, _) in _OPTIONS.items())


def compile_quickly():
    """Set the flags for this process and those that it starts. JAX must not have computed yet."""
    flags = os.environ.get("XLA_FLAGS", "")
    if QUICK_FLAGS not in flags:
        os.environ["XLA_FLAGS"] = f"{QUICK_FLAGS} {flags}"


@contextlib.contextmanager
def real_compiler():
    """Compile sessions, and whatever else is lowered first, with XLA's defaults meanwhile."""
    defaults = {name: default for name, (_, default) in _OPTIONS.items()}
    original, was_disabled = jax.stages.Lowered.compile, jax.config.read(_NO_OPTIMIZATIONS)

    def with_defaults(lowered, compiler_options=None, **others):
        return original(lowered, defaults | (compiler_options or {}) or None, **others)

    jax.config.update(_NO_OPTIMIZATIONS, False)
    try:
        with mock.patch.object(jax.stages.Lowered, "compile", with_defaults):
            yield
    finally:
        jax.config.update(_NO_OPTIMIZATIONS, was_disabled)
