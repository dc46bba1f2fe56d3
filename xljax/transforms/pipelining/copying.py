"""The copies of a stage's graph that a pipeline works on, which leave the user's graph alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from xljax.analysis.checks.nesting import check_nesting
from xljax.analysis.checks.validation import ipus_of
from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, view_operator
from xljax.ir.editing.copying import Copier, copy_graph
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.schedule import reachable_graphs, schedule
from xljax.ir.settings import Settings
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.operators import Call
from xljax.ops.copies import Move
from xljax.ops.custom import OpenedCall
from xljax.ops.exchange import MultiExchange


def moved_to(ipu: int, root: Graph, suffix: str) -> Graph:
    """Return a copy of a graph, and of all that it calls, with every op on one IPU."""
    check_nesting(root)
    _check_one_ipu([op for graph in reachable_graphs(root) for op in graph.ops])

    def move(op: Op) -> tuple[Operator, Settings]:
        return _moved(op.operator, ipu), op.settings._replace(
            placement=op.placement._replace(ipu=ipu)
        )

    return copy_graph(root, suffix, move)


def _check_one_ipu(ops: Sequence[Op]) -> None:
    # A call computes nothing itself, so it does not matter where it was made.
    places = {ipu: op for op in reversed(ops) if not op.operator.callees for ipu in ipus_of(op)}
    places.pop(None, None)
    if len(places) > 1:
        uses = " and ".join(f"{op.describe()} uses IPU {ipu}" for ipu, op in places.items())
        raise ProgramError(f"A stage runs on one IPU, but {uses}. Make it several stages.")


def _moved(operator: Operator, ipu: int) -> Operator:
    replace = dataclasses.replace
    match operator:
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
    """Return a copy of a graph with calls inlined, its results, and the `state` inputs' new values.

    The copy has no outputs yet. Inlining shows exactly what each tensor depends on. Updates of the
    state become ops that return new tensors, so that they can be differentiated. Any other write
    stays as it is.
    """
    graph = original.ir.add_derived_graph(original, "fwd")
    results, final = _inline(graph, original, Copier(graph).inputs(original), state)
    return graph, results, [final[index] for index in state]


def _inline(
    graph: Graph, callee: Graph, arguments: Sequence[Tensor], state: Collection[int]
) -> tuple[list[Tensor], list[Tensor]]:
    """Add a callee's ops to a graph. Return its outputs and its inputs' final values."""
    copier, aliases = Copier(graph, dict(zip(callee.inputs, arguments))), Aliases()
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
            copy = copier.op(op, dataclasses.replace(operator, in_place=False))
            assign(op.results[0], copy.results[0])
        else:
            copier.op(op)
    return [*map(copier.tensor, callee.outputs)], [*map(copier.tensor, callee.inputs)]


def _is_plain(call: Call) -> bool:
    is_opaque = call.isolated or isinstance(call, OpenedCall)
    return not is_opaque and call.graph.safe_to_differentiate
