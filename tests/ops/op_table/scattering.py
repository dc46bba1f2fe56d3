import numpy as np

from op_table.rows import NUMBERS, Row, case, fixed, x
from xljax import ops

COMBINE = {"sum": np.add, "min": min, "max": max, "none": lambda old, new: new}


def scatter_reduce(
    data, indices, reduction, initial=None, axis=0, axis_size=None, enable_index_broadcast=True
):
    """One element at a time."""
    axis %= data.ndim
    if enable_index_broadcast and indices.shape != data.shape:
        spread = [size if a == axis else 1 for a, size in enumerate(data.shape)]
        indices = np.broadcast_to(indices.reshape(spread), data.shape)
    shape = [axis_size if a == axis else size for a, size in enumerate(indices.shape)]
    result = np.zeros(shape, data.dtype) if initial is None else initial.copy()
    has_value = np.full(result.shape, initial is not None)
    for source in np.ndindex(indices.shape):
        if 0 <= indices[source] < result.shape[axis]:
            at = (*source[:axis], indices[source], *source[axis + 1 :])
            new = data[source]
            result[at] = COMBINE[reduction](result[at], new) if has_value[at] else new
            has_value[at] = True
    return result


def scatter(t, indices, values, axis=0):
    return scatter_reduce(values, indices, "none", t, axis, enable_index_broadcast=False)


def grouped(data, indices, reduction, initial, axis, axis_size, group_size, broadcast=True):
    groups = zip(data, indices, [None] * group_size if initial is None else initial)
    options = (axis % data.ndim - 1, axis_size, broadcast)
    return np.stack([scatter_reduce(d, i, reduction, t, *options) for d, i, t in groups])


SCATTERS = [
    case(x(3, 4), fixed([[0, 1, 2, 0]]), x(1, 4)),
    case(x(3, 4), fixed([[3, 0], [1, 2]], "uint32"), x(2, 2), -1),
    case(x(3, 4), fixed([[2, 0, 1]]), x(2, 5)),
    case(x(3), fixed([-1, 3, 1]), x(3)),
    case(x(3, 2), fixed(np.zeros((0, 2))), x(0, 2)),
    case(x(0), fixed([0]), x(1)),
]


def reductions(how):
    twice = 1 if how == "none" else 2  # which of two overwrites wins is left open
    return [
        case(x(5, 2), fixed([2, 0, twice, -1, 4]), how, axis_size=4),
        case(x(2, 3), fixed([[twice, 2, 0], [3, 1, 9]]), how, x(2, 4), -1),
        case(x(2, 3, 2), fixed([[[2], [twice], [0]]], "uint32"), how, x(2, 3, 2), 1),
        case(x(3, 3), fixed([[2, 0], [twice, 1]]), how, None, 0, 4, False),
        case(x(0, 2), fixed([]), how, axis_size=2),
        case(x(2), fixed([0, 1]), how, axis_size=0),
    ]


GROUPED = [
    case(x(2, 3, 2), fixed([[0, 2, 0], [1, 1, -1]]), "sum", None, 1, 3, 2),
    case(x(2, 2, 3), fixed([[0, 2, 0], [1, 1, 3]]), "max", x(2, 2, 4), -1, None, 2),
    case(x(2, 2, 3), fixed([[[0, 2, 1]], [[1, 0, 3]]]), "none", None, 2, 4, 2),
    case(x(2, 2, 2), fixed([[[0, 1], [0, 0]], [[1, 2], [1, 0]]]), "min", None, 1, 3, 2),
    case(x(2, 3, 2), fixed([[[0], [0]], [[1], [0]]]), "sum", None, 1, 2, 2, False),
]

ROWS = [
    Row(ops.scatter, scatter, SCATTERS, NUMBERS, "numpy"),
    Row(
        ops.scatter_reduce,
        scatter_reduce,
        [each for how in COMBINE for each in reductions(how)],
        NUMBERS,
        "numpy",
    ),
    Row(ops.grouped_scatter_reduce, grouped, GROUPED, NUMBERS, "numpy"),
]
