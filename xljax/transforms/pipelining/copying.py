"""The copies of a stage's graph that a pipeline works on, which leave the user's graph alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from xljax.analysis.nesting import check_nesting
from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, view_operator
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.schedule import reachable_graphs, schedule
from xljax.ir.settings import Settings
from xljax.ir.tensor import Tensor
from xljax.ir.validation import ipus_of
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.operators import Call, Conditional, Repeat
from xljax.ops.copies import Move
from xljax.ops.exchange import MultiExchange


class _Copier:
    """Adds copies of one graph's tensors and ops to another graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.copies: dict[Tensor, Tensor] = {}

    def tensor(self, t: Tensor) -> Tensor:
        if t not in self.copies:
            self.copies[t] = self.graph._add_like(t)
        return self.copies[t]

    def inputs(self, original: Graph) -> list[Tensor]:
        for t in original.inputs:
            self.graph.mark_input(self.tensor(t))
        return list(self.graph.inputs)

    def op(self, op: Op, operator: Operator, settings: Settings) -> Op:
        copy = self.graph.add_op(operator, settings)
        copy.inputs = [None] * len(op.inputs)
        for index, t in enumerate(op.inputs):
            if t is not None:
                self.graph.connect(copy, index, self.tensor(t))
        for index, t in enumerate(op.results):
            self.graph.connect_output(copy, index, self.tensor(t))
        return copy


def moved_to(ipu: int, root: Graph, suffix: str) -> Graph:
    """Return a copy of a graph, and of all that it calls, with every op on one IPU."""
    check_nesting(root)
    originals = reachable_graphs(root)
    _check_one_ipu([op for graph in originals for op in graph.ops])
    graphs: dict[Graph, Graph] = {}
    for original in originals:
        graph = graphs[original] = root.ir.add_derived_graph(
            original, suffix, glue=original._is_glue
        )
        graph.safe_to_differentiate = original.safe_to_differentiate
        copier = _Copier(graph)
        copier.inputs(original)
        graph._by_ref_inputs.update(map(copier.tensor, original._by_ref_inputs))
        ops: dict[Op, Op] = {}
        for op in schedule(original):
            settings = op.settings._replace(placement=op.placement._replace(ipu=ipu))
            ops[op] = copier.op(op, _moved(op.operator, ipu, graphs), settings)
            for earlier in op.after:
                graph.order(ops[earlier], ops[op])
        for t in original.outputs:
            graph.add_output(copier.tensor(t))
    return graphs[root]


def _check_one_ipu(ops: Sequence[Op]) -> None:
    # A call computes nothing itself, so it does not matter where it was made.
    places = {ipu: op for op in reversed(ops) if not op.operator.callees for ipu in ipus_of(op)}
    places.pop(None, None)
    if len(places) > 1:
        uses = " and ".join(f"{op.describe()} uses IPU {ipu}" for ipu, op in places.items())
        raise ProgramError(f"A stage runs on one IPU, but {uses}. Make it several stages.")


def _moved(operator: Operator, ipu: int, graphs: Mapping[Graph, Graph]) -> Operator:
    replace = dataclasses.replace
    match operator:
        case Call() | Repeat():
            return replace(operator, graph=graphs[operator.graph])
        case Conditional(then_branch=first, else_branch=second):
            return replace(operator, then_branch=graphs[first], else_branch=graphs[second])
        case Move(source=start, destination=end):
            return replace(
                operator, source=start._replace(ipu=ipu), destination=end._replace(ipu=ipu)
            )
        case MultiExchange(members=members):
            moved = (m._replace(placement=m.placement._replace(ipu=ipu)) for m in members)
            return replace(operator, members=tuple(moved))
        case ReplicaCollective():
            return replace(operator, ipu=ipu)
        case AllReduce():
            return replace(operator, ipus=(ipu,) * len(operator.ipus))
    return operator


def flattened(original: Graph, state: Sequence[int]) -> tuple[Graph, list[Tensor], list[Tensor]]:
    """Return a copy without calls or outputs, its results, and the new values of `state` inputs.

    Without calls, each tensor shows what it depends on. Updates of the state become ops that
    return new tensors, so that they can be differentiated. Any other write stays as it is.
    """
    graph = original.ir.add_derived_graph(original, "fwd")
    results, final = _inline(graph, original, _Copier(graph).inputs(original), state)
    return graph, results, [final[index] for index in state]


def _inline(
    graph: Graph, callee: Graph, arguments: Sequence[Tensor], state: Collection[int]
) -> tuple[list[Tensor], list[Tensor]]:
    """Add a callee's ops to a graph. Return its outputs and its inputs' final values."""
    copier, aliases = _Copier(graph), Aliases()
    copier.copies.update(zip(callee.inputs, arguments))
    viewed = {root for t in callee.tensors if view_operator(t) for root in aliases.roots(t)}
    names = {t: [t] for t in (callee.inputs[index] for index in state) if t not in viewed}

    def is_state(t: Tensor) -> bool:
        return aliases.base(t) in names

    def assign(t: Tensor, value: Tensor) -> None:
        names[aliases.base(t)].append(t)
        copier.copies.update(dict.fromkeys(names[aliases.base(t)], value))

    for op in schedule(callee):
        operator = op.operator
        if isinstance(operator, Call) and _is_plain(operator):
            updated = [index for index in operator.modified if is_state(op.operand(index))]
            inputs = [*map(copier.tensor, op.operands)]
            results, final = _inline(graph, operator.graph, inputs, updated)
            copier.copies.update(zip(op.results, results))
            for index in updated:
                assign(op.operand(index), final[index])
        elif operator.in_place and tuple(operator.writes) == (0,) and is_state(op.operand(0)):
            copy = copier.op(op, dataclasses.replace(operator, in_place=False), op.settings)
            assign(op.results[0], copy.results[0])
        else:
            copier.op(op, operator, op.settings)
    return [*map(copier.tensor, callee.outputs)], [*map(copier.tensor, callee.inputs)]


def _is_plain(call: Call) -> bool:
    return not call.isolated and call.graph.safe_to_differentiate
