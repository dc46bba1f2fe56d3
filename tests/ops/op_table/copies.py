import numpy as np

import xljax
from op_table.arithmetic import ELEMENTS
from op_table.rows import Row, case, x
from op_table.shapes import row
from xljax import ops

ROWS = [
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
