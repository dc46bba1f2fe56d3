"""How many ops XLA has to compile, and a warning if there are too many."""

from __future__ import annotations

from collections import Counter

from xljax.ir.graph import Graph
from xljax.tracing import outlining
from xljax.tracing.usage import Usage

LARGE = 10_000
"""This many ops can take XLA half a minute and a gigabyte, and twice as many far more."""


def copies_of_graphs(usage: Usage) -> Counter[Graph]:
    """Return how often XLA compiles each graph: once for each call, unless it is outlined."""
    *_, main = usage.schedules
    copies = Counter([main])
    kept = outlining.worth_outlining(usage) if outlining._KEEP_CALL else ()
    for graph, ops in reversed([*usage.schedules.items()]):  # callers come first
        if graph in kept:
            copies[graph] = 1
        for callee in (callee for op in ops for callee in op.operator.callees):
            copies[callee.graph] += copies[graph]
    return copies


def count_ops(usage: Usage) -> int:
    """Return the number of ops that XLA sees, and warn if there are too many."""
    copies = copies_of_graphs(usage)
    sizes = Counter({graph: copies[graph] * len(ops) for graph, ops in usage.schedules.items()})
    if (total := sizes.total()) >= LARGE:
        ((graph, size),) = sizes.most_common(1)
        source, _ = Counter(op.source for op in usage.schedules[graph]).most_common(1)[0]
        each = f", which is compiled anew for each of {copies[graph]:,} calls" * (copies[graph] > 1)
        graph.ir._warn(
            f"XLA has to compile {total:,} ops, which can take minutes and gigabytes of memory. "
            f"{size:,} of them are in {graph.describe()} ({source}){each}. Make one graph of what "
            "repeats, and loop over it with `ops.repeat`, which compiles it once. In a JAX "
            "function, `jax.lax.scan` does that."
        )
    return total
