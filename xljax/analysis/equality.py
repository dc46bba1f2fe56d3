"""The groups of replicas in which each value is certainly equal."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xljax.analysis.interpreter import Analysis, Entries, stored_buffers
from xljax.analysis.variable_layout import Layout
from xljax.ir.aliasing import targets_of
from xljax.ir.op import Op
from xljax.ir.schedule import Schedules, by_phase
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.transport import Groups

Labels: TypeAlias = tuple[int, ...]
"""For each replica, the lowest replica that certainly has the same value."""


class Equal(NamedTuple):
    """Which replicas certainly hold the same value."""

    labels: Labels
    cause: Op | Variable | None = None
    """The op at which the replicas may first differ, or a variable that starts unequal.

    It is None if all replicas agree, or if the analysis has given up to keep its cost linear.
    """

    @property
    def everywhere(self) -> bool:
        """Whether all replicas hold the same value."""
        return not any(self.labels)

    def within(self, groups: Iterable[Iterable[int]]) -> bool:
        """Return whether the members of each of these groups hold the same value."""
        return all(len({self.labels[replica] for replica in group}) == 1 for group in groups)


class Equality(Analysis[Equal]):
    """Finds where replicas agree, in every run and whatever the streams carry.

    Replicas are taken to compute the same result from the same operands, and so are two groups of
    one collective.

    Args:
        schedules: The program.
        layouts: For each variable, how an upload spreads it over the replicas.
        may_fail: Whether a run can stop halfway, which it may do on some replicas only.
        given: For some streams, the replicas that are known to be given the same data.
    """

    def __init__(
        self,
        schedules: Schedules,
        layouts: Mapping[Variable, Layout],
        may_fail: bool,
        given: Mapping[Stream, Labels] | None = None,
    ) -> None:
        super().__init__(schedules)
        count = self.main.ir.replication_factor
        self.fixed, self.unknown = Equal((0,) * count), Equal(tuple(range(count)))
        self._layouts, self._given = layouts, given or {}
        self._results: dict[Tensor, Equal] = {}
        self._inputs: dict[Op, Sequence[Equal]] = {}
        self._operands: dict[Op, Equal] = {}
        self._after_fault = False
        start = self.start()
        if may_fail:
            # A failed run restores the variables. Other entries keep what it stored until then.
            residents = Counter(map(self.home_of, self.main.variables))
            for buffer in stored_buffers(schedules):
                spare = (e for e in self.entries[buffer] if residents[e] < self.size_of(e))
                start |= dict.fromkeys(spare, self.unknown)
        self._state = self.follow_all_runs(start)
        if may_fail:
            # A replica that fails goes on to the end of the run, and must still join collectives.
            self._after_fault, self._followed = True, {}
            for ops in by_phase(schedules[self.main]).values():
                self.follow(ops, dict(self._state))

    def of_result(self, t: Tensor) -> Equal:
        """Return what holds of an op's result when the op has just run, unless the run fails."""
        return self._results.get(t, self.fixed)

    def of_input(self, op: Op, index: int) -> Equal:
        """Return which replicas agree on an op's input as it starts, even in a run that fails."""
        return self._inputs[op][index] if op in self._inputs else self.fixed

    def of_operand(self, op: Op) -> Equal:
        """Return which replicas agree on all operands of a collective, unless the run fails."""
        return self._operands.get(op, self.fixed)

    def between_runs(self, state: Tensor | RemoteBuffer) -> Equal:
        """Return which replicas agree on a variable, buffer or persistent tensor between runs."""
        if isinstance(state, Variable):
            return self._state[self.home_of(state)]
        if isinstance(state, Tensor):
            return self.read(state, self._state)
        parts = (*self.entries[state], Entries(state, None))
        return self.join_all(self._state.get(part, self.fixed) for part in parts)

    def join(self, first: Equal, second: Equal) -> Equal:
        if first is second or second is self.fixed:
            return first
        labels = common(first.labels, second.labels)
        if labels == first.labels:
            return first
        return second if labels == second.labels else Equal(labels, first.cause)

    def uploaded(self, variable: Variable) -> Equal:
        return self._fact(labels_of(self._layouts[variable].pieces.tolist()), variable)

    def external(self, op: Op) -> Equal:
        return self._fact(self.unknown.labels, op)

    def streamed(self, op: Op, stream: Stream) -> Equal:
        if stream in self._given and not self._after_fault:
            return self._fact(self._given[stream], op)
        if stream._split is None or self._after_fault:
            return self.external(op)
        return self._fact(labels_of(stream._split.grouping.assignment), op)

    def stored(self, op: Op, fact: Equal) -> Equal:
        # A replica that has failed stores nothing more, while the others do.
        return self.external(op) if self._after_fault else fact

    def chosen(self, fact: Equal, by: Equal) -> Equal:
        # Groups that disagree on a condition skip both branches, while other groups take one.
        may_skip = self._after_fault and not by.everywhere
        return by._replace(labels=self.unknown.labels) if may_skip else self.join(fact, by)

    def compute(self, op: Op, inputs: Sequence[Equal]) -> Sequence[Equal]:
        if (collective := op.operator.collective) is None:
            return super().compute(op, inputs)
        before = self.join_all(inputs)
        if not self._after_fault:
            self._operands[op] = self.join(self.of_operand(op), before)
        groups = collective.groups_among(len(before.labels))
        labels = after_collective(
            before.labels, groups, collective.communicates, collective.depends_on_rank
        )
        is_new = common(labels, before.labels) != before.labels
        return [self._fact(labels, op if is_new else before.cause)] * len(targets_of(op))

    def observe(self, op: Op, inputs: Sequence[Equal], targets: Sequence[Equal]) -> None:
        if op in self._inputs:
            inputs = [*map(self.join, self._inputs[op], inputs)]
            targets = [*map(self.join, map(self._results.__getitem__, op.results), targets)]
        self._inputs[op] = inputs
        if not self._after_fault:
            self._results.update(zip(op.results, targets))

    def _fact(self, labels: Labels, cause: Op | Variable | None) -> Equal:
        return Equal(labels, cause) if any(labels) else self.fixed


def labels_of(keys: Iterable[Hashable]) -> Labels:
    """Return labels under which two replicas agree exactly if their keys are equal."""
    first: dict[Hashable, int] = {}
    return tuple(first.setdefault(key, replica) for replica, key in enumerate(keys))


def classes_of(labels: Labels) -> list[list[int]]:
    """Return the classes of replicas that agree."""
    classes: dict[int, list[int]] = {}
    for replica, label in enumerate(labels):
        classes.setdefault(label, []).append(replica)
    return [*classes.values()]


@functools.lru_cache(1024)
def common(first: Labels, second: Labels) -> Labels:
    """Return labels under which two replicas agree only if they do in `first` and in `second`."""
    return labels_of(zip(first, second))


@functools.lru_cache(1024)
def after_collective(
    before: Labels, groups: Groups, communicates: bool, depends_on_rank: bool
) -> Labels:
    """Return the labels of a collective's result, given those of its operands."""
    keys: list[Hashable] = list(before)
    for members in groups.members().tolist():
        everyone = tuple(before[replica] for replica in members)
        for rank, replica in enumerate(members):
            keys[replica] = everyone if communicates else before[replica], rank * depends_on_rank
    return labels_of(keys)
