from op_table.rows import NUMBERS, Row, case, fixed, x
from xljax import ops


def window(t, index, axes, sizes):
    key = [slice(None)] * t.ndim
    for start, axis, size in zip(index.ravel().astype(int), axes, sizes):
        key[axis] = slice(start, start + size)
    return tuple(key)


def dynamic_slice(t, index, axes, sizes, no_overlap):
    return t[window(t, index, axes, sizes)]


def dynamic_update(t, index, t_update, axes, sizes, no_overlap):
    result = t.copy()
    result[window(t, index, axes, sizes)] = t_update
    return result


WINDOWS = [
    (x(4, 3), fixed(1), [0], [2], (2, 3)),
    (x(4, 3), fixed([3], "uint32"), [0], [1], (3,)),
    (x(3, 4, 5), fixed([2, 1]), [2, 0], [3, 2], (2, 4, 3)),
    (x(2, 4), fixed(2, "float32"), [-1], [2], (2, 2)),
    (x(2, 4), fixed(1), [1], [0], (2, 0)),
]


ROWS = [
    Row(
        ops.dynamic_slice,
        dynamic_slice,
        [case(t, index, axes, sizes, False) for t, index, axes, sizes, _ in WINDOWS],
        NUMBERS,
        "numpy",
    ),
    Row(
        ops.dynamic_update,
        dynamic_update,
        [case(t, index, x(*shape), axes, sizes, True) for t, index, axes, sizes, shape in WINDOWS],
        NUMBERS,
        "numpy",
        in_place=ops.dynamic_update_,
    ),
]
