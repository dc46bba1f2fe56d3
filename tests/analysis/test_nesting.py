"""Graphs inside graphs, up to the limit and past it."""

import sys

import numpy as np
import pytest

import xljax
from helpers import gradients, run
from xljax import ops, transforms
from xljax.analysis.checks.nesting import MAX_DEPTH
from xljax.errors import ProgramError


def call(graph, x):
    return ops.call(graph, x)


def repeat(graph, x):
    return ops.repeat(graph, 1, x)


def conditional(graph, x):
    other = x.ir.create_graph(ops.negate, x)
    return ops.conditional(ops.greater(x, xljax.constant(0.0)), graph, other, [x], [x])


def nested(enter, levels, x):
    """Return a function that squares `x` so many levels down."""

    def function(x):
        return x * x

    for _ in range(levels):
        graph = x.ir.create_graph(function, x)

        def function(x, graph=graph):
            return enter(graph, x)[0]

    return function


@pytest.fixture(autouse=True)
def default_recursion_limit():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize(("enter", "levels"), [(call, 99), (repeat, 49), (conditional, 49)])
def test_the_deepest_programs_run_with_their_gradients(enter, levels):
    def build(x):
        (y,), (dx,) = gradients(nested(enter, levels, x), [x], transform=transforms.recompute)
        return y, dx

    y, dx = run(build, np.float32([3, 5]), replicas=2)
    assert (y.tolist(), dx.tolist()) == ([9, 25], [6, 10])


@pytest.mark.parametrize(("enter", "levels"), [(call, 101), (repeat, 51), (call, 1200)])
def test_deeper_ones_are_refused_by_name_but_can_be_estimated(ir, enter, levels):
    x = xljax.variable(3.0)
    graph = ir.create_graph(nested(enter, levels, x), x)
    ops.call(graph, x)
    for use in (xljax.to_jax, transforms.autodiff, lambda _: xljax.Session(ir)):
        with pytest.raises(ProgramError, match=rf"more than {MAX_DEPTH} levels.*test_nesting.py"):
            use(graph)
    assert xljax.report.estimate(ir).flops == 1
