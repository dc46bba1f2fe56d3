"""Average and max pooling."""

import numpy as np
import pytest

from helpers import floats, run, run_gradients
from op_checks import (
    assert_adds_one_op,
    assert_builds_but_does_not_compile,
    assert_refused,
    gradient_of,
    zeros,
)
from xljax import ops
from xljax.errors import ProgramError

both = pytest.mark.parametrize("op", [ops.average_pool, ops.max_pool])


def test_each_pool_is_one_op(ir):
    assert_adds_one_op(ops.average_pool, [zeros(1, 1, 4, 4), (2, 2)], "AveragePool")
    assert_adds_one_op(ops.max_pool, [zeros(1, 1, 4, 4), (2, 2)], "MaxPool")


@both
def test_a_bad_kernel_or_pad_mode_is_refused(ir, op):
    t = zeros(1, 1, 4, 4)
    assert_refused(ProgramError, "kernel_size", op, t, (2,))
    assert_refused(ProgramError, "kernel_size", op, zeros(4, 4), ())
    assert_refused(ProgramError, "positive", op, t, (2, 0))
    assert_refused(KeyError, "same_upper", op, t, (2, 2), auto_pad="same")


def test_column_storage_order_is_refused(ir):
    t = zeros(1, 1, 4)
    assert_refused(ProgramError, "storage_order", ops.max_pool, t, (2,), storage_order="column")


@both
def test_short_strides_and_paddings_are_filled(ir, op):
    assert op(zeros(1, 1, 5, 5), (2, 2), stride=[2], padding=[1]).shape == (1, 1, 3, 4)


@both
@pytest.mark.parametrize("options", [{"out_pads": [1, 0]}, {"in_dilations": [2]}])
def test_out_pads_and_in_dilations_fail_only_at_compile(op, options):
    assert_builds_but_does_not_compile(*options, lambda t: op(t, [2], **options), floats(1, 1, 4))


def test_ceil_mode_keeps_even_a_last_window_that_holds_only_padding():
    def build(t):
        options = {"out_pads": [0, 0], "in_dilations": [1], "ceil_mode": True}
        return [op(t, [2], [3], **options) for op in (ops.average_pool, ops.max_pool)]

    means, maxima = run(build, np.float32([[[-1, -2, -3]]]))
    assert (means.tolist(), maxima.tolist()) == ([[[-1.5, 0]]], [[[-1, -np.inf]]])


def test_tied_maxima_each_get_the_whole_gradient_of_each_window():
    (dx,) = run_gradients(lambda t: ops.max_pool(t, [2]), np.float32([[[7, 7, 7, 1]]]))
    assert dx.tolist() == [[[1, 2, 2, 0]]]


def test_padding_does_not_win_among_booleans():
    y = run(lambda t: ops.max_pool(t, [2], padding=[1, 0]), np.array([[[False, False, True]]]))
    assert y.tolist() == [[[False, False, True]]]


def test_a_float16_mean_stays_finite_where_the_sum_overflows():
    y = run(lambda t: ops.average_pool(t, (2, 2)), np.full((1, 1, 2, 2), 60_000, np.float16))
    assert y.item() == 60_000


def test_only_max_pool_saves_its_input_and_result(ir):
    t = zeros(1, 1, 4)
    assert gradient_of(lambda t: ops.average_pool(t, [2]), t) == ([], {"AveragePoolGrad"})
    saved = [(1, 1, 3), (1, 1, 4)]
    assert gradient_of(lambda t: ops.max_pool(t, [2]), t) == (saved, {"MaxPoolGrad"})


def test_a_nan_is_the_maximum_of_its_window_in_a_large_image():
    images = floats(8, 16, 28, 28)
    images[3, 2, 5, 5] = images[1, 1, 0, 0] = np.nan
    expected = images.reshape(8, 16, 14, 2, 14, 2).max((3, 5))
    np.testing.assert_array_equal(run(lambda t: ops.max_pool(t, (2, 2), (2, 2)), images), expected)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 200), ("int8", -100), ("bool", True)])
def test_a_mean_of_narrow_integers_wraps_neither_its_sum_nor_its_count(dtype, value):
    y = run(lambda t: ops.average_pool(t, (16, 16)), np.full((1, 1, 16, 16), value, dtype))
    assert (y.dtype, y.item()) == (dtype, value)


def test_one_int_applies_to_all_spatial_axes(ir):
    assert ops.average_pool(zeros(1, 1, 9, 9), 2, dilation=3).shape == (1, 1, 6, 6)


def test_one_int_pads_both_ends():
    images = floats(1, 1, 4, 4)
    padded = np.pad(images[0, 0], 1, constant_values=-np.inf)
    y = run(lambda t: ops.max_pool(t, (2, 2), stride=2, padding=1), images)
    np.testing.assert_array_equal(y[0, 0], padded.reshape(3, 2, 3, 2).max((1, 3)))
