"""What a run takes from the host and gives back."""

import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import floats, need_torch, store, torch
from programs import accumulator, assert_same, echo
from xljax import ops
from xljax.errors import ProgramError, RunError


@pytest.mark.parametrize(
    ("transfers", "replicas", "leading"), [(1, 1, ()), (3, 1, (3,)), (1, 2, (2,)), (2, 3, (2, 3))]
)
@pytest.mark.parametrize("shape", [(), (4, 5), (0, 2)])
def test_host_arrays_have_transfers_then_replicas(transfers, replicas, leading, shape):
    session, x, y = echo(shape, xljax.float32, transfers, replicas)
    data = floats(*leading, *shape)
    with session:
        result = session.run({x: data})[y]
    assert_same(result, data)
    assert type(result) is np.ndarray
    assert result.flags.writeable


def test_loads_in_calls_loops_and_taken_branches_share_a_cursor_that_each_run_resets():
    ir = xljax.Ir(replication=2)
    ir.num_host_transfers = 6
    with ir.main_graph, xljax.in_sequence():
        x, y = xljax.h2d_stream((), xljax.int32), xljax.d2h_stream((), xljax.int32)
        flag = xljax.variable([True, False], replica_grouping=ir.replica_grouping(group_size=1))

        def scaled(factor):
            return ir.create_graph(lambda: ops.host_store(y, ops.host_load(x) * factor))

        ops.call(scaled(1))
        ops.repeat(scaled(10), 2)
        ops.conditional(flag, scaled(100), ir.create_graph(lambda: None))
        ops.host_store(y, -ops.host_load(x))
    data = np.arange(1, 7).repeat(2).reshape(6, 2)
    with xljax.Session(ir, "ipu_model") as session:
        assert session.run({x: data})[y].T.tolist() == [
            [1, 20, 30, 400, -5, 0],
            [1, 20, 30, -4, 0, 0],
        ]
        mine = np.full((7, 2), 9, np.int32)
        assert session.run_with_outputs({x: data}, {y: mine}) is None
    assert mine.T.tolist() == [[1, 20, 30, 400, -5, 9, 9], [1, 20, 30, -4, 9, 9, 9]]


def test_a_store_captures_the_value_of_its_moment(ir):
    ir.num_host_transfers = 2
    with xljax.in_sequence():
        v = xljax.variable(1)
        y = store(v)
        v += 1
        ops.host_store(y, v)
    with xljax.Session(ir) as session:
        assert session.run()[y].tolist() == [1, 2]


def test_spare_rows_are_ignored_and_a_later_change_of_transfers_too():
    session, x, y = echo((), xljax.int32, transfers=3, copies=2)
    session.ir.num_host_transfers = 9
    with session:
        assert session.run({x: [1, 2, 3, 4]})[y].tolist() == [1, 2, 0]
        assert session.run({x: [5, 6, 7]})[y].tolist() == [5, 6, 0]


def test_only_streams_that_reachable_ops_use_are_expected(ir):
    used, unused, unreachable = (xljax.h2d_stream((), xljax.int32, name) for name in "abc")
    xljax.d2h_stream((), xljax.int32)
    ops.host_load(used)
    ir.create_graph(lambda: ops.host_load(unreachable))
    with xljax.Session(ir) as session:
        assert session.expected_inputs() == {used}
        assert session.create_host_outputs() == session.run({used: 1}) == {}
        with pytest.raises(ValueError, match=r"(?s)Unexpected/Missing.*`b`.*Missing: .*`a`"):
            session.run({unused: 1})


CLEAN = np.arange(6, dtype=np.float32).reshape(2, 3)
FORMS = {
    "list": lambda a: a.tolist(),
    "rows": lambda a: tuple(a),
    "wide": lambda a: a.astype(f"{a.dtype.kind}8"),
    "fortran": np.asfortranarray,
    "strided": lambda a: a.repeat(2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read_only": lambda a: np.broadcast_to(a, a.shape),
    "big_endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "big_endian_wide": lambda a: a.astype(f">{a.dtype.kind}8"),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "memmap": lambda a: a.astype(f"{a.dtype.kind}8").view(np.memmap),
    "jax": jnp.asarray,
}


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_inputs_in_any_form_give_the_result_of_clean_ones(dtype):
    session, x, y = echo((3,), dtype, transfers=2)
    clean = CLEAN.astype(dtype)
    with session:
        for name, form in FORMS.items():
            np.testing.assert_array_equal(session.run({x: form(clean)})[y], clean, name)


def test_torch_tensors_are_inputs_even_if_they_are_views_or_need_gradients():
    need_torch()
    session, x, y = echo((2, 3), xljax.float32)
    t = torch.tensor(CLEAN)
    with session:
        for form in (t, t.double(), t.T.contiguous().T, t.clone().requires_grad_()):
            assert_same(session.run({x: form})[y], CLEAN)


def test_scalars_feed_streams_of_one_element():
    session, x, y = echo((1, 1), xljax.float32)
    with session:
        for form in (2.5, np.float32(2.5), np.float64(2.5), [2.5], jnp.float32(2.5)):
            assert session.run({x: form})[y].tolist() == [[2.5]]
    session, x, y = echo((1,), xljax.int32, transfers=2)
    with session:
        assert session.run({x: [4, 5]})[y].tolist() == [[4], [5]]


@pytest.mark.parametrize(
    "data",
    [
        np.array([True, False]),
        np.array([-128, 127], np.int8),
        np.array([0, 65535], np.uint16),
        np.array([0, 2**32 - 1], np.uint32),
        np.array([-(2**31), 2**31 - 1], np.int64),
        np.array([0, 2**32 - 1], np.uint64),
        np.array([np.inf, 6e-8], np.float16),
        np.array([1 + 2**-40, 1e300], np.float64),
        np.array([1j, 2], np.complex64),
    ],
    ids=lambda data: data.dtype.name,
)
def test_each_dtype_crosses_streams_variables_and_buffers_unchanged(ir, data):
    x = xljax.h2d_stream((2,), data.dtype)
    buffer = xljax.remote_buffer((2,), data.dtype, 2)
    local = xljax.variable(data, downcast=False)
    remote = xljax.remote_variable(data[::-1], buffer, 1, downcast=False)
    with xljax.in_sequence():
        before = store(ops.remote_load(buffer, 1))
        ops.remote_store(buffer, 1, ops.host_load(x))
        y = store(local)
    with xljax.Session(ir) as session:
        results = session.run({x: data})
    assert_same(results[before], data[::-1])
    for value in (results[y], session.get_tensor_data(local), session.get_tensor_data(remote)):
        assert_same(value, data)


@pytest.mark.parametrize("dtype", [xljax.float8_143, xljax.float8_152], ids=str)
@pytest.mark.real_compiler
def test_float8_streams_carry_bytes_without_conversion(dtype):
    session, x, y = echo((128,), dtype, transfers=2)
    raw = np.arange(256, dtype=np.uint8).reshape(2, 128)
    with session:
        for form in (raw, raw.view(dtype.as_numpy()), jnp.asarray(raw.view(dtype.as_jax()))):
            assert_same(session.run({x: form})[y], raw.view(dtype.as_numpy()))
        mine = np.zeros_like(raw)
        session.run_with_outputs({x: raw}, {y: mine})
        assert_same(mine, raw)
        with pytest.raises(RunError, match="float32"):
            session.run({x: raw.astype(np.float32)})


@pytest.mark.parametrize("dtype", [xljax.int32, xljax.int64], ids=str)
def test_64_bit_integers_are_narrowed_only_if_they_fit(dtype):
    session, x, y = echo((), dtype)
    with session:
        assert session.run({x: np.int64(-7)}, downcast_inputs=False)[y] == -7
        with pytest.raises(ValueError, match=r"`x`.*2147483648 does not fit"):
            session.run({x: 2**31})


def test_a_rejected_run_names_the_stream_and_leaves_the_weights():
    ir, w, x, y = accumulator()
    good, out = np.ones(2, np.float32), np.zeros(2, np.float32)
    cases = [
        (None, {y: out}, ValueError, "Unexpected/Missing inputs"),
        ({}, {}, ValueError, "Unexpected/Missing inputs"),
        ({x: good, "x": good}, {y: out}, ValueError, "Unexpected: 'x'"),
        ([good], {y: out}, TypeError, "dict"),
        ({x: good}, None, ValueError, "Unexpected/Missing outputs"),
        ({x: np.ones(3, np.float32)}, {y: out}, ValueError, "Shape mismatch.*`x`"),
        ({x: 1.0}, {y: out}, ValueError, "Shape mismatch.*`x`"),
        ({x: [1, 2, 3]}, {y: out}, ValueError, "Shape mismatch"),
        ({x: [[1.0], [1.0, 2.0]]}, {y: out}, ValueError, "`x`"),
        ({x: "ab"}, {y: out}, TypeError, "`x`"),
        ({x: None}, {y: out}, TypeError, "`x`"),
        ({x: [1, 2]}, {y: out}, RunError, "`x`.*int32.*float32"),
        ({x: good.astype(np.float16)}, {y: out}, RunError, "`x`.*float16.*float32"),
        ({x: good.astype(jnp.int4)}, {y: out}, RunError, "`x`.*int4.*float32"),
        ({x: np.float64([1, 1e39])}, {y: out}, ValueError, "`x`.*1e.39 does not fit"),
        ({x: good}, {y: [0.0, 0.0]}, ProgramError, "`y`.*NumPy"),
        ({x: good}, {y: np.zeros(4, np.float32)[::2]}, ProgramError, "`y`.*C-contiguous"),
        ({x: good}, {y: np.broadcast_to(out, (2,))}, ProgramError, "`y`.*writable"),
        ({x: good}, {y: np.zeros(2)}, RunError, "`y`.*float64"),
        ({x: good}, {y: np.zeros(3, np.float32)}, ValueError, "Shape mismatch.*`y`"),
    ]
    with xljax.Session(ir) as session:
        for inputs, outputs, error, message in cases:
            with pytest.raises(error, match=message):
                session.run_with_outputs(inputs, outputs)
        with pytest.raises(RunError, match="float64"):
            session.run({x: [1.0, 1.0]}, downcast_inputs=False)
        assert w.in_sync_with_ipu
        assert session.run({x: good})[y].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("shape", "problem"),
    [((2, 2, 4), "num_host_transfers"), ((), "num_host_transfers"), ((3, 1, 4), "2 replicas")],
)
def test_leading_axes_are_checked(shape, problem):
    session, x, _ = echo((4,), xljax.float32, transfers=3, replicas=2)
    with session, pytest.raises(ValueError, match=f"`x`.*{problem}"):
        session.run({x: floats(*shape)})
