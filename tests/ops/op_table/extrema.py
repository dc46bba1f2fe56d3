import functools

import numpy as np

from op_table.arithmetic import BROADCASTS, ELEMENTS
from op_table.rows import NUMBERS, Row, case, x
from xljax import ops

SEVERAL = [*BROADCASTS, case(x(3)), case(x(3), x(2, 1), x())]


def clip(t, min=-np.inf, max=np.inf):
    return np.clip(t, *(np.trunc([min, max]) if t.dtype.kind == "i" else (min, max)))


ROWS = [
    Row(ops.maximum, lambda *ts: functools.reduce(np.maximum, ts), SEVERAL, NUMBERS, "numpy"),
    Row(ops.minimum, lambda *ts: functools.reduce(np.minimum, ts), SEVERAL, NUMBERS, "numpy"),
    Row(
        ops.clip,
        clip,
        [*ELEMENTS, case(x(9), -0.5, 1.5), case(x(9), min=0), case(x(9), -1e30, 0.25)],
        NUMBERS,
        "numpy",
    ),
]
