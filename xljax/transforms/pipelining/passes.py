"""Splitting each stage into a forward and a backward pass, with few activations to stash."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xljax.ir.building.context import get_current_context
from xljax.ir.editing.copying import Copier
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import schedule
from xljax.ir.settings import ExecutionContext, Placement, Settings
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call
from xljax.ops.copies import Identity
from xljax.transforms.gradients.autodiff import derive
from xljax.transforms.gradients.backward import dependents
from xljax.transforms.gradients.info import GradGraphInfo
from xljax.transforms.gradients.modes import CollectiveGradients, warn_of_mixing
from xljax.transforms.gradients.replay import Replay, transfers_in
from xljax.transforms.gradients.writer import Writer
from xljax.transforms.pipelining.copying import flattened
from xljax.transforms.pipelining.stages import BoundStage, blamed_on


class Passes(NamedTuple):
    """The two graphs of a stage that gradients flow through."""

    forward: Graph
    """Returns the stage's outputs, the new values of its state, and the activations."""
    backward: Graph
    """Takes the gradients of `provided`, the activations, and the arguments for `reread`."""
    activations: list[TensorSpec]
    provided: list[int]
    """The outputs of the stage that get a gradient."""
    reread: list[int]
    """The inputs that `backward` reads again from the caller's tensors, and so need no stash."""
    derived: list[int]
    """The inputs of the stage whose gradients `backward` returns."""
    crossed: Sequence[Op]
    """The collectives that those gradients go through."""


def split_into_passes(
    stages: Sequence[BoundStage], required: Collection[Tensor], collectives: CollectiveGradients
) -> dict[BoundStage, Passes]:
    """Differentiate the stages that lie between the required tensors and the loss."""
    drafts: list[_Draft] = []
    for stage in stages:
        wanted = drafts[-1].active_outputs() if drafts else []
        wanted += [index for index, t in stage.arguments.items() if t in required]
        drafts.append(_Draft(stage, wanted, collectives))

    passes = {}
    provided = [0]
    for stage, draft in zip(reversed(stages), reversed(drafts)):
        with blamed_on(stage.name):
            if not (provided and draft.wanted and (split := draft.finish(provided)).derived):
                break
        passes[stage] = split
        provided = [index for index in split.derived if index < stage.received]
    warn_of_mixing([op for split in passes.values() for op in split.crossed])
    return passes


class _Draft:
    """A stage's forward pass, before it is known which of its outputs get a gradient."""

    def __init__(
        self, stage: BoundStage, wanted: list[int], collectives: CollectiveGradients
    ) -> None:
        self.stage, self.wanted, self._collectives = stage, wanted, collectives
        source = get_current_context().source()
        self._settings = Settings(Placement(stage.ipu), ExecutionContext.Normal, (), source)
        self._graph, results, state = flattened(stage.graph, stage.state)
        # Each output has a gradient of its own, even if it is an input or another output too.
        writer = Writer(self._graph, self._settings)
        self._results = [writer.append(Identity(), [t], [t.name])[0] for t in results]
        self._required = [self._graph.inputs[index] for index in wanted]
        for t in (*self._results, *state):
            self._graph.add_output(t)

    def active_outputs(self) -> list[int]:
        """Return the outputs that the wanted inputs can get a gradient through."""
        active = dependents(self._required, schedule(self._graph))
        return [index for index, t in enumerate(self._results) if t in active]

    def finish(self, provided: Sequence[int]) -> Passes:
        """Return the passes, given the outputs that get a gradient."""
        forward, count = self._graph, len(self._graph.outputs)
        results = [self._results[index] for index in provided]
        mode = self._collectives
        info = derive(forward, results, self._required, {}, exact=False, collectives=mode)[forward]
        for index in reversed(range(count, len(forward.outputs))):
            forward.remove_output(index)

        stage, inputs = self.stage, forward.inputs
        lasting = {inputs[index]: index for index in stage.arguments if index not in stage.state}
        backward, seeds, kept = self._backward(info, self._stashable() | lasting.keys())
        activations = [t for t in kept if t not in lasting]
        reread = [t for t in kept if t in lasting]
        for t in activations:
            forward.add_output(t)
        for parameter in (*seeds.values(), *(kept[t] for t in activations + reread)):
            backward.mark_input(parameter)
        return Passes(
            forward,
            backward,
            [t.spec for t in activations],
            [self._results.index(t) for t in seeds],
            [lasting[t] for t in reread],
            [inputs.index(t) for t in info.outputs],
            info._crossed,
        )

    def _backward(
        self, info: GradGraphInfo, given: Collection[Tensor]
    ) -> tuple[Graph, dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        """Return a gradient graph that recomputes any forward value which is not `given`.

        Two dicts follow, with the tensors that are to become its inputs, by forward tensor. The
        first has those that take gradients, and the second those that take values.
        """
        graph = self._graph.ir.add_derived_graph(self.stage.graph, "bwd")
        graph._is_gradient = True
        seeds: dict[Tensor, Tensor] = {}
        kept = Copier(graph)
        replay = Replay(graph, given.__contains__, kept.tensor)
        arguments = [
            seeds.setdefault(c.fwd_tensor, Copier(graph).tensor(parameter))
            if c.is_gradient
            else replay.value(c.fwd_tensor)
            for c, parameter in zip(info.expected_inputs, info.graph.inputs)
        ]
        for t in Writer(graph, self._settings).append(Call(info.graph), arguments):
            graph.add_output(t)
        return graph, seeds, kept.copies

    def _stashable(self) -> set[Tensor]:
        """Return the tensors that may be stashed, which are those that differ by micro-batch.

        With `recompute`, these are only inputs and loaded values. A tensor that follows from the
        weights alone, such as a transpose or a cast, is always computed again.
        """
        stage, inputs = self.stage, self._graph.inputs
        found = {inputs[index] for index in (*range(stage.received), *stage.stacked, *stage.state)}

        def varies(op: Op) -> bool:
            follows = not stage.recompute and not found.isdisjoint(op.operands)
            return follows or any(transfers_in(op))

        for op in filter(varies, schedule(self._graph)):
            found.update(op.results)
        return found
