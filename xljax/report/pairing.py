"""Pairing each custom op's gradient with the forward op whose work it shares.

A gradient's jaxpr computes the forward function again from the same operands. XLA merges the two,
unless a loop, a branch or an isolated call lies between. Forward values then stay live until the
backward pass, and their arithmetic is done only once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import Schedules, in_a_run
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call
from xljax.ops.custom import Custom, OpenedCall


def custom_of(op: Op) -> Custom | None:
    """Return the JAX function that an op stands for, if any."""
    operator = op.operator.custom if isinstance(op.operator, OpenedCall) else op.operator
    return operator if isinstance(operator, Custom) else None


class Use(NamedTuple):
    """A function and its operands, as tensors of one graph. None stands for a constant."""

    function: int
    operands: tuple[Tensor | None, ...]
    is_gradient: bool


class End(NamedTuple):
    """A forward or gradient op, as seen from a graph that holds it or calls it."""

    op: Op
    site: Op
    """The op of that graph which is `op` itself, or the call that leads to it."""
    inner: Use | None
    """The same use in terms of the graph that `site` calls, or None if `site` is `op`."""
    results: tuple[Tensor | None, ...]
    """For a forward op, the tensors of that graph which hold its results."""


class Pair(NamedTuple):
    """A forward op as `start` and its gradient as `end`. Either is None if outside the graph."""

    gradient: Op
    start: End | None
    end: End | None


Context: TypeAlias = frozenset[tuple[Use, Op]]
"""The uses in a graph whose partners are in its caller, each with the pair's gradient op."""
ALONE: Context = frozenset()


class Pairing:
    """Finds the pairs of forward and gradient ops in a program, also across calls."""

    def __init__(self, schedules: Schedules) -> None:
        customs = (custom_of(op) for ops in schedules.values() for op in ops)
        self._forward = {id(c.forward) for c in customs if c and c.forward and c.can_be_opened}
        self._same: dict[Tensor, Tensor | None] = {}
        self._loose: dict[Graph, dict[Use, End]] = {}
        self.inside: dict[Graph, list[Pair]] = defaultdict(list)
        """The pairs that have both ends in a graph, or in different calls that it makes."""
        for graph, ops in schedules.items():
            self._loose[graph] = self._match(graph, in_a_run(ops)) if self._forward else {}

        self.contexts: dict[Graph, dict[Context, None]] = {graph: {} for graph in schedules}
        """The ways in which each graph is called."""
        self.contexts[next(reversed(self.contexts))][ALONE] = None
        for graph in reversed(self.contexts):
            for context in self.contexts[graph]:
                inner = self.of_calls(self.pairs(graph, context))
                for op in schedules[graph]:
                    for callee in op.operator.callees:
                        self.contexts[callee.graph][inner.get(op, ALONE)] = None

    def pairs(self, graph: Graph, context: Context) -> list[Pair]:
        """Return the pairs that have an end in a graph."""
        pairs = [*self.inside[graph]]
        for use, gradient in context:
            end = self._loose[graph][use]
            pairs.append(Pair(gradient, *((None, end) if use.is_gradient else (end, None))))
        return pairs

    @staticmethod
    def of_calls(pairs: Iterable[Pair]) -> dict[Op, Context]:
        """Return the contexts of the graphs that the ends of some pairs lie in."""
        ends = defaultdict(list)
        for pair in pairs:
            for end in (pair.start, pair.end):
                if end and end.inner:
                    ends[end.site].append((end.inner, pair.gradient))
        return {site: frozenset(each) for site, each in ends.items()}

    def _match(self, graph: Graph, ops: Sequence[Op]) -> dict[Use, End]:
        """Record the pairs within a graph, and return the unpaired ends that callers may pair."""
        loose: dict[Use, End] = {}
        for op in ops:
            for use, end in self._ends(op):
                if use.is_gradient and (start := loose.pop(use._replace(is_gradient=False), None)):
                    self.inside[graph].append(Pair(end.op, start, end))
                else:
                    loose.setdefault(use, end)
        visible = {None, *graph.inputs, *map(self._original, graph.outputs)}
        return {use: end for use, end in loose.items() if visible.issuperset(use.operands)}

    def _ends(self, op: Op) -> Iterator[tuple[Use, End]]:
        if custom := custom_of(op):
            operands = (*map(self._original, op.operands),)
            if custom.forward and custom.can_be_opened:
                saved = operands[len(operands) - len(custom.forward.input_specs) :]
                yield Use(id(custom.forward), saved, True), End(op, op, None, ())
            if id(custom) in self._forward:
                yield Use(id(custom), operands, False), End(op, op, None, (*op.results,))
        elif isinstance(call := op.operator, Call) and not call.isolated:
            outer = self._across(op, call.graph)
            for use, end in self._loose[call.graph].items():
                own = use._replace(operands=(*map(outer.get, use.operands),))
                yield own, End(end.op, op, use, (*map(outer.get, end.results),))

    def _across(self, site: Op, graph: Graph) -> Mapping[Tensor | None, Tensor | None]:
        """Return the caller's tensor for each input and output of a graph."""
        outer: dict[Tensor | None, Tensor | None] = {None: None}
        outer.update(zip(graph.inputs, map(self._original, site.operands)))
        for inner, t in zip(graph.outputs, site.results):
            self._same[t] = outer.setdefault(self._original(inner), t)
        return outer

    def _original(self, t: Tensor) -> Tensor | None:
        """Return a tensor as it was before calls passed it through, or None for a constant."""
        return None if isinstance(t, Constant) else self._same.get(t, t)
