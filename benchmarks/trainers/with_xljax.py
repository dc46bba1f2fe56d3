"""Training through `Session.run`."""

from contextlib import contextmanager

import numpy as np

import xljax
from benchmarks.workloads.base import ADAM_RATE, BETA1, BETA2, EPSILON, SGD_RATE
from xljax import Tensor, TensorByRef, ops, transforms
from xljax.ops import var_updates


def sgd(grad, weight):
    ops.scaled_add_(weight, grad, b=-SGD_RATE)


def adam(grad, weight, mean, variance, count):
    var_updates.accumulate_moving_average_(mean, grad, BETA1)
    var_updates.accumulate_moving_average_square_(variance, grad, BETA2)
    direction = var_updates.adam_updater(
        mean, variance, time_step=count, beta1=BETA1, beta2=BETA2, epsilon=EPSILON
    )
    ops.scaled_add_(weight, direction, b=-ADAM_RATE)


def variables(workload, weight, axis):
    """Return the variable for a weight, followed by those of its optimiser."""
    grouping = None
    if axis is not None:
        weight = np.stack(np.split(weight, workload.replicas, axis))
        grouping = xljax.gir().replica_grouping(group_size=1)
    values = [weight, np.zeros_like(weight), np.zeros_like(weight)] if workload.adam else [weight]
    made = [xljax.variable(value, replica_grouping=grouping) for value in values]
    return [*made, xljax.variable(0.0)] if workload.adam else made


def data_parallel(workload, x, weights):
    """Return the logits, and a function from their gradient to this replica's gradients."""

    def forward(x: Tensor, weights: list[Tensor]):
        return workload.model.xljax_logits(x, weights)

    graph = xljax.gir().create_graph(forward, x, weights)
    info = transforms.autodiff(graph, grads_required=graph.inputs[1:])
    if workload.style == "recomputed":
        info = transforms.recompute(info)
    site = ops.call_with_info(graph, x, weights)
    return site.outputs[0], lambda dy: ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))


def loss_and_gradients(workload, x, labels, weights):
    if workload.tensor_parallel:
        logits, backward = workload.model.xljax_tensor_parallel(x, weights)
    else:
        logits, backward = data_parallel(workload, x, weights)
    loss, dlogits = ops.nll_loss_with_softmax_grad(ops.softmax(logits, axis=-1), labels.flatten())
    return [loss, *backward(dlogits)]


def accumulated(workload, x, labels, weights):
    """Return the means of `loss_and_gradients` over the two halves of a batch."""

    @xljax.in_sequence()
    def add_half(index, sums: list[TensorByRef], x, labels, weights):
        own = (ops.gather(t.reshape((2, -1, *t.shape[1:])), index) for t in (x, labels))
        for total, term in zip(sums, loss_and_gradients(workload, *own, weights)):
            var_updates.accumulate_(total, term, 0.5)
        return index + 1

    sums = [ops.init(shape, xljax.float32) for shape in ((), *(w.shape for w in weights))]
    arguments = xljax.constant(0), sums, x, labels, weights
    ops.repeat(xljax.gir().create_graph(add_half, *arguments), 2, *arguments)
    return sums


def sgd_if_finite(grads, weights):
    def stepped(grads, weights):
        return [ops.scaled_add(w, grad, b=-SGD_RATE) for w, grad in zip(weights, grads)]

    ir = xljax.gir()
    is_finite = ops.isfinite(ops.sum(grads[-1]))
    branches = ir.create_graph(stepped, grads, weights), ir.create_graph(lambda ws: ws, weights)
    for w, new in zip(weights, ops.conditional(is_finite, *branches, [*grads, *weights], weights)):
        var_updates.copy_var_update_(w, new)


def build(workload, layout, launched=False):
    """Return the program, the data for its input streams and the stream of its losses."""
    ir = xljax.Ir(replication="popdist" if launched else workload.replicas)
    ir.options.replica_layout = layout
    ir.num_host_transfers = workload.steps
    first = ir.options.global_replica_offset
    batch = [a[:, first : first + ir.instance_replication_factor] for a in workload.split_batch()]
    with ir.main_graph, xljax.in_sequence():
        streams = [xljax.h2d_stream(a.shape[2:], xljax.dtype.as_dtype(a)) for a in batch]
        losses = xljax.d2h_stream((), xljax.float32)
        groups = [variables(workload, *p) for p in zip(workload.weights, workload.split_axes())]
        state, stride = [v for group in groups for v in group], len(groups[0])

        @xljax.in_sequence()
        def step(*state: TensorByRef):
            x, labels = map(ops.host_load, streams)
            weights = list(state[::stride])
            compute = accumulated if workload.style == "accumulated" else loss_and_gradients
            loss, *grads = compute(workload, x, labels, weights)
            ops.host_store(losses, loss)
            if ir.replication_factor > 1 and not workload.tensor_parallel:
                grads = [ops.collectives.replicated_all_reduce(grad, "mean") for grad in grads]
            if workload.style == "guarded":
                return sgd_if_finite(grads, weights)
            update = adam if workload.adam else sgd
            for index, grad in enumerate(grads):
                update(grad, *state[index * stride : (index + 1) * stride])
            return None

        if workload.steps == 1:
            step(*state)
        else:
            ops.repeat(ir.create_graph(step, *state), workload.steps, *state)
    unused = tuple(axis for axis in (0, 1) if batch[0].shape[axis] == 1)
    return ir, {stream: a.squeeze(unused) for stream, a in zip(streams, batch)}, losses


@contextmanager
def trainer(workload, layout="auto", launched=False):
    ir, feed, losses = build(workload, layout, launched)
    with xljax.Session(ir, "ipu_model") as session:
        yield lambda: session.run(feed)[losses]
