"""The transform that builds a pipeline."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from xljax import ops
from xljax.ir.building.context import (
    get_current_context,
    get_ir,
    in_sequence,
    in_transaction,
    ipu,
)
from xljax.ir.building.from_functions import graph_input, graph_output
from xljax.ir.graph import Graph
from xljax.ir.schedule import reachable_graphs
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require_choice
from xljax.ops.var_updates import accumulate_, accumulator_scale_
from xljax.transforms.gradients.modes import CollectiveGradients
from xljax.transforms.pipelining.cycles import add_cycles, move, zero_gradient
from xljax.transforms.pipelining.loss_scale import LossScale
from xljax.transforms.pipelining.passes import split_into_passes
from xljax.transforms.pipelining.required import Required
from xljax.transforms.pipelining.stages import BoundStage, Stage, bind_stages, homes_of

Reduction: TypeAlias = Literal["mean", "sum"]


class PipelineResult(NamedTuple):
    """What `pipeline` returns.

    Attributes:
        outputs: The last stage's outputs, on its IPU, each with a leading axis of micro-batches.
        grads: The gradients. If `grads_required` is flat, this is a dict whose keys are its
            tensors, and otherwise a pytree like it. Each gradient is on its tensor's IPU, has at
            least 32 bits, and has been divided by the loss scale.
    """

    outputs: tuple[Tensor, ...]
    grads: Any


@in_transaction
def pipeline(
    stages: Iterable[Stage],
    micro_batches: int,
    *,
    grads_required: Any = (),
    reduction: Reduction = "mean",
    loss_scale: float | Tensor | None = None,
    collectives: CollectiveGradients = "popxl",
    weighted: bool = False,
) -> PipelineResult:
    """Run micro-batches through stages that all work at once, each on another micro-batch.

    The results are those of calling the stages in turn for one micro-batch after another. The
    pipeline is added to the current graph as one call. It works on copies of the stages' graphs,
    so those never change, and later changes to them do not reach it.

    Args:
        stages: The stages, in order.
        micro_batches: The number of micro-batches. The program's size does not grow with it.
        grads_required: For training, the stages' arguments whose gradients are returned. The loss
            of a micro-batch is the sum of the elements of the last stage's first output. For a
            flat collection of tensors, such as a list, a tuple or a named tuple, the gradients
            come in a dict by tensor. For any other pytree they come in its structure, as from
            `trees.value_and_grad`: with zeros for a floating-point tensor that the loss does not
            depend on, and None for leaves of other kinds.
        reduction: Whether the gradients are those of the `"mean"` or the `"sum"` of the losses.
        loss_scale: A factor on the loss during the backward passes, which keeps small float16
            gradients from vanishing. It is a positive number, or a tensor with one element on any
            IPU. The gradients are divided by it again after they have been added up, and the
            outputs never include it. If it causes an overflow, some gradients are not finite.
        collectives: In training, which gradients the stages' collectives get: `"popxl"` or
            `"exact"`, as for `autodiff`.
        weighted: Whether each micro-batch's gradients are multiplied by the last stage's second
            output, a scalar such as a count of tokens, before the `reduction`. A micro-batch of
            weight zero then adds nothing, even if its gradients are NaN. It has no effect without
            `grads_required`.

    Returns:
        A `PipelineResult`: the last stage's outputs for all micro-batches, and the gradients.

    Raises:
        ProgramError: If the stages do not fit together, a required tensor cannot get a gradient,
            or `loss_scale` is a tensor that does not hold one real number.
        ValueError: If there are no stages, `micro_batches` is not a positive integer, `reduction`
            or `collectives` is unknown, a stage's argument is missing or on the wrong IPU,
            `weighted` finds no scalar second output, or `loss_scale` is out of range or is given
            without `grads_required`.
        TypeError: If a stage is not a `Stage`, `grads_required` is a single tensor or a pytree
            without a floating-point tensor, or `loss_scale` is neither a number nor a tensor.

    Examples:
        >>> ir, scalar = xljax.Ir(), xljax.TensorSpec((), xljax.float32)
        >>> scale = ir.create_graph(lambda x, w: x * w, scalar, scalar)
        >>> square = ir.create_graph(lambda y: y * y, scalar)
        >>> with ir.main_graph:
        ...     xs, w = xljax.constant([1.0, 2.0]), xljax.variable(3.0)
        ...     stages = [transforms.Stage(scale, xs, w), transforms.Stage(square)]
        ...     (losses,), grads = transforms.pipeline(stages, 2, grads_required=[w])
        >>> with xljax.Session(ir, "ipu_model", watch=[losses, grads[w]]) as session:
        ...     _ = session.run()
        >>> session.watched[losses].tolist(), float(session.watched[grads[w]])
        ([9.0, 36.0], 15.0)
    """
    where = f"({get_current_context().source()})"
    stages = list(stages)
    if not stages:
        raise ValueError(f"A pipeline {where} needs at least one stage.")
    for stage in stages:
        if not isinstance(stage, Stage):
            raise TypeError(f"`stages` {where} lists {stage!r}. Use `Stage(graph, *inputs)`.")
    if not isinstance(micro_batches, numbers.Integral) or not 0 < int(micro_batches) < 2**30:
        raise ValueError(
            f"`micro_batches` {where} must be a positive integer below 2**30, "
            f"but is {micro_batches!r}."
        )
    require_choice("reduction", reduction, Reduction)
    require_choice("collectives", collectives, CollectiveGradients)

    with _scratch_graphs() as graph:
        bound = bind_stages(stages, int(micro_batches))
        homes = homes_of(bound)
        required = Required(grads_required, bound)
        if loss_scale is not None and not required.tensors:
            raise ValueError(f"`loss_scale` {where} has no effect without `grads_required`.")
        if weighted and [t.shape for t in bound[-1].graph.outputs[1:2]] != [()]:
            raise ValueError(
                f"`weighted` {where} needs a scalar second output of {bound[-1].name}."
            )
        scale = None if loss_scale is None else LossScale(loss_scale, bound[-1], homes)
        passes = split_into_passes(bound, required.tensors, collectives) if required.tensors else {}
        required.check_reached(passes)
        # The caller's contexts apply to the call, and not to what is inside it.
        inside = get_current_context().override(io_tile_set=False, scope=(), sequence_mode=None)
        with inside, graph, ipu(bound[0].ipu), in_sequence():
            arguments = _distribute(bound, homes)
            seed = scale.take() if scale else None
            memory = add_cycles(bound, passes, int(micro_batches), arguments, seed, weighted)
            for t in memory.outputs.values():
                graph_output(t)
            for t in required.tensors:
                with ipu(homes[t]):
                    total = _collect(memory.sums, t, homes[t])
                    if reduction == "mean":
                        accumulator_scale_(total, 1 / micro_batches)
                    if scale:
                        scale.remove_from_(total, homes[t])
                graph_output(total)
        results = ops.call(graph, *homes, [scale.argument] if scale else [])
        count = len(memory.outputs)
        grads = required.arranged(dict(zip(required.tensors, results[count:])))
    return PipelineResult(results[:count], grads)


@contextlib.contextmanager
def _scratch_graphs() -> Iterator[Graph]:
    """Yield a new graph. Afterwards, remove the block's other graphs that it does not call."""
    ir = get_ir()
    count = len(ir.graphs)
    root = ir.create_empty_graph("pipeline")
    yield root
    used = set(reachable_graphs(root))
    for graph in ir.graphs[count:]:
        if graph not in used:
            ir.remove_graph(graph)


def _distribute(
    stages: Sequence[BoundStage], homes: Mapping[Tensor, int]
) -> dict[tuple[int, Tensor], Tensor]:
    """Make an input for each of the caller's tensors, and return it on each IPU that uses it."""
    state = {stage.arguments[index] for stage in stages for index in stage.state}
    inputs = {t: graph_input(**t.spec, name=t.name, by_ref=t in state) for t in homes}
    uses = dict.fromkeys((stage.ipu, t) for stage in stages for t in stage.arguments.values())
    return {(n, t): move(inputs[t], homes[t], n) for n, t in uses}


def _collect(sums: Mapping[tuple[int, Tensor], Tensor], t: Tensor, home: int) -> Tensor:
    """Return the total of a tensor's gradients on all IPUs."""
    parts = [move(part, n, home) for (n, owner), part in sums.items() if owner is t]
    total, *others = parts or [zero_gradient(t)]
    for part in others:
        accumulate_(total, part)
    return total
