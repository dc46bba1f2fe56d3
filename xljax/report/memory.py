"""The bytes that are live on each IPU along the schedule. Equal calls share one profile."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import add, sub
from typing import NamedTuple, TypeAlias

from xljax.analysis.folds import Tally, repetitions
from xljax.dataflow.nodes import Origin
from xljax.dataflow.parts import Part
from xljax.ir.aliasing import Aliases
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.placement import placement_of
from xljax.ir.schedule import Schedules, in_a_run
from xljax.ir.settings import ExecutionContext, Placement
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Repeat
from xljax.ops.custom import Custom
from xljax.report.inside.footprints import NO_LINE, Footprints, Gradient
from xljax.report.inside.liveness import Peak
from xljax.report.pairing import ALONE, Context, Pair, Pairing, custom_of
from xljax.report.text import implied_ops

Sizes: TypeAlias = tuple[int, ...]
"""A number of bytes for each IPU."""

_RESOLUTION = 1000
"""The most stretches that a profile keeps. With calls inlined, a schedule can be any length."""

Called: TypeAlias = tuple[Graph, Context]


class Place(NamedTuple):
    """An op and, for a custom one, a line inside it."""

    op: Op
    inside: Origin | None = None

    def __str__(self) -> str:
        own = f"{self.op.operator.name} ({self.op.source})"
        if self.inside is None or self.inside.settings.source in (NO_LINE, self.op.source):
            return own
        return f"{self.inside.title} ({self.inside.settings.source}) in {own}"


class Stretch(NamedTuple):
    """Some consecutive ops, and the most that is live during them."""

    ops: int
    live: Sizes
    callee: Called | None = None
    """A long graph that the ops belong to, whose own stretches come on top of `live`."""


class Profile(NamedTuple):
    """The storage that one execution of a graph adds to its caller's."""

    length: int
    """The number of ops, with calls inlined."""
    stretches: list[Stretch]
    peaks: list[tuple[int, Place | None]]
    """For each IPU, the most bytes and the first op that needs them."""
    written: set[Tensor]
    """The tensors whose storage is overwritten."""


class Memory:
    """The storage of a program.

    A tensor is live from the op that makes it to the last that uses it or a view of it. A called
    graph shares its arguments' storage, and copies only those that it overwrites in private.
    A custom op adds what is live inside it, and what it saves stays until its gradient has run.
    """

    def __init__(self, schedules: Schedules, ipu_count: int, pairing: Pairing) -> None:
        self._ipu_count, self._pairing = ipu_count, pairing
        self._aliases = Aliases()
        self._placed: dict[Tensor, Placement] = {}
        *_, main = schedules
        local = [v for v in main.variables if v.remote_slot is None]
        self.variables = self._sizes([*local, *self._uploaded(schedules[main])])
        self._footprints = Footprints(main.ir.replication_factor)
        self.constants = self._constants(schedules)
        runs = {graph: in_a_run(ops) for graph, ops in schedules.items()}
        lengths = Tally(
            runs, lambda _: ["ops"], either=add, times=lambda op: min(repetitions(op), 1)
        )
        self._width = -(-lengths.of_graphs[main]["ops"] // _RESOLUTION)
        self._profiles: dict[Called, Profile] = {}
        for graph, ops in schedules.items():
            for context in pairing.contexts[graph]:
                self._profiles[graph, context] = self._profile(graph, ops, context)
        self.peaks = self._profiles[main, ALONE].peaks
        self.stretches = _merged(self._inlined((main, ALONE)), self._width)

    def _constants(self, schedules: Schedules) -> Sizes:
        """Return the size of the graphs' constants, and of the arrays that custom ops hold."""
        held = {
            (op.placement.ipu, v)
            for ops in schedules.values()
            for op in ops
            if isinstance(op.operator, Custom)
            for v in self._footprints.alone(op, op.operator).constants
        }
        sizes = self._sizes(c for graph in schedules for c in graph.constants)
        return functools.reduce(_sum, (self._on(ipu, v.type.nbytes) for ipu, v in held), sizes)

    def _inlined(self, root: Called) -> Iterator[Stretch]:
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
        """Return the tensors that the weights' upload makes and a run uses, such as shards."""
        upload = ExecutionContext.WeightsFromHostFragment
        roots = self._roots(t for op in ops if op.phase is not upload for t in op.operands)
        return {t for t in roots if t.producer is not None and t.producer.phase is upload}

    def _profile(self, graph: Graph, scheduled: Sequence[Op], context: Context) -> Profile:
        pairs = self._pairing.pairs(graph, context)
        contexts, shared = self._pairing.of_calls(pairs), self._shared(pairs)
        made, freed, last_use = self._lifetimes(graph, scheduled, pairs)
        stretches: list[Stretch] = []
        peaks: list[tuple[int, Place | None]] = [(0, None)] * self._ipu_count
        live, written = self._sizes(()), set[Tensor]()
        for op in in_a_run(scheduled):
            highest = results = _sum(live, made[op])
            custom, place = custom_of(op), Place(op)
            called = {c.graph: (c.graph, contexts.get(op, ALONE)) for c in op.operator.callees}
            known = {callee: self._profiles[key] for callee, key in called.items()}
            if custom:
                dying = () if isinstance(custom, Part) else self._dying(op, last_use)
                inner = shared.get(op) or self._footprints.alone(op, custom, dying).peak
                highest = tuple(
                    map(max, results, _sum(live, self._on(op.placement.ipu, inner.bytes)))
                )
                place = Place(op, inner.origin)
            for callee, first, _ in op.operator.callees if repetitions(op) and not custom else ():
                # A loop holds what it carries and stacks while its body runs.
                held = results if isinstance(op.operator, Repeat) else live
                held = _sum(held, self._sizes(self._copied(op, callee, first, known)))
                if (length := known[callee].length) > self._width:
                    stretches.append(Stretch(length, held, called[callee]))
                elif length:
                    sizes = tuple(size for size, _ in known[callee].peaks)
                    stretches.append(Stretch(length, _sum(held, sizes)))
                inside = zip(held, known[callee].peaks)
                peaks = _higher(peaks, ((base + size, at or place) for base, (size, at) in inside))
            stretches.append(Stretch(1, highest))
            peaks = _higher(peaks, ((size, place) for size in highest))
            live = tuple(map(sub, results, freed[op]))
            written.update(self._roots(self._overwritten(op, known)))
        length = sum(stretch.ops for stretch in stretches)
        return Profile(length, _merged(stretches, self._width), peaks, written)

    def _shared(self, pairs: Iterable[Pair]) -> dict[Op, Peak]:
        """Return the peak inside each op of a graph that is paired as a forward or gradient op."""
        peaks = {}
        for pair in pairs:
            needs = self._needs(pair)
            for end, peak in ((pair.start, needs.forward), (pair.end, needs.backward)):
                if end and not end.inner:
                    peaks[end.op] = peak
        return peaks

    def _needs(self, pair: Pair) -> Gradient:
        custom = custom_of(pair.gradient)
        assert custom is not None
        return self._footprints.gradient(custom)

    def _lifetimes(
        self, graph: Graph, ops: Sequence[Op], pairs: Iterable[Pair]
    ) -> tuple[Mapping[Op | None, Sizes], Mapping[Op | None, Sizes], Mapping[Tensor, Op | None]]:
        """Return the bytes that each op makes and frees, and the last op to need each storage."""
        made: dict[Op | None, Sizes] = defaultdict(lambda: self._sizes(()))
        freed: dict[Op | None, Sizes] = defaultdict(lambda: self._sizes(()))
        saved: dict[Op | None, list[Tensor]] = defaultdict(list, {None: [*graph.outputs]})
        for pair in pairs:
            if start := pair.start:
                needs, user = self._needs(pair), pair.end.site if pair.end else None
                size = needs.saved_bytes
                for index in needs.saved_results:
                    if (t := start.results[index]) is None:  # it stays behind in a called graph
                        size += start.op.results[index].spec.nbytes
                    else:
                        saved[user].append(t)
                sizes = self._on(start.op.placement.ipu, size)
                made[start.site] = _sum(made[start.site], sizes)
                freed[user] = _sum(freed[user], sizes)

        last_use: dict[Tensor, Op | None] = {}
        sources: dict[Tensor, list[Tensor]] = {}
        implied = implied_ops(ops)
        for op in ops:
            if op not in implied and in_a_run([op]):
                sources |= self._sources(op)
                owners = [
                    t for t in op.results if self._aliases.roots(t) == (t,) and t not in sources
                ]
                made[op] = _sum(made[op], self._sizes(owners))
                last_use |= dict.fromkeys(owners, op)
            read = (source for t in op.operands for source in sources.get(t, [t]))
            used = self._roots((*read, *saved.get(op, ())))
            last_use |= {root: op for root in used if root in last_use}
        last_use |= {root: None for root in self._roots(saved[None]) if root in last_use}
        for t, last in last_use.items():
            freed[last] = _sum(freed[last], self._sizes([t]))
        return made, freed, last_use

    def _dying(self, op: Op, last_use: Mapping[Tensor, Op | None]) -> tuple[int, ...]:
        """Return the operands whose storage nothing else needs once the op has read them."""
        uses = Counter(self._roots(op.operands))
        return tuple(i for i, t in enumerate(op.operands) if last_use.get(t) is op and uses[t] == 1)

    def _sources(self, op: Op) -> dict[Tensor, list[Tensor]]:
        """Return the results that are recomputed and not stored, each with its source tensors."""
        if not isinstance(op.operator, Custom):
            return {}
        derived, tensors = (
            self._footprints.alone(op, op.operator).derived,
            (*op.operands, *op.results),
        )
        return {op.results[k]: [tensors[i] for i in numbers] for k, numbers in derived.items()}

    def _overwritten(self, op: Op, known: Mapping[Graph, Profile]) -> Iterator[Tensor]:
        for index in op.operator.writes:
            parameter = op.parameter_at(index)
            if parameter is None or parameter in known[parameter.graph].written:
                yield op.operand(index)

    def _copied(
        self, op: Op, callee: Graph, first: int, known: Mapping[Graph, Profile]
    ) -> Iterator[Tensor]:
        """Yield the inputs of a called graph that it overwrites although they are not by ref."""
        shared = set(op.operator.writes)
        for index, parameter in enumerate(callee.inputs, first):
            private = index not in shared and not op.operator.feeds_back(index)
            if private and parameter in known[callee].written:
                yield parameter

    def _roots(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        return (root for t in tensors for root in self._aliases.roots(t))

    def _on(self, ipu: int | None, size: int) -> Sizes:
        return tuple(size * (index == (ipu or 0)) for index in range(self._ipu_count))

    def _sizes(self, tensors: Iterable[Tensor]) -> Sizes:
        sizes = [0] * self._ipu_count
        for t in tensors:
            placement = placement_of(t, self._placed)
            sizes[0 if placement is None else placement.ipu or 0] += t.spec.nbytes
        return tuple(sizes)


def _sum(first: Sizes, second: Sizes) -> Sizes:
    return tuple(map(add, first, second))


def _higher(
    peaks: Iterable[tuple[int, Place | None]], others: Iterable[tuple[int, Place | None]]
) -> list[tuple[int, Place | None]]:
    return [other if other[0] > peak[0] else peak for peak, other in zip(peaks, others)]


def _merged(stretches: Iterable[Stretch], width: int) -> list[Stretch]:
    """Join neighbouring stretches until each has `width` ops. A join keeps the higher peak."""
    merged: list[Stretch] = []
    for stretch in stretches:
        if merged and merged[-1].ops < width and stretch.callee is None:
            last = merged.pop()
            stretch = Stretch(last.ops + stretch.ops, tuple(map(max, last.live, stretch.live)))
        merged.append(stretch)
    return merged
