"""The options with which XLA compiles our programs."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import Any

import jax

_REGIONS = "xla_cpu_copy_insertion_use_region_analysis"
_NAME = r"%[\w.-]+"


def compile_plainly(lowered: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    """Compile a function. An option that the user has set in `XLA_FLAGS` keeps that value."""
    if platform != "cpu":  # another compiler may need the passes that are turned off below
        return lowered.compile()
    # This saves up to half of XLA's time, and changes that of a step by no more than noise.
    options: dict[str, Any] = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}
    if jax.__version_info__ < (0, 12):
        # Otherwise this XLA copies most variables that a step both reads and updates.
        options[_REGIONS] = True
    text = module_text(lowered) if jax.__version_info__ < (0, 12) else ""
    if jax.__version_info__ < (0, 11) and "optimization_barrier" in text:
        # This XLA removes barriers before it fuses, and cannot fuse a whole loop that has one.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    flags = os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in options.items() if name not in flags}
    compiled = lowered.compile(options)
    may_fuse_loops = "stablehlo.while" in text and "xla_disable_hlo_passes" not in options
    if _REGIONS in options and may_fuse_loops and _fused_loop_shares(compiled.as_text() or ""):
        # Region analysis drops a copy by ordering the loop and an op, and fusion loses that order.
        return lowered.compile(options | {_REGIONS: False})
    return compiled


def _fused_loop_shares(hlo: str) -> bool:
    """Return whether a loop that XLA fused into one kernel shares an operand with another op."""
    pending = re.findall(rf" call\(({_NAME})\).*xla_cpu_small_call", hlo)
    if not pending:
        return False
    mentions = Counter(re.findall(_NAME, hlo))
    views = dict(re.findall(rf"({_NAME}) = .*? (?:tuple|bitcast)\(([^)]*)\)", hlo))
    constants = set(re.findall(rf"({_NAME}) = \S+ constant\(", hlo))
    while pending:
        if (name := pending.pop()) not in constants and mentions[name] > 2:
            return True
        pending += re.findall(_NAME, views.get(name, ""))
    return False


def module_text(lowered: jax.stages.Lowered) -> str:
    """Return a function's StableHLO, without the values of large constants."""
    module: Any = lowered.compiler_ir()
    return module.operation.get_asm(large_elements_limit=16)
