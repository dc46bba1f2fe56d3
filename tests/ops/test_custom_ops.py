"""JAX functions as ops, against the same functions in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xljax
from helpers import equations, floats, gradients, op_names, run, run_gradients, store
from xljax import custom_op, ops, transforms
from xljax.errors import ProgramError

close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)


@jax.custom_vjp
def clipped_gradient(x):
    return x * 3


clipped_gradient.defvjp(lambda x: (x * 3, None), lambda _, dy: (jnp.clip(dy, -0.5, 0.5),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, dxs: (straight_through(*xs), dxs[0]))

KEY, TABLE = jax.random.key(3), jnp.arange(3.0)


def everything(x, seed):
    scanned = lax.scan(lambda c, v: (c * v + 1, c), 1.0, x)[1]
    branched = lax.cond(x[0] > 0, jnp.sin, lambda v: v * TABLE, x)
    doubled = lax.while_loop(lambda n: n < 20, lambda n: n * 2, seed + 1)
    noise = jax.random.normal(jax.random.key(seed), (3,)) + jax.random.uniform(KEY, (3,))
    rules = clipped_gradient(x) * x + straight_through(x)
    return jax.checkpoint(jnp.tanh)(scanned) + jax.jit(jnp.cos)(branched) * doubled * noise + rules


def test_pytrees_go_in_and_out_with_other_leaves_static():
    @custom_op
    def affine(layer, x, *, axes, mode):
        y = layer["activation"](x @ layer["w"] + layer["b"])
        return {"y": y, "best": [getattr(jnp, mode)(y, axis) for axis in axes], "mode": mode}

    x, w, b = floats(2, 3), floats(3, 4, seed=1), floats(4, seed=2)

    def build(x, w):
        result = affine({"w": w, "b": b, "activation": jnp.tanh}, x=x, axes=[0, 1], mode="argmax")
        assert result["mode"] == "argmax"
        assert op_names(xljax.gcg())[-1] == "affine"
        assert "= affine(" in str(xljax.gcg())
        return [result["y"], *result["best"]]

    y, down, across = run(build, x, w)
    close(y, np.tanh(x @ w + b))
    assert (down.tolist(), across.tolist()) == (y.argmax(0).tolist(), y.argmax(1).tolist())


def test_control_flow_keys_and_custom_rules_work_on_replicas(each_layout):
    xs, seeds = np.stack([abs(floats(3)), -abs(floats(3, seed=1))]), np.int32([1, 6])

    def build(x, seed):
        outputs, dxs = gradients(custom_op(everything), [x, seed], required=[0])
        return [*outputs, *dxs]

    ys, dxs = run(build, xs, seeds, replicas=2)
    y, pull_back = jax.vjp(jax.jit(lambda xs: jax.vmap(everything)(xs, seeds)), xs)
    np.testing.assert_allclose(ys, y, 1e-4, 1e-4)
    np.testing.assert_allclose(dxs, pull_back(np.ones_like(y))[0], 1e-4, 1e-4)


@pytest.mark.parametrize("transform", [lambda info: info, transforms.recompute])
def test_it_is_differentiated_inside_loops_and_branches(transform):
    layer = custom_op(lambda x, w: jnp.tanh(clipped_gradient(x) * w))

    def model(x, w):
        body = xljax.gir().create_graph(layer, x, w)
        (x,) = ops.repeat(body, 2, x, w)
        then, other = (xljax.gir().create_graph(f, x, w) for f in (layer, ops.add))
        return ops.conditional(xljax.constant(True), then, other, [x, w], [x, w])

    x, w = floats(3), floats(3, seed=1)
    expected = jax.grad(lambda x, w: layer(layer(layer(x, w), w), w).sum(), (0, 1))(x, w)
    close(run_gradients(model, x, w, transform=transform), expected, atol=1e-5)


def test_outputs_without_a_gradient_and_unwanted_inputs_are_left_out_of_it():
    @custom_op
    def awkward(w, x):
        grown = lax.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, x)
        return w * grown, jnp.sqrt(w), w.argmax()

    w, x = np.float32([0, 2]), np.float32([1, 2])
    (dw,) = run_gradients(lambda w, x: awkward(w, x)[::2], w, x, required=[0])
    assert dw.tolist() == [4, 8]


def test_the_gradient_has_a_gradient():
    def build(x):
        first = transforms.autodiff(xljax.gir().create_graph(custom_op(lambda x: x**3), x))
        second = transforms.autodiff(first.graph, grads_required=first.graph.inputs[1:])
        site = ops.call_with_info(first.graph, 1.0, x)
        return ops.call(second.graph, 1.0, inputs_dict=second.inputs_dict(site))

    assert run(build, np.float32(2)) == [12]


def test_each_op_computes_in_the_precision_of_its_operands():
    op = custom_op(lambda x: jnp.cumsum(x / 3 + np.ones(2, x.dtype)) + jnp.arange(2))
    arrays = [np.array([1, 2], dtype) for dtype in (np.float16, np.float32, np.float64)]

    def build(*xs):
        xs = [*xs, xljax.constant(arrays[2], xljax.float64)]
        return [t for x in xs for (y,), (dx,) in [gradients(op, [x])] for t in (y, dx)]

    results = run(build, *arrays[:2])
    for array, y, dx in zip(arrays, results[::2], results[1::2], strict=True):
        assert y.dtype == dx.dtype == array.dtype
        close([y, dx], [[4 / 3, 4], [2 / 3, 1 / 3]], rtol=2 * np.finfo(y.dtype).eps, atol=0)


def test_later_changes_in_python_do_not_reach_the_op():
    settings, closed_over, passed = {"scale": 2}, np.float32([1, 2]), np.float32([10, 20])
    reverse, forward = jax.custom_vjp(lambda x: x * closed_over), jax.custom_jvp(lambda x: x)
    reverse.defvjp(lambda x: (reverse(x), None), lambda _, dy: (dy * passed * settings["scale"],))
    forward.defjvp(lambda xs, dxs: (xs[0], dxs[0] * settings["scale"]))
    op = custom_op(lambda x, offset: jax.jit(forward)(reverse(x)) * settings["scale"] + offset)

    def layer(x):
        y = op(x, passed)
        settings["scale"], closed_over[:], passed[:] = 0, 0, 0
        return y

    results = run(lambda x: [t for (t,) in gradients(layer, [x])], np.float32([1, 1]))
    assert np.array(results).tolist() == [[12, 24], [80, 160]]


def test_packed_replicas_take_turns_where_vmap_would_change_the_meaning():
    calls = []
    sine = custom_op(lambda x: jax.pure_callback(np.sin, x, x))
    draw = custom_op(lambda seed: jax.random.uniform(jax.random.key(seed, impl="rbg")))
    tell = custom_op(lambda x: jax.debug.callback(lambda x: calls.append(int(x)), x))

    def build(x, seed):
        tell(xljax.constant(7))
        return sine(x), draw(seed)

    sines, drawn = run(build, floats(2), np.int32([1, 2]), replicas=2)
    close([sines, drawn], [np.sin(floats(2)), [draw(1), draw(2)]])
    assert calls == [7, 7]


@pytest.mark.usefixtures("each_layout")
def test_replicas_run_a_ragged_product_and_a_function_with_a_ref():
    @jax.jit
    def doubled(x):
        ref = jax.new_ref(x)
        ref[...] += x
        return ref[...]

    experts, rows = floats(2, 3, 3), floats(2, 4, 3)
    route = custom_op(lambda x: jax.lax.ragged_dot(x, experts, jnp.array([1, 3])))
    routed, twice = run(lambda x: (route(x), custom_op(doubled)(x)), rows, replicas=2)
    close(routed, np.concatenate([rows[:, :1] @ experts[0], rows[:, 1:] @ experts[1]], axis=1))
    close(twice, 2 * rows)


def test_custom_ops_call_each_other_and_are_plain_functions_of_arrays():
    inner = custom_op(lambda x: x + 1)
    outer = custom_op(lambda x: inner(x) * 2)
    assert run(outer, np.float32(2)) == outer(np.float32(2)) == 6


def test_keys_pass_from_one_op_to_the_next():
    split = custom_op(lambda seed: jax.random.split(jax.random.key(seed)))
    draw = custom_op(lambda keys: jax.random.normal(keys[1], (2,)))
    close(run(lambda seed: draw(split(seed)), np.int32(5)), draw(split(5)))


def mismatched(x):
    return x @ x


def branching(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("function", "fragment"),
    [
        (mismatched, f"TypeError at test_custom_ops.py:{mismatched.__code__.co_firstlineno + 1}"),
        (branching, "TracerBoolConversionError at test_custom_ops.py"),
        (lambda x: x.astype(jnp.int4), "no dtype that corresponds to .*int4"),
        (lambda x: xljax.gcg().variables[0], "It returns the Tensor `w`"),
        (lambda x: x * xljax.gcg().variables[0], "each tensor as an argument"),
        (lambda x: jnp.add(x, xljax.gcg().variables[0]), "each tensor as an argument"),
        (lambda x: ops.relu(x), "must be a Tensor"),
    ],
)
def test_a_failure_to_trace_names_the_lines_and_adds_nothing(ir, function, fragment):
    w = xljax.variable(floats(2, 3), name="w")
    with pytest.raises(ProgramError, match=fragment) as raised:
        custom_op(function)(w)
    assert f"(test_custom_ops.py:{raised.tb.tb_lineno}), with x `w`" in str(raised.value)
    assert (ir.main_graph.ops, ir.main_graph.tensors) == ((), (w,))


def test_autodiff_refuses_what_jax_cannot_differentiate(ir):
    @custom_op
    def grow(x):
        return lax.while_loop(lambda v: v < 9, lambda v: v * 2, x)

    @custom_op
    def closing(x):
        scale = jax.custom_vjp(lambda y: x * y)
        scale.defvjp(lambda y: (y, None), lambda _, dy: (dy,))
        return scale(x)

    graph = ir.create_graph(lambda x: grow(-x), xljax.variable(1.0))
    with pytest.raises(ProgramError, match=r"cannot be differentiated.*while_loop.*In `grow`"):
        transforms.autodiff(graph)
    assert (len(ir.graphs), len(graph.outputs)) == (2, 1)
    with pytest.raises(ProgramError, match="a value that it closes over"):
        transforms.autodiff(ir.create_graph(closing, xljax.variable(1.0)))


@pytest.mark.parametrize(("tf32", "expected"), [(False, "HIGHEST"), (True, "HIGH")])
def test_on_a_platform_a_custom_op_and_its_gradient_get_the_programs_precision(ir, tf32, expected):
    @custom_op
    def function(x):
        chosen = jnp.dot(x, x, precision="default")
        return jax.lax.scan(lambda y, _: (jax.jit(jnp.dot)(y, x), None), chosen, length=2)[0]

    ir.options.allow_tf32 = tf32
    store(gradients(function, [xljax.variable(floats(2, 2))])[1][0])
    (phase,) = xljax.device.compile(ir, platform="cpu").phases.values()
    products = [e for e in equations(phase.program.jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"][0].name for e in products} == {expected, "DEFAULT"}
