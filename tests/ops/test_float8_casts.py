"""The scaled casts, and float8 in other ops."""

import numpy as np
import pytest

import xljax
from helpers import compile_program, gradients, run, store
from op_checks import FLOAT8, assert_refused
from xljax import fp8_utils, ops
from xljax.errors import DeviceError, ProgramError

pytestmark = pytest.mark.real_compiler


def packed(values):
    return fp8_utils.host_pow2scale_cast_to_fp8(np.float32(values), FLOAT8)


def unpacked(array):
    return fp8_utils.host_pow2scale_cast_from_fp8(array, xljax.float32).tolist()


def test_each_cast_is_one_op(ir):
    scale = xljax.constant(0)
    narrow = ops.pow2scale_cast_to_fp8(xljax.variable([1.0]), scale, FLOAT8)
    ops.pow2scale_cast_from_fp8(narrow, scale, xljax.float16)
    assert [op.opType() for op in ir.main_graph.ops] == ["Pow2ScaleThenCast", "CastThenPow2Scale"]
    assert len(ir.main_graph.tensors) == 4


@pytest.mark.parametrize(
    ("op", "data", "scale", "to", "error"),
    [
        (ops.pow2scale_cast_to_fp8, [1.0], [0.5], FLOAT8, ValueError),
        (ops.pow2scale_cast_to_fp8, [1.0], 0.5, FLOAT8, TypeError),
        (ops.pow2scale_cast_to_fp8, [1.0], 0, xljax.float16, TypeError),
        (ops.pow2scale_cast_from_fp8, packed([1]), [0], xljax.float16, ValueError),
        (ops.pow2scale_cast_from_fp8, packed([1]), 0, xljax.int32, TypeError),
        (ops.pow2scale_cast_from_fp8, [1.0], 0, xljax.float16, ProgramError),
    ],
)
def test_wrong_types_are_refused(ir, op, data, scale, to, error):
    t = xljax.constant(data, getattr(data, "dtype", None))
    assert_refused(error, "must be", op, t, xljax.constant(scale), to)


def round_trip(t, scale):
    narrow = ops.pow2scale_cast_to_fp8(t, scale, FLOAT8)
    return ops.pow2scale_cast_from_fp8(narrow, -scale, xljax.float32)


def test_a_scale_out_of_range_fails_only_that_run():
    session, feed, output = compile_program(round_trip, np.float32([0.27, 70]), np.int32(2))
    scale = list(feed)[1]
    with session:
        for wrong in (32, -33):
            with pytest.raises(DeviceError, match=rf"test_float8_casts.py.*-32, 32.* {wrong}\."):
                session.run(feed | {scale: np.int32(wrong)})
        np.testing.assert_array_equal(session.run(feed)[output], [0.28125, np.nan])


def test_the_range_check_can_be_turned_off():
    ir = xljax.Ir()
    ir.options.check_log2_scale = False
    with ir.main_graph:
        output = store(round_trip(xljax.variable(2.0**-40), xljax.variable(40)))
    with xljax.Session(ir, "ipu_model") as session:
        assert session.run()[output] == 2.0**-40


def test_the_casts_cannot_be_differentiated(ir):
    with pytest.raises(ProgramError, match="cannot be differentiated"):
        gradients(round_trip, [xljax.variable([1.0]), xljax.constant(0)], required=[0])


def test_ops_that_move_data_keep_float8():
    def build(t):
        return [
            t[::-1].reshape((2, 2)).T.flatten(),
            ops.concat(ops.split(t, 2)[::-1]),
            ops.pad(ops.subsample(t, 2), 1, value=0.5),
            ops.broadcast_to(ops.stack([t[0]]), (2,)),
        ]

    results = [unpacked(array) for array in run(build, packed([1, 2, 3, 4]))]
    assert results == [[4, 2, 3, 1], [3, 4, 1, 2], [0.5, 1, 3, 0.5], [1, 1]]


def test_arithmetic_on_float8_is_rounded_once():
    def build(t):
        return ops.sum(t), ops.mean(t), ops.l2(t), (t * t + t)[0], ops.softmax(t, 0)[0]

    assert [unpacked(a) for a in run(build, packed([2] * 64))] == [128, 2, 16, 6, 1 / 64]


def test_float8_gradients_add_up_in_float32():
    def function(broadcast, gathered, reused):
        return [
            ops.broadcast_to(broadcast, (64,)),
            ops.gather(gathered, xljax.constant([0] * 64)),
            *(ops.identity(reused) for _ in range(32)),
        ]

    def build(*ts):
        return gradients(function, ts, [packed([1] * n) for n in (64, 64, *[1] * 32)])[1]

    assert [unpacked(dx) for dx in run(build, *[packed([1])] * 3)] == [[64], [64], [32]]
