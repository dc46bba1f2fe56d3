"""What is inside a custom op: opened on request, and always for collectives and named values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import xljax
from helpers import floats, gradients, op_names, run, store
from xljax import ops, transforms, trees
from xljax.errors import ProgramError
from xljax.report import estimate


@jax.custom_vjp
def doubling_the_gradient(x):
    return x


doubling_the_gradient.defvjp(lambda x: (x, None), lambda _, dy: (2 * dy,))


def everything(x, w):
    with jax.named_scope("first"):
        h = jnp.tanh(x @ w)
    h = doubling_the_gradient(h) + lax.stop_gradient(h) * jax.nn.relu(h)
    h, rows = lax.scan(lambda h, row: (jnp.sin(h * row), h.sum(0)), h, w, reverse=True)
    h = lax.switch(jnp.argmax(x[0]), [jnp.cos, jax.checkpoint(jnp.exp), jnp.negative], h)
    count = lax.while_loop(lambda n: n < 5, lambda n: n + 2, jnp.int32(0))
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), count), h.shape)
    return h * noise + rows.sum(0), x, x


def test_opened_ops_keep_their_values_gradients_lines_and_scopes():
    x, w = floats(4, 3), floats(3, 3, seed=1)

    def opened(x, w):
        results = xljax.custom_op(everything)(x, w)
        transforms.open_custom_ops(graph := xljax.gcg())
        assert {"matmul", "repeat", "conditional"} < set(op_names(graph))
        product = next(op for op in graph.ops if op.operator.name == "matmul")
        line = everything.__code__.co_firstlineno + 2
        assert (product.scope, product.source) == (("first",), (__file__, line))
        return results

    actual = run(lambda *ts: [t for each in gradients(opened, ts) for t in each], x, w)
    ys, pull_back = jax.vjp(everything, x, w)
    for array, expected in zip(actual, [*ys, *pull_back((*map(jnp.ones_like, ys),))], strict=True):
        np.testing.assert_allclose(array, expected, 1e-5, 1e-5)


def test_an_opened_op_keeps_its_place_among_writes():
    with xljax.Ir().main_graph as graph, xljax.in_sequence():
        x = xljax.variable(1.0)
        ops.add_(x, xljax.constant(1.0))
        y, z = xljax.custom_op(lambda x: (x * 10, jnp.stack([x, x]) @ jnp.ones(2)))(x)
        transforms.open_custom_ops(graph.ir)
        ops.add_(x, y)
        streams = store(x), store(z)
    with xljax.Session(graph.ir) as session:
        results = session.run()
    assert [results[stream] for stream in streams] == [22, 4]


def test_a_named_value_can_be_watched_even_if_nothing_uses_it():
    @xljax.custom_op
    def loss(w):
        checkpoint_name(w + 1, "unused")
        return lax.scan(lambda x, w: (checkpoint_name(x * w, "product"), None), 1.0, w)[0]

    with xljax.Ir().main_graph as graph:
        stream = store(trees.value_and_grad(loss)(xljax.variable([2.0, 3.0]))[1])
    with xljax.Session(graph.ir, watch=["product", "unused"]) as session:
        assert session.run()[stream].tolist() == [3, 2]
    assert [array.tolist() for array in session.watched.values()] == [[2, 6], [3, 4]]


@jax.custom_vjp
def summing_the_gradient(x):
    return x


summing_the_gradient.defvjp(lambda x: (x, None), lambda _, dy: (lax.psum(dy, "replica"),))


def exchanging(x):
    axis, pairs = "replica", [[0, 2], [1, 3]]
    x = summing_the_gradient(x) * (1 + lax.axis_index(axis))
    return (
        lax.pmean(x, axis) * lax.pmax(lax.stop_gradient(x), axis),
        lax.all_gather(x, axis, axis=1) ** 2,
        lax.psum_scatter(x, axis) ** 2,
        lax.all_to_all(x, axis, 0, 1, tiled=True) ** 2,
        lax.scan(
            lambda x, _: (jnp.sin(lax.ppermute(x, axis, [(0, 1), (3, 0)])), None), x, length=2
        )[0],
        jax.vmap(lambda row: row * lax.psum(row, ("rows", axis)), axis_name="rows")(x),
        lax.psum(x, axis, axis_index_groups=pairs) ** 2,
    )


@pytest.mark.parametrize("mode", ["popxl", "exact"])
def test_lax_collectives_are_ours_and_keep_jaxs_gradients(mode):
    xs = floats(4, 4, 3)

    def build(x):
        graph = xljax.gir().create_graph(xljax.custom_op(exchanging), x)
        info = transforms.autodiff(graph, collectives=mode)
        site = ops.call_with_info(graph, x)
        ones = [np.ones(y.shape, np.float32) for y in site.outputs]
        dxs = ops.call(info.graph, *ones, inputs_dict=info.inputs_dict(site))
        kinds = {row.name.removeprefix("replicated_") for row in estimate(x.ir).traffic}
        assert {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"} < kinds
        return [*site.outputs, *dxs]

    def reference(x):
        ys, pull_back = jax.vjp(exchanging, x)
        return [*ys, *pull_back((*map(jnp.ones_like, ys),))]

    devices = xljax.device.replicas.cpu_devices(4)
    expected = jax.pmap(reference, "replica", devices=devices)(xs)
    for array, wanted in zip(run(build, xs, replicas=4), expected, strict=True):
        np.testing.assert_allclose(array, wanted, 1e-4, 1e-4)


def test_flaxs_batch_norm_takes_its_statistics_over_the_replicas():
    from flax import nnx

    graphdef, state = nnx.split(nnx.BatchNorm(3, axis_name="replica", rngs=nnx.Rngs(0)))
    normalise = xljax.custom_op(lambda state, x: nnx.merge(graphdef, state, copy=True)(x))
    xs = floats(2, 5, 3)
    actual = run(lambda x: normalise(trees.variables(state, "bn"), x), xs, replicas=2)
    np.testing.assert_allclose(actual, (xs - xs.mean((0, 1))) / xs.std((0, 1)), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: lax.while_loop(lambda x: x < 9, lambda x: lax.psum(x, "replica"), x), "`while`"),
        (lambda x: lax.psum(x, "replica", axis_index_groups=[[0, 3], [1, 2]]), "same distance"),
    ],
)
def test_a_collective_that_no_op_can_stand_for_is_refused_with_its_line(function, message):
    with xljax.Ir(replication=4).main_graph as graph:
        with pytest.raises(ProgramError, match=f"test_opening_custom_ops.py.*{message}"):
            xljax.custom_op(function)(xljax.variable(1.0))
        assert (graph.ops, graph.ir.graphs) == ((), (graph,))
