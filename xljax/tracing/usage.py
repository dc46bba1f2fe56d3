"""Which of the state each graph touches, and how often."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.remote import RemoteBuffer
from xljax.ir.settings import ExecutionContext
from xljax.ir.streams import Stream
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call, Conditional, Repeat
from xljax.ops.exchange import RemoteStore, transfers_of
from xljax.ops.printing import PrintTensor
from xljax.tracing import non_finite
from xljax.tracing.agreement import Agreements
from xljax.tracing.offsets import doubtful_offsets
from xljax.tracing.state import Cursor, Key, Recording, Signal


class Probes(NamedTuple):
    """What to observe in a run."""

    watched: Collection[Tensor] = ()
    debug_nans: bool = False


NO_PROBES = Probes()


@dataclass
class Uses:
    """The fewest and the most times that some ops use each stream and run each watched graph."""

    least: Counter[Stream | Graph] = field(default_factory=Counter)
    most: Counter[Stream | Graph] = field(default_factory=Counter)


@dataclass
class Footprint:
    """The state that some ops touch, through their callees too. Each key says if it changes."""

    changes: dict[Key, bool] = field(default_factory=dict)

    def add(self, key: Key, changes: bool) -> None:
        """Record a use of a piece of state."""
        self.changes[key] = self.changes.get(key, False) or changes

    @property
    def keys(self) -> list[Key]:
        """All the state that is touched."""
        return list(self.changes)

    @property
    def changed(self) -> list[Key]:
        """The state that is given new values."""
        return [key for key, changes in self.changes.items() if changes]


class Usage:
    """What can be told before a run about a program's use of streams, buffers and replicas."""

    def __init__(
        self, schedules: Mapping[Graph, Sequence[Op]], transfers: int, probes: Probes
    ) -> None:
        self.watched: dict[Graph, list[Tensor]] = {graph: [] for graph in schedules}
        for t in dict.fromkeys(probes.watched):
            self.watched[t.graph].append(t)
        uses: dict[Graph, Uses] = {}
        for graph, ops in schedules.items():
            in_run = (op for op in ops if not graph.is_main or op.phase is ExecutionContext.Normal)
            self.uses = uses[graph] = _count_uses(in_run, uses)  # the main graph comes last
            if self.watched[graph]:
                self.uses.least[graph] = self.uses.most[graph] = 1
        least, most = self.uses.least, self.uses.most
        self._overrun = {stream for stream, n in most.items() if n > transfers}
        self.recordings = {
            t: Recording(t, most[t.graph], least[t.graph] == most[t.graph]) for t in probes.watched
        }
        self.debug_nans = probes.debug_nans
        self._doubtful = doubtful_offsets(schedules)
        self.stored = {
            transfer.operator.buffer
            for ops in schedules.values()
            for op in ops
            for transfer in transfers_of(op)
            if isinstance(transfer.operator, RemoteStore)
        }
        self.agreements = Agreements(schedules)
        self._may_fault = any(self._checks(op) for ops in schedules.values() for op in ops)
        self.footprints: dict[Graph, Footprint] = {}
        for graph, ops in schedules.items():
            self.footprints[graph] = self.footprint(ops, self.watched[graph])

    def may_overrun(self, resource: Stream | RemoteBuffer, inputs: Sequence[Tensor]) -> bool:
        """Return whether a transfer with these inputs could reach past the last row."""
        if isinstance(resource, Stream):
            return resource in self._overrun
        return (resource, inputs[1]) in self._doubtful

    def footprint(self, ops: Iterable[Op], watched: Iterable[Tensor] = ()) -> Footprint:
        """Return the state, apart from tensors, that some ops and watching some tensors touch."""
        footprint = Footprint()
        for t in watched:
            footprint.add(self.recordings[t], True)
            footprint.add(Cursor(self.recordings[t]), True)
        for op in ops:
            for callee in op.operator.callees:
                for key, changes in self.footprints[callee.graph].changes.items():
                    footprint.add(key, changes)
            if isinstance(op.operator, Call) and op.operator.isolated:
                footprint.add(Signal.LIVE, False)
            if self._checks(op):
                footprint.add(Signal.FAULT, True)
            if isinstance(op.operator, PrintTensor) and op.operator.print_self:
                footprint.add(Signal.PRINTS, True)
            for transfer in transfers_of(op):
                for resource in transfer.operator.resources:
                    self._add_transfer(footprint, resource, transfer.operator.loads)
        return footprint

    def _checks(self, op: Op) -> bool:
        """Return whether an op has something to verify in a run."""
        if type(op.operator).checks is not Operator.checks or self.agreements.needed_by(op):
            return True
        if self.debug_nans and non_finite.is_suspect(op):
            return True
        return any(
            self.may_overrun(resource, transfer.inputs(op))
            for transfer in transfers_of(op)
            for resource in transfer.operator.resources
        )

    def _add_transfer(self, to: Footprint, resource: Stream | RemoteBuffer, loads: bool) -> None:
        if isinstance(resource, Stream):
            to.add(resource, not loads)
            to.add(Cursor(resource), True)
        else:
            to.add(resource, resource in self.stored)
            if loads and resource in self.stored:
                to.add(Signal.LIVE, False)
            if not loads and self._may_fault:
                to.add(Signal.FAULT, False)


def _count_uses(ops: Iterable[Op], of_graphs: Mapping[Graph, Uses]) -> Uses:
    uses = Uses()
    for op in ops:
        inner = [of_graphs[callee.graph] for callee in op.operator.callees]
        if isinstance(op.operator, Conditional):
            least, most = inner[0].least & inner[1].least, inner[0].most | inner[1].most
        elif inner:
            times = op.operator.count if isinstance(op.operator, Repeat) else 1
            least, most = _times(inner[0].least, times), _times(inner[0].most, times)
        elif resources := op.operator.resources:
            least = most = Counter(r for r in resources if isinstance(r, Stream))
        else:
            continue
        uses.least.update(least)
        uses.most.update(most)
    return uses


def _times(counts: Counter[Stream | Graph], factor: int) -> Counter[Stream | Graph]:
    return Counter({used: count * factor for used, count in counts.items()})
