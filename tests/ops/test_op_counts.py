"""What elementwise ops, reductions and shape ops add to a graph, and what autodiff adds."""

import numpy as np
import pytest

import xljax
from op_checks import assert_adds_one_op, gradient_of, integers, zeros
from xljax import ops


def twice(op):
    return lambda t: op(t, t)


ONE_OP = {
    "Add": twice(ops.add),
    "AddLhsInplace": twice(ops.add_),
    "Sub SubtractOp": twice(ops.sub),
    "Mul": twice(ops.mul),
    "Div": twice(ops.div),
    "Fmod": twice(ops.fmod),
    "Pow": twice(ops.pow),
    "Max": lambda t: ops.maximum(t, t, t),
    "Equal": twice(ops.equal),
    "Greater": twice(ops.greater),
    "Neg NegateOp": ops.negate,
    "Abs": ops.abs,
    "Sign": ops.sign,
    "Ceil": ops.ceil,
    "Floor": ops.floor,
    "Sqrt": ops.sqrt,
    "Sin": ops.sin,
    "Cos": ops.cos,
    "Tanh": ops.tanh,
    "Log": ops.log,
    "Exp": ops.exp,
    "ExpInplace": ops.exp_,
    "Relu": ops.relu,
    "ReluInplace": ops.relu_,
    "Gelu": ops.gelu,
    "GeluInplace": ops.gelu_,
    "GeluErf": ops.geluerf,
    "GeluErfInplace": ops.geluerf_,
    "Swish": ops.swish,
    "SwishInplace": ops.swish_,
    "Clip": ops.clip,
    "IsNaN IsNaN": ops.isnan,
    "IsInf IsInf": ops.isinf,
    "Cast": lambda t: ops.cast(t, t.dtype),
    "IncrementMod": lambda t: ops.increment_mod(t, 1, 3),
    "IncrementModInplace": lambda t: ops.increment_mod_(t, 1, 3),
    "ScaledAdd": twice(ops.scaled_add),
    "ScaledAddLhsInplace": lambda t: ops.scaled_add_(t, t, 0.5, 2),
    "ReduceSum": ops.sum,
    "ReduceProd": ops.prod,
    "ReduceMean": ops.mean,
    "ReduceMax": ops.max,
    "ReduceMin": ops.min,
    "ReduceL1": ops.l1,
    "ReduceL2": ops.l2,
    "ReduceSumSquare": ops.sumsquare,
    "ReduceLogSum": ops.logsum,
    "ReduceLogSumExp": ops.logsumexp,
    "ArgMax": ops.argmax,
    "ArgMin": ops.argmin,
    "LambSquare": ops.lamb_square,
    "Softmax": lambda t: ops.softmax(t, 0),
    "Reshape": ops.squeeze,
    "ReshapeInplace": ops.flatten_,
    "Transpose": ops.transpose,
    "TransposeInplace": ops.transpose_,
    "Concat": lambda t: ops.concat(iter([t, t])),
    "ConcatInplace": lambda t: ops.concat_([t, t]),
    "Slice": lambda t: ops.slice(t, 1),
    "SliceInplace": lambda t: ops.slice_(t, 1),
    "Subsample": lambda t: ops.subsample(t, 2),
    "Identity": ops.identity,
    "Detach": ops.detach,
    "DetachInplace": ops.detach_,
    "Init": lambda t: ops.init((2,), xljax.float32),
    "IpuCopy": lambda t: ops.ipu_copy(t, 1, 0),
    "IoTileCopy": ops.io_tile_copy,
    "PrintTensor": ops.print_tensor,
}


@pytest.mark.parametrize("names", ONE_OP)
def test_a_call_adds_one_op_and_one_tensor_even_for_integers(ir, names):
    kind, _, class_name = names.partition(" ")
    assert_adds_one_op(ONE_OP[names], [integers(2, 3)], kind, class_name)


@pytest.mark.parametrize(
    ("build", "kinds", "tensors"),
    [
        (ops.log2, "Log Log Div", 4),
        (ops.isfinite, "IsNaN IsInf Or Not Identity", 5),
        (twice(ops.logical_and), "Cast Cast And", 3),
        (lambda t: ops.logical_or(ops.isnan(t), t), "IsNaN Cast Or", 3),
        (ops.logical_not, "Cast Not", 2),
        (lambda t: ops.where(t, t, t), "Cast Where", 2),
        (lambda t: ops.pow(t, 2), "Pow", 2),
        (ops.median, "ReduceMedian", 2),
        (ops.cumsum, "CumSum", 2),
        (lambda t: ops.topk(t, 1, 0, True, True), "TopK", 2),
        (lambda t: ops.histogram(t, [0], False), "Histogram", 1),
        (lambda t: ops.split(t, 3, 1), "Split", 3),
        (lambda t: ops.slice(t, axis=0), "", 0),
    ],
)
def test_other_calls_add_the_ops_that_popxl_does(ir, build, kinds, tensors):
    build(zeros(2, 3))
    assert [op.opType() for op in ir.main_graph.ops] == kinds.split()
    assert len(ir.main_graph.tensors) == 1 + tensors


def test_outputs_are_named_after_the_op_or_the_input(ir):
    t = zeros(2)
    results = {
        "abs_out": ops.abs(t),
        "isfinite_out": ops.isfinite(t),
        "x_float16": ops.cast(t, xljax.float16),
        "x_reshaped": ops.flatten(t),
        "x_T": t.T,
        "x_split_1": ops.split(t, 2)[1],
        "identity_x": ops.identity(t),
        "chosen": ops.rename(t, "chosen"),
        "x_c1": ops.ipu_copy(t, 1, 0),
        "x_iotilecopy": ops.io_tile_copy(t),
        "t": ops.init((), xljax.int32),
    }
    assert [t.name for t in results.values()] == list(results)


def test_copies_place_their_results(ir):
    there = ops.ipu_copy(ops.abs(zeros(2)), 1)
    on_io = ops.io_tile_copy(there)
    assert (there.ipu, on_io.ipu, on_io.tile_set) == (1, 1, "io")
    assert ops.io_tile_copy(on_io).tile_set == "compute"


def test_an_ipu_may_be_a_numpy_integer():
    ir = xljax.Ir()
    with ir.main_graph:
        there = ops.ipu_copy(zeros(2), np.int64(1), np.int64(0))
    xljax.Session(ir, "ipu_model")
    assert there.ipu == 1


def test_subsample_leaves_the_list_of_strides_alone(ir):
    strides = [2]
    assert ops.subsample(zeros(5, 3), strides).shape == (3, 3)
    assert strides == [2]


@pytest.mark.parametrize(
    ("extra", "functions"),
    [
        (0, [ops.negate, ops.sum, ops.mean, ops.sign, ops.flatten, ops.cumsum, twice(ops.add)]),
        (1, [ops.relu, ops.exp, ops.sqrt, ops.tanh, ops.clip, lambda t: ops.softmax(t, 0)]),
        (1, [ops.gelu, ops.geluerf, ops.swish, ops.log, ops.sin, ops.cos, ops.abs, ops.prod]),
        (1, [ops.median, lambda t: ops.topk(t, 1, 0, True, True)[0]]),
        (2, [twice(ops.mul), twice(ops.div), twice(ops.pow), twice(ops.sub), ops.max, ops.l2]),
    ],
)
def test_autodiff_adds_an_output_for_each_saved_value(ir, extra, functions):
    for function in functions:
        saved, _ = gradient_of(function, zeros(3))
        assert len(saved) == extra, function
