"""Copying ops from one graph to another."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.schedule import reachable_graphs, schedule
from xljax.ir.settings import ExecutionContext, Settings
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor


class Copier:
    """Adds copies of other graphs' tensors and ops to `graph`, under the originals' names."""

    def __init__(self, graph: Graph, given: Mapping[Tensor, Tensor] | None = None) -> None:
        self.graph = graph
        self.copies = dict(given or {})
        """The tensor of `graph` that stands for each original."""

    def tensor(self, t: Tensor) -> Tensor:
        """Return the tensor that stands for `t`. A new one has no producer yet."""
        if t not in self.copies:
            kind = Constant if isinstance(t, Constant) else Tensor
            copy = self.graph.add_tensor(kind, self.graph.fresh_tensor_id(t.name), t.spec, t.source)
            if isinstance(t, Constant) and isinstance(copy, Constant):
                copy.host_data = t.host_data
            self.copies[t] = copy
        return self.copies[t]

    def inputs(self, original: Graph) -> list[Tensor]:
        """Append copies of the inputs of `original` to this graph's, and return all its inputs."""
        for t in original.inputs:
            self.graph.mark_input(self.tensor(t))
        return list(self.graph.inputs)

    def op(self, op: Op, operator: Operator | None = None, settings: Settings | None = None) -> Op:
        """Add a copy of an op, with another operator or other settings if they are given."""
        settings = (settings or op.settings)._replace(phase=ExecutionContext.Normal)
        inputs = [None if t is None else self.tensor(t) for t in op.inputs]
        copy = self.graph.add_op(operator or op.operator, settings, inputs)
        copy.is_clone = op.is_clone
        for index, t in enumerate(op.results):
            self.graph.connect_output(copy, index, self.tensor(t))
        return copy


def copy_graph(
    root: Graph,
    suffix: str = "copy",
    change: Callable[[Op], tuple[Operator, Settings]] = lambda op: (op.operator, op.settings),
) -> Graph:
    """Return a copy of a graph that calls copies of its callees, so that all can be edited freely.

    Args:
        root: Any graph but the main one.
        suffix: What the copies' ids add to those of the originals.
        change: Gives the operator and the settings for the copy of an op.
    """
    graphs: dict[Graph, Graph] = {}
    with root.ir.transaction():
        for original in reachable_graphs(root):
            graph = root.ir.add_derived_graph(original, suffix, glue=original._is_glue)
            graphs[original], copier = graph, Copier(graph)
            graph.safe_to_differentiate = original.safe_to_differentiate
            graph._is_gradient = original._is_gradient
            copier.inputs(original)
            graph._by_ref_inputs.update(map(copier.tensor, original._by_ref_inputs))
            ops: dict[Op, Op] = {}
            for op in schedule(original):
                operator, settings = change(op)
                ops[op] = copier.op(op, operator.calling(graphs), settings)
                for earlier in op.after:
                    graph.order(ops[earlier], ops[op])
            for t in original.outputs:
                graph.add_output(copier.tensor(t))
    return graphs[root]
