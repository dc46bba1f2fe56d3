"""The options with which XLA compiles our programs."""

from __future__ import annotations

import os
from typing import Any

import jax


def compile_plainly(lowered: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    """Compile a function. An option that the user has set in `XLA_FLAGS` keeps that value."""
    if platform != "cpu":  # another compiler may need the passes that are turned off below
        return lowered.compile()
    # This saves up to half of XLA's time, and changes that of a step by no more than noise.
    options: dict[str, Any] = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}
    if jax.__version_info__ < (0, 12):
        # Otherwise this XLA copies most variables that a step both reads and updates.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
    if jax.__version_info__ < (0, 11) and "optimization_barrier" in module_text(lowered):
        # This XLA removes barriers before it fuses, and cannot fuse a whole loop that has one.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    flags = os.environ.get("XLA_FLAGS", "")
    return lowered.compile({name: value for name, value in options.items() if name not in flags})


def module_text(lowered: jax.stages.Lowered) -> str:
    """Return a function's StableHLO, without the values of large constants."""
    module: Any = lowered.compiler_ir()
    return module.operation.get_asm(large_elements_limit=16)
