"""The forward and backward passes of all micro-batches: in a pipeline, in a loop, or just once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from xljax import ops, trees
from xljax.dataflow.nodes import Value
from xljax.dataflow.parts import spec_of
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.context import ipu
from xljax.ir.graph import Graph
from xljax.ir.storage.remote import RemoteBuffer, remote_buffer
from xljax.ir.storage.variables import Variable, constant
from xljax.ir.tensor import Tensor
from xljax.parallel.plan import Plan
from xljax.parallel.segments import SegmentedLoss, Tensors
from xljax.transforms import GradGraphInfo, Stage, pipeline, recompute
from xljax.transforms.gradients.autodiff import derive
from xljax.transforms.pipelining.cycles import move, weighted
from xljax.transforms.pipelining.rows import ReadRow, WriteRow
from xljax.trees.homes import Home


class Outcome(NamedTuple):
    """The results of all micro-batches of a step."""

    rows: Sequence[Tensor]
    """The value, the weight and then each metric, with a row for each micro-batch."""
    grads: Tensors
    """The gradient of each trained input that has one, as a weighted sum over the micro-batches."""
    scale: Tensor | None = None
    """The loss scale, if the gradients have yet to be divided by it."""


class Passes:
    """Adds the forward and backward passes through the model to the current graph.

    Args:
        loss: The loss of one micro-batch.
        plan: The user's plan.
        model: The variable for each of the loss's inputs from the model.
        trains: Whether to add the backward passes, which an evaluation does not have.
    """

    def __init__(
        self, loss: SegmentedLoss, plan: Plan, model: Mapping[Value, Variable], trains: bool
    ) -> None:
        self._loss, self._plan, self._model = loss, plan, model
        self._trained = [v for v in loss.trained if trains and v in loss.ipus]
        self.buffers: dict[Value, RemoteBuffer] = {}
        """With `offload`, the remote buffer that holds each gradient until the update."""

    def run(self, state: Tensors, rows: Tensors, scale: Tensor | None) -> Outcome:
        """Add the passes of all micro-batches.

        Args:
            state: The tensors of the state, which each micro-batch overwrites.
            rows: The tensors of the batch and the key, each with a row for each micro-batch.
            scale: What to multiply the loss by for the backward pass, if anything.
        """
        fixed = {**self._weights(), **state}
        if self._plan.stages > 1:
            outcome = self._in_pipeline(fixed, rows, scale)
        elif self._plan.micro_batches > 1:
            outcome = self._in_loop(fixed, rows, scale)
        else:
            own = {v: t.reshape(t.shape[1:]) for v, t in rows.items()}
            results, grads = self._micro_batch(fixed | own, scale)
            outcome = Outcome([t.reshape((1, *t.shape)) for t in results], grads, scale)
        if not self._plan.offload:
            return outcome
        for v, grad in outcome.grads.items():
            self.buffers[v] = remote_buffer(grad.shape, grad.dtype)
            with ipu(self._loss.ipus[v]):
                ops.remote_store(self.buffers[v], 0, grad)
        grads = {}
        for v, buffer in self.buffers.items():
            with ipu(self._loss.ipus[v]):
                grads[v] = ops.remote_load(buffer, 0)
        return outcome._replace(grads=grads)

    def _weights(self) -> dict[Value, Tensor]:
        """Return the arrays of the model that the loss uses, loaded if they are remote."""
        tensors = {}
        for v, t in self._model.items():
            if v in self._loss.ipus:
                with ipu(self._loss.ipus[v]):
                    tensors[v] = Home.of(t).load() if self._plan.offload else t
        return tensors

    def _in_pipeline(self, fixed: Tensors, rows: Tensors, scale: Tensor | None) -> Outcome:
        segments, given = self._loss.segments, {**fixed, **rows}
        sent = [*(segment.received for segment in segments[1:]), self._loss.results]
        stages = [self._stage(number, given, own) for number, own in enumerate(sent)]
        required = {index: fixed[v] for index, v in enumerate(self._trained)}
        outputs, grads = pipeline(
            stages,
            self._plan.micro_batches,
            grads_required=required or (),
            reduction="sum",
            loss_scale=scale if required else None,
            collectives="exact",
            weighted=self._loss.is_weighted,
        )
        count = len(self._loss.means)
        for old, rows_of_one in zip(self._loss.returned, outputs[count:]):
            new = move(rows_of_one, len(stages) - 1, home := self._loss.ipus.get(old, 0))
            with ipu(home):
                trees.assign_(fixed[old], new.reshape(new.shape[1:]))
        return Outcome(outputs[:count], {v: grads[index] for index, v in enumerate(self._trained)})

    def _stage(self, number: int, given: Tensors, sent: Sequence[Value]) -> Stage:
        """Return a pipeline's stage, which runs one segment and outputs the values in `sent`."""
        segment, ipus = self._loss.segments[number], self._loss.ipus
        own = {v: given[v] for v in (*segment.block.inputs, *segment.updated) if v in given}
        own |= {v: move(own[v], ipus[v], number) for v in segment.updated}  # a counter is copied
        inputs = [*segment.received, *own]

        def stage(*tensors: Tensor) -> list[Tensor]:
            state = dict(zip(inputs, tensors))
            known = state | {v: ops.identity(state[v]) for v in segment.updated}
            self._loss.call(segment, known)
            new = _copies(segment.updated.values(), known)
            trees.assign_([state[v] for v in segment.updated], new)
            return _copies(sent, known)

        graph = trees.create_graph(stage, *(spec_of(v.type) for v in inputs))
        return Stage(graph, *own.values(), recompute=self._plan.recompute)

    def _in_loop(self, fixed: Tensors, rows: Tensors, scale: Tensor | None) -> Outcome:
        """Run the micro-batches in a loop, and accumulate their gradients in at least float32."""
        count, sums = self._plan.micro_batches, {}
        for v in self._trained:
            dtype: Any = jnp.promote_types(v.type.dtype, jnp.float32)
            sums[v] = ops.init(v.type.shape, dtype, f"{v.name}_grad")

        def micro_batch(number: Tensor, stacks: Any, totals: Any, tensors: Any, scale: Any) -> None:
            known = dict(zip([*fixed, *rows], tensors))
            known |= {v: ReadRow(spec_of(v.type))(known[v], number) for v in rows}
            results, grads = self._micro_batch(known, scale)
            for stack, t in zip(stacks, results):
                WriteRow(in_place=True)(stack, number, t)
            for v, total in zip(sums, totals):
                if v in grads and self._loss.is_weighted:
                    ops.add_(total, weighted(grads[v], results[1], total.dtype))
                elif v in grads:
                    ops.add_(total, ops.cast(grads[v], total.dtype))
            ops.add_(number, constant(1, dtypes.int32))

        stacks = [ops.init((count, *v.type.shape), v.type.dtype) for v in self._loss.means]
        tensors = [*fixed.values(), *rows.values()]
        arguments = ops.init((), dtypes.int32), stacks, [*sums.values()], tensors, scale
        ops.repeat(
            trees.create_graph(micro_batch, *arguments), count, *pytrees.leaves_of(arguments)
        )
        return Outcome(stacks, sums, scale)

    def _micro_batch(
        self, known: Tensors, scale: Tensor | None
    ) -> tuple[Sequence[Tensor], dict[Value, Tensor]]:
        """Add the passes of one micro-batch, and overwrite the state's tensors in `known`.

        Return a list of the value, the weight and the metrics, and a dict of the gradients.
        """
        own, count = self._loss, len(self._loss.means)
        inputs = [v for v in known if v in own.ipus]

        def loss(*tensors: Tensor) -> list[Tensor]:
            inside = dict(zip(inputs, tensors))
            for segment in own.segments:
                own.call(segment, inside)
            return _copies(own.results, inside)

        graph = trees.create_graph(loss, *(spec_of(v.type) for v in inputs))
        parameters = dict(zip(inputs, graph.inputs))
        varied = {parameters[v]: v for v in self._trained}
        info = self._gradient(graph, [*varied]) if varied else None
        site, grads = ops.call_with_info(graph, *(known[v] for v in inputs)), {}
        if info and info.outputs:
            dtype = graph.outputs[0].dtype
            seed = constant(1, dtype) if scale is None else ops.cast(scale, dtype)
            dxs = ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))
            grads = {varied[t]: dx for t, dx in zip(info.outputs, dxs)}
        trees.assign_([known[v] for v in own.returned], site.outputs[count : len(own.results)])
        return site.outputs[:count], grads

    def _gradient(self, graph: Graph, varied: Sequence[Tensor]) -> GradGraphInfo:
        """Differentiate the loss by `varied`. With `recompute`, each segment is run again."""
        loss, supplied = self._loss, {}

        def varying(values: Sequence[Value], tensors: Sequence[Tensor]) -> list[Tensor]:
            chosen = dict.fromkeys(t for v, t in zip(values, tensors) if v in loss.varying)
            return [*filter(pytrees.is_inexact_tensor, chosen)]

        # JAX may be unable to differentiate the rest, such as a `while_loop` on the batch.
        for segment in loss.segments:
            own, block = loss.graph_of(segment), segment.block
            outputs = own.outputs[: 1 if segment is loss.segments[-1] else None]
            ends = varying(block.outputs, outputs), varying(block.inputs, own.inputs)
            info = derive(own, *ends, {}, exact=False, collectives="exact")[own]
            supplied[own] = recompute(info) if self._plan.recompute else info
        return derive(graph, graph.outputs[:1], varied, supplied, exact=False)[graph]


def _copies(values: Iterable[Value], known: Tensors) -> list[Tensor]:
    """Return a new tensor for each value, which is either in `known` or a constant."""
    tensors = (known[v] if v in known else constant(v.data, v.type.dtype) for v in values)
    return [*map(ops.identity, tensors)]
