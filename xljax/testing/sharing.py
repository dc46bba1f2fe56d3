"""Finding the inputs and losses that a group of replicas must share for a gradient to be right.

Some collectives assume that all members have the same operand, or the same gradient of the result.
Their gradients are right only if the inputs that those values come from are shared too. Sharing is
given as labels: for each replica, the first replica that has the same value.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from xljax.analysis.checks.validation import validate
from xljax.analysis.interpreter import Analysis, Facts
from xljax.ir.aliasing import targets_of
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.transport import Groups
from xljax.transforms.gradients.modes import CollectiveGradients, as_differentiated


class _Made(enum.Enum):
    """How often the loss counts the result of a collective."""

    OWN = enum.auto()
    """It counts once for each member, even if their values are equal."""
    SHARED = enum.auto()
    """It counts once for the whole group."""


Origin: TypeAlias = Tensor | _Made
Origins: TypeAlias = frozenset[tuple[Groups, Origin]]
"""For each grouping, the inputs and collectives that can make a value differ within a group."""


def shared_labels(
    graph: Graph,
    losses: Sequence[Tensor],
    collectives: CollectiveGradients,
    values: Sequence[np.ndarray],
) -> dict[Tensor, np.ndarray]:
    """Return, for each input and loss, the first replica with which each replica shares it.

    Args:
        graph: The forward graph.
        losses: Its tensors that are given gradients.
        collectives: The mode that it is differentiated in.
        values: The inputs' values, if given. Replicas whose rows differ never share an input.
    """
    sharing = _Sharing(graph, losses, collectives)
    inputs = {t: sharing.of_input(t) for t in graph.inputs}
    for t, rows in zip(graph.inputs, values):
        keys = [(label, row.tobytes()) for label, row in zip(inputs[t], rows)]
        inputs[t] = np.array([*map(keys.index, keys)])
    return {t: sharing.of_loss(t, inputs) for t in losses} | inputs


class _Sharing(Analysis[Origins]):
    fixed = frozenset()

    def __init__(
        self, graph: Graph, losses: Iterable[Tensor], collectives: CollectiveGradients
    ) -> None:
        super().__init__(validate(graph.ir, graph))
        self._replicas = graph.ir.replication_factor
        self._collectives = {
            op: collective
            for ops in self.schedules.values()
            for op in ops
            if (collective := as_differentiated(op, collectives).operator.collective)
        }
        self._groupings = {
            c.groups_among(self._replicas) for c in self._collectives.values() if c.shared
        }
        self._facts: Facts[Origins] = {
            t: frozenset((groups, t) for groups in self._groupings) for t in graph.inputs
        }
        self.unknown = self.join_all(self._facts.values())
        self._shared_over: dict[Origin, set[Groups]] = defaultdict(set)
        self.follow(self.schedules[graph], self._facts)
        for fact in (self.read(t, self._facts) for t in losses):
            for groups in self._groupings:
                if (groups, _Made.SHARED) in fact and (groups, _Made.OWN) not in fact:
                    self._require(fact, groups)

    def of_input(self, t: Tensor) -> np.ndarray:
        """Return the labels that an input must have for the gradient to be right."""
        return _labels(self._shared_over[t], self._replicas)

    def of_loss(self, t: Tensor, inputs: Mapping[Any, np.ndarray]) -> np.ndarray:
        """Return the labels of a loss, given those of the inputs."""
        shared = set(self._groupings)
        for groups, origin in self.read(t, self._facts):
            if origin is _Made.OWN or (origin in inputs and not _within(groups, inputs[origin])):
                shared.discard(groups)
        return _labels(shared, self._replicas)

    def join(self, first: Origins, second: Origins) -> Origins:
        return first | second

    def compute(self, op: Op, inputs: Sequence[Origins]) -> Sequence[Origins]:
        if (collective := self._collectives.get(op)) is None:
            return super().compute(op, inputs)
        fact, own = self.join_all(inputs), collective.groups_among(self._replicas)
        labels = _labels([own], self._replicas)
        if collective.shared == "operand":
            self._require(fact, own)
        elif collective.shared or (collective.communicates and not collective.depends_on_rank):
            fact = frozenset(pair for pair in fact if not _within(pair[0], labels))
        if collective.shared == "result":
            fact |= {(own, _Made.SHARED)}
        elif not collective.stops_gradient_unexpectedly:
            fact |= {(groups, _Made.OWN) for groups in self._groupings if _meet(groups, labels)}
        return [fact] * len(targets_of(op))

    def _require(self, fact: Origins, shared: Groups) -> None:
        for groups, origin in fact:
            if groups == shared:
                self._shared_over[origin].add(groups)


def _labels(groupings: Collection[Groups], replicas: int) -> np.ndarray:
    """Return the labels of a value that is shared over each of the groupings."""
    labels = np.arange(replicas)
    while not all(_within(groups, labels) for groups in groupings):
        for members in map(Groups.members, groupings):
            labels[members] = labels[members].min(1, keepdims=True)
    return labels


def _within(groups: Groups, labels: np.ndarray) -> bool:
    """Return whether all members of each group have one label."""
    return not np.ptp(labels[groups.members()], 1).any()


def _meet(groups: Groups, labels: np.ndarray) -> bool:
    """Return whether any two members of a group have one label."""
    return any(len(set(row)) < groups.size for row in labels[groups.members()].tolist())
