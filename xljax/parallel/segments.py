"""The loss of one micro-batch under a plan, as a graph for each of its segments."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from xljax import ops
from xljax.dataflow.building import Builder, by_line
from xljax.dataflow.lines import Line
from xljax.dataflow.nodes import Block, Origin, Type, Value
from xljax.dataflow.reading import type_of_tensor
from xljax.dataflow.writing import ProgramWriter
from xljax.ir.building import pytrees
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.tensor import Tensor
from xljax.ops.copies import Detach
from xljax.ops.marks import Spec, constrain_p
from xljax.parallel.cutting import Cutter, Segment
from xljax.parallel.objective import Objective, computed_in
from xljax.parallel.plan import Plan

Tensors: TypeAlias = Mapping[Value, Tensor]


class SegmentedLoss:
    """The loss of one micro-batch, cut into pipeline stages, into recomputed layers, or not cut.

    The attributes `model`, `batch`, `state` and `key` list the `Value`s of the loss's inputs. Other
    modules use those as keys, to say which tensor goes with which input.

    Args:
        objective: The loss and its arguments.
        plan: The user's plan.
        inputs: Four lists of tensors: the model's variables, the batch's arrays with a row for each
            micro-batch, the state's variables, and the key if there is one.
        gradient_specs: For each array of the model, a constraint on its gradient, or None.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        inputs: Sequence[Sequence[Tensor]],
        gradient_specs: Sequence[Spec | None],
    ) -> None:
        context = get_current_context()
        self._settings, self._writer = context.settings(), ProgramWriter(context.graph.ir)
        self.model, self.batch, self.state, self.key = (
            [Value(type_of_tensor(t), t.name) for t in each] for each in inputs
        )
        for v in self.batch:
            v.type = Type(v.type.shape[1:], v.type.dtype)
        self.trained = [v for v, is_trained in zip(self.model, objective.is_trained) if is_trained]

        builder, title = Builder(objective.reader), pytrees.name_of(objective.loss)

        def prepared(v: Value, spec: Spec | None) -> Value:
            dtype, origin = computed_in(plan, v.type.dtype), Origin("prepare", self._settings)
            is_ready = spec is None and dtype == v.type.dtype
            return v if is_ready else builder.apply(_prepare, [v], origin, dtype, spec)[0]

        ready = [
            *map(prepared, self.model, gradient_specs),
            *(prepared(v, None) for v in self.batch),
        ]
        jaxpr, self.metrics = objective.trace(plan)
        origins = by_line(title, self._settings)
        value, weight, *rest = builder.read(jaxpr, ready + self.state + self.key, origins, Line())
        updates = {old: new for old, new in zip(self.state, rest) if new is not old}
        self.is_weighted = plan.micro_batches > 1 and weight.data is None
        weight = weight if self.is_weighted else objective.reader.constant(1, np.float32)
        self.means = [value, weight, *rest[len(self.state) :]]
        """The outputs that are averaged over micro-batches: the value, weight and metrics."""
        # Micro-batches overlap in a pipeline, so each stage has to update its own state at once.
        in_stages = updates if plan.stages > 1 and plan.micro_batches > 1 else {}
        self.returned = {old: new for old, new in updates.items() if old not in in_stages}
        """The new value of each array of the state that is returned by the last segment."""
        self.results = [*self.means, *self.returned.values()]
        given = [*self.model, *self.batch, *self.state, *self.key]
        whole = Block(title, given, builder.nodes, [*self.results, *in_stages.values()])
        self.varying = _between(whole, self.trained, value)
        """The values that a gradient flows through, from the loss to the trained arrays."""
        cutter = Cutter(whole, {*self.model, *self.state}, in_stages)
        if plan.stages > 1:
            self.segments = cutter.into_stages(plan.stages)
        else:
            self.segments = cutter.into_layers() if plan.recompute else cutter.at([])
        self.ipus = {
            v: number if plan.stages > 1 else 0
            for number, segment in reversed([*enumerate(self.segments)])
            for v in (*segment.block.inputs, *segment.updated)
        }
        """The first IPU that uses each input. Unused inputs are left out."""

    def graph_of(self, segment: Segment) -> Graph:
        """Return the graph of a segment."""
        return self._writer.graph_of(segment.block, self._settings)

    def call(self, segment: Segment, known: dict[Value, Tensor]) -> None:
        """Call a segment on the tensors in `known`, and add its results to `known`."""
        arguments = (known[v] for v in segment.block.inputs)
        known.update(zip(segment.block.outputs, ops.call(self.graph_of(segment), *arguments)))


def _between(block: Block, sources: Sequence[Value], result: Value) -> set[Value]:
    """Return the values that depend on some `sources`, and on which `result` depends."""
    following, needed = set(sources), {result}
    for node in block.nodes:
        if not isinstance(node.action, Detach) and not following.isdisjoint(node.inputs):
            following.update(node.outputs)
    for node in reversed(block.nodes):
        if not isinstance(node.action, Detach) and not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    return following & needed


def _prepare(dtype: Any, spec: Spec | None, x: Array) -> Array:
    """Cast an input of the loss to `dtype`, and constrain its gradient to `spec`, if given."""
    return (x if spec is None else _with_split_gradient(spec, x)).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_split_gradient(spec: Spec, x: Array) -> Array:
    """Return `x`. Unlike `constrain`, this constrains only the gradient."""
    return x


_with_split_gradient.defvjp(
    lambda _, x: (x, None), lambda spec, _, dy: (constrain_p.bind(dy, spec=spec),)
)
