"""Graphs as JAX functions, under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import floats, run_gradients
from xljax import TensorByRef, TensorSpec, ops, to_jax, transforms, trees
from xljax.errors import ProgramError
from xljax.ops import collectives

close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)
X, W = floats(2, 3), floats(3, 3, seed=1)


def graph_of(function, *arrays, replicas=1):
    specs = (TensorSpec(np.shape(a), np.asarray(a).dtype) for a in arrays)
    return xljax.Ir(replication=replicas).create_graph(function, *specs)


def model(x, w):
    ir = xljax.gir()
    (x,) = ops.repeat(ir.create_graph(lambda x, w: ops.tanh(x @ w), x, w), 2, x, w)
    then, other = ir.create_graph(ops.sin, x), ir.create_graph(ops.cos, x)
    (x,) = ops.conditional(ops.greater(ops.sum(x), xljax.constant(0.0)), then, other, [x], [x])
    x = ops.print_tensor(x).copy_to_ipu(1)
    with xljax.ipu(1):
        return ops.sum(xljax.custom_op(jnp.square)(collectives.replicated_all_reduce(x)))


def reference(x, w):
    x = jnp.tanh(jnp.tanh(x @ w) @ w)
    return (jnp.sum(jnp.where(x.sum() > 0, jnp.sin(x), jnp.cos(x)) ** 2),)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(lambda x, w: f(x, w)[0], 1),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w))[1],
        lambda f: jax.hessian(lambda x, w: f(x, w)[0]),
        lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w),
    ],
    ids=["jit", "grad", "jvp", "hessian", "vmap"],
)
def test_jax_transforms_it_like_any_function(transform, capsys):
    actual = jax.jit(transform(to_jax(graph_of(model, X, W))))(X, W)
    close(actual, jax.jit(transform(reference))(X, W), atol=2e-5)
    assert capsys.readouterr().out == ""


def test_it_survives_export_with_its_gradient():
    exported = jax.export.export(jax.jit(to_jax(graph_of(model, X, W))))(X, W)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    actual, expected = (
        jax.jit(jax.value_and_grad(lambda x, f=f: f(x, W)[0]))(X) for f in (loaded.call, reference)
    )
    close(actual[0], expected[0])
    close(actual[1], expected[1])


def test_its_gradient_is_autodiffs_at_kinks_and_where_ops_define_their_own():
    def function(x, y):
        with xljax.ipu(1):
            there = ops.ipu_copy(y, 1, 0)
        shared = collectives.all_reduce_identical_inputs([x, there], [0, 1])[0]
        kinks = [ops.relu(x), ops.abs(x), ops.maximum(x, y), ops.clip(x, 0, 1), x.detach_() * y]
        return ops.sum(ops.concat(kinks)) + ops.max(x) + ops.sum(shared * y)

    x, y = np.float32([0, 1, 1, -1]), np.float32([0, 1, 2, 3])
    pure = to_jax(graph_of(function, x, y))
    close(jax.jit(jax.grad(lambda *xs: pure(*xs)[0], (0, 1)))(x, y), run_gradients(function, x, y))


def test_overwritten_inputs_follow_the_outputs():
    def step(total: TensorByRef, x, scratch):
        with xljax.in_sequence():
            ops.scaled_add_(ops.slice_(total, 0, 1), x, 1.0, 2.0)
            ops.relu_(scratch)
            ops.var_updates.accumulate_(total, scratch, 3.0)
            return ops.sum(total)

    arguments = np.float32([1, 2]), np.float32([5]), np.float32([-1, 1])
    function = to_jax(graph_of(step, *arguments))
    assert [y.tolist() for y in function(*arguments)] == [16, [11, 5], [0, 1]]
    gradients = jax.grad(lambda *xs: function(*xs)[0], (0, 1, 2))(*arguments)
    assert [dx.tolist() for dx in gradients] == [[1, 1], [2], [0, 3]]


def test_the_main_graph_is_a_function_of_its_variables(ir):
    total, step = xljax.variable(1.0, name="total"), xljax.variable(2.0, name="step")
    total += step
    assert to_jax(ir.main_graph)(10, 0.5) == (10.5,)


def test_it_takes_pytrees_and_ignores_later_changes_to_the_graph(ir):
    layer = {"w": W, "activation": ops.tanh}
    graph = trees.create_graph(
        lambda layer, x: -layer["activation"](x @ layer["w"]),
        trees.variables(layer, "layer"),
        xljax.constant(X),
    )
    function = to_jax(graph)
    lean = transforms.recompute(transforms.autodiff(graph, grads_required=graph.inputs[1:]))
    close(function(layer, X), [-np.tanh(X @ W)])
    close(to_jax(lean.graph)(np.ones((2, 3)), W, X), [(np.tanh(X @ W) ** 2 - 1) @ W.T])


def test_collectives_run_along_the_axis_named_replica():
    def exchange(x):
        return collectives.replicated_all_reduce(x, "mean"), collectives.replicated_all_gather(x)

    function = to_jax(graph_of(exchange, X[0], replicas=2))
    mapped = jax.vmap(function, axis_name="replica")
    means, gathered = mapped(X)
    close(means, [X.mean(0)] * 2)
    close(gathered.reshape(2, 2, 3), [X, X])
    close(jax.grad(lambda x: mapped(x)[0][0].sum())(X), np.full((2, 3), 0.5))
    with pytest.raises(ValueError, match=r"`replicated_all_reduce`.*axis of size 2"):
        function(X[0])


def test_float64_needs_jax_to_have_it_enabled():
    function = to_jax(graph_of(lambda x: x / 3, np.float64(1)))
    with pytest.raises(ValueError, match="enable_x64"):
        function(1.0)
    with jax.enable_x64(True):
        assert function(1.0) == (1 / 3,)


@pytest.mark.parametrize("name", ["host_load", "remote_load"])
def test_an_exchange_at_any_depth_is_refused_by_name(ir, name):
    stream, buffer = xljax.h2d_stream((), xljax.float32), xljax.remote_buffer((), xljax.float32)
    loads = {"host_load": (stream,), "remote_load": (buffer, 0)}
    inner = ir.create_graph(lambda: getattr(ops, name)(*loads[name]))
    with pytest.raises(ProgramError, match=rf"`{name}` \(test_to_jax.py:\d+\) in"):
        to_jax(ir.create_graph(lambda: ops.call(inner)))


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ((X,), r"takes 2 arrays \(x, n\), not 1"),
        ((W, 1), r"`x` .* not float32\[3, 3\]"),
        ((X, 1.5), "`n` .* not float64"),
        ((None, 1), "takes 2 arrays"),
    ],
)
def test_arguments_that_do_not_fit_are_named(arguments, fragment):
    with pytest.raises(TypeError, match=fragment):
        to_jax(graph_of(lambda x, n: x, X, np.int32(0)))(*arguments)
