"""The order of the ops in a graph, and of the graphs in a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from xljax.errors import ProgramError
from xljax.ir.settings import ExecutionContext

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.op import Op

Node = TypeVar("Node", bound="Op | Graph")
Schedules: TypeAlias = Mapping["Graph", Sequence["Op"]]
"""Each graph's ops in order. Callees come before their callers, and so the main graph last."""


def schedule(graph: Graph) -> list[Op]:
    """Return the ops by phase and then in program order, but each after its predecessors."""
    return list(_needs_first(_in_order(graph.ops), _predecessors, "These ops wait for each other"))


def by_phase(ops: Iterable[Op]) -> dict[ExecutionContext, list[Op]]:
    """Return the ops of a schedule for each phase that has any."""
    phases: dict[ExecutionContext, list[Op]] = {phase: [] for phase in ExecutionContext}
    for op in ops:  # an ordering edge between phases can interleave them in the schedule
        phases[op.phase].append(op)
    return {phase: own for phase, own in phases.items() if own}


def in_a_run(ops: Iterable[Op]) -> list[Op]:
    """Return the ops that `Session.run` executes, without those of the weight transfers."""
    return [op for op in ops if op.phase is ExecutionContext.Normal or not op.graph.is_main]


def reachable_graphs(root: Graph) -> list[Graph]:
    """Return `root` and all that it calls, each graph after its callees."""
    problem = "These graphs call each other, and a graph cannot be recursive (use `ops.repeat`)"
    return list(_needs_first([root], lambda graph: graph.called_graphs, problem))


def ops_called_by(op: Op) -> Iterator[Op]:
    """Yield the ops of all graphs that an op calls, directly or not."""
    for callee in op.operator.callees:
        for graph in reachable_graphs(callee.graph):
            yield from graph.ops


def reachable_despite_cycles(root: Graph) -> list[Graph]:
    """Return `root` and all that it calls, callees first. Recursive calls are ignored."""
    return list(_needs_first([root], lambda graph: graph.called_graphs, None))


def _in_order(ops: Iterable[Op]) -> list[Op]:
    return sorted(ops, key=lambda op: (op.phase, op.position))


def _predecessors(op: Op) -> list[Op]:
    return _in_order(op.predecessors())


def _needs_first(
    nodes: Iterable[Node], needs: Callable[[Node], Iterable[Node]], problem: str | None
) -> Iterator[Node]:
    """Yield nodes in depth-first post-order, without recursion.

    A cycle raises ProgramError with the message `problem`, or is ignored if that is None.
    """
    done: set[Node] = set()
    for start in nodes:
        path = {} if start in done else {start: iter(needs(start))}
        while path:
            node = next(reversed(path))
            need = next(
                (n for n in path[node] if n not in done and (problem or n not in path)), None
            )
            if need is None:
                path.popitem()
                done.add(node)
                yield node
            elif need in path:
                cycle = [*list(path)[list(path).index(need) :], need]
                raise ProgramError(f"{problem}, in a cycle: {_chain(cycle)}.")
            else:
                path[need] = iter(needs(need))


def _chain(nodes: list[Node]) -> str:
    return " -> ".join(node.describe() for node in nodes)
