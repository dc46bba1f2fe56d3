"""A loop that multiplies single rows, as decoding does, copies neither matrices nor caches."""

import math
import re

import numpy as np
import pytest

import xljax
from helpers import floats, run, store
from xljax import TensorByRef, ops

pytestmark = pytest.mark.real_compiler

HEADS, LENGTH, WIDTH, STEPS = 2, 128, 32, 3


def run_and_list_copies(ir, result, least):
    """Return a tensor's value, and the compiled copies of at least so many elements."""
    stream = store(result)
    with xljax.Session(ir, "ipu_model") as session:
        value = session.run()[stream]
    text = session._engine.executable.phases[xljax.ExecutionContext.Normal].function.as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* (?:copy|transpose)\(", text)
    return value, [shape for shape in shapes if math.prod(map(int, shape.split(","))) >= least]


def test_a_cache_is_updated_in_place_and_read_where_it_lies(ir):
    def step(x, position, cache: TensorByRef):
        cache = ops.dynamic_update_(cache, position, x, [2], [1], True)
        return ops.softmax(x @ cache.transpose((0, 1, 3, 2)), 3) @ cache, position + 1

    x, cache = floats(1, HEADS, 1, WIDTH), floats(1, HEADS, LENGTH, WIDTH, seed=1)
    inputs = xljax.variable(x), xljax.constant(5), xljax.variable(cache)
    y, _ = ops.repeat(ir.create_graph(step, *inputs), STEPS, *inputs)
    value, copies = run_and_list_copies(ir, y, cache.size)

    for position in range(5, 5 + STEPS):
        cache[:, :, position] = x[:, :, 0]
        weights = np.exp(x @ cache.mT)
        x = weights / weights.sum(3, keepdims=True) @ cache
    np.testing.assert_allclose(value, x, atol=1e-5)
    assert not copies


def test_a_cache_whose_old_contents_are_still_needed_is_seen_to_be_copied(ir):
    """This test and the next show that the others here would notice a copy."""

    @xljax.in_sequence()
    def step(x, position, cache: TensorByRef):
        old = ops.identity(cache)
        cache = ops.dynamic_update_(cache, position, x, [0], [1], True)
        return x @ cache.T @ old / cache.nelms, position + 1

    x, cache = floats(1, WIDTH), floats(LENGTH, WIDTH, seed=1)
    inputs = xljax.variable(x), xljax.constant(5), xljax.variable(cache)
    y, _ = ops.repeat(ir.create_graph(step, *inputs), STEPS, *inputs)
    _, copies = run_and_list_copies(ir, y, cache.size)
    assert f"{LENGTH},{WIDTH}" in copies


def test_a_transposed_matrix_that_is_stored_is_seen_to_be_copied(ir):
    table = floats(LENGTH, WIDTH)
    value, copies = run_and_list_copies(ir, xljax.variable(table).T, table.size)
    np.testing.assert_array_equal(value, table.T)
    assert f"{WIDTH},{LENGTH}" in copies


def test_a_small_window_of_a_large_tensor_is_differentiated():
    def build(t, index, update, dy):
        graph = xljax.gir().create_graph(ops.dynamic_update, t, index, update, [0], [2], True)
        info = xljax.transforms.autodiff(graph, grads_required=graph.inputs[::2])
        site = ops.call_with_info(graph, t, index, update)
        return ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))

    dy = floats(LENGTH, WIDTH)
    dt, dupdate = run(build, dy, np.int32(7), floats(2, WIDTH), dy)
    np.testing.assert_array_equal(dupdate, dy[7:9])
    dy[7:9] = 0
    np.testing.assert_array_equal(dt, dy)


@pytest.mark.parametrize("dtype", [xljax.float32, xljax.float16], ids=str)
def test_a_row_times_a_transposed_matrix_transposes_nothing(ir, dtype):
    x, table = (floats(rows, WIDTH, seed=rows).astype(dtype.as_numpy()) for rows in (1, LENGTH))
    value, copies = run_and_list_copies(ir, xljax.variable(x) @ xljax.variable(table).T, table.size)
    np.testing.assert_allclose(value, x.astype(float) @ table.T, rtol=1e-3, atol=1e-5)
    assert not copies


def test_packed_replicas_multiply_one_row_by_their_own_matrices_where_those_lie(ir):
    ir.replication_factor = 4
    x, matrices = floats(1, WIDTH), floats(4, WIDTH, LENGTH, seed=1)
    w = xljax.variable(matrices, replica_grouping=ir.replica_grouping(group_size=1))
    value, copies = run_and_list_copies(ir, xljax.variable(x) @ w, matrices.size)
    np.testing.assert_allclose(value, x @ matrices, atol=1e-5)
    assert not copies
