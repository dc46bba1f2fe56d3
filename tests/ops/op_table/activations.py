from op_table.arithmetic import ELEMENTS
from op_table.rows import NUMBERS, Row, case, given, torch, x
from xljax import ops

RANGE = [*ELEMENTS, case(given([-60000, -90, -9, 0, 9, 90, 60000]))]
ROWS_OF = [
    *(case(x(2, 3, 2), axis) for axis in (0, 1, -1, -2)),
    case(x(0, 3), 1),
    case(x(3, 0), 1),
    case(given([[20000, 20000, -20000]]), 1),
]


def gelu(approximate):
    return lambda t: torch.nn.functional.gelu(t, approximate=approximate)


ROWS = [
    Row(ops.relu, lambda t: t.relu(), RANGE, NUMBERS, in_place=ops.relu_),
    Row(ops.gelu, gelu("tanh"), RANGE, in_place=ops.gelu_),
    Row(ops.geluerf, gelu("none"), RANGE, in_place=ops.geluerf_),
    Row(ops.swish, lambda t: torch.nn.functional.silu(t), RANGE, in_place=ops.swish_),
    Row(ops.sigmoid, lambda t: t.sigmoid(), RANGE),
    Row(ops.tanh, lambda t: t.tanh(), RANGE),
    Row(ops.softmax, lambda t, axis: t.flatten(axis).softmax(-1).view(t.shape), ROWS_OF),
    Row(ops.log_softmax, lambda t, axis: t.flatten(axis).log_softmax(-1).view(t.shape), ROWS_OF),
]
