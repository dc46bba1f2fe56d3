"""A mistake that PopXL accepts in silence gets one warning, which names its line."""

import warnings

import numpy as np
import pytest

import xljax
from helpers import run, store
from xljax import TensorByRef, ops
from xljax.errors import ProgramWarning


def bump(w):
    w += 1.0


def bump_by_reference(w: TensorByRef):
    w += 1.0


def graph_of(function, w):
    return xljax.gir().create_graph(function, w)


def subtract(w):
    w -= 1.0


def forget_to_pass_on(w):
    ops.call(graph_of(bump_by_reference, w), w)


def in_a_branch(w):
    graph = graph_of(bump, w)
    ops.conditional(xljax.constant(True), graph, graph, [w], [w])


def through_a_view(w):
    ops.relu_(ops.slice_(w, 0, 1))


MISTAKES = {
    "only that it has a length": (lambda w: bool(w), None),
    "never equals a number": (lambda w: w == 0, None),
    "0.5 loses its fraction": (lambda w: ops.cast(w, xljax.int32) * 0.5, None),
    "`-=` makes a new tensor": (subtract, subtract),
    "`add_` .* updates `w` .* annotate": (lambda w: ops.call(graph_of(bump, w), w), bump),
    "`add_` .* to no effect": (lambda w: ops.repeat(graph_of(bump, w), 2, w), bump),
    "`relu_` .* by value": (lambda w: ops.call(graph_of(through_a_view, w), w), through_a_view),
    "`call` .* by value": (
        lambda w: ops.call(graph_of(forget_to_pass_on, w), w),
        forget_to_pass_on,
    ),
    "conditional copies nothing back": (in_a_branch, bump),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_silent_mistake_warns_once(ir, message):
    mistake, culprit = MISTAKES[message]
    with pytest.warns(ProgramWarning, match=message) as caught, xljax.in_sequence():
        for _ in range(2):
            mistake(xljax.variable(np.ones(2), name="w"))
            ir.to_jaxpr()
    line = culprit.__code__.co_firstlineno + 1 if culprit else mistake.__code__.co_firstlineno
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)]


def test_updates_that_have_an_effect_do_not_warn():
    def scratch(x):
        x += 1.0
        x *= 2.0
        return x

    def reads_by_reference(x: TensorByRef):
        return -x

    def build(x):
        (y,) = ops.call(graph_of(scratch, x), x)
        ops.call(graph_of(bump_by_reference, y), y)
        ops.repeat_with_info(graph_of(bump, y), 2, y).set_parent_input_modified(y)
        (z,) = ops.call(graph_of(lambda y: ops.call(graph_of(reads_by_reference, y), y), y), y)
        return ops.cast(z, xljax.int32) * 2.0

    with warnings.catch_warnings(action="error"):
        assert run(build, np.float32(1)) == -14


def test_a_counter_that_a_loop_advances_by_reference_does_not_warn():
    def step(total, counter: TensorByRef):
        counter += 1
        return total + counter

    def count_from(start):
        return ops.repeat(xljax.gir().create_graph(step, start, start), 3, start * 0, start)

    with warnings.catch_warnings(action="error"):
        assert run(lambda x: ops.call(graph_of(count_from, x), x)[0], np.int32(1)) == 2 + 3 + 4


def test_what_warns_still_does_what_it_does_in_popxl(ir):
    w = xljax.variable([3.0])
    with pytest.warns(ProgramWarning):
        assert (bool(w), bool(w[:0]), w == 3.0, w != 3.0) == (True, False, False, True)
        lowered = w
        lowered -= 1.0
    result = store(lowered)
    with xljax.Session(ir) as session:
        assert (session.run()[result], session.get_tensor_data(w)) == (2, 3)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_second_variable_in_one_entry_of_a_buffer_warns(ir, sharded):
    ir.replication_factor = 2
    make = xljax.remote_replica_sharded_variable if sharded else xljax.remote_variable
    buffer = xljax.remote_buffer((2 if sharded else 4,), xljax.float32, 2)
    make(np.ones(4), buffer, 0, name="a")
    make(np.ones(4), buffer, 1, name="b")
    with pytest.warns(ProgramWarning, match="`c` .* shares entry 1 .* with `b`") as caught:
        make(np.ones(4), buffer, np.int32(1), name="c")
    assert [w.filename for w in caught] == [__file__]


def test_entering_a_session_that_predates_an_op_warns(ir):
    w = xljax.variable(1.0)
    store(w)
    session = xljax.Session(ir)
    ops.relu(w)
    with pytest.warns(ProgramWarning, match="will not run `relu`"), session:
        pass
