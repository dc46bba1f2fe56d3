"""Reading and writing variables, wherever they live."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import on_purpose, store
from programs import accumulator, assert_same
from xljax import ops
from xljax.errors import ProgramError

ONES = np.ones(2, np.float32)


def test_reading_downloads_once_and_only_if_a_variable_is_stale():
    ir, w, x, _ = accumulator()
    with ir.main_graph:
        c, unused = xljax.constant(np.int8(3)), xljax.variable(np.uint8(4))
    with xljax.Session(ir) as session:
        with mock.patch.object(session, "weights_to_host", wraps=session.weights_to_host) as spy:
            early = session.get_tensor_data(w)
            session.run({x: ONES})
            assert_same(session.get_tensor_data(c), np.int8(3))
            assert (spy.call_count, early.tolist(), w.in_sync_with_ipu) == (0, [1, 2], False)
            assert_same(session.get_tensors_data(t for t in (w, unused))[unused], np.uint8(4))
            session.get_tensor_data(w)
            assert (spy.call_count, early.tolist(), w.in_sync_with_ipu) == (1, [2, 3], True)
        with pytest.raises(TypeError, match="Variable or a Constant"):
            session.get_tensor_data(x.tensor)
        with pytest.raises(ValueError, match="another Ir"):
            session.get_tensor_data(accumulator().w)


def test_a_change_to_the_view_reaches_the_device_only_on_upload():
    ir, w, x, y = accumulator()
    with xljax.Session(ir) as session:
        session.get_tensor_data(w)[:] = 7
        assert session.run({x: ONES})[y].tolist() == [2, 3]
        session.weights_from_host()
        assert session.run({x: ONES})[y].tolist() == [8, 8]


def test_a_write_leaves_all_other_variables_as_they_are_on_the_device():
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((2,), xljax.float32, 2)
        variables = [xljax.variable(ONES), xljax.variable(ONES)]
        for v in variables:
            v += 1
        for offset in range(2):
            variables.append(xljax.remote_variable(ONES, buffer, offset))
            ops.remote_store(buffer, offset, ops.remote_load(buffer, offset) + 1)
            whole, shard = xljax.replica_sharded_variable(ONES)
            variables.append(whole)
            shard += 1
    with xljax.Session(ir, "ipu_model") as session:
        for v in variables:
            session.run()
            session.write_variable_data(v, 0 * ONES)
    values = session.get_tensors_data(variables).values()
    assert [value.tolist() for value in values] == [[n, n] for n in (5, 4, 3, 2, 1, 0)]


def test_writes_take_any_layout_and_bare_numbers_and_can_swap(ir):
    data = np.arange(6, dtype=np.float32).reshape(2, 3)
    a, b, scalar = xljax.variable(0 * data), xljax.variable(-data), xljax.variable(np.float16(0))
    y, z = store(a), store(scalar)
    with xljax.Session(ir) as session:
        for n, form in enumerate([np.asfortranarray, jnp.asarray, lambda a: a.astype(">f4")]):
            session.write_variables_data({a: form(data + n), scalar: n})
            results = session.run()
            assert_same(results[y], data + n)
            assert_same(results[z], np.float16(n))
        session.write_variables_data({a: session.get_tensor_data(b), b: session.get_tensor_data(a)})
    assert_same(session.get_tensor_data(a), -data)
    assert_same(session.get_tensor_data(b), data + 2)


def test_one_bad_entry_stops_a_whole_write():
    ir, w, _, _ = accumulator(replicas=2)
    with ir.main_graph:
        v, c = xljax.variable(ONES, name="v"), xljax.constant(ONES)
        every = xljax.variable(ONES, retrieval_mode="all_replicas")
        small, wide = xljax.variable(1.0, xljax.float8_143), xljax.variable(1, xljax.int64)
    cases = [
        (c, ONES, TypeError, "not a Variable"),
        (v, np.ones(3), TypeError, "`v`.*float32.*float64"),
        (v, np.ones(3, np.float32), ValueError, r"`v`.*\(2,\).*\(3,\)"),
        (every, ONES, NotImplementedError, "all_replicas"),
        (small, 1.0, TypeError, "float8"),
        (wide, 2**40, ValueError, "range"),
        (wide, 2**70, ValueError, "range"),
    ]
    with xljax.Session(ir, "ipu_model") as session:
        for target, data, error, message in cases:
            with pytest.raises(error, match=message):
                session.write_variables_data({w: 9 * ONES, target: data})
            assert session.get_tensor_data(w).tolist() == [1, 2]


def test_a_memmap_is_the_host_copy(tmp_path):
    ONES.tofile(file := tmp_path / "w")
    mapped = np.memmap(file, np.float32, "r+")
    ir, w, x, _ = accumulator(mapped)
    with xljax.Session(ir) as session:
        session.write_variable_data(w, 5 * ONES)
        assert np.fromfile(file, np.float32).tolist() == [5, 5]
        session.run({x: ONES})
        assert session.get_tensor_data(w) is mapped
    assert np.fromfile(file, np.float32).tolist() == [6, 6]


def test_a_read_only_memmap_runs_but_is_never_written(tmp_path):
    ONES.tofile(file := tmp_path / "w")
    ir, w, x, y = accumulator(np.memmap(file, np.float32, "r"))
    with xljax.Session(ir) as session:
        assert session.weights_to_host_on_exit is False
        assert session.run({x: ONES})[y].tolist() == [2, 2]
        for refused in (
            session.weights_to_host,
            lambda: session.get_tensor_data(w),
            lambda: session.write_variable_data(w, ONES),
        ):
            with pytest.raises(Exception, match="read-only memmap"):
                refused()
    assert np.fromfile(file, np.float32).tolist() == [1, 1]


@on_purpose
def test_remote_entries_are_private_to_a_replica_and_last_while_attached():
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((), xljax.int32)
        buffer.entries = 3
        v = xljax.remote_variable(50, buffer, 2)
        at = xljax.h2d_stream((1,), xljax.int32)
        offset = ops.host_load(at)
        old = ops.remote_load(buffer, offset)
        ops.remote_store(buffer, offset, old + 1)
        y = store(old)
    session = xljax.Session(ir, "ipu_model")
    with session:
        seen = [session.run({at: pair})[y].tolist() for pair in ([0, 1], [0, 0], [2, 1])]
        session.weights_to_host()
        session.weights_from_host()
        seen.append(session.run({at: [0, 2]})[y].tolist())
    with session:
        seen.append(session.run({at: [0, 2]})[y].tolist())
    assert seen == [[0, 0], [1, 0], [50, 1], [2, 51], [0, 51]]
    assert session.get_tensor_data(v) == 51


def test_a_float8_remote_variable_keeps_its_bytes(ir):
    data = np.arange(256, dtype=np.uint8).view(xljax.float8_152.as_numpy())
    buffer = xljax.remote_buffer((256,), xljax.float8_152, 2)
    xljax.remote_variable(data, buffer, 0)
    copy = xljax.remote_variable(data[::-1], buffer, 1)
    ops.remote_store(buffer, 1, ops.remote_load(buffer, 0))
    with xljax.Session(ir) as session:
        session.run()
    assert_same(session.get_tensor_data(copy), data)


@pytest.mark.parametrize(
    ("data", "offset", "load", "message"),
    [
        (ONES, 2, 0, "offset 2"),
        (ONES, 0, -1, "offset -1"),
        (np.ones(3, np.float32), 0, 0, "does not fit"),
        (np.ones(2, np.int32), 0, 0, "does not fit"),
    ],
)
def test_a_misfit_in_a_buffer_is_reported_at_compile(ir, data, offset, load, message):
    buffer = xljax.remote_buffer((2,), xljax.float32, 2)
    xljax.remote_variable(data, buffer, offset)
    ops.remote_load(buffer, load)
    with pytest.raises(ProgramError, match=message):
        xljax.Session(ir)
