"""The loss under a plan, as graphs: over all micro-batches, with or without its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax import ops, trees
from xljax.dataflow.building import Builder, by_line
from xljax.dataflow.custom_ops import custom_op
from xljax.dataflow.lines import Line
from xljax.dataflow.nodes import Block, Origin, Step, Type, Value
from xljax.dataflow.parts import evaluate, spec_of
from xljax.dataflow.reading import type_of_tensor
from xljax.dataflow.writing import ProgramWriter
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.context import get_current_context
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops.marks import Spec, constrain_p
from xljax.parallel.cutting import Cutter, Segment
from xljax.parallel.objective import Objective, computed_in
from xljax.parallel.plan import Plan
from xljax.transforms import Stage, pipeline, recompute
from xljax.transforms.gradients.autodiff import derive
from xljax.transforms.pipelining.rows import ReadRow, WriteRow

Tensors = Mapping[Value, Tensor]


class Outcome(NamedTuple):
    """What all micro-batches give together."""

    rows: Sequence[Tensor]
    """The weight, the value and then each metric, with a row for each micro-batch."""
    grads: Mapping[Value, Tensor]
    """For the trained inputs that get one, the sum of the gradients, each times its weight."""


class Passes:
    """The loss for one micro-batch, cut into graphs, and the ways to run those.

    Its inputs are known by their values: `model`, `batch`, `state` and `key`.

    Args:
        objective: What is trained.
        plan: How.
        inputs: The model's variables, the batch's arrays with a row for each micro-batch, the
            state's variables and any key.
        gradient_specs: For each array of the model, how its gradient is to be split, if at all.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        inputs: Sequence[Sequence[Tensor]],
        gradient_specs: Sequence[Spec | None],
    ) -> None:
        context, self._plan = get_current_context(), plan
        self._settings, self._writer = context.settings(), ProgramWriter(context.graph.ir)
        self.model, self.batch, self.state, self.key = (
            [Value(type_of_tensor(t), t.name) for t in each] for each in inputs
        )
        for v in self.batch:
            v.type = Type(v.type.shape[1:], v.type.dtype)
        self.trained = [v for v, is_trained in zip(self.model, objective.is_trained) if is_trained]
        self.share = Value(Type((), np.dtype(np.float32)), "share")
        """Takes the place of the weight, if that is known before the micro-batches run."""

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
        given = [*self.model, *self.batch, *self.state, *self.key, self.share]

        def cutter_of(*results: Value) -> Cutter:
            whole = Block(title, given, builder.nodes, [*results, *updates.values()])
            return Cutter(whole, {*self.model, *self.state}, updates)

        self._weighing: Block | None = None
        if plan.micro_batches == 1 or weight.data is not None:
            weight = objective.reader.constant(1, np.float32)
        elif (roots := cutter_of(weight).roots_of(weight)) and {*roots} <= {*self.batch}:
            self._weighing = Block("weight", self.batch, builder.nodes, [weight])
            weight = self.share
        (weighted,) = builder.apply(_weighted, [value, weight], Origin("weighted", self._settings))
        self.results = [weighted, weight, value, *rest[len(self.state) :]]
        cutter = cutter_of(*self.results)
        if plan.stages > 1:
            self.segments = cutter.into_stages(plan.stages)
        else:
            self.segments = cutter.into_layers() if plan.recompute else cutter.at([])
        self.ipus = {
            v: number if plan.stages > 1 else 0
            for number, segment in reversed([*enumerate(self.segments)])
            for v in (*segment.block.inputs, *segment.updated)
        }
        """The first IPU that uses each input which is used at all."""

    def weighed(self, batch: Sequence[Tensor]) -> Tensors:
        """Return the rows of the batch and, if their weights follow from those, their shares.

        The loss of a micro-batch without weight may be NaN, so that gets the rows of another.
        """
        if (weighing := self._weighing) is None:
            return dict(zip(self.batch, batch))

        def weight_of(*arrays: Array) -> Array:
            values: dict[Value, Any] = dict(zip(weighing.inputs, arrays))
            for node in weighing.nodes:
                operands = [values.get(v, v.data) for v in node.inputs]
                step = node.action
                results = evaluate(step, *operands) if isinstance(step, Step) else operands
                values.update(zip(node.outputs, results))
            return values[weighing.outputs[0]].astype(jnp.float32)

        @custom_op
        def share_out(arrays: Sequence[Array]) -> list[Array]:
            weights = jax.vmap(weight_of)(*arrays)
            chosen = jnp.where(weights != 0, jnp.arange(len(weights)), jnp.abs(weights).argmax())
            return [*(x[chosen] for x in arrays), weights / nonzero(weights.mean())]

        return dict(zip([*self.batch, self.share], share_out(batch)))

    def in_pipeline(self, fixed: Tensors, rows: Tensors, scale: Any, trains: bool) -> Outcome:
        """Run all micro-batches through the stages, which update the state in `fixed`."""
        stages = []
        for index, segment in enumerate(self.segments):
            is_last = segment is self.segments[-1]
            sent = self.results if is_last else self.segments[index + 1].received
            own = [v for v in (*segment.block.inputs, *segment.updated) if v in fixed or v in rows]
            inputs = [*segment.received, *dict.fromkeys(own)]

            def stage(*tensors: Tensor, segment: Segment = segment) -> list[Tensor]:
                known = dict(zip(inputs, tensors))  # noqa: B023  (it runs at once)
                self._call(segment, known)
                results = [_tensor_of(v, known) for v in sent]  # noqa: B023
                results = [ops.identity(t) if segment.updated else t for t in results]
                _update(segment.updated, known)
                return results

            graph = trees.create_graph(stage, *map(_spec_of, inputs))
            arguments = [
                fixed[v] if v in fixed else rows[v] for v in inputs[len(segment.received) :]
            ]
            stages.append(Stage(graph, *arguments, recompute=self._plan.recompute))
        used = {str(i): fixed[v] for i, v in enumerate(self.trained) if v in self.ipus and trains}
        outputs, grads = pipeline(
            stages,
            self._plan.micro_batches,
            grads_required=used or (),
            reduction="sum",
            loss_scale=scale if used else None,
        )
        return Outcome(outputs[1:], {self.trained[int(i)]: t for i, t in grads.items()})

    def once(self, known: Tensors, scale: Tensor | None, trains: bool) -> Outcome:
        """Run one micro-batch, and update the state in `known`. The gradients are times `scale`."""
        updates = {old: new for segment in self.segments for old, new in segment.updated.items()}
        inputs, outputs = [v for v in known if v in self.ipus], [*self.results, *updates.values()]

        def loss(*tensors: Tensor) -> list[Tensor]:
            own = dict(zip(inputs, tensors))
            for segment in self.segments:
                self._call(segment, own)
            return [ops.identity(_tensor_of(v, own)) for v in outputs]

        graph = trees.create_graph(loss, *map(_spec_of, inputs))
        parameters = dict(zip(inputs, graph.inputs))
        varied = {parameters[v]: v for v in self.trained if v in parameters and trains}
        info = self._gradient(graph, varied) if varied else None
        site = ops.call_with_info(graph, *(known[v] for v in inputs))
        grads = {}
        if info and info.outputs:
            dtype = graph.outputs[0].dtype
            seed = constant(1, dtype) if scale is None else ops.cast(scale, dtype)
            dxs = ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))
            grads = {varied[t]: dx for t, dx in zip(info.outputs, dxs)}
        _update(
            updates, {**known, **dict(zip(updates.values(), site.outputs[len(self.results) :]))}
        )
        return Outcome(site.outputs[1 : len(self.results)], grads)

    def in_loop(
        self, fixed: Tensors, rows: Tensors, run: Callable[..., Outcome], sums: Any
    ) -> Sequence[Tensor]:
        """Return the rows that `run(tensors, sums)` gives, for one micro-batch after another."""
        count, values = self._plan.micro_batches, [*fixed, *rows]
        kept = [ops.init((count, *v.type.shape), v.type.dtype) for v in self.results[1:]]

        def micro_batch(number: Tensor, kept: Any, sums: Any, tensors: list[Tensor]) -> None:
            known = dict(zip(values, tensors))
            known |= {v: ReadRow(_spec_of(v))(known[v], number) for v in rows}
            for stack, t in zip(kept, run(known, sums).rows):
                WriteRow(in_place=True)(stack, number, t)
            ops.add_(number, constant(1, dtypes.int32))

        arguments = ops.init((), dtypes.int32), kept, sums, [*fixed.values(), *rows.values()]
        graph = trees.create_graph(micro_batch, *arguments)
        ops.repeat(graph, count, *pytrees.leaves_of(arguments))
        return kept

    def _gradient(self, graph: Any, varied: Mapping[Tensor, Value]) -> Any:
        supplied = {}
        for segment in self.segments if self._plan.recompute else ():
            own = self._writer.graph_of(segment.block, self._settings)
            is_fixed = {*self.model, *self.batch, *self.state, *self.key, self.share} - {
                *self.trained
            }
            inputs = [t for v, t in zip(segment.block.inputs, own.inputs) if v not in is_fixed]
            floats = functools.partial(filter, pytrees.is_inexact_tensor)
            outputs = dict.fromkeys(
                own.outputs[:1] if segment is self.segments[-1] else own.outputs
            )
            info = derive(own, [*floats(outputs)], [*floats(inputs)], {}, exact=False)[own]
            supplied[own] = recompute(info)
        return derive(graph, graph.outputs[:1], [*varied], supplied, exact=False)[graph]

    def _call(self, segment: Segment, known: dict[Value, Tensor]) -> None:
        graph = self._writer.graph_of(segment.block, self._settings)
        known.update(
            zip(segment.block.outputs, ops.call(graph, *(known[v] for v in segment.block.inputs)))
        )


def nonzero(x: Array) -> Array:
    """Return a divisor, with one in place of zero."""
    return jnp.where(x == 0, 1, x)


def _spec_of(v: Value) -> TensorSpec:
    return spec_of(v.type)


def _tensor_of(v: Value, known: Tensors) -> Tensor:
    return known[v] if v in known else constant(v.data, v.type.dtype)


def _update(updates: Mapping[Value, Value], known: Tensors) -> None:
    trees.assign_([known[v] for v in updates], [_tensor_of(v, known) for v in updates.values()])


def _weighted(value: Array, weight: Array) -> Array:
    return value * jax.lax.stop_gradient(weight).astype(value.dtype)


def _prepare(dtype: Any, spec: Spec | None, x: Array) -> Array:
    return (x if spec is None else _with_split_gradient(spec, x)).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_split_gradient(spec: Spec, x: Array) -> Array:
    return x


_with_split_gradient.defvjp(
    lambda _, x: (x, None), lambda spec, _, dy: (constrain_p.bind(dy, spec=spec),)
)
