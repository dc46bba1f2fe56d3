"""The cycles of a pipeline: in each, every pass takes another micro-batch, and then data moves."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from xljax import ops
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context, get_ir, ipu
from xljax.ir.building.from_functions import graph_input, graph_output
from xljax.ir.graph import Graph
from xljax.ir.placement import placement_of
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.loops import add_loop_header
from xljax.ops.control_flow.operators import LOOP_HEADER, Call
from xljax.ops.var_updates import accumulate_, copy_var_update_
from xljax.transforms.pipelining.operators import Cycles, Pass
from xljax.transforms.pipelining.passes import Passes
from xljax.transforms.pipelining.rows import ReadRow, WriteRow
from xljax.transforms.pipelining.stages import BoundStage


class Link(NamedTuple):
    """A value on its way to a stage: for one of its inputs, or the gradient of an output."""

    stage: BoundStage
    position: int
    is_gradient: bool = False


Links: TypeAlias = dict[Link, Tensor]
_WEIGHT = -1
"""The position of a micro-batch's weight among the gradients that are sent back."""


@dataclass
class Memory:
    """The tensors that last through all cycles of a pipeline.

    The keys of `arguments` and of the gradients' `sums` are an IPU and a tensor of the caller.
    """

    arguments: dict[tuple[int, Tensor], Tensor]
    sums: dict[tuple[int, Tensor], Tensor]
    stashes: dict[tuple[BoundStage, int], Tensor]
    outputs: dict[int, Tensor]


def add_cycles(
    stages: Sequence[BoundStage],
    passes: Mapping[BoundStage, Passes],
    micro_batches: int,
    arguments: dict[tuple[int, Tensor], Tensor],
    seed: Tensor | None,
    is_weighted: bool,
) -> Memory:
    """Add a pipeline's cycles to the current graph as one loop, and return the tensors it fills.

    `seed` is the gradient of each micro-batch's loss. None stands for ones. If `is_weighted`, the
    last stage's second output travels back with the gradients, and multiplies those of arguments.
    """
    memory = _allocate(stages, passes, micro_batches, arguments)
    *earlier, last = stages
    turns = []
    for stage, after in itertools.pairwise(stages):
        with _turn(stage, "forward", stage.index, memory) as turn:
            outputs, _ = turn.forward(passes.get(stage))
            turn.sent = {Link(after, k): t for k, t in enumerate(outputs)}
        turns.append(turn)

    def sent_back(turn: _Turn, gradients: Mapping[int, Tensor]) -> Links:
        if not (stage := turn.stage).index or (before := stages[stage.index - 1]) not in passes:
            return {}
        links = {Link(before, k, True): gradients[k] for k in passes[before].provided}
        return links | ({} if turn.weight is None else {Link(before, _WEIGHT, True): turn.weight})

    with _turn(last, "last", last.index, memory) as turn:
        outputs, activations = turn.forward(passes.get(last))
        for k, t in enumerate(outputs):
            turn.write(memory.outputs[k], t)
        if last in passes:
            turn.weight = outputs[1] if is_weighted else None
            turn.sent = sent_back(turn, turn.backward(passes[last], activations, seed))
    turns.append(turn)
    for stage in filter(passes.__contains__, reversed(earlier)):
        with _turn(stage, "backward", 2 * last.index - stage.index, memory) as turn:
            if is_weighted:
                turn.weight = turn.receive(Link(stage, _WEIGHT, True), last.graph.outputs[1])
            turn.sent = sent_back(turn, turn.backward(passes[stage]))
        turns.append(turn)
    _add_loop(turns, micro_batches)
    return memory


def _allocate(
    stages: Sequence[BoundStage],
    all_passes: Mapping[BoundStage, Passes],
    micro_batches: int,
    arguments: dict[tuple[int, Tensor], Tensor],
) -> Memory:
    memory = Memory(arguments, {}, {}, {})
    for stage, passes in all_passes.items():
        with ipu(stage.ipu):
            for t in (stage.arguments[i] for i in passes.derived if i >= stage.received):
                if (stage.ipu, t) not in memory.sums:
                    memory.sums[stage.ipu, t] = zero_gradient(t)
            if stage is not stages[-1]:
                depth = min(2 * (len(stages) - 1 - stage.index) + 1, micro_batches)
                for k, spec in enumerate(passes.activations):
                    name = f"stage{stage.index}_stash{k}"
                    memory.stashes[stage, k] = ops.init((depth, *spec.shape), spec.dtype, name)
    with ipu(stages[-1].ipu):
        for k, t in enumerate(stages[-1].graph.outputs):
            memory.outputs[k] = ops.init((micro_batches, *t.shape), t.dtype, t.name)
    return memory


def zero_gradient(t: Tensor) -> Tensor:
    """Return zeros to which a tensor's gradients can be added, in at least 32 bits."""
    dtype = dtypes.float32 if t.dtype.as_jax().itemsize < 4 else t.dtype
    return ops.init(t.shape, dtype, f"{t.name}_grad", meta_shape=t.meta_shape)


def _add_loop(turns: Sequence[_Turn], micro_batches: int) -> None:
    """Add the loop that calls each turn's graph, and carries the links between them."""
    links = {link: t for turn in turns for link, t in turn.sent.items()}
    lasting = dict.fromkeys(t for turn in turns for t in turn.inputs if isinstance(t, Tensor))
    empty = []
    for link, t in links.items():
        with ipu(link.stage.ipu):
            empty.append(ops.init(t.shape, t.dtype, t.name, meta_shape=t.meta_shape))

    with get_ir().create_empty_graph("pipeline_cycle") as body:
        add_loop_header(body, get_current_context().source())
        inner: dict[Link | Tensor, Tensor] = {
            t: graph_input(**t.spec, name=t.name) for t in (*empty, *lasting)
        }
        for turn in turns:
            written = tuple(i for i, key in enumerate(turn.inputs) if key in turn.written)
            call = Pass(turn.graph, modified=written, stage=turn.stage.index, lag=turn.lag)
            with ipu(turn.stage.ipu):
                results = call.emit(*(inner[key] for key in turn.inputs)).results
            inner.update(zip(turn.sent, results))
        for link in links:
            graph_output(inner[link])

    inputs = [*[None] * LOOP_HEADER, *empty, *lasting]
    changed = {t for turn in turns for t in turn.written}
    modified = tuple(index for index, t in enumerate(inputs) if t in changed)
    Cycles(body, micro_batches, len(links), modified=modified).emit(*inputs)


@contextlib.contextmanager
def _turn(stage: BoundStage, name: str, lag: int, memory: Memory) -> Iterator[_Turn]:
    with ipu(stage.ipu):
        counter = ops.init((), dtypes.int32, "micro_batch")
        with get_ir().create_empty_graph(f"stage{stage.index}_{name}") as graph:
            turn = _Turn(graph, stage, lag, memory, counter)
            yield turn
            turn.finish()


class _Turn:
    """Builds the graph of what a stage does with one micro-batch in one cycle."""

    def __init__(
        self, graph: Graph, stage: BoundStage, lag: int, memory: Memory, counter: Tensor
    ) -> None:
        self.graph, self.stage, self.lag, self._memory = graph, stage, lag, memory
        self.inputs: dict[Link | Tensor, Tensor] = {}
        """The graph's inputs, by the link or the outer tensor that is passed to each."""
        self.written: set[Tensor] = set()
        self.sent: Links = {}
        self.weight: Tensor | None = None
        """What the gradients of the micro-batch are multiplied by as they are added up."""
        self._micro_batch = self._take(counter, to_write=True)

    def forward(self, passes: Passes | None) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the stage's outputs and activations. All stages but the last stash the latter."""
        stage = self.stage
        received = enumerate(stage.graph.inputs[: stage.received])
        inputs = [self.receive(Link(stage, k), like) for k, like in received]
        inputs += map(self._argument, stage.arguments)
        if passes is None:
            return Call(stage.graph, modified=stage.state).emit(*inputs).results, ()
        results = ops.call(passes.forward, *inputs)
        count = len(stage.graph.outputs)
        for index, new in zip(stage.state, results[count:]):
            copy_var_update_(inputs[index], new)
        activations = results[count + len(stage.state) :]
        for k, t in enumerate(activations):
            if (stash := self._memory.stashes.get((stage, k))) is not None:
                self.write(stash, t)
        return results[:count], activations

    def backward(
        self,
        passes: Passes,
        activations: Sequence[Tensor] | None = None,
        seed: Tensor | None = None,
    ) -> dict[int, Tensor]:
        """Return the gradients of the stage's inputs, and add up those of its arguments.

        The last stage passes its `activations`, and starts from `seed` or else from ones. Other
        stages read their activations from the stash, and receive their outputs' gradients.
        """
        stage = self.stage
        if activations is not None and seed is not None:
            inputs = [self._take(seed), *activations]
        elif activations is not None:
            loss = stage.graph.outputs[0]
            inputs = [constant(np.ones(loss.shape), loss.dtype, "one"), *activations]
        else:
            provided = zip(passes.provided, passes.backward.inputs)
            inputs = [self.receive(Link(stage, k, True), like) for k, like in provided]
            for k, spec in enumerate(passes.activations):
                inputs.append(self._read(self._memory.stashes[stage, k], spec))
        inputs += map(self._argument, passes.reread)
        # Unless the call is isolated, XLA may keep the forward pass's results instead.
        call = Call(passes.backward, isolated=stage.recompute).emit(*inputs)
        gradients = dict(zip(passes.derived, call.results))

        for index in gradients:
            if index in stage.arguments:
                self._accumulate(index, _on_compute_tiles(gradients[index]))
        return gradients

    def write(self, rows: Tensor, t: Tensor) -> None:
        """Overwrite the micro-batch's row of a tensor of the memory."""
        WriteRow(in_place=True)(
            self._take(rows, to_write=True), self._micro_batch, _on_compute_tiles(t)
        )

    def finish(self) -> None:
        """Advance the micro-batch counter, and output each `sent` tensor on its receiver's IPU."""
        ops.add_(self._micro_batch, constant(1, dtypes.int32))
        for link, t in self.sent.items():
            graph_output(move(t, self.stage.ipu, link.stage.ipu))

    def receive(self, link: Link, like: Tensor) -> Tensor:
        """Return the input that takes a link."""
        self.inputs[link] = graph_input(**like.spec, name=like.name)
        return self.inputs[link]

    def _take(self, t: Tensor, to_write: bool = False) -> Tensor:
        if t not in self.inputs:
            self.inputs[t] = graph_input(**t.spec, name=t.name)
        if to_write:
            self.written.add(t)
        return self.inputs[t]

    def _accumulate(self, index: int, gradient: Tensor) -> None:
        total = self._memory.sums[self.stage.ipu, self.stage.arguments[index]]
        if self.weight is not None:
            gradient = weighted(gradient, self.weight, total.dtype)
        if index in self.stage.stacked:
            row = self._read(total, TensorSpec(gradient.shape, total.dtype))
            self.write(total, accumulate_(row, gradient))
        else:
            accumulate_(self._take(total, to_write=True), gradient)

    def _read(self, rows: Tensor, spec: TensorSpec) -> Tensor:
        return ReadRow(spec)(self._take(rows), self._micro_batch, name=f"{rows.name}_row")

    def _argument(self, index: int) -> Tensor:
        stage = self.stage
        t = self._memory.arguments[stage.ipu, stage.arguments[index]]
        if index in stage.stacked:
            return self._read(t, stage.graph.inputs[index].spec)
        return self._take(t, to_write=index in stage.state)


def weighted(gradient: Tensor, weight: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Return a gradient times a weight. A weight of zero gives zeros, even from NaN."""
    weight, zero = ops.cast(weight, dtype), constant(0, dtype)
    return ops.where(ops.equal(weight, zero), zero, ops.cast(gradient, dtype) * weight)


def _on_compute_tiles(t: Tensor) -> Tensor:
    placement = placement_of(t)
    return ops.io_tile_copy(t) if placement and placement.tile_set == "io" else t


def move(t: Tensor, source: int, destination: int) -> Tensor:
    """Return a tensor on an IPU, copying it only if it is on another."""
    if source == destination:
        return t
    with ipu(source):
        return ops.ipu_copy(t, destination, source)
