"""The stages of a pipeline, and the checks that they fit together."""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, is_written
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.placement import placement_of
from xljax.ir.schedule import reachable_graphs
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.arguments import InputsDict, as_argument, match_inputs
from xljax.ops.control_flow.calls import adapted
from xljax.transforms.pipelining.copying import moved_to


class Stage:
    """One stage of a `pipeline`: a graph, what to call it with, and where it runs.

    Making a Stage adds nothing to the program. `pipeline` checks the graph and its arguments.

    Args:
        graph: What the stage does with one micro-batch. Its first inputs take all outputs of the
            stage before.
        inputs: The values of its next inputs, as for `ops.call`. A value with an extra leading
            axis of micro-batches gives each micro-batch one row. Other values are the same for all.
        inputs_dict: The values of its remaining inputs, by the graph's input tensors.
        ipu: Where the stage runs, whichever IPU the graph was built on. By default, it is the
            stage's position in the pipeline.
        recompute: Whether to stash only what the stage receives and loads, and compute its other
            activations again for the gradient. That saves memory, and has no effect on results.

    Raises:
        ValueError: If `ipu` is negative or not an integer.
    """

    def __init__(
        self,
        graph: Graph,
        *inputs: Any,
        inputs_dict: InputsDict | None = None,
        ipu: int | None = None,
        recompute: bool = False,
    ) -> None:
        self._source = get_current_context().source()
        if ipu is not None and (not isinstance(ipu, numbers.Integral) or ipu < 0):
            raise ValueError(f"`ipu` ({self._source}) must be an integer from 0, but is {ipu!r}.")
        self._graph, self._inputs, self._inputs_dict = graph, inputs, inputs_dict
        self._ipu, self._recompute = ipu, recompute


@dataclass(frozen=True, eq=False)
class BoundStage:
    """A stage that has been checked. The fields refer to its graph's inputs by index."""

    index: int
    name: str
    ipu: int
    graph: Graph
    """The pipeline's own copy of the stage's graph."""
    received: int
    """How many inputs come from the stage before."""
    arguments: dict[int, Tensor]
    """The caller's tensor for each other input."""
    stacked: tuple[int, ...]
    """The inputs that take a row for each micro-batch."""
    state: tuple[int, ...]
    """The inputs that the stage updates by reference."""
    recompute: bool


@contextlib.contextmanager
def blamed_on(stage_name: str) -> Iterator[None]:
    """Name a stage in any error of the block."""
    try:
        yield
    except (ProgramError, ValueError, TypeError) as error:
        raise type(error)(f"In {stage_name} of the pipeline: {error}") from None


def bind_stages(stages: Sequence[Stage], micro_batches: int) -> list[BoundStage]:
    """Check the stages, and give each a copy of its graph on its IPU."""
    bound = []
    for index, stage in enumerate(stages):
        name = f"stage {index} ({stage._source})"
        received = stages[index - 1]._graph.outputs if index else ()
        with blamed_on(name):
            bound.append(_bind(stage, index, name, received, micro_batches))
    _check_streams(bound)
    _check_state(bound)
    return bound


def _bind(
    stage: Stage, index: int, name: str, received: Sequence[Tensor], micro_batches: int
) -> BoundStage:
    graph = stage._graph
    try:
        values = match_inputs(graph, (*received, *stage._inputs), stage._inputs_dict)
    except ValueError as error:
        hint = f" It first takes the {len(received)} outputs of stage {index - 1}." * bool(index)
        raise ValueError(f"{error}{hint}") from None
    graph = adapted(graph, values)
    for parameter, t in zip(graph.inputs, received):
        if t.spec != parameter.spec:
            raise ProgramError(
                f"The input {parameter.describe()} of {graph.describe()} does not fit the output "
                f"{t.describe()} of stage {index - 1}."
            )

    arguments, stacked, state = {}, [], []
    for i, parameter in list(enumerate(graph.inputs))[len(received) :]:
        t = arguments[i] = as_argument(parameter, values[i])
        rows = TensorSpec((micro_batches, *parameter.shape), parameter.dtype)
        if t.spec not in (parameter.spec, rows):
            raise ProgramError(
                f"The input {parameter.describe()} of {graph.describe()} is given {t.describe()}. "
                f"It takes {parameter.spec} for all micro-batches, or {rows} with a row for each."
            )
        if t.spec == rows:
            stacked.append(i)
        if parameter in graph._by_ref_inputs and is_written(parameter):
            if t.spec == rows or isinstance(t, Constant):
                raise ProgramError(
                    f"{parameter.describe()} is updated by reference, so it cannot take "
                    f"{'a row of' if t.spec == rows else 'the constant'} {t.describe()}."
                )
            state.append(i)

    ipu = index if stage._ipu is None else int(stage._ipu)
    copy = moved_to(ipu, graph, f"stage{index}")
    return BoundStage(
        index, name, ipu, copy, len(received), arguments, (*stacked,), (*state,), stage._recompute
    )


def _check_streams(stages: Sequence[BoundStage]) -> None:
    owners: dict[Stream, BoundStage] = {}
    for stage in stages:
        for op in (op for graph in reachable_graphs(stage.graph) for op in graph.ops):
            for stream in op.operator.resources:
                if isinstance(stream, Stream) and owners.setdefault(stream, stage) is not stage:
                    raise ProgramError(
                        f"The {stream.describe()} is used by {owners[stream].name} of the pipeline "
                        f"and by {op.describe()} in {stage.name}, which would mix up their rows. "
                        "Give each stage a stream of its own."
                    )


def _check_state(stages: Sequence[BoundStage]) -> None:
    aliases = Aliases()
    uses = [(stage, i, t) for stage in stages for i, t in stage.arguments.items()]
    updates = [(stage, i, t) for stage, i, t in uses if i in stage.state]
    for (stage, i, t), (other, j, used) in itertools.product(updates, uses):
        if (stage, i) != (other, j) and aliases.overlap(t, used):
            raise ProgramError(
                f"{t.describe()} is updated by {stage.name} of the pipeline and also passed to "
                f"`{other.graph.inputs[j].name}` of {other.name}, which would not see the updates "
                "in the order of the micro-batches. Pass the value on as an output instead."
            )


def homes_of(stages: Sequence[BoundStage]) -> dict[Tensor, int]:
    """Return the IPU of each of the caller's tensors. A stage on that IPU has to take it."""
    users: dict[Tensor, list[BoundStage]] = {}
    for stage in stages:
        for t in stage.arguments.values():
            users.setdefault(t, []).append(stage)
    homes = {}
    for t, (first, *others) in users.items():
        placement = None if isinstance(t, Constant) else placement_of(t)
        homes[t] = first.ipu if placement is None or placement.ipu is None else placement.ipu
        if all(stage.ipu != homes[t] for stage in (first, *others)):
            raise ValueError(
                f"{t.describe()} is on IPU {homes[t]}, but {first.name} of the pipeline takes it "
                f"on IPU {first.ipu}. Make and use it inside `with ipu({first.ipu}):`, or pass "
                f"`ops.ipu_copy(t, {first.ipu})`."
            )
    return homes
