"""The code that XLA has to compile grows only in proportion to the depth of a residual model."""

import numpy as np
import pytest

import xljax
from helpers import compile_program
from xljax import ops
from xljax.tracing import barriers

WEIGHTS = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32) / 8
START = np.linspace(-1, 1, 64, dtype=np.float32).reshape(4, 16)


def residual(depth):
    """Return the result, and the number of instructions that XLA makes of the program."""

    def build(x, w):
        scale, bias = xljax.variable(np.ones(16)), xljax.variable(np.zeros(16))
        for _ in range(depth):
            x = ops.layer_norm(x + x @ w, scale, bias)
        return x

    session, feed, output = compile_program(build, START, WEIGHTS)
    (phase,) = session._engine.executable.phases.values()
    with session:
        return session.run(feed)[output], phase.function.as_text().count(" = ")


def test_barriers_leave_the_result_as_it_is():
    x = START.astype(np.float64)
    for _ in range(4):
        x = x + x @ WEIGHTS
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(residual(4)[0], x, atol=1e-4)


@pytest.mark.real_compiler
def test_four_times_the_depth_is_about_four_times_the_code(monkeypatch):
    shallow, deep = residual(3)[1], residual(12)[1]
    assert deep < 4.5 * shallow
    monkeypatch.setattr(barriers, "_SMALLEST", 10**9)
    assert residual(12)[1] > 2 * deep
