"""Estimates for JAX functions, against those for the same model in native ops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import twins
import xljax
from twins import JAX, NATIVE
from xljax import ops, parallel, transforms, trees
from xljax.report import draw, estimate

WIDTH, LAYERS, K = 32, 3, 1024


def zeros(*shape):
    return ops.init(shape, xljax.float32)


def needs(ir):
    """Return the peak without the variables, and the FLOPs."""
    (usage,) = estimate(ir).ipus
    return usage.peak_bytes - usage.variable_bytes, usage.flops


def stack(lib, layer, weights, x):
    return lib.sum(functools.reduce(layer, weights, x))


def called(layer, weights, x):
    graph = trees.create_graph(layer, x, weights[0])
    return stack(NATIVE, lambda x, w: ops.call(graph, x, w)[0], weights, x)


def scanned(layer, weights, x):
    return lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0].sum()


FORMS = {
    "native": lambda f: functools.partial(stack, NATIVE, functools.partial(f.func, NATIVE)),
    "one op": lambda f: xljax.custom_op(functools.partial(stack, JAX, f)),
    "an op a layer": lambda f: functools.partial(stack, NATIVE, xljax.custom_op(f)),
    "a called op": lambda f: functools.partial(called, xljax.custom_op(f)),
    "scan": lambda f: xljax.custom_op(functools.partial(scanned, f)),
    "jax.grad": lambda f: functools.partial(stack, JAX, f),
}


def program(layer, form, rows, with_gradient=True, wrap=lambda f: f):
    def weights(*leading):
        shapes = twins.shapes(WIDTH).items()
        return {k: xljax.variable(np.zeros((*leading, *s), np.float32)) for k, s in shapes}

    with xljax.Ir().main_graph as graph, xljax.in_sequence():
        model = weights(LAYERS) if form == "scan" else [weights() for _ in range(LAYERS)]
        loss, x = FORMS[form](wrap(functools.partial(layer, JAX))), zeros(rows, WIDTH)
        if form == "jax.grad":
            results = xljax.custom_op(jax.value_and_grad(loss) if with_gradient else loss)(model, x)
        else:
            results = (trees.value_and_grad(loss) if with_gradient else loss)(model, x)
        for t in jax.tree.leaves(results):
            ops.host_store(xljax.d2h_stream(t.shape, t.dtype), t)
    return graph.ir


def assert_near(actual, native):
    assert 1 / 1.5 < actual[0] / native[0] < 1.5
    assert actual[1] == pytest.approx(native[1], rel=0.15)


@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize(
    ("layer", "rows", "forms"),
    [
        pytest.param(twins.transformer, 64, list(FORMS)[1:], id="transformer"),
        pytest.param(twins.attention, 8192, ["one op", "scan"], id="attention"),
        pytest.param(twins.mlp("relu"), 4096, ["an op a layer"], id="relu"),
        pytest.param(twins.mlp("tanh"), 4096, ["jax.grad"], id="tanh"),
        pytest.param(twins.mlp("gelu"), 4096, ["one op", "scan"], id="gelu"),
        pytest.param(twins.gated, 4096, ["a called op"], id="gated"),
        pytest.param(twins.normed, 4096, ["one op"], id="layer norm"),
        pytest.param(twins.chain, 4096, ["one op"], id="chain"),
    ],
)
def test_memory_and_flops_are_near_those_of_native_ops(layer, rows, forms, with_gradient):
    native = needs(program(layer, "native", rows, with_gradient))
    for form in forms:
        assert_near(needs(program(layer, form, rows, with_gradient)), native)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_activation_at_the_end_of_an_op_is_saved_once(activation):
    layer = twins.dense(activation)
    actual, native = (needs(program(layer, form, 4096)) for form in ("an op a layer", "native"))
    assert_near(actual, native)


def test_partitioning_does_not_count_what_follows_from_saved_values():
    layer = twins.mlp("gelu")
    wide = parallel.partition(program(layer, "one op", 4096), {"data": 2}, {})
    assert_near(needs(wide), needs(program(layer, "native", 4096)))


@pytest.mark.parametrize("form", ["one op", "scan"])
def test_jaxs_checkpoint_trades_flops_for_memory(form):
    layer = twins.mlp("tanh")
    saving, repeating = (
        needs(program(layer, form, 4096, wrap=f)) for f in (lambda f: f, jax.checkpoint)
    )
    assert repeating[0] < 0.8 * saving[0]
    assert repeating[1] > 1.1 * saving[1]


def expanding(x):
    hidden = jnp.tanh(x @ jnp.ones((1, 256)))
    return hidden @ jnp.ones((256, 1))


def between_both_ways(function=expanding, recomputes=False, handed_on=lambda t: t):
    """Return what is live between a call and its gradient, in units of the hidden layer."""
    with xljax.Ir(2).main_graph as graph, xljax.in_sequence():
        forward = graph.ir.create_graph(xljax.custom_op(function), x := zeros(K, 1))
        info = transforms.autodiff(forward)
        info = transforms.recompute(info) if recomputes else info
        site = ops.call_with_info(forward, x)
        before = estimate(graph.ir).steps[-1]
        saved = {inner: handed_on(t) for inner, t in info.inputs_dict(site).items()}
        ops.call(info.graph, ops.relu(site.outputs[0]), inputs_dict=saved)
    return round(estimate(graph.ir).ipus[0].live_bytes[before] / (K * K), 1)


def test_saved_values_stay_until_the_gradient_unless_it_computes_them_again():
    assert between_both_ways() == 1
    assert between_both_ways(lambda x: checkpoint_name(expanding(x), "y")) == 1
    assert between_both_ways(lambda x: lax.psum(expanding(x), "replica")) == 1
    assert between_both_ways(lambda x: lax.cond(x[0, 0] > 0, expanding, jnp.negative, x)) == 1
    assert between_both_ways(recomputes=True) == 0
    assert between_both_ways(handed_on=lambda t: t + 0.0) == 0


def test_one_graph_saves_only_at_the_call_that_has_a_gradient(ir):
    forward = ir.create_graph(xljax.custom_op(expanding), zeros(K, 1))
    info = transforms.autodiff(forward)
    with xljax.in_sequence():
        sites = [ops.call_with_info(forward, zeros(K, 1)) for _ in range(9)]
        ops.call(info.graph, zeros(K, 1), inputs_dict=info.inputs_dict(sites[0]))
    assert round(needs(ir)[0] / (K * K)) == 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: lambda x: lax.while_loop(lambda x: x[0, 0] < 1, f, x),
        lambda f: lambda x: lax.cond(x[0, 0] < 1, f, jnp.negative, x),
    ],
)
def test_the_peak_names_its_line_and_its_ipu(ir, wrap):
    with xljax.ipu(1):
        y = xljax.custom_op(wrap(expanding))(zeros(K, 1))
    idle, usage = estimate(ir).ipus
    assert (idle.peak_bytes, round(usage.peak_bytes / (K * K))) == (0, 2)
    inside = f"test_inside_custom_ops.py:{expanding.__code__.co_firstlineno + 1}"
    assert usage.peak_op == f"expanding ({inside}) in {y.producer.operator.name} ({y.source})"


def test_arrays_that_functions_hold_are_constants(ir):
    table = np.arange(256, dtype=np.float32)
    for _ in range(2):
        xljax.custom_op(lambda x: x * table)(zeros(256))
    assert estimate(ir).ipus[0].constant_bytes == K


def test_a_picture_opens_an_op_while_there_is_room_and_leaves_the_ir_alone(ir):
    @xljax.custom_op
    def layers(x):
        with jax.named_scope("first"):
            h = jnp.tanh(x @ x)
        return lax.scan(lambda h, row: (h * row, None), h, x)[0]

    ops.relu(layers(zeros(2, 2)))
    text, opened, closed = str(ir), draw(ir).dot, draw(ir, max_nodes=3).dot
    for word in (
        "first",
        "matmul",
        "repeat 2",
        f"py:{layers.__wrapped__.__code__.co_firstlineno + 3}",
    ):
        assert (word in opened, word in closed) == (True, False)
    assert (closed.count("->"), "layers" in closed) == (2, True)
    # From `init` to the product and the loop's row; on to tanh and the loop's body; and to relu.
    assert opened.count("->") - opened.count("invis") == 5
    assert (str(ir), len(ir.graphs)) == (text, 1)
