"""Tracing how differences between replicas spread through a program, to explain a failed check."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from xljax.analysis.equality import Labels, after_collective, common
from xljax.analysis.interpreter import Analysis, Entries
from xljax.ir.aliasing import targets_of
from xljax.ir.op import Op
from xljax.ir.schedule import Schedules, by_phase
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.exchanging import ReplicatedPermute
from xljax.ops.control_flow.operators import Conditional

Origin: TypeAlias = Stream | Variable | Op

_DETOUR = 10**6
"""A length that makes a path the last choice, to be reported only if there is no other."""


class Move(enum.Enum):
    """How a difference moves in one step of its path."""

    START = enum.auto()
    COMPUTE = enum.auto()
    ENTER = enum.auto()
    RETURN = enum.auto()
    BRANCH = enum.auto()
    STORE = enum.auto()
    WAIT = enum.auto()
    """A variable has kept the difference from an earlier run."""


@dataclass(frozen=True, eq=False)
class Step:
    """The last step of a path along which a difference has spread. It links to the step before."""

    move: Move
    subject: Origin
    tensor: Tensor | None
    """The tensor that differs after this step."""
    previous: Step | None = None
    length: int = 0

    def then(self, move: Move, subject: Origin, tensor: Tensor | None) -> Step:
        """Return the path that is one step longer. Only a computation adds to its `length`."""
        return Step(move, subject, tensor, self, self.length + (move is Move.COMPUTE))

    def way(self) -> list[Step]:
        """Return all steps, from the first to this one."""
        steps = [self]
        while steps[-1].previous is not None:
            steps.append(steps[-1].previous)
        return steps[::-1]


class Strand(NamedTuple):
    """The origins that split the replicas into the same classes, and the shortest path from one."""

    labels: Labels
    step: Step | None
    """The path's last step, or None if the analysis has given up."""
    origins: frozenset[Origin]

    @property
    def length(self) -> int:
        """The number of ops on the path."""
        return 2 * _DETOUR if self.step is None else self.step.length


Strands: TypeAlias = tuple[Strand, ...]


class Observed(NamedTuple):
    """Which replicas really had equal values when a run began."""

    streams: Mapping[Stream, Labels]
    unaligned: Collection[Stream]
    """The streams of which replicas may have read different rows."""
    variables: Mapping[Variable, Labels]


class Origins(Analysis[Strands]):
    """Follows the differences that one run started with, and keeps a path for each.

    Args:
        schedules: The program.
        declared: For each variable, which replicas an upload gives the same value.
        shards: For each sharded variable that stays on chip, the tensor that holds its shard.
        observed: Which replicas had equal streams and variables when the run began.
        equalised: Tensors that are assumed to be equal on all replicas, to find out whether a
            collective there would remove a difference.
    """

    fixed = ()

    def __init__(
        self,
        schedules: Schedules,
        declared: Mapping[Variable, Labels],
        shards: Mapping[Variable, Tensor],
        observed: Observed,
        equalised: Collection[Tensor] = (),
    ) -> None:
        super().__init__(schedules)
        count = self.main.ir.replication_factor
        self._equal, self._apart = (0,) * count, tuple(range(count))
        self.unknown = (Strand(self._apart, None, frozenset()),)
        self._declared, self._shards, self._observed = declared, shards, observed
        self._equalised, self._is_following = set(equalised), False
        self.removed = self._equal
        """Which replicas agreed on `equalised` before they were made equal."""
        self.operands: dict[Op, list[Strands]] = defaultdict(list)
        """For each collective, the differences in its operand, each time that it is followed."""

    def follow_run(self, phase: ExecutionContext) -> dict[Variable, Strands]:
        """Follow a phase from the observed state, and return the differences in each variable."""
        facts = self.follow_all_runs(self.start())
        homes = {v: self._shards.get(v, self.home_of(v)) for v in self._declared}
        residents = defaultdict(list)
        for variable, home in homes.items():
            residents[home].append(self._at_start(variable, facts.get(home, ())))
        for home, each in residents.items():
            has_spare = isinstance(home, Entries) and len(each) < self.size_of(home)
            facts[home] = self.join_all([*each, facts[home]] if has_spare else each)
        self._is_following, self._followed = True, {}
        self.follow(by_phase(self.schedules[self.main]).get(phase, []), facts)
        return {variable: facts[home] for variable, home in homes.items()}

    def join(self, first: Strands, second: Strands) -> Strands:
        if first is second or not second:
            return first
        return _merged((*first, *second)) if first else second

    def uploaded(self, variable: Variable) -> Strands:
        return _start(variable, self._declared.get(variable, self._equal))

    def streamed(self, op: Op, stream: Stream) -> Strands:
        given = _start(stream, self._observed.streams.get(stream, self._equal))
        rows = _start(stream, self._apart, _DETOUR) if stream in self._observed.unaligned else ()
        return self.join(given, rows)

    def external(self, op: Op) -> Strands:
        return _start(op, self._apart, _DETOUR)  # what the host returned was not recorded

    def stored(self, op: Op, fact: Strands) -> Strands:
        return _extended(fact, Move.STORE, op, None)

    def compute(self, op: Op, inputs: Sequence[Strands]) -> Sequence[Strands]:
        if (collective := op.operator.collective) is None:
            return super().compute(op, inputs)
        before, groups = self.join_all(inputs), collective.groups_among(len(self._equal))
        if self._is_following:
            self.operands[op].append(before)
        ranked = collective.depends_on_rank
        moved = _merged(
            s._replace(labels=after_collective(s.labels, groups, True, ranked))
            if collective.communicates
            else s
            for s in before
        )
        if isinstance(collective, ReplicatedPermute) and len(collective.pairs) == groups.size:
            return [moved]  # no member gets zeros, so equal values stay equal
        by_rank = after_collective(self._equal, groups, False, ranked)
        own = _start(op, by_rank, _DETOUR // 2 if before else 0)
        return [self.join(moved, own)] * len(targets_of(op))

    def entering(self, op: Op, inputs: Sequence[Strands]) -> Sequence[Strands]:
        return [
            _extended(fact, Move.BRANCH if is_condition else Move.ENTER, op, op.parameter_at(index))
            for index, fact in enumerate(inputs)
            for is_condition in [index == 0 and isinstance(op.operator, Conditional)]
        ]

    def leaving(self, op: Op, targets: Sequence[Strands]) -> Sequence[Strands]:
        move = Move.RETURN if op.operator.callees else Move.COMPUTE
        return [self._given(move, op, t, fact) for t, fact in zip(targets_of(op), targets)]

    def _given(self, move: Move, op: Op, t: Tensor, fact: Strands) -> Strands:
        if t not in self._equalised:
            return _extended(fact, move, op, t)
        for strand in fact if self._is_following else ():
            self.removed = common(self.removed, strand.labels)
        return ()

    def _at_start(self, variable: Variable, history: Strands) -> Strands:
        declared, seen = self._declared[variable], self._observed.variables[variable]
        if common(declared, seen) == declared:
            return _start(variable, seen)
        unexplained = Step(Move.WAIT, variable, variable, length=_DETOUR // 4)
        return self.join(
            _extended(history, Move.WAIT, variable, variable),
            (Strand(seen, unexplained, frozenset()),),
        )


def _start(origin: Origin, labels: Labels, length: int = 0) -> Strands:
    step = Step(Move.START, origin, origin if isinstance(origin, Tensor) else None, length=length)
    return (Strand(labels, step, frozenset([origin])),) if any(labels) else ()


def _extended(fact: Strands, move: Move, subject: Origin, t: Tensor | None) -> Strands:
    def extend(step: Step | None) -> Step | None:
        if step is None:
            return None
        if move is Move.RETURN and step.move is Move.ENTER and step.subject is subject:
            return step.previous  # the call has only handed it back
        return step.then(move, subject, t)

    return tuple(strand._replace(step=extend(strand.step)) for strand in fact)


def _merged(strands: Iterable[Strand]) -> Strands:
    best: dict[Labels, Strand] = {}
    for strand in strands:
        if (rival := best.get(strand.labels)) is not None:
            shorter = strand if strand.length < rival.length else rival
            strand = shorter._replace(origins=rival.origins | strand.origins)
        if any(strand.labels):
            best[strand.labels] = strand
    return tuple(best.values())
