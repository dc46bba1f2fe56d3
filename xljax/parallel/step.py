"""The program of one training step, or one evaluation: written for one replica, then divided."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from xljax import ops, trees
from xljax.dataflow.custom_ops import custom_op
from xljax.dataflow.nodes import Step, Value, nodes_in
from xljax.dataflow.scheduling import one_result_at_a_time, stream_remote_entries
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.context import get_current_context, in_sequence, ipu, name_scope
from xljax.ir.ir import Ir
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.remote import RemoteBuffer, remote_buffer
from xljax.ir.storage.remote_variables import remote_variable
from xljax.ir.storage.streams import Stream, d2h_stream, h2d_stream
from xljax.ir.storage.variables import Variable, constant, variable
from xljax.ir.tensor import Tensor
from xljax.parallel import scaling
from xljax.parallel.objective import Objective, arrays_of
from xljax.parallel.partitioning import Partitioner, without_collecting
from xljax.parallel.passes import Outcome, Passes, Tensors, nonzero
from xljax.parallel.placement import Placement, batch_spec
from xljax.parallel.plan import DATA, Plan
from xljax.transforms.pipelining.cycles import move
from xljax.trees.homes import Home


class Program(NamedTuple):
    """A partitioned program, with its own variables and streams."""

    ir: Ir
    model: Any
    state: Any
    optimizer_state: Any
    scale: Sequence[Variable]
    """The variables of a dynamic loss scale, which is the first."""
    batch: Sequence[Any]
    results: Sequence[Stream]
    """The value, and then each metric."""
    metrics: Any
    """Their pytree."""


def build(objective: Objective, plan: Plan, transformation: Any) -> Program:
    """Return the program of a step or, without a transformation, that of an evaluation."""
    defaults = {"ipu_id": 0, "io_tile_set": False, "phase": ExecutionContext.Normal, "chains": {}}
    outside = get_current_context().override(graphs=[], scope=(), sequence_mode=None, **defaults)
    with without_collecting(), outside:
        with Ir().main_graph as graph, in_sequence():
            step = _Step(objective, plan, transformation)
        partitioner = Partitioner(graph.ir, plan.mesh, step.specs, inlines_calls=True)
        for node in nodes_in(partitioner.blocks):
            if isinstance(node.action, Step) and node.action.name == "constrain":
                # A model may say how to use an axis that this plan does not have.
                axes = dict.fromkeys(jax.tree.leaves(node.action.params["spec"]), 1)
                partitioner.mesh = partitioner.mesh | axes | partitioner.mesh
        (block,) = partitioner.blocks
        scopes = (node.origin.settings.scope[:1] for node in block.nodes)
        first = next(
            (i for i, scope in enumerate(scopes) if scope == ("update",)), len(block.nodes)
        )
        block.nodes = [
            *block.nodes[:first],
            *one_result_at_a_time(block.nodes[first:], block.outputs),
        ]
        partitioner.divide([DATA] * (plan.shard == "parameters"))
        if plan.offload:
            stream_remote_entries(*partitioner.blocks)
        wide = partitioner.write()
    # The first program only served to make this one, so it is not to keep a copy of the weights.
    handles, wide._handles = wide._handles, {}
    for old in graph.variables:
        old.host_data = handles[old].host_data
    own = jax.tree.map(
        lambda x: handles[x] if isinstance(x, Variable | Stream) else x, step.handles
    )
    return Program._make((wide, *own, step.passes.metrics))


class _Step:
    """Adds the program for one replica to the current graph, and notes how to split it."""

    def __init__(self, objective: Objective, plan: Plan, transformation: Any) -> None:
        self._plan, self._trains, count = plan, transformation is not None, plan.micro_batches
        self._placement = placement = Placement(objective, plan)
        self.specs: dict[Any, PartitionSpec] = {}
        model = self._variables(objective.model, "model", placement.stored, plan.offload)
        state, key = (
            self._variables(objective.state, "state"),
            self._variables(objective.key, "key"),
        )
        steps = self._variables(np.zeros((), np.int32), "steps")
        streams = []
        for name, row in zip(
            pytrees.paths_of(objective.batch, pytrees.is_array, "batch"), objective.rows(plan)
        ):
            streams.append(h2d_stream((count, *row.shape), row.dtype, name))
            self.specs[streams[-1]] = batch_spec(plan, row.shape, name)
        batch = [*map(ops.host_load, streams)]
        tensors = pytrees.leaves_of(model), batch, pytrees.leaves_of(state), pytrees.leaves_of(key)
        self.passes = passes = Passes(objective, plan, tensors, placement.of_gradients)
        self._weights = dict(zip(passes.model, tensors[0]))
        self._last_ipu = plan.stages - 1

        rows = dict(passes.weighed(batch))
        if passes.key:
            rows[passes.key[0]] = pytrees.leaves_of(custom_op(_keys)(key, steps, count))[0]
        rows = {v: move(t, 0, passes.ipus[v]) for v, t in rows.items() if v in passes.ipus}
        working = {}
        for v, t in zip(passes.state, tensors[2]):
            with ipu(passes.ipus.get(v, 0)):
                working[v] = ops.identity(t)
        scale = scaling.variables(plan) if self._trains else []
        self.specs |= dict.fromkeys(scale, PartitionSpec())
        outcome, factor = self._run(
            working, rows, scaling.current(plan, scale) if self._trains else None
        )

        with ipu(self._last_ipu):
            total, *means = custom_op(_means)(*outcome.rows)
            results = [
                d2h_stream(t.shape, t.dtype, "metric" if i else "loss") for i, t in enumerate(means)
            ]
            for stream, t in zip(results, means):
                self.specs[stream] = PartitionSpec()
                ops.host_store(stream, t)
        optimizer = None
        if self._trains:
            params = pytrees.only_leaves(
                model,
                (t if v in passes.trained else None for v, t in self._weights.items()),
                pytrees.is_tensor,
            )
            optimizer = trees.Optimizer(scaling.Guarded(transformation), params)
            self.specs |= placement.of_state(optimizer, [*self._weights.values()])
            with name_scope("update"):
                value, total = (move(t, self._last_ipu, 0) for t in (means[0], total))
                divisor = (
                    None
                    if count == 1 and factor is None
                    else total
                    if factor is None
                    else total * ops.cast(factor, total.dtype)
                )
                is_finite = self._update(optimizer, outcome.grads, scale, divisor, value)
                for (v, new), t in zip(working.items(), tensors[2]):
                    with ipu(number := passes.ipus.get(v, 0)):
                        trees.assign_(
                            t,
                            new
                            if is_finite is None
                            else ops.where(move(is_finite, 0, number), new, t),
                        )
                ops.add_(steps, constant(1, dtypes.int32))
        self.handles = model, state, optimizer and optimizer.state, scale, streams, results

    def _variables(
        self, tree: Any, name: str, specs: Sequence[PartitionSpec] = (), is_remote: bool = False
    ) -> Any:
        made = []
        for index, (path, array) in enumerate(
            zip(pytrees.paths_of(tree, pytrees.is_array, name), arrays_of(tree))
        ):
            options: Any = {"dtype": array.dtype, "name": path, "downcast": False}
            if is_remote:
                made.append(
                    remote_variable(array, remote_buffer(array.shape, array.dtype), **options)
                )
            else:
                made.append(variable(array, **options))
            self.specs[made[-1]] = specs[index] if specs else PartitionSpec()
        return pytrees.with_leaves(tree, made, pytrees.is_array)

    def _fetched(self) -> dict[Value, Tensor]:
        """Return the arrays of the model that the loss uses, loaded if they are remote."""
        fetched = {}
        for v, t in self._weights.items():
            if v in self.passes.ipus:
                with ipu(self.passes.ipus[v]):
                    fetched[v] = Home.of(t).load() if self._plan.offload else t
        return fetched

    def _run(
        self, state: Tensors, rows: Tensors, scale: Tensor | None
    ) -> tuple[Outcome, Tensor | None]:
        """Run all micro-batches. Return what they give, and any factor that the gradients have."""
        plan, passes = self._plan, self.passes
        if plan.stages > 1:
            return passes.in_pipeline({**self._fetched(), **state}, rows, scale, self._trains), None
        is_summed = plan.micro_batches > 1
        wanted = [v for v in passes.trained if v in passes.ipus and self._trains]
        specs = dict(zip(passes.model, self._placement.sharded))
        sums: list[Any] = []
        for v in wanted if is_summed or plan.offload else ():
            dtype: Any = jnp.promote_types(v.type.dtype, jnp.float32) if is_summed else v.type.dtype
            if plan.offload:
                sums.append(buffer := remote_buffer(v.type.shape, dtype))
                self.specs[buffer] = specs[v]
                if is_summed:
                    ops.remote_store(buffer, 0, ops.init(v.type.shape, dtype))
            else:
                sums.append(ops.init(v.type.shape, dtype, f"{v.name}_grad"))

        factor = Value(passes.share.type)

        def run(known: Tensors, sums: Sequence[Any]) -> Outcome:
            known = {**self._fetched(), **known} if plan.offload else known
            outcome = passes.once(known, known.get(factor), self._trains)
            for v, total in zip(wanted, sums):
                if v in outcome.grads:
                    _add(total, outcome.grads[v], is_summed)
            return outcome

        fixed = {**({} if plan.offload else self._fetched()), **state}
        fixed |= {} if scale is None else {factor: scale}
        if is_summed:
            outcome = Outcome(passes.in_loop(fixed, rows, run, sums), {})
        else:
            results, grads = run(fixed | {v: t.reshape(t.shape[1:]) for v, t in rows.items()}, sums)
            outcome = Outcome([t.reshape((1, *t.shape)) for t in results], grads)
        loaded = (ops.remote_load(x, 0) if isinstance(x, RemoteBuffer) else x for x in sums)
        return outcome._replace(grads={**outcome.grads, **dict(zip(wanted, loaded))}), scale

    def _update(
        self,
        optimizer: trees.Optimizer,
        found: Mapping[Value, Tensor],
        scale: Sequence[Variable],
        divisor: Tensor | None,
        value: Tensor,
    ) -> Tensor | None:
        """Add the optimiser's step. If that may be skipped, return whether it is taken."""
        grads, by_ipu = [], defaultdict(list)
        for v in self.passes.trained:
            with ipu(number := self.passes.ipus.get(v, 0)):
                grads.append(found[v] if v in found else ops.init(v.type.shape, v.type.dtype))
                by_ipu[number].append(grads[-1])
        is_finite = scaling.adjust(scale, by_ipu) if scale else None
        optimizer.update_(grads, divisor=divisor, is_taken=is_finite, value=value)
        return is_finite


def _add(total: Tensor | RemoteBuffer, grad: Tensor, is_summed: bool) -> None:
    if isinstance(total, Tensor):
        ops.add_(total, ops.cast(grad, total.dtype))
    elif is_summed:
        ops.remote_store(total, 0, ops.remote_load(total, 0) + ops.cast(grad, total.tensor_dtype))
    else:
        ops.remote_store(total, 0, grad)


def _keys(key: Array, steps: Array, count: int) -> Array:
    """Return a key for each micro-batch of a step."""
    return jax.vmap(jax.random.fold_in, (None, 0))(
        jax.random.fold_in(key, steps), jnp.arange(count)
    )


def _means(weights: Array, *rows: Array) -> list[Array]:
    """Return the sum of the weights, or else one, and each weighted mean over the micro-batches."""
    total = nonzero(weights.sum())
    shares = ((weights / total).reshape(-1, *[1] * (x.ndim - 1)) for x in rows)
    return [total, *(jnp.where(share != 0, share * x, 0).sum(0) for share, x in zip(shares, rows))]
