"""Long sums as chains of additions."""

from __future__ import annotations

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import schedule
from xljax.ir.tensor import Tensor
from xljax.ops.arithmetic import Add
from xljax.ops.copies import Init
from xljax.transforms.gradients.operators import AddN


def decompose_sum(graph: Graph) -> Graph:
    """Rewrite each sum of more than two gradients as a chain of additions that starts from zero.

    `autodiff` makes such a sum for a tensor that is used several times. The chain adds the terms
    in the order in which they become available.

    Args:
        graph: The gradient graph, which is edited in place. Graphs that it calls are left alone.

    Returns:
        The same graph.

    Raises:
        TypeError: If `graph` is not a Graph.
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"`decompose_sum` takes a Graph, such as a GradGraphInfo's `graph`, not {graph!r:.60}."
        )
    ops = schedule(graph)
    times = {t: time for time, op in enumerate(ops) for t in op.results}
    for op in ops:
        if isinstance(op.operator, AddN) and len(op.inputs) > 2:
            _replace(op, sorted(op.operands, key=lambda t: times.get(t, -1)))
    return graph


def _replace(op: Op, terms: list[Tensor]) -> None:
    graph, (total,) = op.graph, op.results
    chain = [graph.append(Init(total.spec), (), op.settings, [f"{total.name}_init"])]
    for term in terms[:-1]:
        inputs = [*chain[-1].results, term]
        chain.append(graph.append(Add(), inputs, op.settings, [f"{total.name}_partial"]))
    last = graph.add_op(Add(), op.settings, [*chain[-1].results, terms[-1]])
    for earlier in op.after:
        graph.order(earlier, chain[0])
    graph.erase(op, successor=last)
    graph.connect_output(last, 0, total)
    for step, link in enumerate([*chain, last]):
        link.position = (*op.position, step)
