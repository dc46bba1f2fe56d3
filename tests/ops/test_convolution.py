"""Convolutions and their transposes."""

import typing

import numpy as np
import pytest

from helpers import floats, run_gradients
from op_checks import (
    assert_adds_one_op,
    assert_builds_but_does_not_compile,
    assert_refused,
    gradient_of,
    zeros,
)
from xljax import ops
from xljax.errors import ProgramError

both = pytest.mark.parametrize("op", [ops.conv, ops.conv_transpose])


def test_each_convolution_is_one_op(ir):
    operands = [zeros(1, 2, 4, 4), zeros(2, 2, 3, 3)]
    assert_adds_one_op(ops.conv, operands, "Conv")
    assert_adds_one_op(ops.conv_transpose, operands, "ConvTranspose")


@both
def test_an_unknown_pad_type_is_refused_with_the_known_ones(ir, op):
    t = zeros(1, 1, 1, 1)
    assert set(typing.get_args(ops.PadType)) == {"not_set", "same_upper", "same_lower", "valid"}
    assert_refused(ValueError, "same_upper", op, t, t, pad_type="same")


@both
@pytest.mark.parametrize(
    ("weight", "options", "fragment"),
    [
        ((4, 4, 1, 1), {"groups": 0}, "positive"),
        ((4, 1, 1, 1), {"groups": 3}, "divide"),
        ((3, 3, 1, 1), {}, "4 channels"),
        ((4, 4, 1), {}, "same rank"),
        ((4, 4, 1, 1), {"stride": (0, 1)}, "positive"),
    ],
)
def test_channels_groups_and_ranks_must_fit(ir, op, weight, options, fragment):
    assert_refused(ProgramError, fragment, op, zeros(1, 4, 3, 3), zeros(*weight), **options)


@pytest.mark.parametrize("name", ["stride", "dilation", "padding"])
def test_conv_takes_lists_that_are_empty_or_match_the_rank(ir, name):
    t, weight = zeros(1, 1, 4, 4), zeros(1, 1, 2, 2)
    assert ops.conv(t, weight, **{name: []}).shape == (1, 1, 3, 3)
    assert_refused(ProgramError, name, ops.conv, t, weight, **{name: [1, 1, 1]})


def test_conv_transpose_cuts_or_fills_its_lists(ir):
    y = ops.conv_transpose(zeros(1, 1, 4, 4), zeros(1, 1, 2, 2), [2], [1], output_padding=[0, 1, 9])
    assert y.shape == (1, 1, 2 * 3 + 2 - 1, 3 + 2 + 1)


def test_output_shape_needs_a_fitting_length_and_a_mode_that_pads(ir):
    t = zeros(1, 1, 2, 2)
    assert_refused(ProgramError, "output_shape", ops.conv_transpose, t, t, output_shape=[3])
    options = {"output_shape": [3, 3], "pad_type": "valid"}
    assert_refused(ProgramError, "valid", ops.conv_transpose, t, t, **options)


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"padding": (1, 1, 1, 1)}, (1, 1, -1, -1)), ({"output_shape": (2, 3, 4, 5)}, (2, 3, 4, 5))],
)
def test_an_impossible_transposed_shape_fails_only_at_compile(options, shape):
    def build(t):
        y = ops.conv_transpose(t, t, **options)
        assert y.shape == shape
        return t

    assert_builds_but_does_not_compile("conv_transpose", build, floats(1, 1, 1, 1))


@both
def test_hints_are_stored(ir, op):
    t = zeros(1, 1, 1, 1)
    assert op(t, t).producer.operator.available_memory_proportions == ()
    hints = {
        "available_memory_proportions": (0.4,),
        "partials_types": ("half",),
        "enable_conv_dithering": (1,),
    }
    operator = op(t, t, **{name: list(value) for name, value in hints.items()}).producer.operator
    assert {name: getattr(operator, name) for name in hints} == hints


def test_each_gradient_saves_only_the_other_operand(ir):
    t, weight = zeros(1, 2, 4, 4), zeros(2, 2, 3, 3)
    assert gradient_of(ops.conv, t, weight, required=[0]) == ([weight.shape], {"ConvDataGrad"})
    assert gradient_of(ops.conv, t, weight, required=[1]) == ([t.shape], {"ConvWeightsGrad"})
    assert gradient_of(ops.conv_transpose, t, weight, required=[0])[0] == [weight.shape]


def test_an_integer_convolution_is_differentiated():
    dt, dweight = run_gradients(
        lambda t, weight: ops.conv(t, weight), np.int32([[[1, 2, 3]]]), np.int32([[[4, 5]]])
    )
    assert (dt.tolist(), dweight.tolist()) == ([[[4, 9, 5]]], [[[3, 5]]])


def test_one_int_applies_to_all_spatial_axes(ir):
    t, weight = zeros(1, 1, 8, 8), zeros(1, 1, 3, 3)
    assert ops.conv(t, weight, stride=2, padding=1).shape == (1, 1, 4, 4)
    assert ops.conv_transpose(t, weight, 2, 1, output_padding=1).shape == (1, 1, 16, 16)


def test_groups_must_be_an_integer(ir):
    assert_refused(TypeError, "`groups`", ops.conv, zeros(1, 2, 4), zeros(2, 1, 1), groups=2.0)
