"""What elementwise ops, reductions and shape ops refuse, while building or compiling."""

import numpy as np
import pytest

import xljax
from op_checks import assert_builds_but_does_not_compile, assert_refused, integers, zeros
from xljax import ops
from xljax.errors import ProgramError

# Each takes a float32 matrix of shape (2, 3), an int32 one, a vector of 4 and a scalar.
ERRORS = [
    (lambda m, i, v, s: ops.add(m, 1), TypeError, "`rhs`"),
    (lambda m, i, v, s: ops.greater(1, m), TypeError, "`input`"),
    (lambda m, i, v, s: ops.add(m, i), ProgramError, "Broadcasting failed.*float32 and int32"),
    (lambda m, i, v, s: ops.mul(m, v), ProgramError, r"Broadcasting failed.*\(2, 3\) and \(4,\)"),
    (lambda m, i, v, s: ops.add_(s, m), ProgramError, "does not fit"),
    (lambda m, i, v, s: ops.pow(m, [1, 2]), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.scaled_add(m, m, b=None), TypeError, "`b` must be a number"),
    (lambda m, i, v, s: ops.maximum(m, m, i), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.maximum(), ValueError, "At least one"),
    (lambda m, i, v, s: ops.equal(m, v), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.logical_and(m, v), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.where(m, m, i), ProgramError, "Broadcasting failed"),
    (lambda m, i, v, s: ops.cast(m, xljax.float8_143), TypeError, "pow2scale_cast_to_fp8"),
    (lambda m, i, v, s: ops.sum(m, 2), ProgramError, r"\[-2, 1\]"),
    (lambda m, i, v, s: ops.sum(m, 1.0), TypeError, "an integer or several"),
    (lambda m, i, v, s: ops.softmax(m, 1.0), TypeError, "must be an integer"),
    (lambda m, i, v, s: ops.topk(m, 1, -3, True, True), ProgramError, "out of range"),
    (lambda m, i, v, s: ops.squeeze(zeros(1), [0, -1]), ValueError, "distinct"),
    (lambda m, i, v, s: ops.concat([m, zeros(2, 4)]), ProgramError, "must agree"),
    (lambda m, i, v, s: ops.slice(m, step=0), ValueError, "cannot be zero"),
    (lambda m, i, v, s: ops.print_tensor(m, close_bracket="]]"), ValueError, "single character"),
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
    (lambda m, i, v, s: ops.slice(m, 0.5), TypeError, "takes integers or None"),
    (lambda m, i, v, s: m[s:], TypeError, "use `ops.dynamic_slice`"),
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
def test_bad_arguments_are_refused_and_add_nothing(ir, build, error, message):
    assert_refused(error, message, build, zeros(2, 3), integers(2, 3), zeros(4), zeros())


def test_logical_ops_compare_placements_before_they_cast(ir):
    here = ops.abs(zeros(2))
    with pytest.raises(ValueError, match="IPUs: lhs .* rhs"):
        ops.logical_or(here, here.copy_to_ipu(1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: ops.scaled_add(t, t[:1]), "not broadcast"),
        (lambda t: ops.greater(t, ops.cast(t, xljax.uint32)), "Cast one"),
        (lambda t: ops.median(t[:0]), "no elements"),
        (lambda t: ops.scaled_add(t, t, b=t), "`b` must be a scalar"),
        (lambda t: ops.argmax(ops.cast(t, xljax.complex64)), "no order"),
        (lambda t: ops.nll_loss_with_softmax_grad(t, t)[0], "without its last axis"),
        (lambda t: ops.nll_loss_with_softmax_grad(t, t[0], t)[0], "`loss_grad` must be"),
        (ops.log2, "floating-point"),
    ],
)
def test_some_ops_are_refused_only_when_compiled(build, message):
    assert_builds_but_does_not_compile(message, build, np.int32([0, 0]))
