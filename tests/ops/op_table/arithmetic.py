import operator

from op_table.rows import NUMBERS, Row, case, x
from xljax import ops

BROADCASTS = [
    case(x(2, 3), x(2, 3)),
    case(x(2, 3), x(3)),
    case(x(2, 1), x(4, 1, 3)),
    case(x(), x()),
    case(x(0, 3), x(1, 3)),
]

ROWS = [
    Row(ops.add, operator.add, BROADCASTS, NUMBERS, "numpy", in_place=ops.add_),
    Row(ops.mul, operator.mul, BROADCASTS, NUMBERS),
]
