import numpy as np

from op_table.arithmetic import ELEMENTS
from op_table.rows import NUMBERS, Row, case, x
from xljax import ops


def row(op, reference, cases, **options):
    return Row(op, reference, cases, NUMBERS, "numpy", **options)


ROWS = [
    row(
        ops.reshape,
        np.reshape,
        [case(x(2, 3), (3, 2)), case(x(2, 3), [-1, 1, 2]), case(x(1), ()), case(x(0, 2), (3, 0))],
        view=ops.reshape_,
    ),
    row(ops.flatten, np.ravel, ELEMENTS, view=ops.flatten_),
    row(
        ops.squeeze,
        lambda t, axes=None: np.squeeze(t, axes and tuple(axes)),
        [*ELEMENTS, case(x(1, 2, 1)), case(x(1, 2, 1), [-1]), case(x(1, 1), [1, 0])],
    ),
    row(
        ops.transpose,
        np.transpose,
        [*ELEMENTS, case(x(2, 3, 2), (1, 2, 0)), case(x(2, 3, 1), (-1, 0, 1))],
        view=ops.transpose_,
    ),
    row(ops.unsqueeze, np.expand_dims, [case(x(2, 3), 1), case(x(), (0, -1)), case(x(0), -1)]),
    row(
        ops.broadcast_to,
        np.broadcast_to,
        [case(x(3, 1), (2, 3, 4)), case(x(), (2,)), case(x(), ()), case(x(1), (0,))],
    ),
]
