import numpy as np

from op_table.arithmetic import ELEMENTS
from op_table.rows import NUMBERS, Row, case, given, positive, torch
from xljax import ops

AT_ZERO = [*ELEMENTS, case(given([0, -1, 1]))]
POSITIVE = [case(positive(2, 3)), case(positive()), case(positive(0))]

ROWS = [
    Row(ops.abs, abs, AT_ZERO, NUMBERS),
    Row(ops.sign, lambda t: t.sign(), AT_ZERO, NUMBERS),
    Row(ops.ceil, lambda t: torch.ceil(t), AT_ZERO, NUMBERS),
    Row(ops.floor, lambda t: torch.floor(t), AT_ZERO, NUMBERS),
    Row(ops.sqrt, np.sqrt, POSITIVE, NUMBERS, "numpy"),
    Row(ops.rsqrt, lambda t: t**-0.5, POSITIVE, library="numpy"),
    Row(ops.sin, np.sin, ELEMENTS, library="numpy"),
    Row(ops.cos, np.cos, ELEMENTS, library="numpy"),
    Row(ops.exp, np.exp, ELEMENTS, library="numpy", in_place=ops.exp_),
    Row(ops.log, np.log, POSITIVE, NUMBERS, "numpy"),
    Row(ops.log2, np.log2, POSITIVE, library="numpy"),
]
