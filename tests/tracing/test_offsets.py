"""Offsets that counters give are checked when a program is compiled, and all others in a run."""

import numpy as np
import pytest

import xljax
from helpers import store
from xljax import TensorByRef, constant, ops
from xljax.errors import RunError

ENTRIES = 6


def repeat(function, count, *inputs):
    return ops.repeat(xljax.gir().create_graph(function, *inputs), count, *inputs)


# Each visits the offsets from 0 to `n - 1`, where `n` is even.
def carried(visit, n):
    def body(i):
        visit(i)
        return i + 1

    repeat(body, n, constant(0))


def by_reference(visit, n):
    def body(i: TensorByRef):
        visit(i.reshape_((1,)))
        ops.increment_mod_(i, 1, 100)

    i = ops.init((), xljax.uint32)
    repeat(body, n - 1, i)
    visit(i)


def downwards(visit, n):
    def body(i):
        visit(ops.cast(-i - 1, xljax.uint32))
        return i + 1

    repeat(body, n, constant(-n))


def nested(visit, n):
    def inner(column, row):
        visit(row * 2 + column)
        return column + 1

    def outer(row):
        repeat(inner, 2, constant(0), row)
        return row + 1

    repeat(outer, n // 2, constant(0))


def in_branches(visit, n):
    def branch(i):
        visit((2 * i + 1) / 2 % 100)
        return i + 1

    def body(i, flag):
        graph = xljax.gir().create_graph(branch, i)
        return ops.conditional(flag, graph, graph, [i], [i])

    repeat(body, n, constant(0), xljax.variable(True))


# Each leaves 0 in a counter only to one who overlooks something.
def written_through_a_view(n):
    i = ops.init((), xljax.int32)
    ops.add_(ops.concat_([i.reshape_((1,)), ops.init((1,), xljax.int32)]), constant([n, 0]))
    return i


def beside_a_write(n):
    i, j = ops.identity(constant([n])), ops.identity(constant([n]))
    ops.var_updates.copy_var_update_(ops.slice_(ops.concat_([i, j]), 1, 2), constant([0]))
    return i


def loaded(n):
    buffer = xljax.remote_buffer((), xljax.int32)
    ops.remote_store(buffer, 0, constant(n))
    return ops.remote_load(buffer, 0)


def wrapped(n):
    return ops.cast(ops.cast(constant(256 + n), xljax.uint8), xljax.int32) / 256 * -n + n


def from_either_branch(n):
    zero, other = (xljax.gir().create_graph(lambda v=v: constant(v) + 0) for v in (0, n))
    return ops.conditional(xljax.variable(False), zero, other)[0]


def late_in_a_long_loop(n):
    (i,) = repeat(lambda i: i + 1, 10**6, constant(0))
    return i / 10**6 * n


def counting_visits(pattern, n):
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((), xljax.int32, ENTRIES)
        visits = [xljax.remote_variable(0, buffer, i) for i in range(ENTRIES)]
        pattern(lambda i: ops.remote_store(buffer, i, ops.remote_load(buffer, i) + 1), n)
    return xljax.Session(ir), visits


COUNTERS = [carried, by_reference, downwards, nested, in_branches]


@pytest.mark.parametrize("pattern", COUNTERS)
def test_counters_that_stay_in_range_need_no_copy_to_undo_a_run(pattern):
    session, visits = counting_visits(pattern, ENTRIES)
    assert not session._engine.executable.phases[xljax.ExecutionContext.Normal].may_fault
    with session:
        session.run()
    assert [session.get_tensor_data(t) for t in visits] == [1] * ENTRIES


@pytest.mark.parametrize("pattern", COUNTERS)
def test_counters_that_leave_the_range_fail_the_run_which_is_undone(pattern):
    session, visits = counting_visits(pattern, ENTRIES + 2)
    with session, pytest.raises(RunError, match="got the offset [67]"):
        session.run()
    assert [session.get_tensor_data(t) for t in visits] == [0] * ENTRIES


@pytest.mark.parametrize(
    "offset",
    [
        written_through_a_view,
        beside_a_write,
        loaded,
        wrapped,
        from_either_branch,
        late_in_a_long_loop,
    ],
)
def test_an_offset_that_is_not_certain_is_checked_in_the_run(offset):
    session, _ = counting_visits(lambda visit, n: visit(offset(n)), ENTRIES)
    with session, pytest.raises(RunError, match="got the offset 6"):
        session.run()


def test_a_counter_that_outlives_a_run_is_checked_in_each(ir):
    buffer = xljax.remote_buffer((), xljax.int32, 2)
    with xljax.execution_context(xljax.ExecutionContext.WeightsFromHostFragment):
        i = ops.init((), xljax.int32)
    with xljax.in_sequence():
        loaded = store(ops.remote_load(buffer, i))
        i += 1
    with xljax.Session(ir) as session:
        np.testing.assert_array_equal([session.run()[loaded] for _ in range(2)], 0)
        with pytest.raises(RunError, match="got the offset 2"):
            session.run()
