import operator

import numpy as np

from op_table.rows import NUMBERS, Row, case, fixed, given, positive, torch, x
from xljax import ops

BROADCASTS = [
    case(x(2, 3), x(2, 3)),
    case(x(2, 3), x(3)),
    case(x(2, 1), x(4, 1, 3)),
    case(x(), x()),
    case(x(0, 3), x(1, 3)),
]
ELEMENTS = [case(x(2, 3)), case(x()), case(x(0, 3))]
DIVISIONS = [
    case(x(2, 3), positive(3)),
    case(x(), positive(2)),
    case(x(0), positive()),
    case(given([-7, 7, -7, 7]), given([2, -2, -2, 2])),
]


def divide(a, b):
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def increment_mod(t, increment, modulus):
    number = float if t.dtype.kind == "f" else int
    return np.fmod(t + number(increment), number(modulus))


ROWS = [
    Row(ops.add, operator.add, BROADCASTS, NUMBERS, "numpy", in_place=ops.add_),
    Row(ops.sub, operator.sub, BROADCASTS, NUMBERS, "numpy", in_place=ops.sub_),
    Row(ops.mul, operator.mul, BROADCASTS, NUMBERS, in_place=ops.mul_),
    Row(ops.div, divide, DIVISIONS, NUMBERS),
    Row(ops.fmod, np.fmod, [case(a, b.no_gradient) for (a, b), _ in DIVISIONS], NUMBERS, "numpy"),
    Row(
        ops.pow,
        lambda t, e: torch.pow(t, e),
        [
            case(positive(2, 3), x(3)),
            case(positive(), positive(2)),
            case(x(4), 2),
            case(x(0), 3),
            case(given([0, 0, 0, 2]), given([0, 1, 2, 0])),
            case(given([-1, -1, 1, 2, -2]), given([-1, -2, -3, -1, 3]).no_gradient),
        ],
        NUMBERS,
    ),
    Row(ops.negate, operator.neg, ELEMENTS, NUMBERS, "numpy"),
    Row(
        ops.increment_mod,
        increment_mod,
        [case(x(2, 3), 1, 3), case(x(5), -1.5, 2.5), case(x(), 7, 4), case(x(0), 1, 2)],
        NUMBERS,
        "numpy",
        in_place=ops.increment_mod_,
    ),
    Row(
        ops.scaled_add,
        lambda X, Y, a=1, b=1: a * X + b * Y,
        [
            case(x(2, 3), x(2, 3)),
            case(x(3), x(3), 0.5, -2),
            case(x(3), x(3), x(), x()),
            case(x(3), x(3), a=2, b=x()),
            case(x(), x(), a=x(), b=3),
            case(x(2), fixed([0.5, -1.5], "float32"), b=fixed(0.5, "float32")),
            case(x(0), x(0), 2, 3),
        ],
        NUMBERS,
        "numpy",
        in_place=ops.scaled_add_,
    ),
]
