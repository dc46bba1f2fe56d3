"""Finding in-place updates of inputs that are passed by value, which nothing ever sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xljax.ir.aliasing import Aliases, is_written
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor


def warn_of_lost_writes(schedules: Mapping[Graph, Sequence[Op]]) -> None:
    """Warn of each such update that is the last use of its input."""
    aliases = Aliases()
    for graph, ops in schedules.items():
        copied_back = {
            site.parameter_at(i) for site in graph.call_sites for i in site.operator.writes
        }
        unread = set(graph.inputs) - copied_back
        unread.difference_update(*map(aliases.roots, graph.outputs))
        for op in reversed(ops) if unread else ():
            for index in op.operator.writes:
                for t in aliases.roots(op.operand(index)):
                    inner = op.parameter_at(index)
                    if t in unread and (inner is None or _is_meant_for_caller(inner)):
                        graph.ir._warn(_message(op, t), op.source)
            unread.difference_update(*map(aliases.roots, op.operands))


def _is_meant_for_caller(parameter: Tensor) -> bool:
    """A counter or a seed is passed by reference to advance it from one iteration to the next."""
    return not parameter.dtype.is_int and is_written(parameter)


def _message(op: Op, t: Tensor) -> str:
    branches = any(len(site.operator.callees) > 1 for site in t.graph.call_sites)
    cure = (
        "A conditional copies nothing back, so return the new value."
        if branches
        else "To update the caller's tensor, annotate the parameter with `TensorByRef`."
    )
    return (
        f"{op.describe()} updates {t.describe()} to no effect: {t.graph.describe()} takes that "
        f"input by value, and nothing reads it afterwards. {cure}"
    )
