"""Collectives across the IPUs of one replica."""

import numpy as np
import pytest

import popart._internal.ir as _ir
import xljax
from helpers import floats, gradients, op_names, run
from popxl._collectives import CommGroup, CommGroupType, to_collective_op
from xljax import ops
from xljax.errors import ProgramError
from xljax.ops import collectives as cc

FAMILY = [cc.all_reduce, cc.all_reduce_identical_inputs, cc.all_reduce_identical_grad_inputs]


def test_each_reduction_is_honoured():
    xs = floats(3, 2, 4).clip(-0.5) + np.float32(0.5)
    expected = {
        "add": xs.sum(0),
        "mean": xs.mean(0),
        "mul": xs.prod(0),
        "min": xs.min(0),
        "max": xs.max(0),
        "and": xs.all(0),
        "or": xs.any(0),
        "square_add": (xs**2).sum(0),
    }
    results = run(lambda *ts: [t for op in expected for t in cc.all_reduce(ts, [0, 1, 2], op)], *xs)
    np.testing.assert_allclose(results, np.repeat([*expected.values()], 3, 0), 1e-6)


@pytest.mark.parametrize(
    ("function", "sums_values", "sums_gradients"),
    list(zip(FAMILY, [True, False, True], [True, True, False])),
)
@pytest.mark.parametrize("count", [1, 3])
def test_values_and_gradients_are_summed_unless_identical(
    function, sums_values, sums_gradients, count
):
    xs, dys = floats(count, 4), floats(count, 4, seed=1)

    def build(*ts):
        ys, dxs = gradients(lambda *us: function(us, range(count)), ts, list(dys))
        return *ys, *dxs

    expected = [xs.sum(0) if sums_values else x for x in xs]
    expected += [dys.sum(0) if sums_gradients else dy for dy in dys]
    np.testing.assert_allclose(run(build, *xs), expected, 1e-6)


def test_replicas_do_not_communicate():
    a, b = floats(2, 3), floats(2, 3, seed=1)
    results = run(lambda *ts: cc.all_reduce(ts, [0, 1]), a, b, replicas=2)
    np.testing.assert_allclose(results, [a + b] * 2, 1e-6)


@pytest.mark.parametrize("function", FAMILY)
def test_outputs_are_on_the_inputs_ipus_unless_others_are_given(ir, function):
    ts = []
    for ipu in (2, 0):
        with xljax.ipu(ipu):
            ts.append(ops.init((2,), xljax.float32))
    assert [t.ipu for t in function(ts)] == [2, 0]
    assert [t.ipu for t in function(ts, [1, 3])] == [1, 3]
    assert len(ir.main_graph.tensors) == 6


@pytest.mark.parametrize("function", FAMILY)
def test_the_op_and_its_gradient_have_popxls_types(ir, function):
    spec = xljax.TensorSpec((2,), xljax.float32)
    graph = ir.create_graph(lambda *ts: function(ts, [0, 1]), spec, spec)
    info = xljax.transforms.autodiff(graph)
    (op,) = graph.ops
    assert op.opType() == "AllReduce"
    assert isinstance(op, _ir.op.collectives.AllReduceOp)
    assert [op.opType() for op in info.graph.ops].count("AllReduceGrad") == 1
    assert [t.ipu for t in info.graph.outputs] == [0, 1]


def test_only_sums_are_differentiated(ir):
    spec = xljax.TensorSpec((2,), xljax.float32)
    graph = ir.create_graph(lambda *ts: cc.all_reduce(ts, [0, 1], "max"), spec, spec)
    with pytest.raises(ProgramError, match='only for "add"'):
        xljax.transforms.autodiff(graph)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda a: cc.all_reduce([a, a]), ValueError, "Could not infer the ipu"),
        (lambda a: cc.all_reduce([a, a], [0]), ValueError, "one IPU each"),
        (lambda a: cc.all_reduce([a], [0], "local"), ValueError, "Not a valid op"),
        (lambda a: cc.all_reduce([]), ProgramError, "nothing to reduce"),
        (lambda a: cc.all_reduce([a, xljax.constant([1.0])], [0, 1]), ProgramError, "same shape"),
        (lambda a: cc.all_reduce([a, xljax.constant([1, 2])], [0, 1]), ProgramError, "and dtype"),
        (lambda a: cc.all_reduce([1.0]), TypeError, "must be a Tensor"),
        (lambda a: cc.all_reduce(a), TypeError, "list of tensors"),
    ],
)
def test_bad_arguments_are_refused_with_the_line(ir, build, error, message):
    with pytest.raises(error, match=message) as caught:
        build(xljax.variable([1.0, 2.0]))
    assert "test_all_reduce_across_ipus.py" in str(caught.value)
    assert not op_names(ir.main_graph)


def test_the_older_names_can_be_made_but_are_no_groupings(ir):
    group = CommGroup(CommGroupType.Consecutive, 2)
    assert (group.type, group.replicaGroupSize) == (CommGroupType.Consecutive, 2)
    with pytest.raises(TypeError, match="replica_grouping"):
        cc.replicated_all_reduce(xljax.variable(1.0), to_collective_op("mean"), group)
    with pytest.raises(ValueError, match="Not a valid op"):
        to_collective_op("local")
