"""The values that a program assumes to be equal on some replicas, where that cannot be proved."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from xljax.analysis.equality import Equality, Labels, classes_of, labels_of
from xljax.analysis.folds import Tally, once
from xljax.analysis.variable_layout import Layout
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.transport import Groups
from xljax.ops.control_flow.operators import Conditional
from xljax.ops.exchange import RemoteStore, transfers_of


class Holding(NamedTuple):
    """Where the device has a variable's latest value, and which replicas should agree on it."""

    holder: Tensor | RemoteBuffer
    offset: int | None
    """The index of the entry, if the holder is a buffer."""
    labels: Labels


class Assumptions(NamedTuple):
    """The comparisons that `check_replicas` has to make in a run."""

    variables: Mapping[Variable, Holding] = {}
    operands: Mapping[Op, Groups] = {}
    """The collectives that assume that all members of a group have the same operand."""
    forks: Mapping[Op, list[Groups]] = {}
    """The conditionals around such collectives, if a group's members may disagree on them."""

    @property
    def are_proven(self) -> bool:
        """Whether there is nothing to compare."""
        return not self.variables and not self.operands


def unproven(
    equality: Equality, layouts: Mapping[Variable, Layout], variables: Collection[Variable]
) -> Assumptions:
    """Return the comparisons that a run must make of `variables` and of collectives' operands."""
    ops = [op for each in equality.schedules.values() for op in each]
    replicas = len(equality.fixed.labels)
    operands = {}
    for op in ops:
        if (collective := op.operator.collective) and collective.shared == "operand":
            groups = collective.groups_among(replicas)
            if op.operand(0).nelms and not equality.of_operand(op).within(groups.members()):
                operands[op] = groups
    inside = Tally(
        equality.schedules, lambda op: [operands[op]] if op in operands else (), times=once
    )
    forks = {}
    for op in (op for op in ops if isinstance(op.operator, Conditional)):
        condition = equality.of_input(op, 0)
        if separated := [g for g in inside.of([op]) if not condition.within(g.members())]:
            forks[op] = separated
    every, doubtful = holdings(equality, layouts), {}
    for variable in variables:
        holder, _, labels = every[variable]
        fact = equality.between_runs(holder if isinstance(holder, Tensor) else variable)
        if variable.nelms and not fact.within(classes_of(labels)):
            doubtful[variable] = every[variable]
    return Assumptions(doubtful, operands, forks)


def holdings(equality: Equality, layouts: Mapping[Variable, Layout]) -> dict[Variable, Holding]:
    """Return where the device holds each variable between runs.

    For `replica_sharded_variable` that is the shard, as only a download stores it to its buffer.
    """
    upload, _, download = ExecutionContext
    shards = {}
    for op in equality.schedules[equality.main]:
        for transfer in transfers_of(op) if op.phase is download else ():
            if isinstance(transfer.operator, RemoteStore):
                t, offset = transfer.inputs(op)
                root, *_ = equality.aliases.roots(t)
                is_held = root.producer is not None and root.producer.phase is upload
                if isinstance(offset, Constant) and is_held and equality.aliases.base(t) is root:
                    shards[transfer.operator.buffer, offset.host_data.item()] = root

    def holding(variable: Variable, layout: Layout) -> Holding:
        labels = labels_of(layout.pieces.tolist())
        if (slot := layout.slot) is None:
            return Holding(variable, None, labels)
        if (shard := shards.get((slot.buffer, slot.offset))) is not None:
            return Holding(shard, None, labels)
        return Holding(slot.buffer, slot.offset, labels)

    return {variable: holding(variable, layout) for variable, layout in layouts.items()}
