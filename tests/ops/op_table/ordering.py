import numpy as np

from op_table.reductions import distinct, row
from op_table.rows import NUMBERS, Row, case, given, x
from xljax import ops

TIES = given([[1, 3, 3, 1], [2, 2, 2, 2]])


def lower_median(t, axis, keepdims):
    return np.quantile(t, 0.5, axis, method="lower", keepdims=keepdims)


def position(op, function):
    return Row(
        op,
        lambda t, dim=0, keepdim=False: function(t, dim, keepdims=keepdim),
        [case(x(3, 4)), case(x(2, 3, 4), -2, True), case(x(5)), case(TIES, 1), case(x(0, 2), 1)],
        NUMBERS,
        "numpy",
        gradient=False,
        result_dtype="int32",
    )


def topk(t, k, axis, largest, sorted):
    return [y.narrow(axis, 0, k) for y in t.sort(dim=axis, descending=largest, stable=True)]


def histogram(t, levels, absolute_of_input):
    return np.histogram(abs(t) if absolute_of_input else t, [-np.inf, *levels, np.inf])[0]


ROWS = [
    position(ops.argmax, np.argmax),
    position(ops.argmin, np.argmin),
    row(ops.median, lower_median, data=distinct),
    Row(
        ops.topk,
        topk,
        [
            case(x(3, 5), 2, 1, True, True),
            case(x(4, 2, 3), 3, -3, False, False),
            case(TIES, 3, 1, True, True),
            case(TIES, 3, 1, False, True),
            case(given([-0.0, 0.0, -0.0]), 2, 0, True, True),
            case(x(3), 0, 0, True, True),
            case(x(0, 3), 2, 1, True, True),
        ],
        NUMBERS,
        result_dtype=(None, "int32"),
    ),
    Row(
        ops.histogram,
        histogram,
        [
            case(x(4, 5), [-1, 0, 0.5], False),
            case(x(4, 5), [0.25, 1], True),
            case(given([1, 2, 2, 3, -0.0]), [0, 1, 2, 3], False),
            case(x(), [], False),
            case(x(0), [1], False),
        ],
        library="numpy",
        gradient=False,
        result_dtype="uint32",
    ),
]
