"""What the op table does not show: graph sizes, errors, and corners of gradients and dtypes."""

import numpy as np
import pytest

import xljax
from helpers import floats, gradients, run, run_gradients
from popart._internal.ir import op as classes
from xljax import ops
from xljax.errors import ProgramError


def tensor(*shape, dtype=xljax.float32):
    return xljax.variable(np.zeros(shape, dtype.as_numpy()), dtype, "x")


def twice(op):
    return lambda t: op(t, t)


def size(graph):
    return len(graph.ops), len(graph.tensors)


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
    ONE_OP[names](tensor(2, 3, dtype=xljax.int32))
    (op,) = ir.main_graph.ops
    assert size(ir.main_graph) == (1, 2)
    assert op.opType() == kind
    assert isinstance(op, getattr(classes, class_name or f"{kind}Op"))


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
    build(tensor(2, 3))
    assert [op.opType() for op in ir.main_graph.ops] == kinds.split()
    assert len(ir.main_graph.tensors) == 1 + tensors


def test_outputs_are_named_after_the_op_or_the_input(ir):
    t = tensor(2)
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


# Each takes a float32 matrix of shape (2, 3), an int32 one, a vector of 4 and a scalar.
ERRORS = [
    (lambda m, i, v, s: ops.add(m, 1), TypeError, "`rhs`"),
    (lambda m, i, v, s: ops.greater(1, m), TypeError, "`input`"),
    (lambda m, i, v, s: ops.add(m, i), ProgramError, "Broadcasting failed.*float32 and int32"),
    (lambda m, i, v, s: ops.mul(m, v), ProgramError, r"Broadcasting failed.*\(2, 3\) and \(4,\)"),
    (lambda m, i, v, s: ops.add_(s, m), ProgramError, "does not fit"),
    (lambda m, i, v, s: ops.pow(m, [1, 2]), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.maximum(m, m, i), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.maximum(), ValueError, "At least one"),
    (lambda m, i, v, s: ops.equal(m, v), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.logical_and(m, v), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.where(m, m, i), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.cast(m, xljax.float8_143), TypeError, "pow2scale_cast_to_fp8"),
    (lambda m, i, v, s: ops.sum(m, 2), ProgramError, r"\[-2, 1\]"),
    (lambda m, i, v, s: ops.median(m, [0, -3]), ProgramError, r"\[-2, 1\]"),
    (lambda m, i, v, s: ops.max(s, 0), ProgramError, "rank 0"),
    (lambda m, i, v, s: ops.argmax(s), ProgramError, "rank 0"),
    (lambda m, i, v, s: ops.argmin(m, 2), ProgramError, "out of range"),
    (lambda m, i, v, s: ops.cumsum(m, 2), ProgramError, "out of range"),
    (lambda m, i, v, s: ops.softmax(m, 2), ProgramError, "out of range"),
    (lambda m, i, v, s: ops.topk(m, 3, 0, True, True), ProgramError, "k = 3"),
    (lambda m, i, v, s: ops.topk(s, 1, 0, True, True), ProgramError, "rank 0"),
    (lambda m, i, v, s: ops.histogram(m, [1, 1], False), ValueError, "strictly increasing"),
    (lambda m, i, v, s: ops.histogram(i, [1], False), ProgramError, "float16 or float32"),
    (lambda m, i, v, s: m.reshape((0, 6)), ValueError, r"Invalid shape value in reshape.*\(0, 6\)"),
    (lambda m, i, v, s: m.reshape([-2, 3]), ValueError, r"Invalid shape value.*\[-2, 3\]"),
    (lambda m, i, v, s: m.reshape_((-1, -1)), ValueError, r"at most one '-1' value.*\(-1, -1\)"),
    (lambda m, i, v, s: m.reshape((5,)), ProgramError, "6 elements.*5"),
    (lambda m, i, v, s: ops.squeeze(m, [0]), ValueError, "of size 1"),
    (lambda m, i, v, s: ops.squeeze(m, [2]), ValueError, "within its rank"),
    (lambda m, i, v, s: m.transpose((0, 2)), ValueError, r"must be less than.*rank 2: \(2,\)"),
    (lambda m, i, v, s: m.transpose((0,)), ProgramError, "each of 2 axes"),
    (lambda m, i, v, s: m.transpose((1, -1)), ProgramError, "once"),
    (lambda m, i, v, s: ops.concat([m, i]), TypeError, "same dtype"),
    (lambda m, i, v, s: ops.concat([m, v]), ProgramError, "must agree"),
    (lambda m, i, v, s: ops.concat([m, m], 2), ProgramError, "out of range"),
    (lambda m, i, v, s: ops.split(v, 3), ValueError, "equal parts"),
    (lambda m, i, v, s: ops.split(v, 0), ValueError, "equal parts"),
    (lambda m, i, v, s: ops.split(v, [1, 2]), ProgramError, "do not sum"),
    (lambda m, i, v, s: ops.split(v, [5, -1]), ProgramError, "do not sum"),
    (lambda m, i, v, s: ops.slice(m, [0, 0], [1]), ValueError, "same length"),
    (lambda m, i, v, s: ops.slice(m, 0, axis=2), ProgramError, "out of range"),
    (lambda m, i, v, s: ops.subsample(v, [1, 1]), ValueError, "2 strides"),
    (lambda m, i, v, s: ops.subsample(v, 0), ProgramError, "positive"),
    (lambda m, i, v, s: ops.stack([m, v]), ProgramError, "same shape"),
    (lambda m, i, v, s: ops.stack([m, i]), TypeError, "same dtype"),
    (lambda m, i, v, s: ops.unsqueeze(v, [0, -3]), ValueError, "distinct"),
    (lambda m, i, v, s: ops.broadcast_to(m, (3,)), ProgramError, "does not fit"),
    (lambda m, i, v, s: ops.pad(m, -1), ValueError, "at least 0"),
    (lambda m, i, v, s: ops.pad(m, [(1, 1)] * 3), ValueError, "each axis"),
    (lambda m, i, v, s: ops.pad(m, 1, "mean"), ValueError, "reflect"),
    (lambda m, i, v, s: ops.pad(m, 1, "edge", 2), ValueError, "takes no `value`"),
    (lambda m, i, v, s: ops.init((), xljax.int32, init_type="one"), ValueError, "undef"),
    (lambda m, i, v, s: ops.ipu_copy(m, 1), ValueError, "infer the ipu.*Please specify `source`"),
    (lambda m, i, v, s: ops.print_tensor(m, separator=", "), ValueError, "single character"),
    (lambda m, i, v, s: ops.print_tensor(m, open_bracket=""), ValueError, "single character"),
    (lambda m, i, v, s: ops.print_tensor(m, edge_items=-1), ValueError, "negative"),
    (lambda m, i, v, s: ops.print_tensor(m, float_format="hex"), KeyError, "scientific"),
]


@pytest.mark.parametrize(("build", "error", "message"), ERRORS)
def test_bad_input_is_refused_and_adds_nothing(ir, build, error, message):
    operands = tensor(2, 3), tensor(2, 3, dtype=xljax.int32), tensor(4), tensor()
    with pytest.raises(error, match=message):
        build(*operands)
    assert size(ir.main_graph) == (0, 4)


def test_logical_ops_compare_placements_before_they_cast(ir):
    here = ops.abs(tensor(2))
    with pytest.raises(ValueError, match="IPUs: lhs .* rhs"):
        ops.logical_or(here, here.copy_to_ipu(1))


def test_copies_place_their_results(ir):
    there = ops.ipu_copy(ops.abs(tensor(2)), 1)
    on_io = ops.io_tile_copy(there)
    assert (there.ipu, on_io.ipu, on_io.tile_set) == (1, 1, "io")
    assert ops.io_tile_copy(on_io).tile_set == "compute"


def test_subsample_leaves_the_list_of_strides_alone(ir):
    strides = [2]
    assert ops.subsample(tensor(5, 3), strides).shape == (3, 3)
    assert strides == [2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: ops.scaled_add(t, t[:1]), "not broadcast"),
        (lambda t: ops.greater(t, ops.cast(t, xljax.uint32)), "Cast one"),
        (lambda t: ops.median(t[:0]), "no elements"),
        (ops.log2, "floating-point"),
    ],
)
def test_some_ops_are_refused_only_when_compiled(build, message):
    ir = xljax.Ir()
    with ir.main_graph:
        build(tensor(2, dtype=xljax.int32))
    with pytest.raises(ProgramError, match=message):
        xljax.Session(ir, "ipu_model")


@pytest.mark.parametrize(
    ("extra", "functions"),
    [
        (0, [ops.negate, ops.sum, ops.mean, ops.sign, ops.flatten, ops.cumsum, twice(ops.add)]),
        (1, [ops.relu, ops.exp, ops.sqrt, ops.tanh, ops.clip, lambda t: ops.softmax(t, 0)]),
        (1, [ops.gelu, ops.geluerf, ops.swish, ops.log, ops.sin, ops.cos, ops.abs, ops.prod]),
        (2, [twice(ops.mul), twice(ops.div), twice(ops.pow), twice(ops.sub), ops.max, ops.l2]),
    ],
)
def test_autodiff_adds_an_output_for_each_saved_value(ir, extra, functions):
    for function in functions:
        graph = ir.create_graph(lambda t, function=function: -function(-t), tensor(3))
        xljax.transforms.autodiff(graph)
        assert len(graph.outputs) == 1 + extra, function


def gradients_of(cases):
    """Return the gradient of each `(function, array)`, from one program."""
    functions, arrays = zip(*cases)
    results = run(lambda *ts: [gradients(f, [t])[1][0] for f, t in zip(functions, ts)], *arrays)
    return [result.tolist() for result in results]


def test_ties_each_get_the_full_gradient():
    t = np.float32([1, 3, 3, 1])
    assert gradients_of([(ops.max, t), (ops.min, t)]) == [[0, 1, 1, 0], [1, 0, 0, 1]]
    both = run_gradients(lambda a, b: ops.maximum(a, b) + ops.minimum(a, b), t, t)
    np.testing.assert_array_equal(both, np.full((2, 4), 2))


def test_one_element_gets_the_gradient_of_a_median():
    assert gradients_of([(ops.median, np.float32([5, 2, 2, 1]))]) == [[0, 1, 0, 0]]


def test_clip_has_no_gradient_on_its_bounds():
    t = np.float16([-1, 0.1, 0.5, 1, 2])
    assert gradients_of([(lambda t: ops.clip(t, 0.1, 1), t)]) == [[0, 0, 1, 0, 0]]


def test_detach_stops_the_gradient():
    t = np.float32([2, 3])
    cases = [(lambda t: t * t.detach(), t), (lambda t: t * t.detach_(), t)]
    assert gradients_of(cases) == [[2, 3], [2, 3]]


def test_integers_are_differentiated_by_the_same_formulas():
    expected = {
        (lambda t: t * t - t): [3, -7, 9],
        (lambda t: t**3): [12, 27, 75],
        (lambda t: 60 / t): [-15, -6, -2],
        (lambda t: ops.mean(t) * 7): [2, 2, 2],
        (lambda t: ops.scaled_add(t, t, 2, 3)): [5, 5, 5],
        (lambda t: ops.pad(t, 1, value=4)): [1, 1, 1],
        (lambda t: ops.pad(t, (2, 0), "edge")): [3, 1, 1],
        (lambda t: ops.subsample(t, 2)): [1, 0, 1],
        (lambda t: t[::-2]): [1, 0, 1],
        (lambda t: ops.topk(t, 1, 0, False, True)[0]): [0, 1, 0],
        ops.abs: [1, -1, 1],
        ops.sum: [1, 1, 1],
        ops.prod: [-15, 10, -6],
        ops.sumsquare: [4, -6, 10],
        ops.cumsum: [3, 2, 1],
        ops.median: [1, 0, 0],
    }
    cases = [(f, np.array([2, -3, 5], dtype)) for dtype in ("int32", "int8") for f in expected]
    assert gradients_of(cases) == list(expected.values()) * 2


def test_a_cast_from_integers_passes_no_gradient():
    with pytest.raises(ProgramError, match="No gradient reaches"):
        run_gradients(lambda t: ops.cast(t, xljax.float32), np.int32([1]))


def test_a_cast_rounds_even_if_it_is_undone():
    t = floats(8)
    there_and_back = run(lambda t: ops.cast(ops.cast(t, xljax.float16), xljax.float32), t)
    np.testing.assert_array_equal(there_and_back, t.astype(np.float16))


@pytest.mark.parametrize("length", [9, 5000])
def test_reductions_do_not_skip_nan(length):
    t = np.ones((2, length), np.float32)
    t[0, 5] = np.nan
    functions = ops.max, ops.min, ops.median, ops.logsumexp
    results = run(lambda t: [ops.isnan(function(t, 1)) for function in functions], t)
    np.testing.assert_array_equal(results, [[True, False]] * len(functions))


def test_booleans_compute_as_in_c():
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    results = run(lambda a, b: [a + b, a - b, a * b, ops.maximum(a, b), ops.clip(a)], a, b)
    np.testing.assert_array_equal(results, [a | b, a ^ b, a & b, a | b, a])


def test_the_mean_of_more_integers_than_their_type_can_count_truncates():
    assert run(ops.mean, np.int8([100] + [0] * 299)) == 0


def test_float16_accumulates_in_float32():
    def build(t):
        (dx,) = gradients(lambda one: ops.broadcast_to(one, t.shape), [t[:1]])[1]
        small = t / 20000
        return ops.mean(t), ops.l2(t), ops.logsum(t), ops.sum(small), ops.cumsum(small)[-1], dx[0]

    results = run(build, np.full(4096, 300, np.float16))
    expected = [300, 300 * 64, np.log(300 * 4096), 61.44, 61.44, 4096]
    np.testing.assert_allclose(results, expected, 2e-3)


def test_float16_divides_by_constants_whose_reciprocal_overflows():
    t, divisor = np.float16([1e-3]), np.float16(1e-6)
    np.testing.assert_allclose(run(lambda t: t / divisor, t), t / divisor, 1e-3)


def test_float64_keeps_its_precision():
    references = {
        ops.exp: np.exp,
        ops.log2: np.log2,
        ops.sqrt: np.sqrt,
        ops.cumsum: np.cumsum,
        ops.mean: np.mean,
        ops.median: np.median,
        ops.l2: np.linalg.norm,
        ops.logsumexp: np.logaddexp.reduce,
        ops.swish: lambda t: t / (1 + np.exp(-t)),
        (lambda t: ops.clip(t, 0.2)): lambda t: t.clip(0.2),
        (lambda t: ops.increment_mod(t, 0.1, 0.7)): lambda t: np.fmod(t + 0.1, 0.7),
        (lambda t: ops.scaled_add(t, t, 0.1, 0.3)): lambda t: 0.4 * t,
    }
    t = np.array([0.1, 1 / 3, 2.7])
    results = run(lambda: [op(xljax.variable(t, xljax.float64)) for op in references])
    for actual, reference in zip(results, references.values(), strict=True):
        np.testing.assert_allclose(actual, reference(t), 1e-13)
