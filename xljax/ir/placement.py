"""Which IPU and tile set a tensor is on. Only ops are placed, so a tensor asks its neighbours."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from xljax.ir.settings import Placement

if TYPE_CHECKING:
    from xljax.ir.tensor import Tensor


def placement_of(tensor: Tensor) -> Placement | None:
    """Return the placement that the tensor's producer gives it, or else its lowest consumer."""
    return _of_producer(tensor) or _of_consumers(tensor)


def _of_producer(tensor: Tensor) -> Placement | None:
    """Walk back to the op that made the value, into calls and out through their inputs."""
    seen = set()
    pending = [iter([tensor])]  # lazily, as the first of many call sites usually tells
    origins = []
    while pending:
        if (t := next((t for t in pending[-1] if t not in seen), None)) is None:
            pending.pop()
            continue
        seen.add(t)
        if (op := t.producer) is None:
            origins.append(t)
            pending.append(_arguments_for(t))
        elif op.operator.callees:
            callee = op.operator.callees[0]
            if (result := callee.graph.output_at(callee.first_output + t.output_index)) is not None:
                pending.append(iter([result]))
        elif (placement := op.operator.output_placement(op, t.output_index)).ipu is not None:
            return placement
    # A variable that is passed to a call is where its other consumers put it.
    return next(filter(None, (_of_consumers(t) for t in origins if t is not tensor)), None)


def _arguments_for(tensor: Tensor) -> Iterator[Tensor]:
    """Yield what each call site passes for a graph input."""
    graph = tensor.graph
    if graph.call_sites and tensor in (inputs := graph.inputs):
        for site in graph.call_sites:
            for callee in site.operator.callees:
                argument = site.input_at(callee.first_input + inputs.index(tensor))
                if callee.graph is graph and argument is not None:
                    yield argument


def _of_consumers(tensor: Tensor) -> Placement | None:
    found = set()
    seen = {tensor}
    pending = [tensor]
    while pending:
        t = pending.pop()
        for op in t.consumers:
            for index in op.indices_of(t):
                if (parameter := op.parameter_at(index)) is not None:
                    if parameter not in seen:
                        seen.add(parameter)
                        pending.append(parameter)
                elif (placement := op.operator.input_placement(op, index)) == Placement():
                    return placement  # nothing is lower
                elif placement.ipu is not None:
                    found.add(placement)
    return min(found, default=None)
