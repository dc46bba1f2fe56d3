"""The work of building and checking a program grows no faster than the program."""

import sys

import numpy as np
import pytest

import xljax
from xljax import TensorByRef, ops
from xljax.analysis.checks.lost_writes import warn_of_lost_writes
from xljax.analysis.checks.validation import validate
from xljax.transforms import apply_patterns, autodiff, recompute

SPEC = xljax.TensorSpec((2,), xljax.float32)


def variables(count):
    return [xljax.variable([1.0, 2.0]) for _ in range(count)]


def chained_calls(ir, count):
    with xljax.ipu(1):
        ops.init(**SPEC)
    graphs = [ir.create_graph(lambda x: x, SPEC) for _ in range(2)]
    (x,) = variables(1)
    for index in range(count):
        (x,) = ops.call(graphs[index % 2], x)
        ops.add(x, x)


def unordered_columns(ir, count):
    x = xljax.variable(np.ones((3, count)))
    for index in range(count):
        ops.relu_(ops.relu_(ops.slice_(x, index, index + 1, axis=1)))


def recomputed_accumulators(ir, count):
    info = autodiff(ir.create_graph(lambda *xs: map(ops.sin, xs), *[SPEC] * count))
    with info.graph:
        for _ in range(count):
            xljax.graph_input(**SPEC, by_ref=True)
    recompute(info)


def passed_on_by_reference(ir, count):
    def reads(*xs: TensorByRef):
        return map(ops.sin, xs)

    xs = variables(count)
    inner = ir.create_graph(reads, *xs)
    ops.call(ir.create_graph(lambda *xs: ops.call(inner, *xs), *xs), *xs)


def marked_as_modified(ir, count):
    xs = variables(count)
    site = ops.repeat_with_info(ir.create_graph(lambda *xs: [*map(ops.relu_, xs)], *xs), 2, *xs)
    for x in xs:
        site.set_parent_input_modified(x, infer_modified_regions=True)


def concatenated_copies(ir, count):
    ops.concat(map(ops.identity, variables(count)))
    apply_patterns(ir.main_graph)


def python_calls(build, count):
    calls = 0

    def tally(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    ir = xljax.Ir()
    sys.setprofile(tally)
    try:
        with ir.main_graph:
            build(ir, count)
        warn_of_lost_writes(validate(ir))
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "build",
    [
        chained_calls,
        unordered_columns,
        recomputed_accumulators,
        passed_on_by_reference,
        marked_as_modified,
        concatenated_copies,
    ],
)
def test_four_times_the_program_takes_four_times_the_calls(build):
    assert python_calls(build, 200) < 4.3 * python_calls(build, 50)


def test_a_counter_in_nested_calls_is_followed_once_for_each_graph():
    def doubling_calls(ir, depth):
        def increment(n: TensorByRef):
            n += 1

        def twice(n: TensorByRef, callee):
            ops.call(callee, n)
            ops.call(callee, n)

        counter = xljax.variable(0)
        graph = ir.create_graph(increment, counter)
        for _ in range(depth):
            graph = ir.create_graph(twice, counter, graph)
        ops.call(graph, counter)

    assert python_calls(doubling_calls, 12) < 4 * python_calls(doubling_calls, 6)
