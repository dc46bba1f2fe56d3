import builtins

import numpy as np

import xljax
from op_table.arithmetic import ELEMENTS
from op_table.rows import NUMBERS, Row, case, x
from xljax import ops


def row(op, reference, cases, **options):
    return Row(op, reference, cases, NUMBERS, "numpy", **options)


def slice(t, start=None, stop=None, step=None, axis=None):
    count = max(np.size(bound) for bound in (start, stop, step))
    bounds = [np.broadcast_to(np.array(bound, object), count) for bound in (start, stop, step)]
    key = [builtins.slice(None)] * t.ndim
    for where, *cut in zip(range(count) if axis is None else np.atleast_1d(axis), *bounds):
        key[where] = builtins.slice(*cut)
    return t[tuple(key)]


def split(t, splits, axis=0):
    return np.split(t, splits if isinstance(splits, int) else np.cumsum(splits)[:-1], axis)


def pad(t, pad_width, mode="constant", value=None):
    return np.pad(t, pad_width, mode, **({} if value is None else {"constant_values": value}))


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
    row(
        ops.subsample,
        lambda t, strides: slice(t, step=strides),
        [case(x(5, 3), 2), case(x(4, 5, 2), [3, 2]), case(x(2), [7]), case(x(0, 3), [2, 2])],
    ),
    row(ops.stack, np.stack, [case([x(2, 3), x(2, 3)], -2), case([x(), x()]), case([x(0)], 1)]),
    row(ops.unsqueeze, np.expand_dims, [case(x(2, 3), 1), case(x(), (0, -1)), case(x(0), -1)]),
    row(
        ops.broadcast_to,
        np.broadcast_to,
        [case(x(3, 1), (2, 3, 4)), case(x(), (2,)), case(x(), ()), case(x(1), (0,))],
    ),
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
    row(ops.identity, np.copy, ELEMENTS),
    row(ops.detach, np.copy, ELEMENTS, gradient=False, view=ops.detach_),
    row(ops.ipu_copy, lambda t, *ipus: t, [case(x(2, 3), 1, 0), case(x(), 0, 0)]),
    row(ops.io_tile_copy, np.copy, ELEMENTS),
    row(ops.print_tensor, np.copy, ELEMENTS),
    Row(
        ops.init,
        lambda shape, dtype, **_: np.zeros(shape),
        [case((2, 3), xljax.int32), case((), xljax.int32, init_type="undef")],
        ("int32",),
        "numpy",
        gradient=False,
    ),
]
