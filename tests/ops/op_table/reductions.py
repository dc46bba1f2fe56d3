import numpy as np

from op_table.rows import FLOATS, NUMBERS, Row, case, given, positive, x
from xljax import ops


def over_axes(data):
    return [
        case(data(2, 3)),
        case(data(2, 3), keepdims=True),
        case(data(2, 3, 2), -2),
        case(data(2, 3, 2), [2, 0], True),
        case(data(2, 3), []),
        case(data()),
        case(data(0, 3), 1),
    ]


def reducing(function):
    def reference(t, axis=None, keepdims=False):
        return function(t, axis=tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims)

    return reference


def row(op, function, cases=(), dtypes=NUMBERS, data=x):
    return Row(op, reducing(function), [*over_axes(data), *cases], dtypes, "numpy")


def distinct(*shape):
    return given(np.random.default_rng(0).permutation(np.prod(shape, dtype=int)).reshape(shape) - 3)


NOTHING = case(x(0, 3), 0)
ZEROS = case(given([[0, 2, 3], [0, 0, 3], [0, 0, 0]]), 1)

ROWS = [
    row(ops.sum, np.sum, [NOTHING], (*NUMBERS, "int8", "bool")),
    row(ops.mean, np.mean, [case(given([-3, -4]))]),
    row(ops.prod, np.prod, [NOTHING, ZEROS]),
    row(ops.max, np.max, data=distinct),
    row(ops.min, np.min, data=distinct),
    row(ops.l1, lambda t, **how: np.sum(abs(t), **how), [NOTHING, ZEROS]),
    row(ops.l2, lambda t, **how: np.sum(t * t, **how) ** 0.5, [ZEROS, case(given([300, 400]))]),
    row(ops.sumsquare, lambda t, **how: np.sum(t * t, **how), [NOTHING]),
    row(ops.logsum, lambda t, **how: np.log(np.sum(t, **how)), [], FLOATS, positive),
    row(ops.logsumexp, np.logaddexp.reduce, [case(given([1000, 1000, -1000]))], FLOATS),
    Row(
        ops.lamb_square,
        lambda t: np.sum(t * t),
        [case(x(2, 3)), case(x()), case(x(0)), case(given([300, 400]))],
        NUMBERS,
        "numpy",
        result_dtype="float32",
    ),
    Row(
        ops.cumsum,
        lambda t, dim=0: np.cumsum(t, dim),
        [case(x(4)), case(x(2, 3)), case(x(2, 3, 2), -2), case(x(0, 2)), case(x(0, 2), dim=1)],
        NUMBERS,
        "numpy",
    ),
]
