"""Building the program of a Trainer's step, or of its evaluation.

The program is first written for one replica, with whole arrays, and then partitioned:

1. `objective` traces the user's loss for one micro-batch.
2. `segments` cuts it into pipeline stages or recomputed layers, at places that `cutting` finds.
3. `passes` adds the forward and backward passes of all micro-batches.
4. `_Step` adds the variables, the streams and the optimiser's update, with loss scaling from
   `scaling`. It collects their specs, which `placement` derives from the plan.
5. `build` partitions the program by those specs and, with `offload`, moves the remote transfers.
"""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from xljax import ops, trees
from xljax.dataflow.custom_ops import custom_op
from xljax.dataflow.nodes import Block, Value
from xljax.dataflow.reading import ProgramReader
from xljax.dataflow.scheduling import one_result_at_a_time
from xljax.dataflow.streaming import spill, stream_remote_entries
from xljax.errors import ProgramWarning
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.context import get_current_context, in_sequence, ipu, name_scope
from xljax.ir.ir import Ir
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.storage.remote import RemoteBuffer, remote_buffer
from xljax.ir.storage.remote_variables import remote_variable
from xljax.ir.storage.streams import Stream, d2h_stream, h2d_stream
from xljax.ir.storage.variables import Variable, constant, variable
from xljax.ir.tensor import Tensor
from xljax.parallel import scaling
from xljax.parallel.objective import Objective
from xljax.parallel.partitioning import Partitioner, without_collecting
from xljax.parallel.passes import Outcome, Passes
from xljax.parallel.placement import Placement, batch_spec
from xljax.parallel.plan import DATA, Plan, misfit
from xljax.parallel.segments import SegmentedLoss, Tensors
from xljax.transforms.partitioning.program import constraints_in
from xljax.transforms.pipelining.cycles import move

_UPDATE = "update"
"""The name scope of the ops that apply the gradients."""


class Program(NamedTuple):
    """A partitioned program, and the variables and streams through which a Trainer uses it.

    `model`, `state` and `optimizer_state` are pytrees with a variable in the place of each array.
    """

    ir: Ir
    model: Any
    state: Any
    optimizer_state: Any
    scale: Sequence[Variable]
    """The variables of a dynamic loss scale, if any: the scale, and the count of good steps."""
    batch: Sequence[Any]
    """The input stream for each array of the batch."""
    results: Sequence[Stream]
    """The output streams: that of the loss, and then one for each metric."""
    metrics: Any
    """The pytree of the metrics, with a placeholder for each array."""


def build(objective: Objective, plan: Plan, transformation: scaling.Guarded | None) -> Program:
    """Return the program of a training step or, if `transformation` is None, of an evaluation."""
    defaults = {"ipu_id": 0, "io_tile_set": False, "phase": ExecutionContext.Normal, "chains": {}}
    outside = get_current_context().override(graphs=[], scope=(), sequence_mode=None, **defaults)
    with without_collecting(), outside:
        with Ir().main_graph as graph, in_sequence():
            step = _Step(objective, plan, transformation)
        partitioner = Partitioner(
            graph.ir, plan.mesh, step.specs, ProgramReader(graph.ir, objective.reader)
        )
        (block,), partitioner.copies_values = partitioner.blocks, False
        # A `constrain` in the model may name an axis that this plan lacks. Give it size 1.
        named = set(jax.tree.leaves(constraints_in([block])))
        partitioner.mesh |= dict.fromkeys(named - plan.mesh.keys(), 1)
        if transformation:
            in_specs = jax.tree.leaves([[*spec] for spec in step.specs.values()])
            _warn_of_idle_axes(plan, {*named, *in_specs})
        _order_update(block)
        try:
            partitioner.divide([DATA] * (plan.shard == "parameters"))
        except ValueError as error:
            raise misfit("mesh", f"does not fit a constraint in the model. {error}"[:-1]) from error
        if plan.offload:
            _offload(partitioner)
        wide = partitioner.write()
    handles, wide._handles, wide._counterparts = wide._handles, {}, {}

    def own(leaf: Any) -> Any:
        return handles[leaf] if isinstance(leaf, Variable | Stream) else leaf

    return jax.tree.map(own, step.program)._replace(ir=wide)


def _warn_of_idle_axes(plan: Plan, used: Collection[str]) -> None:
    for axis, size in plan.mesh.items():
        if size > 1 and axis not in used:
            message = (
                f"The plan's `mesh` ({user_source()}) has the axis {axis!r}, along which nothing "
                f"is split, so {size} replicas repeat the same work. Use it in `split` or `batch`. "
                f'By default only an axis called "{DATA}" splits the batch, and a pipeline needs '
                "`stages` instead of an axis."
            )
            warnings.warn_explicit(message, ProgramWarning, *user_source())


def _offload(partitioner: Partitioner) -> None:
    """Keep the gradient accumulators in remote buffers too, and load entries only when needed."""

    def buffer_for(v: Value) -> RemoteBuffer | None:
        return remote_buffer(*v.type) if (v.name or "").endswith("_grad") else None

    (block,) = partitioner.blocks
    with partitioner.wide.main_graph:
        spill(block, buffer_for, partitioner.reader.constant(0, np.uint32))
    stream_remote_entries(block)


def _order_update(block: Block) -> None:
    """Reorder the optimiser's nodes to finish one parameter before they start the next.

    Optax applies each transformation to all parameters in turn, which keeps a temporary for each.
    """
    is_before = (node.origin.settings.scope[:1] != (_UPDATE,) for node in block.nodes)
    first = len([*itertools.takewhile(bool, is_before)])
    block.nodes = [*block.nodes[:first], *one_result_at_a_time(block.nodes[first:], block.outputs)]


class _Step:
    """Adds a step for one replica to the current graph.

    Attributes:
        specs: How each variable, stream and remote buffer is to be split.
        program: The variables and streams, before partitioning.
    """

    def __init__(
        self, objective: Objective, plan: Plan, transformation: scaling.Guarded | None
    ) -> None:
        self._plan, placement = plan, Placement(objective, plan)
        self.specs: dict[Any, PartitionSpec] = {}
        model = self._variables(objective.model, "model", placement.stored, plan.offload)
        state = self._variables(objective.state, "state")
        key = self._variables(objective.key, "key")
        steps = self._variables(np.zeros((), np.int32), "steps")
        scale = scaling.variables(plan) if transformation else []
        self.specs |= dict.fromkeys(scale, PartitionSpec())
        streams = self._streams(objective)

        batch = [*map(ops.host_load, streams)]
        tensors = [*map(pytrees.leaves_of, (model, batch, state, key))]
        self._loss = loss = SegmentedLoss(objective, plan, tensors, placement.of_gradients)
        rows = dict(zip(loss.batch, batch))
        if loss.key:
            (rows[loss.key[0]],) = pytrees.leaves_of(_keys(key, steps, plan.micro_batches))
        rows = {v: move(t, 0, loss.ipus[v]) for v, t in rows.items() if v in loss.ipus}
        old_state = dict(zip(loss.state, tensors[2]))
        new_state = self._on_their_ipus(old_state, lambda v: ops.identity(old_state[v]))
        passes = Passes(loss, plan, dict(zip(loss.model, tensors[0])), bool(transformation))
        factor = scaling.current(plan, scale) if transformation else None
        outcome = passes.run(new_state, rows, factor)
        sharded = dict(zip(loss.model, placement.sharded))
        self.specs |= {buffer: sharded[v] for v, buffer in passes.buffers.items()}
        with ipu(plan.stages - 1):
            total, *means = _means(*outcome.rows)
            results = [*map(self._store, means, ["loss", *["metric"] * len(means)])]

        optimizer_state = None
        if transformation:
            trained = (t if flag else None for t, flag in zip(tensors[0], objective.is_trained))
            params = pytrees.only_leaves(model, trained, pytrees.is_tensor)
            optimizer = trees.Optimizer(transformation, params)
            self.specs |= placement.of_state(optimizer, tensors[0])
            with name_scope(_UPDATE):
                is_taken = self._update(optimizer, outcome, scale, total, means[0])
                self._keep(old_state, new_state, is_taken)
                ops.add_(steps, constant(1, dtypes.int32))
            optimizer_state = optimizer.state
        kept = model, state, optimizer_state, scale
        self.program = Program(steps.ir, *kept, streams, results, loss.metrics)

    def _variables(
        self, tree: Any, name: str, specs: Sequence[PartitionSpec] = (), is_remote: bool = False
    ) -> Any:
        """Return a pytree with a new variable for each array. They are whole without `specs`."""
        made = []
        for index, (place, array) in enumerate(pytrees.by_place(tree, pytrees.is_array).items()):
            options: Any = {"dtype": array.dtype, "name": place.name(name), "downcast": False}
            if is_remote:
                buffer = remote_buffer(array.shape, array.dtype)
                made.append(remote_variable(array, buffer, **options))
            else:
                made.append(variable(array, **options))
            self.specs[made[-1]] = specs[index] if specs else PartitionSpec()
        return pytrees.with_leaves(tree, made, pytrees.is_array)

    def _streams(self, objective: Objective) -> list[Any]:
        """Add a stream for each array of the batch, with a row for each micro-batch."""
        streams, names = [], pytrees.paths_of(objective.batch, pytrees.is_array, "batch")
        for name, row, rank in zip(names, objective.rows(self._plan), objective.batch_ranks):
            streams.append(h2d_stream((self._plan.micro_batches, *row.shape), row.dtype, name))
            self.specs[streams[-1]] = batch_spec(self._plan, row.shape[:rank], name)
        return streams

    def _store(self, t: Tensor, name: str) -> Stream:
        ops.host_store(stream := d2h_stream(t.shape, t.dtype, name), t)
        self.specs[stream] = PartitionSpec()
        return stream

    def _on_their_ipus(self, values: Iterable[Value], add: Callable[[Value], Any]) -> Tensors:
        """Call `add` for some inputs of the loss, each on the first IPU that uses it."""
        results = {}
        for v in values:
            with ipu(self._loss.ipus.get(v, 0)):
                results[v] = add(v)
        return results

    def _update(
        self,
        optimizer: trees.Optimizer,
        outcome: Outcome,
        scale: Sequence[Variable],
        total: Tensor,
        value: Tensor,
    ) -> Tensor | None:
        """Add the optimiser's step. With a dynamic loss scale, return whether it is taken.

        `total` is the sum of the micro-batches' weights, and `value` is the mean loss.
        """
        found, last = outcome.grads, self._plan.stages - 1
        grads = self._on_their_ipus(
            self._loss.trained, lambda v: found[v] if v in found else ops.init(*v.type)
        )
        divisor = None
        if outcome.scale is not None:
            divisor = total * ops.cast(outcome.scale, total.dtype)
        elif self._plan.micro_batches > 1:
            divisor = move(total, last, 0)
        by_ipu = defaultdict(list)
        for v, grad in grads.items():
            by_ipu[self._loss.ipus.get(v, 0)].append(grad)
        is_taken = scaling.adjust(scale, by_ipu) if scale else None
        extras = {"divisor": divisor, "is_taken": is_taken, "value": move(value, last, 0)}
        each = pytrees.only_leaves(optimizer.params, grads.values(), pytrees.is_tensor)
        optimizer.update_(scaling.varied(each), **extras)
        return is_taken

    def _keep(self, state: Tensors, new: Tensors, is_taken: Tensor | None) -> None:
        """Overwrite the state's variables, unless the step is skipped."""

        def assign(v: Value) -> None:
            value = new[v]
            if is_taken is not None:
                value = ops.where(move(is_taken, 0, self._loss.ipus.get(v, 0)), value, state[v])
            trees.assign_(state[v], value)

        self._on_their_ipus(state, assign)


@custom_op
def _keys(key: Array, steps: Array, count: int) -> Array:
    """Return a key for each micro-batch of a step."""
    return jax.vmap(jax.random.fold_in, (None, 0))(
        jax.random.fold_in(key, steps), jnp.arange(count)
    )


@custom_op
def _means(values: Array, weights: Array, *metrics: Array) -> list[Array]:
    """Return the total weight, and the weighted means of the loss and metrics over micro-batches.

    A total of zero is replaced by one. A micro-batch of weight zero is ignored, even if it is NaN.
    """
    total, rows = jnp.where(weights.sum() == 0, 1, weights.sum()), (values, *metrics)
    shares = ((weights / total).reshape(-1, *[1] * (x.ndim - 1)) for x in rows)
    return [total, *(jnp.where(share != 0, share * x, 0).sum(0) for share, x in zip(shares, rows))]
