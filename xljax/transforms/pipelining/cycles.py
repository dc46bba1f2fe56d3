"""The cycles of a pipeline: in each, every pass takes another micro-batch, and then data moves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from xljax import ops
from xljax.ir import dtypes
from xljax.ir.building.context import get_ir, ipu
from xljax.ir.building.from_functions import graph_input, graph_output
from xljax.ir.placement import placement_of
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call
from xljax.ops.var_updates import accumulate_, copy_var_update_
from xljax.transforms.pipelining.passes import Passes
from xljax.transforms.pipelining.rows import ReadRow, WriteRow
from xljax.transforms.pipelining.stages import BoundStage


class Link(NamedTuple):
    """A value on its way to a stage: for one of its inputs, or the gradient of an output."""

    stage: BoundStage
    position: int
    is_gradient: bool = False


Links: TypeAlias = dict[Link, Tensor]


@dataclass
class Memory:
    """What lasts through all cycles. Arguments and sums are known by IPU and caller's tensor."""

    arguments: dict[tuple[int, Tensor], Tensor]
    sums: dict[tuple[int, Tensor], Tensor]
    stashes: dict[tuple[BoundStage, int], Tensor]
    outputs: dict[int, Tensor]

    def tensors(self) -> list[Tensor]:
        """Return all tensors, in the order that `map` visits them."""
        return [t for part in vars(self).values() for t in part.values()]

    def map(self, fn: Callable[[Tensor], Tensor]) -> Memory:
        """Return the same, with a function applied to each tensor."""
        return Memory(*({key: fn(t) for key, t in part.items()} for part in vars(self).values()))


class Cycles:
    """Adds a pipeline's cycles to the current graph.

    A pass with the *lag* `n` takes micro-batch `c - n` in cycle `c`.
    """

    def __init__(
        self, stages: Sequence[BoundStage], passes: Mapping[BoundStage, Passes], micro_batches: int
    ) -> None:
        self._stages, self._passes, self._count = stages, passes, micro_batches
        self._ipus = list(dict.fromkeys(stage.ipu for stage in stages))
        self._backward_lags = {stage: 2 * (len(stages) - 1) - stage.index for stage in passes}

    def run(self, arguments: dict[tuple[int, Tensor], Tensor]) -> Memory:
        """Add all cycles, and return what they leave."""
        memory = self._allocate(arguments)
        last_lag = max([len(self._stages) - 1, *self._backward_lags.values()])
        links = self._unroll(range(last_lag), memory, {})
        if self._count > last_lag:
            links = self._repeat(range(last_lag, self._count), memory, links)
        self._unroll(range(max(last_lag, self._count), self._count + last_lag), memory, links)
        return memory

    def _allocate(self, arguments: dict[tuple[int, Tensor], Tensor]) -> Memory:
        memory = Memory(arguments, {}, {}, {})
        for stage, passes in self._passes.items():
            with ipu(stage.ipu):
                for t in (stage.arguments[i] for i in passes.derived if i >= stage.received):
                    if (stage.ipu, t) not in memory.sums:
                        dtype = dtypes.float32 if t.dtype is dtypes.float16 else t.dtype
                        total = ops.init(t.shape, dtype, f"{t.name}_grad", meta_shape=t.meta_shape)
                        memory.sums[stage.ipu, t] = total
                if stage is not self._stages[-1]:
                    depth = min(self._backward_lags[stage] - stage.index + 1, self._count)
                    for k, spec in enumerate(passes.activations):
                        name = f"stage{stage.index}_stash{k}"
                        memory.stashes[stage, k] = ops.init((depth, *spec.shape), spec.dtype, name)
        with ipu(self._stages[-1].ipu):
            for k, t in enumerate(self._stages[-1].graph.outputs):
                memory.outputs[k] = ops.init((self._count, *t.shape), t.dtype, t.name)
        return memory

    def _unroll(self, cycles: range, memory: Memory, links: Links) -> Links:
        for cycle in cycles:
            counters = {n: constant(cycle, dtypes.int32, "cycle") for n in self._ipus}
            links = self._cycle(cycle, counters, memory, links)
        return links

    def _repeat(self, cycles: range, memory: Memory, links: Links) -> Links:
        """Add the cycles in which all passes run, as a loop that carries links and counters."""
        state = {memory.arguments[s.ipu, s.arguments[i]] for s in self._stages for i in s.state}
        written = set(memory.tensors()) - set(memory.arguments.values()) | state
        with get_ir().create_empty_graph("pipeline_cycle") as body:
            received = {link: graph_input(**t.spec, name=t.name) for link, t in links.items()}
            counters = {n: graph_input((), dtypes.int32, "cycle") for n in self._ipus}
            inner = memory.map(lambda t: graph_input(**t.spec, name=t.name, by_ref=t in written))
            sent = self._cycle(cycles[0], counters, inner, received)
            for link in links:
                graph_output(sent[link])
            for n, counter in counters.items():
                with ipu(n):
                    graph_output(counter + 1)
        starts = [cycles[0]] * len(counters)
        carried = ops.repeat(body, len(cycles), links.values(), starts, memory.tensors())
        return dict(zip(links, carried))

    def _cycle(
        self, cycle: int, counters: Mapping[int, Tensor], memory: Memory, received: Links
    ) -> Links:
        """Add the passes that have a micro-batch in this cycle, and then all copies."""
        sent: dict[Link, tuple[Tensor, int]] = {}
        for stage in self._stages:
            turn = _Turn(stage, self._passes.get(stage), counters[stage.ipu], memory, received)
            links: Links = {}
            with ipu(stage.ipu):
                if 0 <= cycle - stage.index < self._count:
                    links |= self._send_on(turn, turn.forward())
                lag = self._backward_lags.get(stage)
                if lag is not None and 0 <= cycle - lag < self._count:
                    links |= self._send_back(stage, turn.backward(lag))
            sent |= {link: (t, stage.ipu) for link, t in links.items()}
        return {link: move(t, source, link.stage.ipu) for link, (t, source) in sent.items()}

    def _send_on(self, turn: _Turn, outputs: Sequence[Tensor]) -> Links:
        if turn.stage is not self._stages[-1]:
            return {Link(self._stages[turn.stage.index + 1], k): t for k, t in enumerate(outputs)}
        for k, t in enumerate(outputs):
            turn.write(turn.memory.outputs[k], turn.stage.index, t)
        return {}

    def _send_back(self, stage: BoundStage, gradients: Mapping[int, Tensor]) -> Links:
        if not stage.index or (before := self._stages[stage.index - 1]) not in self._passes:
            return {}
        return {Link(before, k, True): gradients[k] for k in self._passes[before].provided}


class _Turn:
    """What one stage does in one cycle."""

    def __init__(
        self, stage: BoundStage, passes: Passes | None, cycle: Tensor, memory: Memory, links: Links
    ) -> None:
        self.stage, self.memory = stage, memory
        self._passes, self._cycle, self._links = passes, cycle, links
        self._activations: Sequence[Tensor] = ()

    def forward(self) -> Sequence[Tensor]:
        """Return the stage's outputs, and stash its activations."""
        stage = self.stage
        inputs = [self._links[Link(stage, k)] for k in range(stage.received)]
        inputs += [self._argument(index, stage.index) for index in stage.arguments]
        if self._passes is None:
            return Call(stage.graph, modified=stage.state).emit(*inputs).results
        results = ops.call(self._passes.forward, *inputs)
        count = len(stage.graph.outputs)
        for index, new in zip(stage.state, results[count:]):
            copy_var_update_(inputs[index], new)
        self._activations = results[count + len(stage.state) :]
        for k, t in enumerate(self._activations):
            if (stash := self.memory.stashes.get((stage, k))) is not None:
                self.write(stash, stage.index, t)
        return results[:count]

    def backward(self, lag: int) -> dict[int, Tensor]:
        """Return the gradients of the stage's inputs, and add up those of its arguments."""
        stage, passes = self.stage, self._passes
        assert passes is not None
        if lag == stage.index:  # the last stage, which has just seen this micro-batch
            loss = stage.graph.outputs[0]
            inputs = [constant(np.ones(loss.shape), loss.dtype, "one"), *self._activations]
        else:
            inputs = [self._links[Link(stage, k, True)] for k in passes.provided]
            for k, spec in enumerate(passes.activations):
                inputs.append(self._read(self.memory.stashes[stage, k], lag, spec))
        inputs += [self._argument(index, lag) for index in passes.reread]
        # Unless the call is isolated, XLA may keep the forward pass's results instead.
        call = Call(passes.backward, isolated=stage.recompute).emit(*inputs)
        gradients = dict(zip(passes.derived, call.results))

        for index in gradients:
            if index in stage.arguments:
                self._accumulate(index, lag, _on_compute_tiles(gradients[index]))
        return gradients

    def write(self, rows: Tensor, lag: int, t: Tensor) -> None:
        """Overwrite the row of the micro-batch that a pass with this lag is working on."""
        WriteRow(lag, in_place=True)(rows, self._cycle, _on_compute_tiles(t))

    def _accumulate(self, index: int, lag: int, gradient: Tensor) -> None:
        total = self.memory.sums[self.stage.ipu, self.stage.arguments[index]]
        if index in self.stage.stacked:
            row = self._read(total, lag, TensorSpec(gradient.shape, total.dtype))
            self.write(total, lag, accumulate_(row, gradient))
        else:
            accumulate_(total, gradient)

    def _read(self, rows: Tensor, lag: int, spec: TensorSpec) -> Tensor:
        return ReadRow(lag, spec)(rows, self._cycle, name=f"{rows.name}_row")

    def _argument(self, index: int, lag: int) -> Tensor:
        stage = self.stage
        t = self.memory.arguments[stage.ipu, stage.arguments[index]]
        return self._read(t, lag, stage.graph.inputs[index].spec) if index in stage.stacked else t


def _on_compute_tiles(t: Tensor) -> Tensor:
    placement = placement_of(t)
    return ops.io_tile_copy(t) if placement and placement.tile_set == "io" else t


def move(t: Tensor, source: int, destination: int) -> Tensor:
    """Return a tensor on an IPU, copying it only if it is on another."""
    if source == destination:
        return t
    with ipu(source):
        return ops.ipu_copy(t, destination, source)
