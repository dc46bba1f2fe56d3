import builtins

import numpy as np

from op_table.rows import case, x
from op_table.shapes import row
from xljax import ops


def slice(t, start=None, stop=None, step=None, axis=None):
    count = max(np.size(bound) for bound in (start, stop, step))
    bounds = [np.broadcast_to(np.array(bound, object), count) for bound in (start, stop, step)]
    key = [builtins.slice(None)] * t.ndim
    for where, *cut in zip(range(count) if axis is None else np.atleast_1d(axis), *bounds):
        key[where] = builtins.slice(*cut)
    return t[tuple(key)]


ROWS = [
    row(
        ops.slice,
        slice,
        [
            case(x(5), 1, 3),
            case(x(5), step=2),
            case(x(5), 9, None, -2),
            case(x(5), 3, 1),
            case(x(5), -9, 9),
            case(x(3, 4), [1, None], [None, 0], [1, -1]),
            case(x(2, 3, 4), [1, 1], [-1, 2], axis=[-1, 0]),
        ],
        view=ops.slice_,
    ),
    row(
        ops.subsample,
        lambda t, strides: slice(t, step=strides),
        [case(x(5, 3), 2), case(x(4, 5, 2), [3, 2]), case(x(2), [7]), case(x(0, 3), [2, 2])],
    ),
]
