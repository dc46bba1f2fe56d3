"""Running a graph once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xljax.ir.building.context import in_transaction
from xljax.ir.building.from_functions import graph_input, graph_output
from xljax.ir.building.promotion import fitted_result, is_lenient, needs_cast
from xljax.ir.graph import Graph
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.arguments import InputsDict, bind, by_reference, with_stand_ins
from xljax.ops.control_flow.operators import Call
from xljax.ops.control_flow.sites import CallSiteInfo


def call(graph: Graph, *inputs: Any, inputs_dict: InputsDict | None = None) -> tuple[Tensor, ...]:
    """Run a graph, and return a tuple with a copy of each of its outputs.

    Args:
        graph: The graph to run. It is traced once, however often it is called.
        inputs: Tensors, pytrees of tensors or host data for its first inputs. They are copied
            in, and those that the graph takes by reference are copied back when it ends.
        inputs_dict: The values of its other inputs.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


@in_transaction
def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: InputsDict | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    """Run a graph as `call` does, and return the call site instead of the outputs.

    The inputs are always checked, whatever `check_inputs` says.
    """
    with with_stand_ins(graph, bind(graph, inputs, inputs_dict)) as arguments:
        return CallSiteInfo(Call(graph, modified=by_reference(graph, arguments)).emit(*arguments))


def adapted(graph: Graph, inputs: Sequence[Any] = (), outputs: Sequence[Tensor] = ()) -> Graph:
    """Return a graph, or a caller of it with the casts that `building.promotion` allows.

    Its first inputs have the dtypes of the tensors in `inputs`. An output is widened to float32 if
    its counterpart in `outputs` has that dtype.
    """
    taken = {
        own: t.dtype
        for own, t in zip(graph.inputs, inputs)
        if isinstance(t, Tensor) and needs_cast(t, own.dtype)
    }
    widened = {
        index: t.dtype
        for index, (own, t) in enumerate(zip(graph.outputs, outputs))
        if is_lenient(own) and needs_cast(own, t.dtype)
    }
    if not taken and not widened:
        return graph
    with graph.ir.create_empty_graph(f"{graph.id}__with_casts") as caller:
        arguments = [
            graph_input(
                t.shape, taken.get(t, t.dtype), t.name, t in graph._by_ref_inputs, t.meta_shape
            )
            for t in graph.inputs
        ]
        for index, t in enumerate(call(graph, arguments)):
            graph_output(fitted_result(t, widened.get(index, t.dtype)))
    return caller
