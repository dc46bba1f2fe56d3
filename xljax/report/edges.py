"""Keeping a picture narrow and quick to lay out. Nodes are numbers, in program order."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

Edge: TypeAlias = tuple[int, int]

_NODES_IN_A_ROW = 3
_EDGES_ALONGSIDE = 5


def shortest_first(edges: Iterable[Edge]) -> list[Edge]:
    """Sort edges by the number of nodes that they pass."""
    return sorted(edges, key=lambda edge: (abs(edge[1] - edge[0]), edge))


def thinned(edges: Iterable[Edge]) -> Iterator[Edge]:
    """Yield each node's nearest source, and other edges while few pass any one node."""
    passing: Counter[int] = Counter()
    reached = set()
    for tail, head in shortest_first(edges):
        passed = range(tail + 1, head)
        if head not in reached or all(passing[node] < _EDGES_ALONGSIDE for node in passed):
            passing.update(passed)
            reached.add(head)
            yield tail, head


def struts(count: int, edges: Iterable[Edge]) -> Iterator[Edge]:
    """Yield invisible edges that push nodes down, where a row would hold too many."""
    sources = defaultdict(list)
    for tail, head in edges:
        sources[head].append(tail)
    rows: list[int] = []
    for node in range(count):
        row = max((rows[tail] + 1 for tail in sources[node] if tail < node), default=0)
        if (above := node - _NODES_IN_A_ROW) >= 0 and row <= rows[above]:
            row = rows[above] + 1
            yield above, node
        rows.append(row)
