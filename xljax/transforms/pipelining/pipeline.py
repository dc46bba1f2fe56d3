"""The transform that builds a pipeline."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from xljax import ops
from xljax.errors import ProgramError
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import (
    get_current_context,
    get_current_graph,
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
from xljax.transforms.pipelining.cycles import add_cycles, move
from xljax.transforms.pipelining.passes import split_into_passes
from xljax.transforms.pipelining.stages import BoundStage, Stage, bind_stages, homes_of

Reduction: TypeAlias = Literal["mean", "sum"]


class PipelineResult(NamedTuple):
    """What `pipeline` returns."""

    outputs: tuple[Tensor, ...]
    """The last stage's outputs, on its IPU, each with a leading axis of micro-batches."""
    grads: dict[Tensor, Tensor]
    """The gradient of each of `grads_required`, on that tensor's IPU and in at least 32 bits."""


@in_transaction
def pipeline(
    stages: Iterable[Stage],
    micro_batches: int,
    *,
    grads_required: Iterable[Tensor] = (),
    reduction: Reduction = "mean",
) -> PipelineResult:
    """Run micro-batches through stages that all work at once, each on another micro-batch.

    The results are those of calling the stages in turn for one micro-batch after another. The
    pipeline is added to the current graph as one call. It works on copies of the stages' graphs,
    so those never change, and later changes to them do not reach it.

    Args:
        stages: The stages, in order.
        micro_batches: How many there are. The size of the program does not grow with it.
        grads_required: For training, the stages' arguments whose gradients are returned. The loss
            of a micro-batch is the sum of the elements of the last stage's first output.
        reduction: Whether the gradients are those of the mean of the losses, or of their sum.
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

    with _scratch_graphs() as graph:
        bound = bind_stages(stages, int(micro_batches))
        homes = homes_of(bound)
        required = _checked(grads_required, bound, homes)
        passes = split_into_passes(bound, required) if required else {}
        # The caller's contexts apply to the call, and not to what is inside it.
        inside = get_current_context().override(io_tile_set=False, scope=(), sequence_mode=None)
        with inside, graph, ipu(bound[0].ipu), in_sequence():
            memory = add_cycles(bound, passes, int(micro_batches), _distribute(bound, homes))
            for t in memory.outputs.values():
                graph_output(t)
            for t in required:
                with ipu(homes[t]):
                    total = _collect(memory.sums, t, homes[t])
                    if reduction == "mean":
                        accumulator_scale_(total, 1 / micro_batches)
                graph_output(total)
        results = ops.call(graph, *homes)
    count = len(memory.outputs)
    return PipelineResult(results[:count], dict(zip(required, results[count:])))


@contextlib.contextmanager
def _scratch_graphs() -> Iterator[Graph]:
    """Yield a new graph. Of those that the block makes, keep only the ones that get to run."""
    ir = get_ir()
    count = len(ir.graphs)
    root = ir.create_empty_graph("pipeline")
    yield root
    used = set(reachable_graphs(root))
    for graph in ir.graphs[count:]:
        if graph not in used:
            ir.remove_graph(graph)


def _checked(
    grads_required: Iterable[Tensor], stages: Sequence[BoundStage], arguments: Collection[Tensor]
) -> dict[Tensor, None]:
    """Return the tensors to differentiate, each once."""
    where = f"`grads_required` ({get_current_context().source()})"
    if isinstance(grads_required, Tensor):
        raise TypeError(f"{where} takes a list, but got just {grads_required.describe()}.")
    required = list(grads_required)
    state = {stage.arguments[index]: stage for stage in stages for index in stage.state}
    for t in required:
        check_operand(get_current_graph(), "grads_required", t)
        if t not in arguments:
            raise ProgramError(f"{where} lists {t.describe()}, which is passed to no stage.")
        if t in state:
            raise ProgramError(f"{where} lists {t.describe()}, which {state[t].name} updates.")
        if not t.dtype.is_floating_point or t.dtype.is_float8:
            raise ProgramError(f"{where} lists {t.describe()}, whose gradients cannot be added up.")
    if required and not stages[-1].graph.outputs:
        raise ProgramError(f"{where} needs a loss, but {stages[-1].name} has no output.")
    return dict.fromkeys(required)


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
    total, *others = (move(part, n, home) for (n, owner), part in sums.items() if owner is t)
    for part in others:
        accumulate_(total, part)
    return total
