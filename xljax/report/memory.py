"""The bytes that are live on each IPU along the schedule. Each graph is walked once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import add, sub
from typing import NamedTuple, TypeAlias

from xljax.analysis.folds import Tally, fold, repetitions
from xljax.ir.aliasing import Aliases
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.placement import placement_of
from xljax.ir.schedule import Schedules, in_a_run
from xljax.ir.settings import ExecutionContext, Placement
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Repeat
from xljax.report.text import implied_ops

Sizes: TypeAlias = tuple[int, ...]
"""A number of bytes for each IPU."""

_RESOLUTION = 1000
"""The most stretches that a profile keeps. With calls written out, a schedule has no limit."""


class Stretch(NamedTuple):
    """Some consecutive ops, and the most that is live during them."""

    ops: int
    live: Sizes
    callee: Graph | None = None
    """A long graph that the ops belong to, whose own stretches come on top of `live`."""


class Profile(NamedTuple):
    """The storage that one execution of a graph adds to its caller's."""

    length: int
    """The number of ops, with calls written out."""
    stretches: list[Stretch]
    peaks: list[tuple[int, Op | None]]
    """For each IPU, the most bytes and the first op that needs them."""
    written: set[Tensor]
    """The tensors whose storage is overwritten."""


Profiles: TypeAlias = Mapping[Graph, Profile]


class Memory:
    """The storage of a program.

    A tensor is live from the op that makes it to the last that uses it or a view of it. A called
    graph shares its arguments' storage, and copies only those that it overwrites in private.
    """

    def __init__(self, schedules: Schedules, ipu_count: int) -> None:
        self._ipu_count = ipu_count
        self._aliases = Aliases()
        self._placed: dict[Tensor, Placement] = {}
        *_, main = schedules
        local = [v for v in main.variables if v.remote_slot is None]
        self.variables = self._sizes([*local, *self._uploaded(schedules[main])])
        self.constants = self._sizes(c for graph in schedules for c in graph.constants)
        runs = {graph: in_a_run(ops) for graph, ops in schedules.items()}
        lengths = Tally(
            runs, lambda _: ["ops"], either=add, times=lambda op: min(repetitions(op), 1)
        )
        self._width = -(-lengths.of_graphs[main]["ops"] // _RESOLUTION)
        self._profiles = fold(schedules, self._profile)
        self.peaks = self._profiles[main].peaks
        self.stretches = _merged(self._written_out(main), self._width)

    def _written_out(self, root: Graph) -> Iterator[Stretch]:
        pending = [(iter(self._profiles[root].stretches), self._sizes(()))]
        while pending:
            stretches, held = pending[-1]
            if (stretch := next(stretches, None)) is None:
                pending.pop()
            elif stretch.callee is None:
                yield Stretch(stretch.ops, _sum(held, stretch.live))
            else:
                inner = self._profiles[stretch.callee].stretches
                pending.append((iter(inner), _sum(held, stretch.live)))

    def _uploaded(self, ops: Sequence[Op]) -> set[Tensor]:
        """Return what is made with the weights and outlives that phase, such as a shard."""
        upload = ExecutionContext.WeightsFromHostFragment
        roots = self._roots(t for op in ops if op.phase is not upload for t in op.operands)
        return {t for t in roots if t.producer is not None and t.producer.phase is upload}

    def _profile(self, graph: Graph, scheduled: Sequence[Op], known: Profiles) -> Profile:
        ops = in_a_run(scheduled)
        made, freed = self._lifetimes(graph, scheduled)
        stretches: list[Stretch] = []
        peaks: list[tuple[int, Op | None]] = [(0, None)] * self._ipu_count
        live = self._sizes(())
        for op in ops:
            results = _sum(live, self._sizes(made[op]))
            for callee, first, _ in op.operator.callees if repetitions(op) else ():
                # A loop holds what it carries and stacks while its body runs.
                held = results if isinstance(op.operator, Repeat) else live
                held = _sum(held, self._sizes(self._copied(op, callee, first, known)))
                if (length := known[callee].length) > self._width:
                    stretches.append(Stretch(length, held, callee))
                elif length:
                    highest = tuple(size for size, _ in known[callee].peaks)
                    stretches.append(Stretch(length, _sum(held, highest)))
                inside = zip(held, known[callee].peaks)
                peaks = _higher(peaks, ((base + size, at or op) for base, (size, at) in inside))
            stretches.append(Stretch(1, results))
            peaks = _higher(peaks, ((size, op) for size in results))
            live = tuple(map(sub, results, self._sizes(freed[op])))
        written = set(self._roots(t for op in ops for t in self._overwritten(op, known)))
        length = sum(stretch.ops for stretch in stretches)
        return Profile(length, _merged(stretches, self._width), peaks, written)

    def _lifetimes(
        self, graph: Graph, ops: Sequence[Op]
    ) -> tuple[dict[Op, list[Tensor]], dict[Op | None, list[Tensor]]]:
        """Return the storage that each op makes, and that which it is the last to need."""
        made: dict[Op, list[Tensor]] = defaultdict(list)
        last_use: dict[Tensor, Op | None] = {}
        implied = implied_ops(ops)
        for op in ops:
            if op not in implied and in_a_run([op]):
                made[op] = [t for t in op.results if self._aliases.roots(t) == (t,)]
                last_use |= dict.fromkeys(made[op], op)
            last_use |= {root: op for root in self._roots(op.operands) if root in last_use}
        last_use |= {root: None for root in self._roots(graph.outputs) if root in last_use}
        freed: dict[Op | None, list[Tensor]] = defaultdict(list)
        for t, user in last_use.items():
            freed[user].append(t)
        return made, freed

    def _overwritten(self, op: Op, known: Profiles) -> Iterator[Tensor]:
        for index in op.operator.writes:
            parameter = op.parameter_at(index)
            if parameter is None or parameter in known[parameter.graph].written:
                yield op.operand(index)

    def _copied(self, op: Op, callee: Graph, first: int, known: Profiles) -> Iterator[Tensor]:
        """Yield the inputs of a called graph that it overwrites although they are not by ref."""
        shared = set(op.operator.writes)
        for index, parameter in enumerate(callee.inputs, first):
            private = index not in shared and not op.operator.feeds_back(index)
            if private and parameter in known[callee].written:
                yield parameter

    def _roots(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        return (root for t in tensors for root in self._aliases.roots(t))

    def _sizes(self, tensors: Iterable[Tensor]) -> Sizes:
        sizes = [0] * self._ipu_count
        for t in tensors:
            placement = placement_of(t, self._placed)
            sizes[0 if placement is None else placement.ipu or 0] += t.spec.nbytes
        return tuple(sizes)


def _sum(first: Sizes, second: Sizes) -> Sizes:
    return tuple(map(add, first, second))


def _higher(
    peaks: Iterable[tuple[int, Op | None]], others: Iterable[tuple[int, Op | None]]
) -> list[tuple[int, Op | None]]:
    return [other if other[0] > peak[0] else peak for peak, other in zip(peaks, others)]


def _merged(stretches: Iterable[Stretch], width: int) -> list[Stretch]:
    """Join neighbours until each has `width` ops. No peak is lost."""
    merged: list[Stretch] = []
    for stretch in stretches:
        if merged and merged[-1].ops < width and stretch.callee is None:
            last = merged.pop()
            stretch = Stretch(last.ops + stretch.ops, tuple(map(max, last.live, stretch.live)))
        merged.append(stretch)
    return merged
