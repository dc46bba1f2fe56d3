"""Matrix products and Einstein sums, and what all float8 products share."""

import numpy as np
import pytest

import xljax
from helpers import floats, run, run_gradients
from op_checks import FLOAT8, assert_adds_one_op, assert_refused, gradient_of, integers, zeros
from xljax import ops
from xljax.errors import DeviceError, ProgramError

scaled_ops = pytest.mark.parametrize(
    ("op", "op_type"),
    [
        (ops.matmul_pow2scaled, "MatMul"),
        (ops.conv_pow2scaled, "Conv"),
        (ops.conv_transpose_pow2scaled, "ConvTranspose"),
    ],
)


def test_matmul_and_einsum_each_add_one_op(ir):
    assert_adds_one_op(ops.matmul, [zeros(2, 3), zeros(3)], "MatMul")
    assert_adds_one_op(ops.einsum, ["i,i,i", zeros(3), zeros(3), zeros(3)], "Einsum", "Op")


@pytest.mark.parametrize(
    ("lhs", "rhs", "fragment"),
    [
        ((), (2,), "scalars"),
        ((2,), (), "scalars"),
        ((2, 3), (4, 2), "3 and 4 differ"),
        ((2, 1, 3), (3, 3, 1), "Broadcasting failed"),
    ],
)
def test_matmul_refuses_shapes_that_do_not_fit(ir, lhs, rhs, fragment):
    assert_refused(ProgramError, fragment, ops.matmul, zeros(*lhs), zeros(*rhs))


@pytest.mark.parametrize("op", [ops.matmul, ops.conv, ops.conv_transpose])
def test_plain_products_point_float8_to_their_scaled_forms(ir, op):
    narrow, wide = zeros(1, 1, 1, 1, dtype=FLOAT8), zeros(1, 1, 1, 1)
    assert_refused(ProgramError, f"{op.__name__}_pow2scaled", op, narrow, wide)
    assert_refused(ProgramError, f"{op.__name__}_pow2scaled", op, wide, narrow)


def test_the_result_has_the_dtype_of_lhs_unless_one_is_given(ir):
    half, single = zeros(2, dtype=xljax.float16), zeros(2)
    assert ops.matmul(half, single).dtype is xljax.float16
    assert ops.matmul(single, half).dtype is xljax.float32
    assert ops.matmul(single, single, output_type=xljax.float16).dtype is xljax.float16


@pytest.mark.parametrize(
    ("option", "given", "stored"),
    [
        ("", None, xljax.float32),
        ("Float", None, xljax.float32),
        ("HALF", None, xljax.float16),
        ("half", xljax.float32, xljax.float32),
        ("nonsense", xljax.float16, xljax.float16),
    ],
)
def test_the_partials_type_comes_from_the_argument_or_else_the_option(ir, option, given, stored):
    ir.options.matmul_partials = option
    operator = ops.matmul(zeros(2), zeros(2), 0.25, partials_type=given).producer.operator
    assert (operator.partials_type, operator.available_memory_proportion) == (stored, 0.25)


def test_other_partials_types_are_refused(ir):
    t = zeros(2)
    assert_refused(ValueError, "partials_type", ops.matmul, t, t, partials_type=xljax.int32)
    ir.options.matmul_partials = "double"
    assert_refused(ValueError, "'double'", ops.matmul, t, t)


def test_products_accumulate_in_a_wide_type():
    def build(ones, large, small):
        image = ones.reshape((1, -1, 1))
        return [
            ops.matmul(ones, ones, partials_type=xljax.float16),
            ops.einsum("i,i", ones, ones),
            ops.conv(image, image),
            ops.conv_transpose(image, ones.reshape((-1, 1, 1))),
            ops.matmul(large, large, output_type=xljax.float32),
            ops.matmul(small, small, output_type=xljax.int32),
        ]

    results = run(build, np.ones(5000, np.float16), np.float16([300, 1]), np.int8([100, 100]))
    assert [y.item() for y in results] == [5000] * 4 + [90001, 20000]


def test_float64_products_keep_their_precision():
    a = np.array([1 + 2.0**-40, 1])

    def build(t):
        image = t.reshape((1, 2, 1))
        return [t @ t, ops.einsum("i,i", t, t), ops.conv(image, image)]

    assert [y.item() for y in run(build, a)] == [2 + 2.0**-39] * 3


@pytest.mark.parametrize("op", [ops.matmul, lambda a, b: ops.einsum("ij,jk", a, b)])
def test_integer_products_are_differentiated(op):
    a, b = np.arange(6, dtype=np.int32).reshape(2, 3), np.arange(12, dtype=np.int32).reshape(3, 4)
    da, db = run_gradients(op, a, b)
    np.testing.assert_array_equal(da, np.ones((2, 4)) @ b.T)
    np.testing.assert_array_equal(db, a.T @ np.ones((2, 4)))


def test_each_gradient_of_a_product_saves_only_the_other_operands(ir):
    lhs, rhs = zeros(2, 3), zeros(3, 4)
    assert gradient_of(ops.matmul, lhs, rhs, required=[0]) == ([(3, 4)], {"MatMulLhsGrad"})
    assert gradient_of(ops.matmul, lhs, rhs, required=[1]) == ([(2, 3)], {"MatMulRhsGrad"})
    saved, _ = gradient_of(lambda *ts: ops.einsum("ij,jk,k", *ts), lhs, rhs, zeros(4), required=[1])
    assert saved == [(2, 3), (4,)]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "error", "fragment"),
    [
        ("ij,jk", [(2, 3)], ValueError, "takes 2 operands"),
        ("i1", [(2, 3)], ValueError, "only letters"),
        ("...i...", [(2, 3)], ValueError, "only letters"),
        ("ij->i->j", [(2, 3)], ValueError, "only letters"),
        ("ij->ii", [(2, 3)], ValueError, "distinct letters"),
        ("ij->k", [(2, 3)], ValueError, "from the inputs"),
        ("...j->j", [(2, 3)], ValueError, "any of their axes"),
        ("i", [(2, 3)], ProgramError, "do not fit"),
        ("...ijk", [(2, 3)], ProgramError, "do not fit"),
        ("ii", [(2, 3)], ProgramError, "do not fit"),
        ("i,i", [(2,), (3,)], ProgramError, "Broadcasting failed"),
    ],
)
def test_einsum_refuses_what_numpy_refuses(ir, subscripts, shapes, error, fragment):
    with pytest.raises(ValueError):
        np.einsum(subscripts, *map(np.zeros, shapes))
    assert_refused(error, fragment, ops.einsum, subscripts, *(zeros(*s) for s in shapes))


def test_einsum_refuses_mixed_dtypes_and_float8(ir):
    assert_refused(ProgramError, "never promoted", ops.einsum, "i,i", zeros(2), integers(2))
    assert_refused(ProgramError, "float8", ops.einsum, "i", zeros(2, dtype=FLOAT8))


@scaled_ops
def test_a_scaled_product_is_one_op_of_the_plain_type(ir, op, op_type):
    t = zeros(1, 1, 1, 1, dtype=FLOAT8)
    assert_adds_one_op(op, [t, t, integers()], op_type)


@scaled_ops
def test_a_scaled_product_checks_its_scale_and_then_its_operands(ir, op, op_type):
    narrow, wide = zeros(1, 1, 1, 1, dtype=FLOAT8), zeros(1, 1, 1, 1)
    assert_refused(ValueError, "scalar", op, wide, wide, zeros(1))
    assert_refused(TypeError, "int32", op, narrow, narrow, zeros())
    assert_refused(TypeError, "float8", op, narrow, wide, integers())
    assert_refused(TypeError, "float8", op, wide, narrow, integers())


@scaled_ops
def test_a_scaled_product_cannot_be_differentiated(ir, op, op_type):
    t = zeros(1, 1, 1, 1, dtype=FLOAT8)
    graph = ir.create_graph(lambda a, b, scale: op(a, b, scale), t, t, integers())
    with pytest.raises(ProgramError, match="cannot be differentiated"):
        xljax.transforms.autodiff(graph)


@scaled_ops
def test_a_scale_out_of_range_fails_the_run(op, op_type):
    def build(x, scale):
        t = ops.pow2scale_cast_to_fp8(x, xljax.constant(0, xljax.int32), FLOAT8)
        return op(t, t, scale)

    with pytest.raises(DeviceError, match=r"\[-32, 32\), but is 32"):
        run(build, floats(1, 1, 1, 1), np.int32(32))
