"""Interpolation and the alignment of regions."""

import numpy as np
import pytest

from helpers import floats, run, run_gradients
from op_checks import (
    assert_adds_one_op,
    assert_builds_but_does_not_compile,
    assert_refused,
    gradient_of,
    integers,
    zeros,
)
from xljax import ops
from xljax.errors import ProgramError


def roi_align(t, rois, batch_index, output_size=(2, 2), sampling_ratio=1):
    return ops.roi_align(t, rois, batch_index, output_size, 1.0, sampling_ratio)


def test_each_is_one_op(ir):
    t = zeros(1, 1, 4, 4)
    assert_adds_one_op(ops.interpolate, [t], "Resize")
    assert_adds_one_op(roi_align, [t, zeros(3, 4), integers(3)], "RoiAlign")


@pytest.mark.parametrize("scales", [(2, 2), (1, 1, 0, 1), (1, 1, 1, np.nan)])
def test_every_axis_needs_a_positive_scale(ir, scales):
    assert_refused(ProgramError, "scale_factor", ops.interpolate, zeros(1, 1, 4, 4), scales)


@pytest.mark.parametrize(
    ("name", "valid"),
    [("mode", "cubic"), ("nearest_mode", "ceil"), ("coordinate_transformation_mode", "asymmetric")],
)
def test_an_unknown_mode_is_refused_with_the_known_ones(ir, name, valid):
    assert_refused(ValueError, valid, ops.interpolate, zeros(1, 1, 4, 4), **{name: "other"})


def test_the_output_size_is_computed_in_float32(ir):
    assert int(100 * 0.29) == 28
    assert ops.interpolate(zeros(100), [0.29]).shape == (29,)


def test_cropping_fails_only_at_compile():
    def build(t):
        return ops.interpolate(t, [2], coordinate_transformation_mode="tf_crop_and_resize")

    assert_builds_but_does_not_compile("tf_crop_and_resize", build, floats(2))


def test_aligned_corners_use_the_length_before_it_is_rounded():
    def build(t):
        return ops.interpolate(t, [1.5], "linear", coordinate_transformation_mode="align_corners")

    np.testing.assert_allclose(run(build, np.arange(3.0)), np.arange(4) * 2 / 3.5, 1e-14)


def test_the_gradient_of_nearest_follows_the_rounding_mode():
    (dx,) = run_gradients(lambda t: ops.interpolate(t, [2], nearest_mode="ceil"), floats(3))
    assert dx.tolist() == [1, 2, 3]


def test_roi_align_checks_ranks_and_the_output_size(ir):
    t, rois, index = zeros(1, 1, 4, 4), zeros(3, 4), integers(3)
    for operands in [(rois, rois, index), (t, index, index), (t, rois, rois)]:
        assert_refused(ProgramError, "ranks 4, 2 and 1", roi_align, *operands)
    assert_refused(ProgramError, "output_size", roi_align, t, rois, index, (2,))


@pytest.mark.parametrize(
    ("rois", "ratio", "fragment"),
    [((1, 5), 1, "row of 4"), ((2, 4), 1, "row of 4"), ((1, 4), 0, "sampling_ratio")],
)
def test_bad_regions_or_no_samples_fail_only_at_compile(rois, ratio, fragment):
    arrays = floats(1, 1, 4, 4), floats(*rois), np.int32([0])
    assert_builds_but_does_not_compile(
        fragment, lambda *ts: roi_align(*ts, sampling_ratio=ratio), *arrays
    )


def test_a_batch_index_out_of_range_gives_zeros():
    t, rois = np.ones((1, 1, 2, 2), np.float32), np.float32([[0, 0, 1, 1]] * 3)
    y = run(lambda *ts: roi_align(*ts, (1, 1)), t, rois, np.int32([-1, 0, 1]))
    assert y.ravel().tolist() == [0, 1, 0]


def test_the_gradients_do_not_save_the_image(ir):
    t = zeros(1, 1, 4, 4)
    assert gradient_of(ops.interpolate, t) == ([], {"ResizeGrad"})
    saved = gradient_of(roi_align, t, zeros(3, 4), integers(3), required=[0])
    assert saved == ([(3,), (3, 4)], {"RoiAlignGrad"})
