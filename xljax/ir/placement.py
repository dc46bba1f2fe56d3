"""Which IPU and tile set a tensor is on. Only ops are placed, so it follows from the ops."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from xljax.ir.settings import Placement

if TYPE_CHECKING:
    from xljax.ir.tensor import Tensor


def placement_of(tensor: Tensor, known: dict[Tensor, Placement] | None = None) -> Placement | None:
    """Return where a tensor's producer leaves it, or else the lowest placement of its consumers.

    To ask about many tensors while the program stays as it is, pass the same `known` each time.
    """
    return _of_producer(tensor, {} if known is None else known) or _of_consumers(tensor)


def _of_producer(tensor: Tensor, known: dict[Tensor, Placement]) -> Placement | None:
    """Walk back to the op that made the value, into calls and out through their inputs."""
    seen = set()
    pending = {tensor: iter([tensor])}  # iterators, as the first call site usually decides
    origins = []
    while pending:
        candidates = pending[next(reversed(pending))]
        if (t := next((t for t in candidates if t not in seen), None)) is None:
            pending.popitem()
            continue
        seen.add(t)
        placement, op = known.get(t), t.producer
        if op is not None and not op.operator.callees:
            placement = op.operator.output_placement(op, t.output_index)
        if placement is not None and placement.ipu is not None:
            known.update(dict.fromkeys(pending, placement))
            return placement
        if op is None:
            origins.append(t)
            pending[t] = _arguments_for(t)
        elif op.operator.callees:
            callee = op.operator.callees[0]
            if (result := callee.graph.output_at(callee.first_output + t.output_index)) is not None:
                pending[t] = iter([result])
    # A variable that is passed to a call is where its other consumers put it.
    return next(filter(None, (_of_consumers(t) for t in origins if t is not tensor)), None)


@dataclass
class Arguments:
    """The tensors that the first `count` call sites pass for a graph input, one per `_source`."""

    count: int = 0
    by_source: dict[Hashable, Tensor] = field(default_factory=dict)


def _arguments_for(parameter: Tensor) -> Iterator[Tensor]:
    """Yield what the call sites pass for a graph input, cached so that this takes linear time."""
    graph = parameter.graph
    if (index := graph._input_indices.get(parameter)) is None:
        return
    known = graph.ir._arguments.setdefault(parameter, Arguments())
    yield from known.by_source.values()
    for site in itertools.islice(graph.call_sites, known.count, None):
        firsts = (callee.first_input for callee in site.operator.callees if callee.graph is graph)
        for argument in (site.input_at(first + index) for first in firsts):
            if argument is None:  # it may yet be connected
                graph.ir._arguments.pop(parameter, None)
            else:
                yield known.by_source.setdefault(_source(argument), argument)
        known.count += 1


def _source(t: Tensor) -> Hashable:
    """Return `t` or, for a call's result, a key that is the same for all calls of that graph."""
    if t.producer is None or not (callees := t.producer.operator.callees):
        return t
    return callees[0].graph, callees[0].first_output + t.output_index


def _of_consumers(tensor: Tensor) -> Placement | None:
    found = set()
    seen = {tensor}
    pending = [tensor]
    while pending:
        uses = _uses_of(pending.pop())
        found |= uses.placements
        pending += uses.parameters - seen
        seen |= uses.parameters
    return min(found, default=None)


@dataclass
class Uses:
    """Where the first `count` consumers of a tensor expect it, and which graph inputs it feeds."""

    count: int = 0
    placements: set[Placement] = field(default_factory=set)
    parameters: set[Tensor] = field(default_factory=set)


def _uses_of(t: Tensor) -> Uses:
    """Return a tensor's uses. Only new consumers are looked at, so that this takes linear time."""
    uses = t._uses = t._uses or Uses()
    for op in itertools.islice(reversed(t.consumers), len(t.consumers) - uses.count):
        for index in op.indices_of(t):
            if (parameter := op.parameter_at(index)) is not None:
                uses.parameters.add(parameter)
            elif (placement := op.operator.input_placement(op, index)).ipu is not None:
                uses.placements.add(placement)
    uses.count = len(t.consumers)
    return uses
