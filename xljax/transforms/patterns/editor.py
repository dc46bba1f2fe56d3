"""What patterns may assume about a graph's storage, and the edits that they are made of."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from xljax.ir.aliasing import Aliases, is_view
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.placement import placement_of
from xljax.ir.schedule import by_phase, schedule
from xljax.ir.settings import ExecutionContext, Placement
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.tensor import Tensor

Time: TypeAlias = tuple[ExecutionContext, tuple[int, ...]]

# Removing an op adds an edge from each predecessor to each successor. A limit keeps that linear.
_MOST_PREDECESSORS = 16


class Step(NamedTuple):
    """An op of a replacement. An input may be an earlier step, which stands for its result."""

    operator: Operator
    inputs: Sequence[Tensor | Step] = ()
    results: Sequence[Tensor] = ()
    """The results that the op takes over from the replaced ops. By default it gets new ones."""
    placement: Placement | None = None
    """Where the op runs. By default, it runs where the replaced op did."""


def time_of(op: Op) -> Time:
    """Return the key that sorts the ops of an Editor's graph into their schedule."""
    return op.phase, op.position


class Editor:
    """Edits a graph, and keeps the order of its ops and every dependency between them.

    It finds the writes to each storage only once. They stay valid, because an edit lets tensors
    share storage only if no later op writes to it.
    """

    def __init__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"Patterns apply to a Graph, such as `ir.main_graph`, not {graph!r}.")
        self.graph, self.ops, self.aliases = graph, schedule(graph), Aliases()
        self.outputs = set(graph.outputs)
        self._placement_of = functools.cache(placement_of)
        self._last_write: dict[Tensor, Time] = {}
        self._outlives_phase: set[Tensor] = set()
        # The next op of an `in_sequence` block that is still open will be ordered after these.
        chains = (c for (g, _), c in get_current_context().chains.items() if g is graph)
        self._open_ends = {op: chain for chain in chains for op in chain.ends}

        # Make the positions follow the schedule, so that removing a dependency moves no op.
        for ops in by_phase(self.ops).values():
            for op, position in zip(ops, sorted(op.position for op in ops)):
                graph.amend(op, position=position)
        self._paths = _cover_with_paths(self.ops)
        for op in self.ops:
            writes = set(op.operator.writes)
            for index, t in enumerate(op.inputs):
                for root in () if t is None else self.aliases.roots(t):
                    if index in writes:
                        self._last_write[root] = time_of(op)
                    if root.producer is not None and root.producer.phase is not op.phase:
                        self._outlives_phase.add(root)

    # Queries

    def may_edit(self, op: Op) -> bool:
        """Return whether an op is connected, and merely computes its outputs from its inputs."""
        operator = op.operator
        return (
            self.graph.has_op(op)
            and not (operator.writes or operator.has_effects or operator.callees)
            and bool(op.operands and op.outputs)
            and all(t is not None for t in op.outputs)
        )

    def is_value(self, t: Tensor) -> bool:
        """Return whether no op writes to a tensor, and no other phase keeps it."""
        roots = self.aliases.roots(t)
        return not any(root in self._last_write or root in self._outlives_phase for root in roots)

    def is_settled(self, t: Tensor, op: Op) -> bool:
        """Return whether nothing overwrites a tensor from the time that `op` runs."""
        writes = (self._last_write.get(root) for root in self.aliases.roots(t))
        return all(time is None or time < time_of(op) for time in writes)

    def is_local(self, t: Tensor, op: Op) -> bool:
        """Return whether a tensor is on the IPU and tile set of an op."""
        return len(self.graph.ir._placements) < 2 or self._placement_of(t) == op.placement

    def is_transparent(self, op: Op) -> bool:
        """Return whether repeating an op wherever its results are read would give the same."""
        return is_view(op) or (
            all(map(self.is_value, op.results)) and all(self.is_settled(t, op) for t in op.operands)
        )

    def feeder(self, op: Op, index: int) -> Op | None:
        """Return the producer of an op's input if the two may be fused, and otherwise None."""
        producer = op.operand(index).producer
        if producer is None or len(producer.outputs) > 1 or not self.may_edit(producer):
            return None
        is_beside = (producer.placement, producer.phase) == (op.placement, op.phase)
        return producer if is_beside and self.is_transparent(producer) else None

    def is_private(self, t: Tensor) -> bool:
        """Return whether a tensor is used exactly once, and is not an output of the graph."""
        return len(t.consumers) == 1 and sum(t.consumers.values()) == 1 and t not in self.outputs

    def may_remove(self, op: Op) -> bool:
        """Return whether `remove` can keep the ordering constraints that pass through an op."""
        return len(op.after) <= _MOST_PREDECESSORS and op not in self._open_ends

    def may_be_constant(self, t: Tensor) -> bool:
        """Return whether a tensor may become a constant.

        A remote offset may not: one that is out of range would then fail to compile.
        """
        resources = (r for op in t.consumers for r in op.operator.resources)
        return t.nelms != 1 or not any(isinstance(r, RemoteBuffer) for r in resources)

    # Edits

    def replace(self, op: Op, *steps: Step, absorbed: Sequence[Op] = ()) -> bool:
        """Replace `op` and the `absorbed` ops with `steps` at the position of `op`. Return True.

        Producers that the new ops no longer need are removed if nothing else uses them.
        """
        graph, old = self.graph, [op, *absorbed]
        earlier = [other for own in old for other in own.predecessors() if other not in old]
        later = [other for own in old for other in successors(own) if other not in old]
        feeders = dict.fromkeys(t.producer for own in old for t in own.operands if t.producer)
        for own in old:
            graph.erase(own)

        added: dict[int, Op] = {}
        for number, step in enumerate(steps):
            settings = op.settings._replace(placement=step.placement or op.placement)
            inputs = [added[id(t)].results[0] if isinstance(t, Step) else t for t in step.inputs]
            new = added[id(step)] = graph.add_op(step.operator, settings, inputs)
            new.position, self._paths[new] = (*op.position, number), self._paths[op]
            for index, result in enumerate(step.results):
                graph.connect_output(new, index, result)
            if not step.results:
                graph.infer(new)
            self.order(earlier, new)
            earlier = [new]
        for other in later:
            self.order(earlier, other)
        for chain in {self._open_ends.pop(own) for own in old if own in self._open_ends}:
            chain.replace(old, new, ordered=False)
            self._open_ends[new] = chain

        for feeder in feeders:
            if len(feeder.outputs) == 1 and self.may_edit(feeder) and self.may_remove(feeder):
                (result,) = feeder.results
                if not result.consumers and result not in self.outputs:
                    self.remove(feeder)
        return True

    def rewrite(self, op: Op, operator: Operator, *inputs: Tensor) -> bool:
        """Replace an op with one other, and return True."""
        return self.replace(op, Step(operator, inputs, op.results))

    def remove(self, op: Op, substitute: Tensor | None = None) -> None:
        """Remove an op and its one result, whose consumers take `substitute` instead."""
        (result,) = op.results
        earlier, later = op.predecessors(), successors(op)
        if substitute is not None:
            self.graph.replace_uses(result, substitute)
        self.graph.erase(op)
        self.graph.remove_tensor(result)
        for other in later:
            self.order(earlier, other)

    def order(self, earlier: Iterable[Op], op: Op) -> None:
        """Order `op` after the `earlier` ops, leaving out edges that others plainly imply."""
        latest = {self._paths[other]: other for other in sorted(earlier, key=time_of)}
        producers = [t.producer for t in op.inputs[:4] if t is not None]
        for other in latest.values():
            if other.phase is op.phase and other not in producers:
                self.graph.order(other, op)


def successors(op: Op) -> list[Op]:
    """Return the ops that are guaranteed to run directly after one."""
    return [*(consumer for t in op.results for consumer in t.consumers), *op.before]


def _cover_with_paths(ops: Sequence[Op]) -> dict[Op, int]:
    """Divide the ops into chains of dependencies, and return the number of each op's chain."""
    paths: dict[Op, int] = {}
    tails: set[Op] = set()
    for op in ops:
        free = (other for other in op.predecessors() if other in tails and other.phase is op.phase)
        if previous := max(free, key=time_of, default=None):
            tails.remove(previous)
        paths[op] = paths[previous] if previous else op.id
        tails.add(op)
    return paths
