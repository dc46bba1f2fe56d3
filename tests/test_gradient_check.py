"""`xljax.testing.check_gradients` passes right gradients and finds wrong ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xljax
from helpers import floats
from xljax import TensorSpec, custom_op, ops, transforms
from xljax.errors import ProgramError
from xljax.ops.bases import Unary
from xljax.testing import check_gradients

VECTOR = TensorSpec((4,), xljax.float32)


def cube_with_gradient(scale):
    """Return an op whose gradient is the right one times `scale`."""
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, dy: (dy * 3 * x**2 * jnp.asarray(scale, x.dtype),))
    return custom_op(cube)


@custom_op
def recurrent(x):
    carried = lax.scan(lambda c, row: (jnp.tanh(c + row), None), x[0], x)[0]
    return jax.checkpoint(jnp.sin)(lax.cond(x[0, 0] > 0, jnp.cos, jnp.exp, carried))


@pytest.mark.parametrize("dtype", [xljax.float32, xljax.float16])
def test_right_gradients_pass_and_the_ir_is_left_as_it_was(dtype):
    def network(table, indices, w):
        ir, x = xljax.gir(), ops.gather(table, indices)
        (x,) = ops.repeat(ir.create_graph(lambda x, w: ops.gelu(x @ w), x, w), 2, x, w)
        (y,) = ops.call(ir.create_graph(lambda x: recurrent(ops.softmax(x.T_, 1)), x), x)
        return ops.mean(y) + 100, ops.argmax(x), cube_with_gradient(1)(w)

    def build(check):
        ir = xljax.Ir()
        with ir.main_graph:
            arrays = floats(5, 3), np.int32([4, 0, 4]), floats(3, 3, seed=1)
            tensors = [xljax.variable(a, dtype if a.ndim == 2 else None) for a in arrays]
            graph = ir.create_graph(network, *tensors)
            ops.call(graph, tensors)
            check(graph, *arrays)
            transforms.autodiff(graph, graph.outputs[:1], graph.inputs[::2])
            xljax.variable(0.0)
        return str(ir)

    checked, untouched = map(build, (check_gradients, lambda *_: None))
    assert checked == untouched


@pytest.mark.parametrize(("dtype", "error"), [(xljax.float32, 1.001), (xljax.float16, 1.05)])
def test_a_wrong_custom_vjp_is_found_with_its_input_and_element(ir, dtype, error):
    cube = cube_with_gradient([1, 1, error, 1])
    spec = TensorSpec((4,), dtype)
    graph = ir.create_graph(lambda right, wrong: ops.sum(right * cube(wrong)) + 100, spec, spec)
    with pytest.raises(AssertionError, match=r"`wrong`.*1 of the 4 .* at \[2\]") as raised:
        check_gradients(graph, np.ones(4), np.ones(4))
    assert "`right`" not in str(raised.value)
    assert (len(ir.graphs), len(graph.outputs)) == (2, 1)
    check_gradients(graph, np.ones(4), np.ones(4), rtol=0.1)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("size", [1e-2, 1e4])
def test_wrong_gradients_are_found_at_any_magnitude(ir, scale, size):
    with pytest.raises(AssertionError, match="2 of the 2 elements"):
        graph = ir.create_graph(cube_with_gradient(scale), VECTOR)
        check_gradients(graph, np.full(4, size), max_elements=2)


def test_a_wrong_written_rule_is_found(ir):
    class Square(Unary):
        def apply(self, x):
            return x * x

        def grad(self, dy, x):
            return dy * x

    with pytest.raises(AssertionError, match="4 of the 4"):
        check_gradients(ir.create_graph(lambda x: Square()(x), VECTOR))


def test_a_given_gradient_graph_is_checked_as_it_stands(ir):
    info = transforms.autodiff(ir.create_graph(lambda x: ops.sin(ops.exp(x)), VECTOR))
    check_gradients(transforms.recompute(info))
    with info.graph:
        ops.scaled_add_(info.graph.outputs[0], xljax.constant(np.float32([0, 0, 0, 1])))
    with pytest.raises(AssertionError, match=r"1 of the 4 .* at \[3\]"):
        check_gradients(info)


def test_kinks_and_gradients_of_zero_pass(ir):
    def function(x, y):
        return ops.relu(x), ops.max(x), ops.sum(ops.softmax(y, 0)), ops.sum(y - ops.mean(y))

    check_gradients(ir.create_graph(function, VECTOR, VECTOR), np.zeros(4), floats(4))


@pytest.mark.parametrize(
    ("function", "error", "fragment"),
    [
        (lambda x: ops.log(x), ValueError, "not finite"),
        (lambda x: ops.abs(x + 1), ValueError, "no derivative"),
        (lambda x: ops.relu_(-x), ProgramError, "modifying op"),
        (
            lambda x: x + ops.host_load(xljax.h2d_stream(x.shape, x.dtype)),
            ProgramError,
            "`host_load`",
        ),
    ],
)
def test_what_cannot_be_checked_is_refused(ir, function, error, fragment):
    with pytest.raises(error, match=fragment):
        check_gradients(ir.create_graph(function, VECTOR), -np.ones(4))
    assert len(ir.graphs) == 2
