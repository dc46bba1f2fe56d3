"""Group, layer and batch normalisation."""

import numpy as np
import pytest

import xljax
from helpers import floats, gradients, run
from op_checks import assert_adds_one_op, assert_builds_but_does_not_compile, assert_refused, zeros
from xljax import ops
from xljax.errors import ProgramError


def test_each_normalisation_is_one_op(ir):
    t, p = zeros(2, 4, 3), zeros(4)
    assert_adds_one_op(ops.group_norm, [t, p, p, 2], "GroupNormalization", "GroupNormOp", 3)
    assert_adds_one_op(ops.layer_norm, [t, p, p], "GroupNormalization", "GroupNormOp", 3)
    operands = [t, p, p, p, p]
    assert_adds_one_op(ops.batch_norm_inference, operands, "BatchNormalization", "BatchNormOp")


def test_the_further_outputs_are_each_groups_mean_and_inverse_deviation():
    x = floats(2, 6, 5)
    _, mean, inv_std = run(lambda t, p: ops.group_norm(t, p, p, 3).producer.results, x, floats(6))
    groups = x.reshape(6, 10).astype(np.float64)
    np.testing.assert_allclose(mean, groups.mean(1), atol=1e-6)
    np.testing.assert_allclose(inv_std, (groups.var(1) + 1e-5) ** -0.5, 1e-5)


def test_group_norm_has_one_gradient_op_and_saves_its_statistics(ir):
    graph = ir.create_graph(lambda *ts: ops.group_norm(*ts, 2), zeros(3, 4), zeros(4), zeros(4))
    info = xljax.transforms.autodiff(graph)
    (op,) = (op for op in info.graph.ops if op.opType() != "Sum")
    assert op.opType() == "GroupNormalizationGrad"
    assert [t.shape for t in op.results] == [(3, 4), (4,), (4,)]
    assert [t.shape for t in graph.outputs[1:]] == [(6,), (6,)]


def test_group_norm_refuses_a_scalar_and_no_groups(ir):
    p = zeros(4)
    assert_refused(ProgramError, "scalar", ops.layer_norm, zeros(), p, p)
    assert_refused(ProgramError, "num_groups", ops.group_norm, zeros(2, 4), p, p, 0)


@pytest.mark.parametrize(
    ("shape", "channels", "groups", "fragment"),
    [((2, 4), 4, 3, "equal groups"), ((2, 3, 4), 4, 1, "axis 1"), ((4,), 4, 1, "rank")],
)
def test_channels_that_do_not_fit_fail_only_at_compile(shape, channels, groups, fragment):
    assert_builds_but_does_not_compile(
        fragment, lambda t, p: ops.group_norm(t, p, p, groups), floats(*shape), floats(channels)
    )


@pytest.mark.parametrize(("index", "name"), [*enumerate(["scale", "bias", "mean", "var"])])
def test_batch_norm_needs_rank_three_and_a_parameter_for_each_channel(ir, index, name):
    parameters = [zeros(3)] * 4
    assert_refused(ProgramError, "rank", ops.batch_norm_inference, zeros(2, 3), *parameters)
    parameters[index] = zeros(1, 3)
    assert_refused(ProgramError, f"`{name}`", ops.batch_norm_inference, zeros(2, 3, 4), *parameters)


def test_float16_stays_finite_for_huge_and_for_constant_rows():
    def build(*operands):
        outputs, dxs = gradients(lambda *ts: ops.layer_norm(*ts, eps=1e-12), operands)
        return *outputs, *dxs

    x = np.float16([[60_000, -60_000], [3, 3]])
    y, dx, dweight, dbias = run(build, x, np.float16([1, 1]), np.float16([0, 0]))
    np.testing.assert_allclose(y, [[1, -1], [0, 0]], atol=1e-3)
    np.testing.assert_allclose(dx, 0, atol=1e-3)
    np.testing.assert_allclose([dweight, dbias], [[1, -1], [2, 2]], atol=1e-3)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e13)])
def test_a_large_mean_does_not_swamp_the_variance(dtype, offset):
    x = dtype([[offset - 1, offset + 1]])
    y = run(lambda *ts: ops.layer_norm(*ts, eps=0), x, dtype([1, 1]), dtype([0, 0]))
    np.testing.assert_allclose(y, [[-1, 1]], 1e-6)
