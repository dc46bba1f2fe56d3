"""Choosing which parts of a program a picture unfolds, and finding the edges between its nodes."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.report.edges import Edge, shortest_first, struts, thinned
from xljax.report.opened import OpenedOps
from xljax.report.parts import Entry, Item, Output, Part, Parts, entries_through, joined

_EDGES_PER_NODE = 3
"""Graphviz needs minutes for a dense graph, even one of few nodes."""


class Outline:
    """A graph, and any others beside it, opened from the largest part down while there is room.

    A graph is opened at only one of its calls, so no op is drawn twice. Custom ops count as
    calls of the graphs that `opened` makes.
    """

    def __init__(
        self,
        graph: Graph,
        beside: Sequence[Graph],
        max_nodes: int | None,
        opened: OpenedOps | None = None,
    ) -> None:
        self._outermost = dict.fromkeys([graph, *beside])
        self._parts = Parts(self._outermost, opened)
        others = [joined(self._parts.standing_alone(other), other.id) for other in beside]
        children = [*self._parts.standing_alone(graph), *others]
        whole = joined(children)
        self.root = Part(whole.counts, whole.ipus, children=children)
        self.opened: dict[Part, Sequence[Part]] = {}
        self._entered: dict[Graph, Entry] = {}
        self._open_up(None)
        folds = max_nodes is not None and len([*self._closed(self.root)]) > max_nodes
        if folds:
            self.opened, self._entered = {}, {}
            self._open_up(max_nodes)

        self.nodes = {part: number for number, part in enumerate(self._closed(self.root))}
        """The parts that are drawn as nodes, numbered in program order."""
        self.frames = {part: number for number, part in enumerate(self.opened)}
        edges = {(tail, head) for tail, head in self._edges() if tail != head}
        kept = shortest_first(thinned(edges) if folds else edges)
        self.edges = sorted(kept[: max_nodes and _EDGES_PER_NODE * max_nodes])
        self.edges_left_out = len(edges) - len(self.edges)
        self.struts = [] if max_nodes is None else [*struts(len(self.nodes), self.edges)]

    def _open_up(self, max_nodes: int | None) -> None:
        """Open parts, the largest first. Under a limit, open only one of those that look alike."""
        room, order, seen = (max_nodes or 0) - 1, itertools.count(), set()
        queue = [(0, next(order), self.root)]
        while queue:
            *_, part = heapq.heappop(queue)
            entries = entries_through(part.item) if isinstance(part.item, Entry) else []
            called = [entry.callee.graph for entry in entries]
            if any(graph in self._entered or graph in self._outermost for graph in called):
                continue
            children = self._parts.inside[called[-1]] if entries else part.children
            available = room + (not entries and not part.title)  # a frame counts as a node
            if max_nodes is not None:
                if part.likeness in seen and not entries:
                    continue
                if len(children) > available or part.is_repetitive:
                    children = self._abridged(part, children, available)
            if children:
                self.opened[part], room = children, available - len(children)
                self._entered |= dict(zip(called, entries))
                seen.add(part.likeness)
                for child in children:
                    heapq.heappush(queue, (-child.counts["op"], next(order), child))

    def _abridged(self, part: Part, children: Sequence[Part], available: int) -> Sequence[Part]:
        """Return a part's children joined into a few stretches, or nothing to keep it closed.

        Only a part that holds a large share of the program's ops is opened in this way.
        """
        if part is self.root:
            return _in_stretches(children, (available + 1) // 2)
        share = part.counts["op"] / max(self.root.counts["op"], 1)
        if available < 8 or share < (0.5 if part.is_repetitive else 0.2):
            return ()
        stretches = _in_stretches(children, available // 2)
        return stretches if len(stretches) > 1 else ()

    def _closed(self, part: Part) -> Iterator[Part]:
        if part in self.opened:
            yield from (node for child in self.opened[part] for node in self._closed(child))
        elif part is not self.root:
            yield part

    def _edges(self) -> Iterator[Edge]:
        node_of = {item: node for part, node in self.nodes.items() for item in part.items()}
        arguments = {
            parameter: site.input_at(index)
            for graph, (site, callee) in self._entered.items()
            for index, parameter in enumerate(graph.inputs, callee.first_input)
        }

        def maker(t: Tensor) -> Item:
            op = t.producer
            if op is None:
                return t
            return op if op in node_of else next(iter(self._parts.entries(op)), op)

        def behind(t: Tensor) -> Tensor | None:
            """Return what a tensor stands for on the other side of an opened call."""
            entry = maker(t)
            if isinstance(entry, Entry) and entry not in node_of:
                return entry.callee.graph.output_at(entry.callee.first_output + t.output_index)
            return arguments.get(t)

        def origin(t: Tensor) -> Item:
            passed = set()  # a half-edited graph can have a cycle
            while t not in passed and (further := behind(t)) is not None:
                passed.add(t)
                t = further
            return maker(t)

        for item, node in node_of.items():
            for source in _sources(item, node_of):
                if isinstance(source, Tensor):
                    yield node_of.get(origin(source), node), node
                elif source is not None:
                    yield node_of[source], node


def _sources(item: Item, node_of: dict[Item, int]) -> Sequence[Tensor | Entry | None]:
    match item:
        case Output(tensor):
            return [tensor]
        case Entry(site, callee):
            return site.inputs[callee.first_input :][: len(callee.graph.inputs)]
        case Op() if item.operator.callees:  # a conditional, where its branches meet
            entries = (Entry(item, callee) for callee in item.operator.callees)
            branches = ([e] if e in node_of else e.callee.graph.outputs for e in entries)
            return [item.input_at(0), *(source for each in branches for source in each)]
        case Op():
            return item.inputs
    return ()


def _in_stretches(parts: Sequence[Part], most: int) -> list[Part]:
    """Join neighbours into at most `most` parts. IPUs and exchanges stay apart if they can."""
    keys: list[Callable[[Part], object]] = [
        lambda part: (part.ipus, part.counts["exchange"] + part.counts["collective"] > 0),
        lambda part: part.ipus,
        lambda part: None,
    ]
    cuts = ([list(alike) for _, alike in itertools.groupby(parts, key)] for key in keys)
    segments = next(cut for cut in cuts if len(cut) <= most)
    spare, total = most - len(segments), sum(map(_weight, parts))
    stretches = []
    for segment in segments:
        ends = [*itertools.accumulate(map(_weight, segment))]
        pieces = 1 + spare * ends[-1] // total
        # A part goes to the piece that holds its middle, so a heavy part has a piece to itself.
        where = {
            p: (2 * end - _weight(p)) * pieces // (2 * ends[-1]) for p, end in zip(segment, ends)
        }
        stretches += [joined([*piece]) for _, piece in itertools.groupby(segment, where.get)]
    return stretches


def _weight(part: Part) -> int:
    return max(part.counts["op"], 1)
