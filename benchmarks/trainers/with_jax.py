"""Training in hand-written JAX."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.workloads.base import ADAM_RATE, BETA1, BETA2, EPSILON, SGD_RATE

AXIS = "replicas"


@jax.custom_vjp
def fork(x):
    """Hand a value that all replicas share to their own parts of a layer."""
    return x


@jax.custom_vjp
def join(x):
    """Add up the replicas' parts of a layer into a value that they share."""
    return jax.lax.psum(x, AXIS)


fork.defvjp(lambda x: (x, None), lambda _, dy: (jax.lax.psum(dy, AXIS),))
join.defvjp(lambda x: (jax.lax.psum(x, AXIS), None), lambda _, dy: (dy,))


def sgd(grads, weights):
    return ([w - SGD_RATE * g for w, g in zip(weights, grads)],)


def adam(grads, weights, means, variances, count):
    count = count + 1
    means = [BETA1 * m + (1 - BETA1) * g for m, g in zip(means, grads)]
    variances = [BETA2 * v + (1 - BETA2) * g * g for v, g in zip(variances, grads)]
    first, second = 1 - BETA1**count, 1 - BETA2**count
    weights = [
        w - ADAM_RATE * (m / first) / (jnp.sqrt(v / second) + EPSILON)
        for w, m, v in zip(weights, means, variances)
    ]
    return weights, means, variances, count


def initial_state(workload, weights, leading=()):
    if not workload.adam:
        return (weights,)
    means, variances = ([np.zeros_like(w) for w in weights] for _ in range(2))
    return weights, means, variances, np.zeros(leading, np.float32)


def training(workload, logits, average=False):
    """Return the function from a state and one call's batch to the next state and the losses."""

    def loss(weights, x, labels):
        log_probabilities = jax.nn.log_softmax(logits(x, weights))
        return -jnp.take_along_axis(log_probabilities, labels.reshape(-1, 1), axis=1).mean()

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        if average:
            grads = jax.lax.pmean(grads, AXIS)
        return (adam if workload.adam else sgd)(grads, *state), value

    return step if workload.steps == 1 else partial(jax.lax.scan, step)


def for_one_call(workload, batch):
    return [a[0] for a in batch] if workload.steps == 1 else batch


@contextmanager
def jit_trainer(workload, device=None):
    """Train on one device, with all the replicas' data as one batch."""
    weights = [np.array(w, order="C") for w in workload.model.weights_for_jax(workload.weights)]
    state = jax.device_put(initial_state(workload, weights), device)
    del weights
    batch = for_one_call(workload, workload.merged_batch())
    function = jax.jit(training(workload, workload.model.jax_logits), donate_argnums=0)

    def train():
        nonlocal state
        state, losses = function(state, batch)
        return np.asarray(losses)  # which waits for the whole call

    yield train


@contextmanager
def pmap_trainer(workload, devices=None):
    """Train with a device for each replica, by default JAX's own."""
    count, logits = workload.replicas, workload.model.jax_logits
    weights = [
        np.stack([w] * count if axis is None else np.split(w, count, axis))
        for w, axis in zip(workload.model.weights_for_jax(workload.weights), workload.split_axes())
    ]
    sharding = NamedSharding(Mesh(np.array(devices or jax.devices()), AXIS), PartitionSpec(AXIS))
    state = jax.device_put(initial_state(workload, weights, (count,)), sharding)
    del weights
    batch = for_one_call(workload, workload.split_batch())
    if workload.steps > 1:
        batch = [np.ascontiguousarray(a.swapaxes(0, 1)) for a in batch]
    if workload.tensor_parallel:
        step = training(workload, partial(logits, fork=fork, join=join))
    else:
        step = training(workload, logits, average=True)
    function = jax.pmap(step, AXIS, donate_argnums=0, devices=devices)

    def train():
        nonlocal state
        state, losses = function(state, batch)
        # Reading the losses waits for every replica. Calls that overlap can deadlock.
        return np.asarray(losses).T

    yield train


def trainer(workload, devices=None):
    return jit_trainer(workload) if workload.replicas == 1 else pmap_trainer(workload, devices)
