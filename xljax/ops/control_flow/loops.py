"""Running a graph several times."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context, in_transaction
from xljax.ir.building.inference import infer_outputs
from xljax.ir.building.promotion import fitted_result, needs_cast
from xljax.ir.graph import Graph
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.arguments import InputsDict, bind, by_reference, with_stand_ins
from xljax.ops.control_flow.operators import LOOP_HEADER, Call, Repeat, check_carried
from xljax.ops.control_flow.sites import CallSiteInfo, LoopSiteInfo


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict | None = None
) -> tuple[Tensor, ...]:
    """Run a graph several times in a loop on the device, and return the last iteration's outputs.

    Output `i` becomes input `i` of the next iteration. The remaining inputs start each iteration
    with their original values, unless the graph takes them by reference.

    Args:
        graph: The body of the loop, from `ir.create_graph`.
        repeat_count: The number of iterations, as a Python int. With 0, the outputs are copies of
            the first inputs.
        inputs: Tensors, lists or pytrees of tensors, or host data for the graph's first inputs.
        inputs_dict: The values for its other inputs, keyed by the graph's own input tensors.

    Returns:
        A tuple with a tensor for each output of the graph.

    Raises:
        TypeError: If `repeat_count` is not an int, or `graph` is not a Graph.
        ValueError: If `repeat_count` is not from 0 to `2**31 - 1`, the graph has more outputs than
            inputs, or an input is missing, surplus or given twice.
        ProgramError: If an argument or an output does not match its input in shape or dtype, or one
            tensor is passed by reference twice.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     x, factor = xljax.variable(1), xljax.variable(2)
        ...     multiply = main.ir.create_graph(lambda t, by: t * by, x, factor)
        ...     (y,) = ops.repeat(multiply, 10, x, factor)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> int(session.watched[y])
        1024
    """
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


@in_transaction
def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: InputsDict | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """Run a graph in a loop as `repeat` does, with the same errors, and return the call site.

    Args:
        graph: The body of the loop. Its output `i` becomes input `i` of the next iteration.
        repeat_count: The number of iterations, as a Python int.
        inputs: Tensors, lists or pytrees of tensors, or host data for the graph's first inputs.
        inputs_dict: The values for its other inputs, keyed by the graph's own input tensors.
        check_inputs: It has no effect: the inputs are always checked.

    Returns:
        The call site, which has the `outputs`. Its `called_graph` is a wrapper of `graph` that
        takes the iteration number and a condition first, so its input indices start at 2.
    """
    settings = get_current_context().settings()
    where = f"({settings.source})"
    if not isinstance(repeat_count, numbers.Integral):
        raise TypeError(f"Repeat count must be a Python int {where}, but got {repeat_count!r}.")
    if repeat_count < 0:
        raise ValueError(f"Repeat count must be >= 0 {where}, but is {repeat_count}.")
    if repeat_count >= 2**31:
        raise ValueError(f"Repeat count must be below 2**31 {where}, but is {repeat_count}.")
    if isinstance(graph, Graph) and len(graph.outputs) > len(graph.inputs):
        raise ValueError(
            f"To repeat the subgraph {graph.describe()} {where}, each output must feed an input, "
            f"but it has {len(graph.outputs)} outputs and {len(graph.inputs)} inputs."
        )
    with with_stand_ins(graph, bind(graph, inputs, inputs_dict)) as arguments:
        return _add_loop(graph, int(repeat_count), arguments)


def _add_loop(graph: Graph, count: int, arguments: Sequence[Tensor]) -> LoopSiteInfo:
    settings = get_current_context().settings()
    body = Call(graph, modified=by_reference(graph, arguments))
    infer_outputs(body, arguments, settings.source)
    pairs = [(t, new) for t, new in zip(graph.inputs, graph.outputs) if not _is_recast(t, new)]
    try:
        check_carried([t for t, _ in pairs], [new for _, new in pairs])
    except ProgramError as error:
        raise ProgramError(f"{error} In `repeat` ({settings.source}).") from None

    wrapper = graph.ir.create_empty_graph(f"{graph.id}__loop_wrapper")
    add_loop_header(wrapper, settings.source)
    parameters = [wrapper.add_input(t.name, t.spec, t.source) for t in graph.inputs]
    body_call = wrapper.append(body, parameters, settings._replace(phase=ExecutionContext.Normal))
    for parameter, result in zip(parameters, body_call.results):
        wrapper.add_output(fitted_result(result, parameter.dtype))
    modified = tuple(LOOP_HEADER + index for index in body.modified)
    loop = Repeat(wrapper, count, len(graph.outputs), modified=modified)
    return LoopSiteInfo(loop.emit(*[None] * LOOP_HEADER, *arguments), body_call)


def _is_recast(carried: Tensor, new: Tensor) -> bool:
    """Return whether a cast between bfloat16 and float32 makes an output fit its input."""
    return carried.shape == new.shape and needs_cast(new, carried.dtype)


def add_loop_header(graph: Graph, source: Source) -> Tensor:
    """Give an empty graph the inputs and output that `Repeat` expects. Return the counter."""
    iteration = graph.add_input("iteration", TensorSpec((), dtypes.int32), source)
    graph.add_output(graph.add_input("condition", TensorSpec((), dtypes.bool), source))
    return iteration
