import numpy as np

from op_table.rows import NUMBERS, Row, case, fixed, known, x
from xljax import ops


def gather(t, indices, axis=0, available_memory_proportion=None, zero_OOR=False):
    size = t.shape[axis]
    zeros = np.expand_dims(np.zeros(np.delete(t.shape, axis), t.dtype), axis)
    safe = np.where((indices >= 0) & (indices < size), indices, size)
    return np.take(np.concatenate([t, zeros], axis), safe, axis)


def groupedgather(t, indices, axis=0, group_size=1):
    if group_size == 1:
        return gather(t, indices, axis)
    return np.stack([gather(*pair, axis % t.ndim - 1) for pair in zip(t, indices)])


def onehot(t, num_classes, values, axis):
    is_hot = t[..., None] == np.arange(num_classes.item())
    return np.moveaxis(np.where(is_hot, values[1], values[0]), -1, axis)


GATHERS = [
    case(x(4, 3), fixed([3, 0, 3])),
    case(x(2, 4, 3), fixed([[1, 1], [0, 3]], "uint32"), 1, 0.5),
    case(x(2, 3, 4), fixed([3, 1]), -1),
    case(x(3), fixed(2)),
    case(x(3, 2), fixed([-1, 3, 1, -3, 2**31 - 1]), zero_OOR=True),
    case(x(3, 2), fixed([2**32 - 1, 0], "uint32")),
    case(x(3, 2), fixed([])),
    case(x(0, 2), fixed([0])),
]
GROUPED_GATHERS = [
    case(x(4, 3), fixed([3, 0, 3])),
    case(x(2, 4, 3), fixed([[3, 3, -1], [0, 2, 4]]), 1, 2),
    case(x(2, 3, 4), fixed([[[3], [0]], [[1], [1]]]), -1, 2),
    case(x(3, 4), fixed([1, 0, 3]), 1, 3),
]
ONEHOTS = [
    *(case(fixed([[0, 2, 2], [-1, 4, 3]]), known(4), x(2), axis) for axis in (0, 1, 2, -1, -3)),
    case(fixed(1, "uint32"), known([3]), x(2), 0),
    case(fixed([]), known(3), x(2), -1),
]
ROWS = [
    Row(ops.gather, gather, GATHERS, NUMBERS, "numpy"),
    Row(ops.tied_gather, gather, GATHERS[:3], NUMBERS, "numpy"),
    Row(ops.groupedgather, groupedgather, GROUPED_GATHERS, NUMBERS, "numpy"),
    Row(ops.onehot, onehot, ONEHOTS, NUMBERS, "numpy"),
]
