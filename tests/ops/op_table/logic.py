import numpy as np

from op_table.arithmetic import BROADCASTS, ELEMENTS
from op_table.rows import FLOATS, NUMBERS, Row, case, fixed, given, x
from xljax import ops

PAIRS = [
    *BROADCASTS,
    case(given([0, 0, 1, 1]), given([0, 1, 0, 1])),
    case(given([0, 1, 1]), fixed([0.5, 1, 0], "float32")),
]
SPECIAL = [*ELEMENTS, case(given([np.nan, np.inf, -np.inf, 0, 65504]))]


def predicate(op, reference, cases, dtypes=(*NUMBERS, "bool")):
    return Row(op, reference, cases, dtypes, "numpy", gradient=False, result_dtype="bool")


ROWS = [
    predicate(ops.equal, np.equal, PAIRS),
    predicate(ops.greater, np.greater, PAIRS),
    predicate(ops.less, np.less, PAIRS),
    predicate(ops.logical_and, np.logical_and, PAIRS),
    predicate(ops.logical_or, np.logical_or, PAIRS),
    predicate(ops.logical_not, np.logical_not, [*ELEMENTS, case(given([0, 2]))]),
    predicate(ops.isnan, np.isnan, SPECIAL, FLOATS),
    predicate(ops.isinf, np.isinf, SPECIAL, FLOATS),
    predicate(ops.isfinite, np.isfinite, SPECIAL, FLOATS),
    Row(
        ops.where,
        np.where,
        [
            case(fixed([True, False, True], "bool"), x(2, 3), x(2, 3)),
            case(fixed([[0], [-2]]), x(3), x()),
            case(fixed(0.5, "float32"), x(), x(0)),
        ],
        (*NUMBERS, "bool"),
        "numpy",
    ),
]
