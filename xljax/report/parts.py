"""A program as a tree of parts, each of which a picture can draw as one node or open up."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from xljax.analysis.checks.validation import ipus_of
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Callee
from xljax.ir.placement import placement_of
from xljax.ir.schedule import reachable_despite_cycles
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.variables import DataTensor, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.operators import Call, Conditional, Repeat
from xljax.ops.copies import Move
from xljax.ops.exchange import Exchange
from xljax.report.opened import OpenedOps
from xljax.report.pairing import custom_of
from xljax.report.text import in_program_order, is_literal

# Up to this many tensors, or repeated ops, in a row are drawn one by one.
_LOOSE_TENSORS = 3
_LOOSE_REPEATS = 6

_LONGEST_PERIOD = 16


class Entry(NamedTuple):
    """An op with one graph that it calls. For a custom op, that graph shows what is inside it."""

    site: Op
    callee: Callee


class Output(NamedTuple):
    """An output of a graph that is drawn without a caller."""

    tensor: Tensor


Item: TypeAlias = Op | Tensor | Entry | Output
Counted: TypeAlias = Literal["op", "exchange", "collective", "variable", "constant", "tensor"]


@dataclass(eq=False)
class Part:
    """One item, or several parts: a name scope if it has a title, or else just neighbours."""

    counts: Counter[Counted]
    """How many things of each kind the part holds, with calls inlined."""
    ipus: frozenset[int | None]
    item: Item | None = None
    title: str = ""
    children: Sequence[Part] = field(default=(), repr=False)
    """The parts inside. An Entry has none: all calls of a graph share those in `Parts.inside`."""
    is_repetitive: bool = False
    """Whether the children are repeats of one pattern, so that opening the part shows little."""

    @property
    def likeness(self) -> Hashable:
        """A key that is equal for parts that look the same but for names, sizes and IPUs."""
        if isinstance(self.item, Op):
            return self.item.operator.name
        return frozenset(self.counts.items()), len(self.children), bool(self.title)

    def items(self) -> Iterator[Item]:
        """Yield what the part stands for, without going into called graphs."""
        if self.item is not None:
            yield self.item
        else:
            yield from (item for child in self.children for item in child.items())


def joined(children: Sequence[Part], title: str = "") -> Part:
    """Return one part that holds all `children`."""
    if len(children) == 1 and not title:
        return children[0]
    counts: Counter[Counted] = Counter()
    for child in children:
        counts.update(child.counts)
    return Part(counts, frozenset().union(*(c.ipus for c in children)), None, title, children)


def entries_through(entry: Entry) -> list[Entry]:
    """Return an entry, followed by the entry into the body if it leads to a loop's wrapper."""
    ops = entry.callee.graph.ops if isinstance(entry.site.operator, Repeat) else ()
    if len(ops) == 1 and isinstance(ops[0].operator, Call):
        return [entry, Entry(ops[0], *ops[0].operator.callees)]
    return [entry]


class Parts:
    """The parts of some graphs and of all that they call."""

    def __init__(self, roots: Iterable[Graph], opened: OpenedOps | None) -> None:
        self.inside: dict[Graph, list[Part]] = {}
        self._whole: dict[Graph, Part] = {}
        self._opened = opened
        for root in roots:
            self._add(root)

    def entries(self, op: Op) -> list[Entry]:
        """Return the ways from an op into the graphs that it calls, or into its own inside."""
        if self._opened and (graph := self._opened.graph_of(op)):
            return [Entry(op, Callee(graph))]
        return [Entry(op, callee) for callee in op.operator.callees]

    def _add(self, root: Graph) -> None:
        for graph in reachable_despite_cycles(root):
            if graph not in self.inside:
                parts = _by_scope(list(self._scoped(graph)), 0)
                # A scope around a whole called graph comes from its builder, and is not drawn.
                unwrap = len(parts) == 1 and parts[0].title and not graph.is_main
                self.inside[graph] = list(parts[0].children) if unwrap else parts
                self._whole[graph] = joined(self.inside[graph])

    def standing_alone(self, graph: Graph) -> list[Part]:
        """Return a graph's parts between its inputs and its outputs."""
        outputs = [_tensor_part(Output(t)) for t in graph.outputs]
        inputs = [*map(_tensor_part, graph.inputs)]
        return [*_bundled(inputs), *self.inside[graph], *_bundled(outputs)]

    def _scoped(self, graph: Graph) -> Iterator[tuple[tuple[str, ...], Part]]:
        """Yield the ops with their scopes, each after the variables that it is the first to use."""
        data = [t for t in (*graph.variables, *graph.constants) if not is_literal(t)]
        waiting = {t for t in data if t.consumers}
        yield from (((), p) for p in _bundled([_tensor_part(t) for t in data if not t.consumers]))
        for op in in_program_order(graph):
            new = [t for t in dict.fromkeys(op.operands) if t in waiting]
            waiting.difference_update(new)
            phase = (op.phase.name,) * (op.phase is not ExecutionContext.Normal)
            for part in (*_bundled([*map(_tensor_part, new)]), *self._op_parts(op)):
                yield (*phase, *filter(None, op.scope)), part

    def _op_parts(self, op: Op) -> Iterator[Part]:
        for entry in (entries := self.entries(op)):
            if not op.operator.callees:
                self._add(entry.callee.graph)
            recursive = Part(Counter(["op"]), frozenset())
            body = self._whole.get(entries_through(entry)[-1].callee.graph, recursive)
            # A gradient repeats the forward function, which is to be opened first.
            is_gradient = (custom := custom_of(op)) and custom.forward and not op.operator.callees
            yield Part(Counter(["op"]) if is_gradient else body.counts, body.ipus, entry)
        if not entries or isinstance(op.operator, Conditional):
            counts: Counter[Counted] = Counter(["op"])
            if isinstance(op.operator, Exchange | Move):
                counts["exchange"] = 1
            elif isinstance(op.operator, ReplicaCollective | AllReduce):
                counts["collective"] = 1
            if isinstance(move := op.operator, Move):
                yield Part(counts, frozenset({move.destination.ipu}), op)
            else:
                yield Part(counts, frozenset(ipus_of(op)), op)


def _tensor_part(item: Tensor | Output) -> Part:
    placement = placement_of(item.tensor if isinstance(item, Output) else item)
    kind: Counted = "tensor"
    if isinstance(item, DataTensor):
        kind = "variable" if isinstance(item, Variable) else "constant"
    return Part(Counter([kind]), frozenset(() if placement is None else {placement.ipu}), item)


def _bundled(tensors: list[Part]) -> list[Part]:
    return [_repetitive(tensors)] if len(tensors) > _LOOSE_TENSORS else tensors


def _repetitive(parts: Sequence[Part]) -> Part:
    return replace(joined(parts), is_repetitive=True)


def _with_repeats_joined(parts: Sequence[Part]) -> list[Part]:
    """Where a sequence occurs three times or more in a row, join all but its first occurrence."""
    looks = [(part.likeness, part.ipus) for part in parts]
    result, start = [], 0
    while start < len(parts):
        for period in range(1, _LONGEST_PERIOD + 1):
            end = second = start + period
            while looks[end : end + period] == looks[start:second]:
                end += period
            size = sum(part.counts.total() for part in parts[second:end])
            if end - start >= 3 * period and size > _LOOSE_REPEATS:
                result += [*parts[start:second], _repetitive(parts[second:end])]
                break
        else:
            result.append(parts[start])
            end = start + 1
        start = end
    return result


def _by_scope(scoped: Sequence[tuple[tuple[str, ...], Part]], depth: int) -> list[Part]:
    """Nest consecutive parts by name scope. A scope around a single part adds nothing."""
    parts = []
    for name, group in itertools.groupby(scoped, lambda pair: pair[0][depth : depth + 1]):
        members = list(group)
        inner = _by_scope(members, depth + 1) if name else [part for _, part in members]
        if name and (len(inner) > 1 or inner[0].is_repetitive):
            inner = [joined(inner, name[0])]
        elif name and inner[0].title:
            inner[0].title = f"{name[0]}/{inner[0].title}"
        parts += inner
    return _with_repeats_joined(parts)
