"""Equinox and Flax models as variables and layers, against the same models in plain JAX."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import xljax
from helpers import floats, store
from xljax import custom_op, ops, trees

X = floats(4, 3)


def evaluate(build):
    """Run once, and return the pytrees that `build` gives: of results and of variables."""
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        results, kept = build(xljax.constant(X))
        streams = jax.tree.map(store, results)
    with xljax.Session(ir) as session:
        return jax.tree.map(session.run().get, streams), trees.read(session, kept)


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_an_equinox_model_is_a_layer_among_other_ops():
    mlp = eqx.nn.MLP(3, 2, 5, 1, key=jax.random.key(0))

    def loss(model, x):
        y = custom_op(jax.vmap(lambda x, model: model(x), (0, None)))(x, model)
        return ops.sum(y * y), {"first": custom_op(model)(x[0])}

    def build(x):
        model = trees.variables(mlp, "mlp")
        assert model.layers[1].bias.name == "mlp.layers.1.bias"
        return trees.value_and_grad(loss, has_aux=True)(model, x), model

    ((value, aux), grads), read_back = evaluate(build)
    expected = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: jnp.sum(jax.vmap(m)(X) ** 2)))
    assert_close((value, grads), expected(mlp))
    assert_close(aux["first"], mlp(X[0]))
    assert eqx.tree_equal(read_back, mlp)


def test_a_linen_model_is_a_layer():
    dense = linen.Dense(2)
    params = dense.init(jax.random.key(0), X)

    def build(x):
        loss = trees.value_and_grad(lambda p, x: ops.sum(custom_op(dense.apply)(p, x)))
        return loss(trees.variables(params, "dense"), x), None

    assert_close(evaluate(build)[0], jax.value_and_grad(lambda p: dense.apply(p, X).sum())(params))


def test_an_nnx_model_keeps_its_statistics_and_random_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    definition, initial = nnx.split(model)

    @custom_op
    def forward(state, x):
        own = nnx.merge(definition, state)
        return own(x), nnx.state(own)

    def build(x):
        state, ys = trees.variables(initial, "model"), []
        for _ in range(2):
            y, new = forward(state, x)
            trees.assign_(state, new)
            ys.append(y)
        return ys, state

    ys, state = evaluate(build)
    assert_close(ys, [model(X), model(X)])
    assert_close(state["layers"][0]["mean"][...], X.mean(0) * (1 - 0.99**2))
    assert_close(nnx.merge(definition, state)(X), model(X))


@pytest.mark.parametrize("mask", [None, {"w": True, "key": False}, {"w": True, "key": None}])
def test_a_model_with_a_random_key_is_trained_and_keeps_the_key(mask):
    key, adamw = jax.random.key(3), optax.adamw(0.1, weight_decay=0.5, mask=mask)

    def loss(model):
        return jnp.sum(model["w"] ** 2 * jax.random.bernoulli(model["key"], 0.5, X.shape))

    def step(optimizer):
        optimizer.update_(trees.value_and_grad(custom_op(loss))(optimizer.params)[1])

    def build(_):
        optimizer = trees.Optimizer(adamw, trees.variables({"w": X, "key": key}, "model"))
        ops.call(trees.create_graph(step, optimizer), optimizer)
        return None, optimizer

    params = {"w": X, "key": None}
    grads = jax.grad(lambda p: loss(p | {"key": key}))(params)
    updates, state = adamw.update(grads, adamw.init(params), params)
    _, trained = evaluate(build)
    assert_close((trained.params["w"], trained.state), (X + updates["w"], state))
    assert trained.params["key"] == key


def test_a_dtype_for_all_leaves_leaves_random_keys_alone():
    model = {"w": X, "key": jax.random.key(123456789)}
    _, held = evaluate(lambda x: (x, trees.variables(model, "model", dtype=xljax.float16)))
    assert (held["w"].dtype, held["key"]) == (np.float16, model["key"])


def test_a_loop_of_no_iterations_gives_a_gradient_of_zero():
    def build(x):
        body, w = trees.create_graph(lambda y, w: y * w, *[xljax.variable(2.0)] * 2), ops.sum(x)
        loss = trees.value_and_grad(lambda w, y: ops.repeat(body, 0, y, w)[0])
        return loss(w, xljax.constant(5.0)), None

    assert evaluate(build)[0] == (5, 0)


def test_graphs_take_pytrees_and_write_to_the_callers():
    def step(state, x, *, rate):
        state["sum"][0] += x * rate
        trees.assign_(state["pair"], state["pair"][::-1])

    def build(x):
        initial = {"sum": [np.zeros_like(X), "text"], "pair": (np.int32(1), np.int32(2))}
        state = trees.variables(initial, "state")
        graph = trees.create_graph(step, state, x.spec, rate=2)
        assert [t.name for t in graph.inputs] == [
            "state.pair.0",
            "state.pair.1",
            "state.sum.0",
            "x",
        ]
        ops.repeat(graph, 2, state, x)
        ops.call(graph, state, x)
        pick = trees.create_graph(lambda state: {"picked": state["pair"][0] * 10}, state)
        return ops.conditional(xljax.constant(True), pick, pick, [state], [state]), state

    (picked,), state = evaluate(build)
    assert (picked, state["pair"], state["sum"][1]) == (20, (2, 1), "text")
    assert_close(state["sum"][0], 6 * X)


def test_a_tensor_that_the_result_does_not_use_has_a_gradient_of_zero():
    def build(x):
        return trees.value_and_grad(lambda p: ops.sum(-p["used"]))({"used": x, "idle": x})[1], None

    assert_close(evaluate(build)[0], {"used": -np.ones_like(X), "idle": np.zeros_like(X)})


def test_a_leaf_that_cannot_be_a_variable_is_named_and_none_is_made(ir):
    with pytest.raises(ValueError, match=r"does not fit.*`model.b`"):
        trees.variables({"a": X, "b": np.int64(2**40)}, "model")
    assert ir.main_graph.tensors == ()


@pytest.mark.parametrize(
    ("values", "error", "fragment"),
    [
        (lambda t: {"a": t}, ValueError, "no tensor at `b`"),
        (lambda t: {"a": t, "b": t, "c": t}, ValueError, "a tensor at `c`"),
        (lambda t: [t, xljax.constant(X.T)], ValueError, "`v.b`.* of another shape"),
        (lambda t: [t, xljax.constant(X, xljax.float16)], TypeError, "`v.b`.* of another dtype"),
    ],
)
def test_values_that_do_not_match_are_refused(ir, values, error, fragment):
    tree = trees.variables({"a": X, "b": X}, "v")
    with pytest.raises(error, match=fragment):
        trees.assign_(tree, values(xljax.constant(X)))
    assert ir.main_graph.ops == ()


def test_only_a_scalar_of_tensors_is_differentiated(ir):
    with pytest.raises(TypeError, match="must return a floating-point scalar"):
        trees.value_and_grad(ops.relu)(xljax.variable(X))
    with pytest.raises(TypeError, match="no floating-point tensor"):
        trees.value_and_grad(ops.sum)(X)
    with pytest.raises(xljax.errors.ProgramError, match="No gradient"):
        trees.value_and_grad(ops.detach)(xljax.variable(1.0))
    assert (len(ir.graphs), ir.main_graph.ops) == (1, ())


def test_buffers_and_streams_in_a_calls_arguments_take_no_input(ir):
    def copy(source, offset_and_buffer, streams):
        offset, buffer = offset_and_buffer
        ops.host_store(streams[0], ops.remote_load(source, 0) + ops.remote_load(buffer, offset))

    buffer, stream = xljax.remote_buffer((), xljax.int32, 2), xljax.d2h_stream((), xljax.int32)
    for offset, value in enumerate((10, 3)):
        xljax.remote_variable(value, buffer, offset)
    arguments = buffer, (xljax.constant(1), buffer), [stream]
    ops.call(trees.create_graph(copy, *arguments), *arguments)
    with xljax.Session(ir) as session:
        assert session.run()[stream] == 13


def test_statistics_that_a_layer_updates_and_the_op_drops_give_a_warning(ir):
    norm = trees.variables(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), "norm")
    with pytest.warns(xljax.errors.ProgramWarning, match="changes `self.mean"):
        custom_op(norm)(xljax.constant(X))
    _, new = custom_op(lambda norm, x: (norm(x), norm))(norm, xljax.constant(X))
    trees.assign_(norm, new)
