import numpy as np

import xljax
from op_table.rows import NUMBERS, Row, case, fixed, given, torch, x
from xljax import ops


def exact_in_float8(*shape):
    """Halves from -2 to 2, which both float8 types hold."""
    return given(np.random.default_rng(len(shape)).integers(-4, 5, shape) / 2)


def through_float8(op):
    """Return a scaled op in a form that first casts its operands, one to each float8 type."""

    def cast_first(lhs, rhs, *args, **kwargs):
        zero = xljax.constant(0, xljax.int32)
        lhs = ops.pow2scale_cast_to_fp8(lhs, zero, xljax.float8_143)
        rhs = ops.pow2scale_cast_to_fp8(rhs, zero, xljax.float8_152)
        return op(lhs, rhs, *args, **kwargs)

    cast_first.__wrapped__, cast_first.__name__ = op, op.__name__
    return cast_first


ROWS = [
    Row(
        ops.matmul,
        lambda lhs, rhs, **hints: lhs @ rhs,
        [
            case(x(2, 3), x(3, 4)),
            case(x(3), x(3)),
            case(x(3), x(2, 3, 4)),
            case(x(2, 4, 3), x(3)),
            case(x(2, 4, 3), x(3, 5)),
            case(x(2, 1, 4, 3), x(3, 3, 2)),
            case(x(2, 0), x(0, 3)),
            case(x(0, 2), x(2, 3)),
            case(x(2, 3), x(3, 2), available_memory_proportion=0.2, partials_type=xljax.float16),
        ],
        NUMBERS,
    ),
    Row(
        ops.matmul,
        lambda lhs, rhs, output_type: lhs @ rhs,
        [case(x(2, 3), x(3, 4), output_type=xljax.float32)],
        ["float16", "bfloat16"],
        result_dtype="float32",
    ),
    Row(
        through_float8(ops.matmul_pow2scaled),
        lambda lhs, rhs, log2_scale: lhs @ rhs * 2.0**log2_scale,
        [
            case(exact_in_float8(2, 3, 4), exact_in_float8(4, 5), fixed(-3)),
            case(exact_in_float8(4), exact_in_float8(4, 2), fixed(5)),
        ],
        ["float16"],
        "numpy",
        gradient=False,
    ),
    Row(
        ops.einsum,
        lambda *args: torch.einsum(*args),
        [
            case("ij,jk->ki", x(2, 3), x(3, 4)),
            case("bhqd, bhkd -> bhqk", x(2, 2, 3, 4), x(2, 2, 5, 4)),
            case("kj,jB", x(2, 3), x(3, 4)),
            case("...ij,...jk", x(2, 1, 2, 3), x(3, 3, 4)),
            case("i...j,j->...i", x(2, 4, 1, 3), x(3)),
            case("ij,ij->i", x(2, 1), x(2, 3)),
            case("i,j,j->i", x(2), x(3), x(3)),
            case("ii->i", x(3, 3)),
            case("ii", x(3, 3)),
            case("...i->", x(3)),
            case(",i", x(), x(3)),
            case("ij,jk", x(2, 0), x(0, 3)),
        ],
        NUMBERS,
    ),
]
