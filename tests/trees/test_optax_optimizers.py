"""Optimisers in the graph, against plain optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xljax
from helpers import floats, on_purpose
from xljax import custom_op, ops, trees

PARAMS = {"w": floats(3, 2), "b": floats(2, seed=1)}
STEPS = 4

TRANSFORMATIONS = {
    "clipped adamw": optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(optax.cosine_decay_schedule(0.1, 5))
    ),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.01, 3)),
    "accumulated": optax.MultiSteps(optax.adam(0.1), 2),
    "masked": optax.masked(optax.sgd(0.1, momentum=0.9), {"w": True, "b": False}),
    "bfloat16 state": optax.sgd(0.1, momentum=0.5, accumulator_dtype=jnp.bfloat16),
    "noisy": optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(1)), optax.sgd(0.1)),
    "extra arguments": optax.polyak_sgd(),
}


@custom_op
def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"] + params["b"]) ** 2)


def in_plain_optax(transformation, params, x):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, x)
        extra = {"value": value} if transformation is TRANSFORMATIONS["extra arguments"] else {}
        updates, state = transformation.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, transformation.init(params)), length=STEPS)[0]


def step(optimizer, x, with_value=False):
    value, grads = trees.value_and_grad(loss)(optimizer.params, x)
    extra = {"value": ops.collectives.replicated_all_reduce(value, "mean")} if with_value else {}
    optimizer.update_(grads, **extra)


def train(build, xs, layout="auto"):
    """Give each replica a row of `xs`, and return what the optimisers hold after some steps."""
    ir = xljax.Ir(replication=len(xs))
    ir.options.replica_layout = layout
    with ir.main_graph, xljax.in_sequence():
        optimizers = build(xljax.variable(xs, replica_grouping=ir.replica_grouping(group_size=1)))
    with xljax.Session(ir, "ipu_model") as session:
        for _ in range(2):
            session.run()
        return trees.read(session, optimizers)


def assert_close(actual, expected):
    actual, expected = jax.tree.map(
        lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x, (actual, expected)
    )
    chex.assert_trees_all_close(actual, expected, rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_replicas_in_a_loop_train_as_optax_does_on_the_whole_batch(name):
    transformation, xs = TRANSFORMATIONS[name], floats(2, 5, 3)

    def build(x):
        optimizer = trees.Optimizer(transformation, trees.variables(PARAMS, "model"))
        body = trees.create_graph(step, optimizer, x, name == "extra arguments")
        ops.repeat(body, STEPS // 2, optimizer, x)
        return optimizer

    trained = train(build, xs)
    expected = in_plain_optax(transformation, PARAMS, xs.reshape(10, 3))
    assert_close((trained.params, trained.state), expected)


def test_each_group_of_replicas_trains_its_own_variables(each_layout):
    transformation, xs = TRANSFORMATIONS["clipped adamw"], floats(4, 5, 3)
    both = jax.tree.map(lambda p: np.stack([p, -2 * p]), PARAMS)

    def build(x):
        grouping = xljax.gir().replica_grouping(stride=2)
        params = trees.variables(both, "model", replica_grouping=grouping)
        optimizer = trees.Optimizer(transformation, params)
        for _ in range(STEPS // 2):
            step(optimizer, x)
        return optimizer

    trained = train(build, xs, xljax.Ir().options.replica_layout)
    batches = np.stack([xs[0::2], xs[1::2]]).reshape(2, 10, 3)
    expected = jax.vmap(lambda p, x: in_plain_optax(transformation, p, x))(both, batches)
    assert_close((trained.params, trained.state), expected)


@pytest.mark.parametrize(
    ("reduction", "total"), [("mean", 2), ("add", 4), pytest.param(None, 1, marks=on_purpose)]
)
def test_gradients_are_reduced_over_the_replicas_that_share_a_variable(reduction, total):
    def build(x):
        each = xljax.gir().replica_grouping(group_size=1)
        own = xljax.variable(np.float32([0, 10]), replica_grouping=each)
        params = [xljax.variable(0.0, xljax.float16), own, xljax.variable(7), "text"]
        optimizer = trees.Optimizer(optax.sgd(1.0), params, reduction=reduction)
        optimizer.update_([x, x])
        return params

    shared, own, count, text = train(build, np.float32([1, 3]))
    assert (shared.dtype, shared, own.tolist()) == (np.float16, -2 * total, [-2, 4])
    assert (count, text) == (7, "text")


def test_a_step_needs_no_sequence():
    ir = xljax.Ir()
    with ir.main_graph:
        w, scale = xljax.variable(3.0), xljax.variable(1.0)
        square = trees.value_and_grad(lambda w, scale: (w * w * scale, scale + 1.0), has_aux=True)
        (_, grown), dw = square(w, scale)
        trees.Optimizer(optax.sgd(0.25), w).update_(dw)
        trees.assign_(scale, grown)
        pair = optax.LookaheadParams(xljax.variable(0.0), xljax.variable(0.0))
        trees.Optimizer(optax.lookahead(optax.sgd(1.0), 1, 0.5), pair).update_(dw)
    with xljax.Session(ir) as session:
        session.run()
        assert trees.read(session, (w, scale, pair)) == (1.5, 2, (-3, -3))


def test_a_step_that_cannot_be_traced_leaves_the_graph_and_its_sequence_as_they_were():
    with xljax.Ir(replication=2).main_graph as graph, xljax.in_sequence():
        optimizer = trees.Optimizer(optax.polyak_sgd(), w := xljax.variable(1.0))
        dw, before = -w, (graph.ops, graph.tensors)
        with pytest.raises(xljax.errors.ProgramError, match="value"):
            optimizer.update_(dw)
        assert (graph.ops, graph.tensors) == before
        assert ops.exp(w).producer.predecessors() == [dw.producer]


def test_the_state_is_named_by_key_path(ir):
    trees.Optimizer(optax.adam(0.1), trees.variables({"w": PARAMS["w"]}, "model"), "adam")
    names = [t.name for t in ir.main_graph.variables]
    assert names == ["adam.0.count", "adam.0.mu.w", "adam.0.nu.w", "model.w"]


@pytest.mark.parametrize(
    ("params", "error", "fragment"),
    [
        (lambda: PARAMS, TypeError, "no floating-point variable"),
        (lambda: -xljax.variable(1.0), TypeError, "trains variables"),
        (lambda: [xljax.variable(1.0)] * 2, ValueError, "twice"),
        (lambda: xljax.replica_sharded_variable(floats(4)), ValueError, "twice"),
    ],
)
def test_what_cannot_be_trained_is_refused(params, error, fragment):
    with xljax.Ir(replication=2).main_graph, pytest.raises(error, match=fragment):
        trees.Optimizer(optax.sgd(0.1), params())
