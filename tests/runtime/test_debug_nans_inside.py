"""`debug_nans` names the line inside a custom op. A comment marks each line that a case blames."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import xljax
from helpers import gradients, store
from xljax import ops, transforms


@jax.custom_vjp
def with_a_rule(x):
    return x


with_a_rule.defvjp(lambda x: (x, x), lambda x, dy: (dy / x,))  # rule


def step(h, row):
    h = h + jnp.log(row)  # scan
    return h * 2, h


def branch(x):
    return jnp.sqrt(x + 2)  # cond


def halve(state):
    return state[0] + 1, jnp.arccos(state[1] / 2)  # while


def model(x):
    masked = jnp.log(-jnp.abs(lax.stop_gradient(x[0])))
    total = jnp.where(x[0] > 99, masked, 0.0)
    scores = jnp.where(jnp.arange(2) > 0, x[:2], -jnp.inf)
    total += jnp.exp(scores).sum()
    grown = jnp.exp(x[2])  # overflow
    total += grown / (1 + grown)
    total += lax.scan(step, 0.0, x[3:5], reverse=True)[1].sum()
    total += lax.cond(x[5] < 0, branch, jnp.sin, x[5])
    total += lax.while_loop(lambda s: s[0] < 2, halve, (0, lax.stop_gradient(x[6])))[1]
    total += jax.checkpoint(lambda x: jnp.sqrt(x))(x[7])  # root
    return total + with_a_rule(x[8])  # rule


def line(mark):
    """JAX 0.12 gives a custom rule its own line, and earlier versions that of its call."""
    lines = inspect.getsource(inspect.getmodule(line)).splitlines()
    numbers = (str(n) for n, text in enumerate(lines, 1) if text.endswith(f"  # {mark}"))
    return f"({'|'.join(numbers)})"


def session_of(build, size, replicas=1):
    with xljax.Ir(replicas).main_graph as graph, xljax.in_sequence():
        stream = xljax.h2d_stream((size,), xljax.float32)
        results = [*map(store, build(ops.host_load(stream)))]
    return xljax.Session(graph.ir, "ipu_model", debug_nans=True), stream, results


def test_the_line_is_named_in_loops_branches_and_gradients_and_masked_ones_are_not():
    def build(x):
        return [each[0] for each in gradients(xljax.custom_op(model), [x])]

    session, stream, results = session_of(build, 9, replicas=2)
    good = np.ones((2, 9), np.float32)
    with session:
        outputs = session.run({stream: good})
        for result, expected in zip(results, jax.jit(jax.value_and_grad(model))(good[0])):
            np.testing.assert_allclose(outputs[result][1], expected, 1e-5)
        for index, value, op, kind, mark in [
            (2, 100, "model", "an infinity", "overflow"),
            (3, -1, "model", "a NaN", "scan"),
            (4, 0, "model", "an infinity", "scan"),
            (5, -3, "model", "a NaN", "cond"),
            (6, -1.9, "model", "a NaN", "while"),
            (7, -1, "model", "a NaN", "root"),
            (7, 0, "model_grad", "an infinity", "root"),
            (8, 0, "model_grad", "an infinity", "rule"),
        ]:
            data = good.copy()
            data[1, index] = value
            place = rf"`\w+` \(test_debug_nans_inside.py:{line(mark)}\)"
            message = rf"In `{op}` .* {kind} first arose in {place}\. .* on replica 1"
            with pytest.raises(FloatingPointError, match=message):
                session.run({stream: data})


def masking(x):
    scores = jnp.where(jnp.arange(2) > 0, checkpoint_name(x, "x"), -jnp.inf)
    root = jnp.sqrt(jnp.exp(scores) - 1.0)  # named
    return jnp.where(jnp.arange(2) > 0, root, 0.0)


def test_an_op_that_runs_as_a_graph_may_mask_a_nan_too():
    session, stream, (result,) = session_of(lambda x: [xljax.custom_op(masking)(x)], 2)
    with session:
        assert session.run({stream: [0.0, 0.0]})[result].tolist() == [0, 0]
        with pytest.raises(FloatingPointError, match=rf"gave NaN.*py:{line('named')}\)"):
            session.run({stream: [0.0, -1.0]})


def test_an_opened_line_may_fill_a_mask_with_infinities():
    key = jax.random.key(0)

    def attend(x):
        x += jax.random.uniform(key)
        scores = jnp.where(jnp.arange(2) > 0, x, -jnp.inf)
        return jax.nn.softmax(scores)

    def build(x):
        y = xljax.custom_op(attend)(x)
        transforms.open_custom_ops(x.ir)
        return [y * xljax.custom_op(attend)(x)]

    session, stream, (result,) = session_of(build, 2)
    with session:
        assert session.run({stream: [1.0, 2.0]})[result].tolist() == [0, 1]
