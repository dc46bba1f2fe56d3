"""The limit on how deeply graphs nest. JAX and XLA recurse once for each level."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from xljax.analysis.folds import fold
from xljax.errors import ProgramError
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import reachable_graphs
from xljax.ops.control_flow.operators import Conditional

MAX_DEPTH = 100
"""A call counts one level, and a loop or a conditional two. At 200, XLA's stack overflows."""
_FRAMES_PER_GRAPH = 60


def check_nesting(root: Graph) -> None:
    """Raise ProgramError if graphs nest too deeply, or else set a recursion limit that fits."""

    def depths(graph: Graph, ops: Sequence[Op], known: Mapping[Graph, int]) -> int:
        deepest = 0
        for op in ops:
            for callee in op.operator.callees:
                # A loop calls its body through a wrapper, which is its second level.
                levels = isinstance(op.operator, Conditional) + (not callee.graph._is_glue)
                deepest = max(deepest, levels + known[callee.graph])
            if deepest > MAX_DEPTH:
                raise ProgramError(
                    f"Graphs are nested more than {MAX_DEPTH} levels deep in {op.describe()} of "
                    f"{graph.describe()}. A call counts one level, and a loop or a conditional "
                    "two. Call the graphs one after another, or use one `ops.repeat`."
                )
        return deepest

    depth = fold({graph: graph.ops for graph in reachable_graphs(root)}, depths)[root]
    if depth > 8:
        # The limit stays raised, as JAX may trace the result of `to_jax` at any later time.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_GRAPH * depth))
