import numpy as np

from op_table.rows import case, x
from op_table.shapes import row
from xljax import ops


def split(t, splits, axis=0):
    return np.split(t, splits if isinstance(splits, int) else np.cumsum(splits)[:-1], axis)


def pad(t, pad_width, mode="constant", value=None):
    return np.pad(t, pad_width, mode, **({} if value is None else {"constant_values": value}))


ROWS = [
    row(
        ops.concat,
        np.concatenate,
        [case([x(2, 3), x(1, 3)]), case([x(2, 1), x(2, 0), x(2, 3)], -1), case([x(2)])],
        view=ops.concat_,
    ),
    row(
        ops.split,
        split,
        [case(x(4, 2), 2), case(x(2, 5), [1, 0, 4], -1), case(x(3), 1), case(x(0, 2), 2, 1)],
    ),
    row(ops.stack, np.stack, [case([x(2, 3), x(2, 3)], -2), case([x(), x()]), case([x(0)], 1)]),
    row(
        ops.pad,
        pad,
        [
            case(x(2, 3), 1),
            case(x(2, 3), (0, 2), value=-3),
            case(x(0), [(1, 1)], value=2),
            *(case(x(2, 3), [(1, 0), (2, 4)], mode) for mode in ("edge", "reflect", "wrap")),
        ],
    ),
]
