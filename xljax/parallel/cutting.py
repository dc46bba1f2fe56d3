"""Cutting a loss into consecutive segments: the stages of a pipeline, or what is recomputed."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from xljax.dataflow.nodes import Block, Node, Step, Value
from xljax.dataflow.scheduling import needs_first, producers
from xljax.ops.marks import stage_boundary_p
from xljax.parallel.plan import misfit
from xljax.report.jaxpr_flops import count_flops

_WIDTH_PENALTY = 0.15
"""How the bytes that cross a cut weigh against balance.

A cut of the median width is as bad as one that misses its ideal place by this fraction of a stage.
"""
_PRODUCTS_RECOMPUTED = range(2, 9)
"""How many products a recomputed segment has: enough to save memory, and at most about a layer."""


class Segment(NamedTuple):
    """A consecutive part of the loss. Its block shares its `Value`s with the whole loss."""

    block: Block
    received: Sequence[Value]
    """The activations that enter it: those from earlier segments that it or a later one needs."""
    updated: Mapping[Value, Value]
    """For each array of the state that it keeps up to date, the new value."""


class Cutter:
    """Finds the places at which a loss can be cut, and cuts it.

    Only activations cross a cut. A value that is computed cheaply from the batch alone or from
    weights alone, such as a mask or a cast weight, is computed again by each segment that needs it.
    The remaining nodes are kept in order, and place `i` is the gap just before the `i`th of them.

    A stage cannot be cut between two uses of an array in `updates`, because the next micro-batch
    would enter the first stage before the second had updated the array.

    Args:
        whole: The loss. Its last outputs are the new values in `updates`.
        weights: Its inputs from the model and the state.
        updates: The new value of each input that the segments have to update themselves.
    """

    def __init__(
        self, whole: Block, weights: Collection[Value], updates: Mapping[Value, Value]
    ) -> None:
        self._whole, self._updates, self._made_by = whole, updates, producers(whole.nodes)
        self._roots: dict[Value, frozenset[Value]] = {v: frozenset([v]) for v in whole.inputs}
        """For each value that is not an activation, the inputs that it is computed from."""
        self._nodes: list[Node] = []
        """The nodes that compute activations."""
        for node in whole.nodes:
            roots = frozenset().union(*(self._roots.get(v, ()) for v in node.inputs))
            is_mixed = len({v in weights for v in roots}) > 1
            follows = any(v.data is None and v not in self._roots for v in node.inputs)
            if follows or is_mixed or node.has_effects or _is_heavy(node):
                self._nodes.append(node)
            else:
                self._roots |= dict.fromkeys(node.outputs, roots)
        self._results = whole.outputs[: len(whole.outputs) - len(updates)]
        self._made = {v: i for i, node in enumerate(self._nodes) for v in node.outputs}
        self._last_use: dict[Value, int] = {}
        self._counters = {
            old
            for old, new in updates.items()
            if new not in self._made and updates.keys() & self._roots.get(new, ()) <= {old}
        }
        """State that depends on no activation or other state, so each stage can keep a copy."""
        self._uses: dict[Value, list[int]] = {v: [] for v in updates}
        """For each array in `updates`, the indices of the nodes that read it or update it."""
        for index, inputs in enumerate([*(node.inputs for node in self._nodes), self._results]):
            for v in inputs:
                self._last_use[v] = index
                for root in self._uses.keys() & self._roots.get(v, ()):
                    self._uses[root].append(min(index, len(self._nodes) - 1))
        for old, new in updates.items():
            self._uses[old] += [self._made[new]] if new in self._made else []
        for old, new in updates.items():  # state made from other state shares its segment
            for root in (self._uses.keys() & self._roots.get(new, ())) - {old}:
                self._counters.discard(root)
                self._uses[old] = self._uses[root] = self._uses[old] + self._uses[root] or [0]

    def into_stages(self, count: int) -> list[Segment]:
        """Cut into `count` stages with about equal arithmetic and few bytes between them.

        If the loss calls `stage_boundary`, only those places are used. The cuts are chosen
        greedily, from first to last.
        """
        widths, free = self._widths(), self._free_places()
        sides = {i: _marked_sides(node) for i, node in enumerate(self._nodes)}
        marks = {index + side for index, own in sides.items() for side in own if side is not None}
        is_marked = any(sides.values())
        places = [place for place in free if place in marks or not is_marked]
        if len(places) < count - 1:
            what = "calls of `stage_boundary`" if is_marked else "places between its ops"
            problem = f"is {count}, but the loss has only {len(places)} {what}"
            if any(None in own for own in sides.values()):
                problem += " outside JAX's loops and branches, which are never cut"
            spans = {v.name: max(uses) - min(uses) for v, uses in self._pinned().items()}
            if any(spans.values()):
                problem += (
                    " at which no state is in use on both sides, as "
                    f"`{max(spans, key=spans.__getitem__)}` is. With one micro-batch it may be"
                )
            raise misfit("stages", problem)
        costs = [0, *itertools.accumulate(map(_cost, self._nodes))]
        share, usual = costs[-1] / count or 1, statistics.median(widths) or 1
        cuts: list[int] = []
        for k in range(1, count):
            rest = [place for place in places if place > max(cuts, default=0)]
            scores = {
                place: abs(costs[place] / share - k) + _WIDTH_PENALTY * widths[place] / usual
                for place in rest[: len(rest) - (count - 1 - k)]
            }
            cuts.append(min(scores, key=scores.__getitem__))
        return self.at(cuts)

    def into_layers(self) -> list[Segment]:
        """Cut into segments to recompute: after every few products, where fewest bytes cross."""
        widths, cuts = self._widths(), [0]
        heavy = [index for index, node in enumerate(self._nodes) if _is_heavy(node)]
        while (
            len(heavy := [index for index in heavy if index >= cuts[-1]]) > _PRODUCTS_RECOMPUTED[0]
        ):
            first, last = (
                heavy[_PRODUCTS_RECOMPUTED[0] - 1],
                heavy[: _PRODUCTS_RECOMPUTED[-1] + 1][-1],
            )
            cuts.append(min(range(first + 1, last + 1), key=widths.__getitem__))
        return self.at(cuts[1:])

    def at(self, cuts: Sequence[int]) -> list[Segment]:
        """Return the segments that result from cutting at some places, given in rising order."""
        segments, alive = list[Segment](), list[Value]()
        for start, end in itertools.pairwise([0, *cuts, len(self._nodes) + 1]):
            own, is_last = self._nodes[start:end], end > len(self._nodes)
            updated = {
                old: self._updates[old]
                for old, uses in self._uses.items()
                if any(start <= use < end for use in uses or [0])
            }
            sent = [v for node in own for v in node.outputs if self._last_use.get(v, -1) >= end]
            outputs = [*dict.fromkeys([*(self._results if is_last else sent), *updated.values()])]
            roots = [*own, *(self._made_by[v] for v in outputs if self._is_repeated(v))]
            nodes = [*needs_first(roots, self._repeated_for, set())]
            made = producers(nodes)
            used = (*(v for node in nodes for v in node.inputs), *outputs)
            inputs = [v for v in dict.fromkeys(used) if v.data is None and v not in made]
            block = Block(f"{self._whole.name}_{len(segments)}", inputs, nodes, outputs)
            segments.append(Segment(block, alive, updated))
            alive = [v for v in (*alive, *sent) if self._last_use[v] >= end]
        return segments

    def _is_repeated(self, v: Value) -> bool:
        """Return whether a value is computed again by each segment that needs it."""
        return v in self._roots and v in self._made_by

    def _repeated_for(self, node: Node) -> list[Node]:
        return [self._made_by[v] for v in node.inputs if self._is_repeated(v)]

    def _widths(self) -> list[int]:
        """Return the bytes that would cross a cut before each node."""
        changes = [0] * (len(self._nodes) + 2)
        for v, index in self._made.items():
            changes[index + 1] += v.type.nbytes
            changes[self._last_use.get(v, index) + 1] -= v.type.nbytes
        return [*itertools.accumulate(changes)]

    def _pinned(self) -> dict[Value, list[int]]:
        """Return the uses of those arrays of the state that must stay within one stage."""
        return {v: uses for v, uses in self._uses.items() if uses and v not in self._counters}

    def _free_places(self) -> dict[int, None]:
        """Return the places at which each array of the state is used on one side only."""
        spans = (range(min(uses) + 1, max(uses) + 1) for uses in self._pinned().values())
        taken = set(itertools.chain.from_iterable(spans))
        return dict.fromkeys(place for place in range(1, len(self._nodes)) if place not in taken)


def _marked_sides(node: Node) -> list[int | None]:
    """Return where each `stage_boundary` in a node asks for a cut: 0 before it, or 1 after it.

    A node such as a `jax.checkpoint` is not opened, so a mark inside moves to its nearer end. A
    mark inside a loop or a branch gives None.
    """
    if not isinstance(step := node.action, Step):
        return []
    if step.name == "stage_boundary":
        return [1] * step.params["is_last"]
    inner = [e for jaxpr in jaxprs_in_params(step.params) for e in _in_order(jaxpr)]
    marks = [i for i, e in enumerate(inner) if e.primitive is stage_boundary_p]
    is_control = step.name in ("scan", "while", "cond")
    return [None if is_control else int(2 * index >= len(inner)) for index in marks]


def _in_order(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield a jaxpr's equations, each followed by those inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _in_order(inner)


def _is_heavy(node: Node) -> bool:
    """Return whether a node is too costly to repeat: a product, a loop or a `jax.checkpoint`."""
    step = node.action
    return isinstance(step, Step) and (step.is_product or step.name in ("scan", "while", "remat2"))


def _cost(node: Node) -> int:
    """Return a rough count of a node's arithmetic operations."""
    if not isinstance(step := node.action, Step):
        return 0
    if step.name == "dot_general":
        (summed, _), _ = step.params["dimension_numbers"]
        return 2 * step.outputs[0].size * math.prod(step.inputs[0].shape[d] for d in summed)
    if step.is_product:
        features = step.inputs[1].shape[step.params["dimension_numbers"].rhs_spec[0]]
        return 2 * step.outputs[0].size * step.inputs[1].size // max(features, 1)
    inner = sum(map(count_flops, jaxprs_in_params(step.params)))
    return max(inner * step.params.get("length", 1), sum(t.size for t in step.outputs))
