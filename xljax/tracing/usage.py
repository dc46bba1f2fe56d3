"""Which of the state each graph touches, and how often."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xljax.analysis import Tally
from xljax.analysis.assumptions import Assumptions, unproven
from xljax.analysis.equality import Equality
from xljax.analysis.folds import once
from xljax.analysis.interpreter import stored_buffers
from xljax.analysis.offsets import doubtful_offsets
from xljax.analysis.variable_layout import Layout
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.schedule import Schedules, in_a_run, reachable_graphs
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call
from xljax.ops.custom import Custom
from xljax.ops.exchange import RemoteStore, transfers_of
from xljax.ops.printing import PrintTensor
from xljax.tracing import non_finite
from xljax.tracing.agreement import Agreements
from xljax.tracing.state import Apart, Cursor, Key, Recording, Signal, UndoLog, UndoOffsets


class Probes(NamedTuple):
    """What to observe in a run."""

    watched: Collection[Tensor] = ()
    debug_nans: bool = False
    compared: Collection[Variable] | None = None
    """The variables that `check_replicas` compares, or None if that check is off altogether."""


NO_PROBES = Probes()
_CHEAP_COPY = 2**17
"""Up to this many bytes, copying a buffer is about as fast as updating it in place."""


class Footprint(NamedTuple):
    """The state that some ops and their callees read or change."""

    keys: list[Key]
    changed: list[Key]
    """The keys that are given new values."""

    @classmethod
    def of(cls, uses: Collection[tuple[Key, bool]]) -> Footprint:
        """Return the footprint of some uses, each of which says whether it changes its key."""
        changed = dict.fromkeys(key for key, changes in uses if changes)
        return cls([*dict.fromkeys(key for key, _ in uses)], [*changed])


class Usage:
    """What is known at compile time about a program's use of streams, buffers and replicas.

    Without `layouts`, as for a plain JAX function, nothing is known of the replicas.
    """

    def __init__(
        self,
        schedules: Schedules,
        transfers: int,
        probes: Probes,
        layouts: Mapping[Variable, Layout] | None,
    ) -> None:
        *_, main = schedules
        self.schedules, self.layouts = schedules, layouts or {}
        self.edits = main.ir._journal.edits
        """The Ir's count of edits when it was compiled, by which later edits are detected."""
        self.is_whole_program = layouts is not None
        self.debug_nans = probes.debug_nans
        self.watched: dict[Graph, list[Tensor]] = {graph: [] for graph in schedules}
        for t in dict.fromkeys(probes.watched):
            self.watched[t.graph].append(t)

        runs = {graph: in_a_run(ops) for graph, ops in schedules.items()}
        self.least, self.most = (
            Tally(runs, _streams, on_entry=self._if_watched, either=either).of_graphs[main]
            for either in (operator.and_, operator.or_)
        )
        """The fewest and the most times that a run uses each stream and each watched graph."""
        self.recordings = {
            t: Recording(t, self.most[t.graph], self.least[t.graph] == self.most[t.graph])
            for t in probes.watched
        }
        self._transfers, self._doubtful = transfers, doubtful_offsets(schedules)
        self.stored = stored_buffers(schedules)
        count = main.ir.instance_replication_factor
        self.in_place = {b for b in self.stored if count * b.entries * b.spec.nbytes > _CHEAP_COPY}
        """The buffers that are too large to copy. Updating them in place compiles more slowly."""
        self.agreements = Agreements(schedules)
        self.equality: Equality | None = None
        self.assumptions = Assumptions()
        self.has_other_checks = self._any_check()
        """Whether a run may fail even if `check_replicas` finds nothing."""
        if layouts is not None and main.ir.replication_factor > 1:
            self._find_equal(self.has_other_checks, probes.compared)
            if not self.has_other_checks and not self.assumptions.are_proven:
                self._find_equal(True, probes.compared)  # as a comparison can stop a run too
        self.may_fault = self._any_check() or not self.assumptions.are_proven
        branches = {callee.graph for op in self.assumptions.forks for callee in op.operator.callees}
        self.forked = {graph for branch in branches for graph in reachable_graphs(branch)}
        """The graphs that some members of a group may run without the others."""
        stores = Tally(runs, _stores).of_graphs[main] if self.may_fault else {}
        self.logs = {
            buffer: UndoLog(buffer, count)
            for buffer, count in stores.items()
            if buffer in self.in_place and buffer._residents and count < buffer.entries
        }
        """The undo logs of large buffers with variables, which spare a copy of the whole buffer."""
        self.uses = Tally(schedules, self._uses_of, on_entry=self._recorded, times=once)

    def may_overrun(self, resource: Stream | RemoteBuffer, inputs: Sequence[Tensor]) -> bool:
        """Return whether a transfer with these inputs could reach past the last row."""
        if isinstance(resource, Stream):
            return self.most[resource] > self._transfers
        return (resource, inputs[1]) in self._doubtful

    def footprint(self, of: Graph | Op) -> Footprint:
        """Return the state, apart from tensors, that a graph or an op touches."""
        return Footprint.of(
            self.uses.of_graphs[of] if isinstance(of, Graph) else self.uses.of([of])
        )

    def _find_equal(self, may_fail: bool, compared: Collection[Variable] | None) -> None:
        self.equality = self.agreements.equality = Equality(self.schedules, self.layouts, may_fail)
        if compared is not None:
            self.assumptions = unproven(self.equality, self.layouts, compared)

    def _if_watched(self, graph: Graph) -> list[Stream | Graph]:
        return [graph] if self.watched[graph] else []

    def _recorded(self, graph: Graph) -> Iterator[tuple[Key, bool]]:
        for recording in map(self.recordings.__getitem__, self.watched[graph]):
            yield recording, True
            yield Cursor(recording), True

    def _any_check(self) -> bool:
        return any(self._checks(op) for ops in self.schedules.values() for op in ops)

    def _checks(self, op: Op) -> bool:
        """Return whether an op has something to verify in a run."""
        if type(op.operator).checks is not Operator.checks or self.agreements.needed_by(op):
            return True
        if op in self.assumptions.operands or (self.debug_nans and non_finite.is_suspect(op)):
            return True
        return any(
            self.may_overrun(resource, transfer.inputs(op))
            for transfer in transfers_of(op)
            for resource in transfer.operator.resources
        )

    def _uses_of(self, op: Op) -> list[tuple[Key, bool]]:
        uses: list[tuple[Key, bool]] = [(Signal.FAULT, True)] * self._checks(op)
        if (groups := self.assumptions.operands.get(op)) is not None:
            uses += [(Signal.TRUSTED, False), *[(Apart(groups), False)] * (op.graph in self.forked)]
        match op.operator:
            case Call(isolated=True):
                uses.append((Signal.LIVE, False))
            case PrintTensor(print_self=True) | Custom(leaves_jax=True):
                uses.append((Signal.TURN, True))
        for transfer in transfers_of(op):
            for resource in transfer.operator.resources:
                uses += self._transfer_uses(resource, transfer.operator.loads)
        return uses

    def _transfer_uses(
        self, resource: Stream | RemoteBuffer, loads: bool
    ) -> Iterable[tuple[Key, bool]]:
        if isinstance(resource, Stream):
            yield resource, not loads
            yield Cursor(resource), True
            return
        yield resource, not loads or resource in self.in_place
        if loads and resource in self.in_place:
            yield Signal.LIVE, False
        if not loads and self.may_fault:
            yield Signal.FAULT, False
        if not loads and (log := self.logs.get(resource)):
            yield Signal.LIVE, False
            yield log, True
            yield UndoOffsets(log), True
            yield Cursor(log), True


def _streams(op: Op) -> list[Stream | Graph]:
    return [resource for resource in op.operator.resources if isinstance(resource, Stream)]


def _stores(op: Op) -> list[RemoteBuffer]:
    return [t.operator.buffer for t in transfers_of(op) if isinstance(t.operator, RemoteStore)]
