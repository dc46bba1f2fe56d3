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
    """Run a graph once, and return its outputs.

    The inputs are copied in, so in-place ops in the graph do not change the caller's tensors. The
    exception is an input that the graph takes by reference, which is copied back when it ends.

    Args:
        graph: The graph to run, from `ir.create_graph`. It is traced once, however often it is
            called.
        inputs: Tensors, lists or pytrees of tensors, or host data for the graph's first inputs.
        inputs_dict: The values for its other inputs, keyed by the graph's own input tensors.

    Returns:
        A tuple with a copy of each output, even if there is only one.

    Raises:
        TypeError: If `graph` is not a Graph.
        ValueError: If an input is missing, surplus or given twice, or if `graph` is the main graph
            or belongs to another Ir.
        ProgramError: If an input's shape or dtype does not match, or one tensor is passed by
            reference twice.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     x = xljax.variable([1, 2])
        ...     square = main.ir.create_graph(lambda t: t * t, x)
        ...     (y,) = ops.call(square, x + 1)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [4, 9]
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


@in_transaction
def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: InputsDict | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    """Run a graph as `call` does, with the same errors, and return the call site.

    Args:
        graph: The graph to run.
        inputs: Tensors, lists or pytrees of tensors, or host data for the graph's first inputs.
        inputs_dict: The values for its other inputs, keyed by the graph's own input tensors.
        check_inputs: It has no effect: the inputs are always checked.

    Returns:
        The call site, which has the `outputs` and relates the graph's tensors to the caller's. A
        gradient graph's `inputs_dict` takes it, to find the values that the call saved.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     x = xljax.variable(3.0)
        ...     square = main.ir.create_graph(lambda t: t * t, x)
        ...     gradient = transforms.autodiff(square)
        ...     site = ops.call_with_info(square, x)
        ...     (dx,) = ops.call(gradient.graph, 1.0, inputs_dict=gradient.inputs_dict(site))
        >>> with xljax.Session(main.ir, watch=[dx]) as session:
        ...     _ = session.run()
        >>> float(session.watched[dx])
        6.0
    """
    with with_stand_ins(graph, bind(graph, inputs, inputs_dict)) as arguments:
        return CallSiteInfo(Call(graph, modified=by_reference(graph, arguments)).emit(*arguments))


def adapted(graph: Graph, inputs: Sequence[Any] = (), outputs: Sequence[Tensor] = ()) -> Graph:
    """Return `graph`, or a wrapper of it that adds the casts that `building.promotion` allows.

    The wrapper's first inputs have the dtypes of the tensors in `inputs`. An output is widened to
    float32 if its counterpart in `outputs` has that dtype.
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
