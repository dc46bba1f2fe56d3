"""One transfer costs one entry: the compiled program never holds a second copy of a buffer."""

import re
import tracemalloc

import numpy as np
import pytest

import xljax
from helpers import store
from xljax import ops

pytestmark = pytest.mark.real_compiler

ENTRIES, WIDTH = 8192, 64


def load_only(buffer, i, j, x):
    return ops.remote_load(buffer, i)


def store_only(buffer, i, j, x):
    ops.remote_store(buffer, i, x)
    return x


def load_then_store(buffer, i, j, x):
    old = ops.remote_load(buffer, i)
    ops.remote_store(buffer, j, x)
    return old


def store_then_load(buffer, i, j, x):
    ops.remote_store(buffer, i, x)
    return ops.remote_load(buffer, j)


def swap(buffer, i, j, x):
    first, second = ops.remote_load(buffer, i), ops.remote_load(buffer, j)
    ops.remote_store(buffer, i, second)
    ops.remote_store(buffer, j, first)
    ops.remote_store(buffer, 0, x)
    return ops.remote_load_(buffer, i, first)


def merged(buffer, i, j, x):
    with xljax.transforms.merge_exchange():
        old = ops.remote_load(buffer, i)
        ops.remote_store(buffer, j, x)
    return old


def graph_of(body, buffer, i, j, x):
    """Return `body` as a graph from `x` to its result, and the call's arguments."""
    offsets = [t for t in (i, j) if isinstance(t, xljax.Tensor)]

    def function(x, *given):
        with xljax.in_sequence():
            return body(buffer, *(given or (i, j)), x)

    return xljax.gir().create_graph(function, x, *offsets), [x, *offsets]


def in_calls(buffer, i, j, x):
    graph, arguments = graph_of(swap, buffer, i, j, x)
    (y,) = ops.call(graph, *arguments)
    return ops.call(graph, y, *arguments[1:])[0]


def in_loop(buffer, i, j, x):
    graph, arguments = graph_of(load_then_store, buffer, i, j, x)
    return ops.repeat(graph, 3, *arguments)[0]


def in_branches(buffer, i, j, x, other=load_only):
    then, arguments = graph_of(swap, buffer, i, j, x)
    otherwise, _ = graph_of(other, buffer, i, j, x)
    flag = ops.cast(ops.remote_load(xljax.remote_buffer((), xljax.int32), 0), xljax.bool)
    return ops.conditional(flag, then, otherwise, arguments, arguments)[0]


def in_storing_branches(buffer, i, j, x):
    return in_branches(buffer, i, j, x, store_then_load)


def in_branches_in_loop(buffer, i, j, x):
    graph, arguments = graph_of(in_branches, buffer, i, j, x)
    return ops.repeat(graph, 3, *arguments)[0]


PATTERNS = [
    load_only,
    store_only,
    load_then_store,
    store_then_load,
    swap,
    merged,
    in_calls,
    in_loop,
    in_branches,
    in_storing_branches,
    in_branches_in_loop,
]


def build(pattern, dynamic, dtype, replicas=1):
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((WIDTH,), dtype, ENTRIES)
        i, j = (xljax.variable(n) if dynamic else n for n in (3, 5))
        x = xljax.variable(np.ones(WIDTH, np.float32), dtype)
        store(pattern(buffer, i, j, x))
    return ir, buffer


def assert_in_place(ir, dtype, stores=True):
    compiled = xljax.device.compile(ir).phases[xljax.ExecutionContext.Normal].function
    memory, size = compiled.memory_analysis(), ENTRIES * WIDTH * dtype.as_numpy().itemsize
    assert memory.temp_size_in_bytes < size / 8
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < size / 8
    assert (memory.alias_size_in_bytes >= size) == stores
    # A copy or a conversion can also go straight into the donated memory.
    assert not re.search(rf"{ENTRIES},{WIDTH}\]\S* (copy|convert)\(", compiled.as_text())


@pytest.mark.parametrize("dynamic", [False, True], ids=["constant", "run_time"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_buffer_is_updated_in_place(pattern, dynamic):
    ir, _ = build(pattern, dynamic, xljax.float32)
    assert_in_place(ir, xljax.float32, stores=pattern is not load_only)


@pytest.mark.parametrize("dtype", [xljax.float8_143, xljax.float16], ids=str)
@pytest.mark.parametrize("pattern", [swap, in_loop])
@pytest.mark.usefixtures("each_layout")
def test_narrow_types_are_updated_in_place_on_several_replicas(pattern, dtype):
    assert_in_place(build(pattern, True, dtype, replicas=2)[0], dtype)


@pytest.mark.parametrize("pattern", [swap, merged, in_loop])
def test_packed_replicas_with_offsets_of_their_own_update_a_buffer_in_place(ir, pattern):
    ir.replication_factor = 4
    buffer = xljax.remote_buffer((WIDTH,), xljax.float32, ENTRIES)
    with xljax.in_sequence():
        i, j = (ops.host_load(xljax.h2d_stream((), xljax.int32)) for _ in range(2))
        store(pattern(buffer, i, j, xljax.variable(np.ones(WIDTH, np.float32))))
    assert_in_place(ir, xljax.float32)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.usefixtures("each_layout")
def test_a_buffer_stays_at_one_address_through_runs_and_downloads(replicas):
    ir, buffer = build(swap, True, xljax.float32, replicas)
    with ir.main_graph:
        xljax.remote_variable(np.ones(WIDTH, np.float32), buffer, 7)
    addresses = set()
    with xljax.Session(ir, "ipu_model") as session:
        for _ in range(4):
            session.run()
            session.weights_to_host()
            shards = session._engine._state.arrays[buffer].addressable_shards
            addresses.add(tuple(shard.data.unsafe_buffer_pointer() for shard in shards))
    assert len(addresses) == 1


def test_an_upload_copies_shards_straight_into_their_buffer(ir):
    ir.replication_factor = 4
    rows = np.arange(8 * 2**16, dtype=np.float32).reshape(8, -1)
    buffer = xljax.replica_sharded_buffer(rows.shape[1:], xljax.float32, entries=len(rows))
    for offset, row in enumerate(rows):
        xljax.remote_replica_sharded_variable(row, buffer, offset)
    stream = store(ops.remote_load(buffer, 5))
    session = xljax.Session(ir, "ipu_model")
    tracemalloc.start()
    with session:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        np.testing.assert_array_equal(session.run()[stream].ravel(), rows[5])
    assert rows.nbytes <= peak < 1.5 * rows.nbytes


@pytest.mark.usefixtures("each_layout")
@pytest.mark.parametrize("entries", [4, ENTRIES], ids=["copied", "logged"])
def test_a_failed_run_puts_back_the_variables_that_it_overwrote(entries):
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        buffer, offsets = (
            xljax.remote_buffer((WIDTH,), xljax.float32, entries),
            xljax.h2d_stream((), xljax.int32),
        )
        each = ir.replica_grouping(group_size=1)
        variables = [
            xljax.remote_variable(np.full((2, WIDTH), i, "f"), buffer, i, replica_grouping=each)
            for i in range(3)
        ]
        spare = store(ops.remote_load(buffer, 3))

        def increment():
            offset = ops.host_load(offsets)
            ops.remote_store(buffer, offset, ops.remote_load(buffer, offset) + 10)

        ir.num_host_transfers = 4
        ops.repeat(ir.create_graph(increment), 4)
    if entries == ENTRIES:
        assert_in_place(ir, xljax.float32)
    with xljax.Session(ir, "ipu_model") as session:
        with pytest.raises(xljax.errors.RunError, match="offset -1"):
            session.run({offsets: [[0, 1], [0, 3], [2, 1], [-1, 2]]})
        assert session.run({offsets: [[0, 1]] * 4})[spare][0, :, 0].tolist() == [0, 10]
    assert [session.get_tensor_data(v)[:, 0].tolist() for v in variables] == [
        [40, 0],
        [1, 41],
        [2, 2],
    ]
