"""The steps of moving ops to another graph: clone them, copy their order, and erase them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import schedule
from xljax.ir.settings import ExecutionContext


def clone_op(op: Op, graph: Graph) -> Op:
    """Add an op to `graph` that has the operator and settings of another, and no tensors yet."""
    if graph.ir is not op.graph.ir:
        raise ProgramError(f"{op.describe()} cannot be cloned into a graph of another Ir.")
    phase = op.phase if graph.is_main else ExecutionContext.Normal
    clone = graph.add_op(op.operator, op.settings._replace(phase=phase))
    clone.inputs, clone.is_clone = [None] * len(op.inputs), True
    return clone


def copy_order(clones: Mapping[Op, Sequence[Op]], caller: Op) -> None:
    """Order clones as their originals are. Constraints with other ops go to the op `caller`."""
    for op, own in clones.items():
        for earlier in op.after:
            for first, second in itertools.product(clones.get(earlier, ()), own):
                if first.graph is second.graph:
                    first.graph.order(first, second)
            if earlier not in clones and earlier is not caller:
                op.graph.order(earlier, caller)
        for later in op.before:
            if later not in clones and later is not caller:
                op.graph.order(caller, later)

    if chain := get_current_context().chains.get((caller.graph, caller.phase)):
        chain.replace(clones, caller, ordered=False)

    # A called graph has no phases, so only edges can keep the ops of different ones apart.
    phases = {clone: op.phase for op, own in clones.items() for clone in own}
    if len(set(phases.values())) > 1:
        for graph in {clone.graph for clone in phases}:
            ops = sorted(filter(phases.__contains__, schedule(graph)), key=phases.__getitem__)
            for first, second in itertools.pairwise(ops):
                graph.order(first, second)


def forget_order(op: Op) -> None:
    """Remove the ordering edges of an op."""
    for earlier in list(op.after):
        op.graph.unorder(earlier, op)
    for later in list(op.before):
        op.graph.unorder(op, later)


def withdraw(op: Op) -> None:
    """Erase an op, and order its predecessors before its successors, present and future."""
    for earlier, later in itertools.product(op.after, op.before):
        op.graph.order(earlier, later)
    if chain := get_current_context().chains.get((op.graph, op.phase)):
        chain.drop(op)
    op.graph.erase(op)
