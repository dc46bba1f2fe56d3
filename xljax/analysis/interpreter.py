"""The abstract interpreter, which runs a program on facts about values instead of on values."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from xljax.analysis.folds import Tally, once
from xljax.ir.aliasing import Aliases, is_view, targets_of
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Callee
from xljax.ir.schedule import Schedules, by_phase
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import LOOP_HEADER, Conditional, Repeat
from xljax.ops.exchange import Exchange, HostLoad, RemoteExchange, transfers_of

F = TypeVar("F", bound=Hashable)
T = TypeVar("T")

Facts: TypeAlias = dict[Any, F]
"""A fact for each tensor that owns storage, and for each `Entries`."""
Steps: TypeAlias = Generator[Any, Any, T]
"""A function that yields where it would recurse, and is sent the result. See `_complete`."""

_MOST_ROUNDS = 64
"""How often a loop's facts may change before all become unknown, which keeps the cost linear."""
_BUDGET = 100_000
"""How many ops of called graphs to follow before `_MOST_VISITS` applies."""
_MOST_VISITS = 64
"""How many more times a graph is then followed. After that, its inputs count as unknown."""


class Entries(NamedTuple):
    """One entry of a remote buffer. With `offset` None, all that no constant offset refers to."""

    buffer: RemoteBuffer
    offset: int | None


class Analysis(Generic[F]):
    """Follows facts through views, in-place writes, remote buffers, calls, loops and branches.

    A subclass chooses a type of fact, which must be hashable, gives `fixed`, `unknown` and `join`,
    and overrides those rules that do not suit it. By default, a result has the join of the
    facts about the values that it is computed from. A graph is followed once for each different
    set of facts about its inputs, up to a limit that keeps the cost linear in the program.
    """

    fixed: F
    """The fact about a value that the program itself fixes, such as zeros."""
    unknown: F
    """The fact that holds of any value."""

    def __init__(self, schedules: Schedules) -> None:
        self.schedules, self.aliases = schedules, Aliases()
        *_, self.main = schedules
        self.entries: dict[RemoteBuffer, dict[Entries, None]] = defaultdict(dict)
        """The parts of each buffer that have a fact of their own."""
        for ops in schedules.values():
            for buffer, offset in (use for op in ops for use in remote_offsets(op)):
                self.entries[buffer][Entries(buffer, None)] = None
                if isinstance(offset, Constant):
                    self.entries[buffer][self._reached(buffer, offset)[0]] = None
        self._touched = Tally(schedules, self._touched_by, times=once).of_graphs
        self._followed: dict[Hashable, tuple[list[F], list[F], Facts[F]]] = {}
        self._budget, self._visits = _BUDGET, Counter[Graph]()

    # The rules

    def join(self, first: F, second: F) -> F:
        """Return a fact that holds of a value whenever either `first` or `second` does."""
        raise NotImplementedError

    def constant(self, t: Constant) -> F:
        """Return the fact about a constant."""
        return self.fixed

    def uploaded(self, variable: Variable) -> F:
        """Return the fact about a variable that has just come from the host."""
        return self.unknown

    def external(self, op: Op) -> F:
        """Return the fact about a value that an op gets from a stream or a host callback."""
        return self.unknown

    def streamed(self, op: Op, stream: Stream) -> F:
        """Return the fact about a value that an op loads from a stream."""
        return self.external(op)

    def compute(self, op: Op, inputs: Sequence[F]) -> Sequence[F]:
        """Return the facts about `targets_of(op)`, for an op without callees or transfers."""
        if (sources := op.operator.sources) is None:
            return [self.join_all(inputs)] * len(targets_of(op))
        return [
            self.external(op) if each is None else self.join_all(inputs[i] for i in each)
            for each in sources
        ]

    def rearranged(self, fact: F) -> F:
        """Return the fact about elements that are picked from a value, as by a view."""
        return fact

    def chosen(self, fact: F, by: F) -> F:
        """Return the fact about a value that a condition or an offset has selected."""
        return self.join(fact, by)

    def stored(self, op: Op, fact: F) -> F:
        """Return the fact about a remote entry to which an op has stored a value."""
        return fact

    def counter(self, number: int) -> F:
        """Return the fact about the number of a loop's iteration."""
        return self.fixed

    def unrolls(self, number: int) -> bool:
        """Return whether to follow an iteration exactly. If not, its facts join earlier ones."""
        return number < 4

    def entering(self, op: Op, inputs: Sequence[F]) -> Sequence[F]:
        """Return the facts that the callees of an op start from, given those about its inputs."""
        return inputs

    def leaving(self, op: Op, targets: Sequence[F]) -> Sequence[F]:
        """Return the facts to store for an op's targets, given the computed ones. Not for views."""
        return targets

    def observe(self, op: Op, inputs: Sequence[F], targets: Sequence[F]) -> None:
        """Receive the facts about an op's inputs and targets, each time that it is followed."""

    # Running

    def join_all(self, facts: Iterable[F]) -> F:
        """Return the join of any number of facts, which for none is `fixed`."""
        rest = iter(facts)
        return functools.reduce(self.join, rest, next(rest, self.fixed))

    def start(self) -> Facts[F]:
        """Return the facts about the state once the variables have come from the host."""
        facts: Facts[F] = {e: self.fixed for parts in self.entries.values() for e in parts}
        residents: dict[Entries, list[F]] = defaultdict(list)
        for variable in self.main.variables:
            if isinstance(home := self.home_of(variable), Entries):
                residents[home].append(self.uploaded(variable))
            else:
                facts[home] = self.uploaded(variable)
        for home, each in residents.items():
            facts[home] = self.join_all(each + [self.fixed] * (len(each) < self.size_of(home)))
        return facts

    def home_of(self, variable: Variable) -> Variable | Entries:
        """Return the key under which the fact about a variable is kept."""
        if (slot := variable.remote_slot) is None:
            return variable
        own = Entries(slot.buffer, slot.offset)
        return own if own in self.entries[slot.buffer] else Entries(slot.buffer, None)

    def size_of(self, entries: Entries) -> int:
        """Return the number of entries that share one fact."""
        named = self.entries[entries.buffer]
        others = entries.buffer.entries - len(named) + (entries in named)
        return others if entries.offset is None else 1

    def follow(self, ops: Iterable[Op], facts: Facts[F]) -> None:
        """Follow some ops of the main graph once, and update the facts."""
        _complete(self._block(ops, facts))

    def follow_all_runs(self, facts: Facts[F]) -> Facts[F]:
        """Return the facts that hold after any number of uploads, runs and downloads."""
        phases = by_phase(self.schedules[self.main]).values()

        def run(number: int, before: Facts[F]) -> Steps[Facts[F]]:
            for ops in phases:
                yield self._block(ops, after := dict(before))
                before = {k: self.join(before.get(k, new), new) for k, new in after.items()}
            return before

        return _complete(self._iterate(run, facts, 2**31, lambda _: False))

    def read(self, t: Tensor | None, facts: Facts[F]) -> F:
        """Return the fact about what a tensor holds now."""
        if t is None:
            return self.fixed
        if t in facts:
            return facts[t]
        base, roots = self.aliases.base(t), self.aliases.roots(t)
        fact = self.join_all(
            self.constant(root) if isinstance(root, Constant) else facts.get(root, self.fixed)
            for root in roots
        )
        return fact if base is roots[0] else self.rearranged(fact)

    def _write(self, t: Tensor, fact: F, facts: Facts[F]) -> None:
        base = self.aliases.base(t)
        for root in self.aliases.roots(t):
            if not isinstance(root, Constant):
                new = fact if root is base else self.rearranged(fact)
                is_whole = self.aliases.is_whole(t)
                facts[root] = new if is_whole else self.join(self.read(root, facts), new)

    def _block(self, ops: Iterable[Op], facts: Facts[F]) -> Steps[None]:
        for op in ops:
            inputs = [self.read(t, facts) for t in op.inputs]
            if is_view(op):
                self.observe(op, inputs, [self.rearranged(self.join_all(inputs))])
                continue
            if isinstance(op.operator, Repeat):
                targets = yield self._repeat(op.operator, self.entering(op, inputs), facts)
            elif op.operator.callees:
                targets = yield self._call(op, self.entering(op, inputs), facts)
            elif isinstance(op.operator, Exchange):
                targets = self._exchange(op, inputs, facts)
            else:
                targets = self.compute(op, inputs)
            self.observe(op, inputs, targets := self.leaving(op, targets))
            for t, fact in zip(targets_of(op), targets):
                self._write(t, fact, facts)

    def _exchange(self, op: Op, inputs: Sequence[F], facts: Facts[F]) -> list[F]:
        loaded = []
        for transfer in transfers_of(op):
            operator, first = transfer.operator, transfer.first_input
            if not isinstance(operator, RemoteExchange):
                if isinstance(operator, HostLoad):
                    loaded.append(self.streamed(op, operator.stream))
                continue
            reached = self._reached(operator.buffer, offset := op.operand(first + 1))
            data, at = inputs[first], inputs[first + 1]
            if operator.loads:
                loaded.append(self.chosen(self.join_all(facts[e] for e in reached), at))
            elif isinstance(offset, Constant):
                facts[reached[0]] = self.stored(op, data)
            else:
                written = self.stored(op, self.chosen(data, at))
                facts |= {e: self.join(facts[e], written) for e in reached}
        return loaded

    def _reached(self, buffer: RemoteBuffer, offset: Tensor) -> list[Entries]:
        if isinstance(offset, Constant):
            return [Entries(buffer, offset.host_data.item())]
        return list(self.entries[buffer])

    def _touched_by(self, op: Op) -> list[Entries]:
        return [entries for use in remote_offsets(op) for entries in self._reached(*use)]

    def _enter(
        self, callee: Callee, inputs: Sequence[F], outer: Facts[F]
    ) -> Steps[tuple[list[F], list[F], Facts[F]]]:
        """Follow a callee, and return three sets of facts as they are when it ends.

        These are about its outputs, the calling op's inputs, and the remote entries that it uses.
        """
        graph, first = callee.graph, callee.first_input
        facts: Facts[F] = dict(zip(graph.inputs, inputs[first:]))
        facts |= {entries: outer[entries] for entries in self._touched[graph]}
        self._budget -= 1
        if self._visits[graph] >= _MOST_VISITS and (graph, *facts.values()) not in self._followed:
            facts = dict.fromkeys(facts, self.unknown)
        if (key := (graph, *facts.values())) not in self._followed:
            self._budget -= len(self.schedules[graph])
            self._visits[graph] += self._budget < 0
            yield self._block(self.schedules[graph], facts)
            outputs, final = (
                [self.read(t, facts) for t in ts] for ts in (graph.outputs, graph.inputs)
            )
            self._followed[key] = outputs, final, {e: facts[e] for e in self._touched[graph]}
        outputs, final, entries = self._followed[key]
        after = [*inputs[:first], *final, *inputs[first + len(final) :]]
        return outputs[callee.first_output :], after, entries

    def _call(self, op: Op, inputs: Sequence[F], facts: Facts[F]) -> Steps[list[F]]:
        outcomes: list[Facts[F]] = []
        for callee in op.operator.callees:
            outputs, after, entries = yield self._enter(callee, inputs, facts)
            targets = [*outputs[: len(op.outputs)], *self._written(op, callee, after, facts)]
            outcomes.append(dict(enumerate(targets)) | entries)
        merged = outcomes[0]
        if isinstance(op.operator, Conditional):
            merged = {
                key: self._either(key, outcomes, facts, inputs[0]) for key in merged | outcomes[1]
            }
        targets = [merged.pop(index) for index in range(len(targets))]
        facts |= merged
        return targets

    def _written(self, op: Op, callee: Callee, after: Sequence[F], facts: Facts[F]) -> list[F]:
        """Return the facts about all inputs that an op may write, once one callee has run."""
        if not isinstance(op.operator, Conditional):
            return [after[index] for index in op.operator.writes]
        # What this branch writes may overlap the inputs of the other.
        targets = [*map(op.operand, op.operator.writes)]
        own = {root: self.read(root, facts) for t in targets for root in self.aliases.roots(t)}
        for index in op.operator.copied_back(callee):
            self._write(op.operand(index), after[index], own)
        return [self.read(t, own) for t in targets]

    def _either(self, key: Any, outcomes: Sequence[Facts[F]], before: Facts[F], condition: F) -> F:
        """Return the fact about a target or remote entry after a conditional's branches."""
        fact = self.join_all(each[key] if key in each else before[key] for each in outcomes)
        is_only_read = isinstance(key, Entries) and key.buffer not in self._stored
        return fact if is_only_read else self.chosen(fact, condition)

    @functools.cached_property
    def _stored(self) -> set[RemoteBuffer]:
        return stored_buffers(self.schedules)

    def _repeat(self, loop: Repeat, inputs: Sequence[F], facts: Facts[F]) -> Steps[list[F]]:
        """Follow a loop, and return the facts about its targets.

        The loop's state has the inputs' indices as keys, with 0 for the iteration's number. It also
        has the remote entries, and string keys for stacked outputs and inputs that are copied back.
        """
        (callee,) = loop.callees
        carried, touched = range(LOOP_HEADER, LOOP_HEADER + loop.carried), self._touched[loop.graph]
        counts = bool(loop.graph.inputs[0].consumers) or loop.graph.inputs[0] in loop.graph.outputs
        stacked = [f"stacked {k}" for k in range(len(loop.graph.outputs) - 1 - loop.carried)]
        # A carried input takes the last output, while the caller's tensor takes what was written.
        written = {f"written {index}": index for index in loop.modified}

        def iteration(number: int, state: Facts[F]) -> Steps[Facts[F]]:
            arguments = [state.get(index, fact) for index, fact in enumerate(inputs)]
            outputs, after, entries = yield self._enter(callee, arguments, state)
            new = entries | {0: self.counter(number + 1 if counts else 0)}
            new |= {key: after[index] for key, index in written.items()}
            new |= {index: after[index] for index in loop.modified} | dict(zip(carried, outputs))
            for key, row in zip(stacked, map(self.rearranged, outputs[loop.carried :])):
                new[key] = self.join(state.get(key, row), row)
            return new

        start: Facts[F] = {0: self.counter(0)} | {e: facts[e] for e in touched}
        start |= {index: inputs[index] for index in (*carried, *loop.modified)}
        start |= {key: inputs[index] for key, index in written.items()}
        end = yield self._iterate(iteration, start, loop.count, self.unrolls)
        facts |= {entries: end[entries] for entries in touched}
        return [end.get(key, self.fixed) for key in (*carried, *stacked, *written)]

    def _iterate(
        self,
        step: Callable[[int, Facts[F]], Steps[Facts[F]]],
        state: Facts[F],
        count: int,
        unrolls: Callable[[int], bool],
    ) -> Steps[Facts[F]]:
        """Return the state after `count` steps. It stops early at a fixed point."""
        rounds = 0
        for number in range(count):
            new = yield step(number, state)
            if rounds or not unrolls(number):
                rounds += 1
                new = {key: self.join(state.get(key, fact), fact) for key, fact in new.items()}
            if new == state or rounds > _MOST_ROUNDS:
                break
            state = dict.fromkeys(new, self.unknown) if rounds == _MOST_ROUNDS else new
        return state


def remote_offsets(op: Op) -> list[tuple[RemoteBuffer, Tensor]]:
    """Return the buffer and the offset of each remote load and store that an op makes itself."""
    return [
        (transfer.operator.buffer, op.operand(transfer.first_input + 1))
        for transfer in transfers_of(op)
        if isinstance(transfer.operator, RemoteExchange)
    ]


def stored_buffers(schedules: Mapping[Graph, Sequence[Op]]) -> set[RemoteBuffer]:
    """Return the remote buffers that some op stores to."""
    members = (t.operator for ops in schedules.values() for op in ops for t in transfers_of(op))
    return {m.buffer for m in members if isinstance(m, RemoteExchange) and not m.loads}


def _complete(steps: Steps[T]) -> T:
    """Run a generator and those that it yields, on an explicit stack to avoid recursion."""
    stack, result = [steps], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result  # type: ignore[return-value]
