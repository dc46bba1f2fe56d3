"""Compiling a reused graph once. XLA inlines calls, and its time grows faster than the result."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from xljax.analysis.folds import Tally, once
from xljax.ir.graph import Graph
from xljax.tracing.state import Cursor, Key, Recording
from xljax.tracing.usage import Usage

# JAX 0.10 has no way to keep a call.
_KEEP_CALL = getattr(getattr(jax, "Inline", None), "XLA_LATE", None)

BIG_PROGRAM = 2000
"""Programs with fewer ops than this, with calls inlined, are optimised across all calls."""
_SMALLEST_OUTLINED = 10


def worth_outlining(usage: Usage) -> set[Graph]:
    """Return the graphs to keep as calls."""
    expanded = Tally(usage.schedules, lambda _: ["ops"], either=operator.add, times=once).of_graphs
    sizes = {graph: total["ops"] for graph, total in expanded.items()}
    if max(sizes.values()) < BIG_PROGRAM:
        return set()
    return {
        graph
        for graph, size in sizes.items()
        if len(graph.call_sites) > 1
        and size >= _SMALLEST_OUTLINED
        # XLA copies the whole of anything that a kept call updates.
        and all(map(_is_watching, usage.footprint(graph).changed))
        and not any(site.operator.writes for site in graph.call_sites)
    }


def _is_watching(key: Key) -> bool:
    """Return whether some state records a watched tensor. Copying that costs less than inlining."""
    return isinstance(key.table if isinstance(key, Cursor) else key, Recording)


def jit(function: Callable[..., Any], outlined: bool) -> Callable[..., Any]:
    """Return a function that is traced once and, if it can be `outlined`, compiled once."""
    return jax.jit(function, inline=_KEEP_CALL) if outlined and _KEEP_CALL else jax.jit(function)


def is_outlined(call: JaxprEqn) -> bool:
    """Return whether a `jit` equation is to stay a call."""
    return _KEEP_CALL is not None and call.params["inline"] is _KEEP_CALL
