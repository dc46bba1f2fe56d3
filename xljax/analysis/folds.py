"""Summarising each graph once, from the summaries of the graphs that it calls."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import Schedules
from xljax.ops.control_flow.operators import Repeat

S = TypeVar("S")
K = TypeVar("K")


def fold(
    schedules: Schedules, summarise: Callable[[Graph, Sequence[Op], Mapping[Graph, S]], S]
) -> dict[Graph, S]:
    """Return `summarise(graph, ops, summaries)` for each graph. Callees are summarised first."""
    summaries: dict[Graph, S] = {}
    for graph, ops in schedules.items():
        summaries[graph] = summarise(graph, ops, summaries)
    return summaries


def repetitions(op: Op) -> int:
    """Return how often an op runs the graph that it calls."""
    return op.operator.count if isinstance(op.operator, Repeat) else 1


def once(op: Op) -> int:
    """Return 1. As a Tally's `times`, it counts a loop's body once."""
    return 1


class Tally(Generic[K]):
    """The fold that adds things up through calls, loops and branches.

    Args:
        schedules: The program.
        count: Returns what an op itself adds, as keys or as a mapping from keys to amounts.
        on_entry: Returns what entering a graph adds, in the same form.
        either: Combines the branches of a conditional. By default each key takes its maximum.
        times: Returns how often an op's callee is counted. By default, as often as it runs.
    """

    def __init__(
        self,
        schedules: Schedules,
        count: Callable[[Op], Iterable[K]],
        *,
        on_entry: Callable[[Graph], Iterable[K]] = lambda _: (),
        either: Callable[[Counter[K], Counter[K]], Counter[K]] = operator.or_,
        times: Callable[[Op], int] = repetitions,
    ) -> None:
        self._count, self._on_entry, self._either, self._times = count, on_entry, either, times
        self.of_graphs = fold(schedules, self._total)
        """The total for one execution of each graph."""

    def of(self, ops: Iterable[Op], entered: Graph | None = None) -> Counter[K]:
        """Return the total for some ops and, if one is given, for entering their graph."""
        return self._total(entered, ops, self.of_graphs)

    def _total(
        self, entered: Graph | None, ops: Iterable[Op], known: Mapping[Graph, Counter[K]]
    ) -> Counter[K]:
        total = Counter(() if entered is None else self._on_entry(entered))
        calls: Counter[tuple[Graph, ...]] = Counter()
        for op in ops:
            if own := self._count(op):
                total.update(own)
            if callees := op.operator.callees:
                calls[tuple(callee.graph for callee in callees)] += self._times(op)
        for alternatives, times in (+calls).items():
            each = functools.reduce(self._either, map(known.__getitem__, alternatives))
            total.update({key: times * amount for key, amount in each.items()})
        return total
