"""Compiling a reused graph once. XLA inlines calls, and its time grows faster than the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.tracing.state import Cursor, Key, Recording
from xljax.tracing.usage import Usage

# JAX 0.10 has no way to keep a call.
_KEEP_CALL = getattr(getattr(jax, "Inline", None), "XLA_LATE", None)

BIG_PROGRAM = 2000
"""In ops, with calls expanded. In a smaller one, optimising across calls is worth the time."""
_SMALLEST_OUTLINED = 10


def worth_outlining(schedules: Mapping[Graph, Sequence[Op]], usage: Usage) -> set[Graph]:
    """Return the graphs to keep as calls, given all graphs with callees first."""
    sizes: dict[Graph, int] = {}
    for graph, ops in schedules.items():
        sizes[graph] = len(ops) + sum(sizes[c.graph] for op in ops for c in op.operator.callees)
    if max(sizes.values()) < BIG_PROGRAM:
        return set()
    return {
        graph
        for graph, size in sizes.items()
        if len(graph.call_sites) > 1
        and size >= _SMALLEST_OUTLINED
        # XLA copies the whole of anything that a kept call updates.
        and all(map(_is_watching, usage.footprints[graph].changed))
        and not any(site.operator.writes for site in graph.call_sites)
    }


def _is_watching(key: Key) -> bool:
    """Return whether some state records a watched tensor. To copy it beats a long compile."""
    return isinstance(key.table if isinstance(key, Cursor) else key, Recording)


def jit(function: Callable[..., Any], outlined: bool) -> Callable[..., Any]:
    """Return a function that is traced once and, if it can be `outlined`, compiled once."""
    return jax.jit(function, inline=_KEEP_CALL) if outlined and _KEEP_CALL else jax.jit(function)


def is_outlined(call: JaxprEqn) -> bool:
    """Return whether a `jit` equation is to stay a call."""
    return _KEEP_CALL is not None and call.params["inline"] is _KEEP_CALL
