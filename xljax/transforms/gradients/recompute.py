"""Trading time for memory: gradients that recompute the forward pass."""

from __future__ import annotations

from collections.abc import Iterable

from xljax.ir.building.context import get_current_context
from xljax.ir.placement import placement_of
from xljax.ir.settings import ExecutionContext, Placement, Settings
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call
from xljax.transforms.gradients.info import GradGraphInfo, values_of
from xljax.transforms.gradients.replay import Replay, check_not_modifying
from xljax.transforms.gradients.writer import Writer


def recompute(grad_info: GradGraphInfo) -> GradGraphInfo:
    """Return a gradient that saves only inputs of the forward graph, and recomputes the rest.

    This is activation checkpointing: the activations live only while their own gradient runs.
    The new gradient gives the same results, and is called in the same way. Any inputs that were
    added to the gradient graph by hand come last.

    Args:
        grad_info: The result of `autodiff`, which is left as it is.

    Returns:
        A `GradGraphInfo` with a new gradient graph, for the same forward graph.

    Raises:
        ProgramError: If a value that the gradient needs comes from a stream or a remote buffer,
            or if an op of the forward graph overwrites a tensor.
        TypeError: If `grad_info` is not a GradGraphInfo.

    Examples:
        >>> spec = xljax.TensorSpec((8,), xljax.float32)
        >>> graph = xljax.Ir().create_graph(lambda x: ops.sin(ops.sin(ops.sin(x))), spec)
        >>> info = transforms.autodiff(graph)
        >>> len(info.graph.inputs)  # the output's gradient, and the operand of each sine
        4
        >>> len(transforms.recompute(info).graph.inputs)  # the output's gradient, and x
        2
    """
    if not isinstance(grad_info, GradGraphInfo):
        raise TypeError(f"`recompute` takes the result of `autodiff`, but got {grad_info!r}.")
    forward, gradient = grad_info.forward_graph, grad_info.graph
    check_not_modifying(forward)
    placement = next(filter(None, map(placement_of, gradient.outputs)), Placement())
    settings = Settings(placement, ExecutionContext.Normal, (), get_current_context().source())

    with forward.ir.transaction():
        inner = Writer(forward.ir.add_derived_graph(gradient, "replay", glue=True), settings)
        replay = Replay(inner.graph, set(forward.inputs).__contains__, inner.capture)
        connections = dict(zip(gradient.inputs, grad_info.expected_inputs))
        saved = {t: c.fwd_tensor for t, c in connections.items() if not c.is_gradient}
        arguments = [
            replay.value(saved[t]) if t in saved else inner.capture(t) for t in gradient.inputs
        ]
        by_ref = gradient._by_ref_inputs.difference(saved)
        _call(inner, Call(gradient, modified=_indices(by_ref, gradient.inputs)), arguments)

        # XLA would merge the replay with the forward pass, so it runs in an isolated call.
        outer = Writer(forward.ir.add_derived_graph(gradient, "recomputed", glue=True), settings)
        seeds = [t for t in connections if t not in saved]
        kept = sorted((t for t in inner.captured if t.graph is forward), key=lambda t: t.id)
        for t in (*seeds, *kept, *gradient.inputs[len(connections) :]):
            outer.capture(t)
        outer.graph._by_ref_inputs.update(outer.capture(t) for t in by_ref)
        isolated = Call(inner.graph, True, modified=_indices(by_ref, inner.captured))
        _call(outer, isolated, [outer.capture(t) for t in inner.captured])

    inputs = [connections[t] for t in seeds] + values_of(kept)
    outputs = grad_info.expected_outputs
    return GradGraphInfo._create(
        outer.graph, forward, inputs, outputs, grad_info._collectives, grad_info._crossed
    )


def _call(writer: Writer, operator: Call, arguments: list[Tensor]) -> None:
    for result in writer.append(operator, arguments):
        writer.graph.add_output(result)


def _indices(tensors: set[Tensor], among: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(index for index, t in enumerate(among) if t in tensors)
