import numpy as np

import xljax
from op_table.rows import FLOATS, NUMBERS, Row, case, fixed, given, torch, x
from xljax import ops


def cast_to(name):
    cases = [case(t, xljax.dtype.from_name(name)) for t in (x(2, 3), x(), x(0), given([0, -1.9]))]
    return Row(
        ops.cast,
        lambda t, _: t if name in FLOATS else t.astype(name),
        cases,
        (*NUMBERS, "bool"),
        "numpy",
        gradient=name in FLOATS,
        result_dtype=name,
        tolerance={
            "float16": {"float32": 4e-3},
            "bfloat16": {"float32": 3e-2, "float16": 3e-2},
        }.get(name, {}),
    )


def as_torch(dtype):
    return torch.float8_e4m3fnuz if dtype is xljax.float8_143 else torch.float8_e5m2fnuz


def float8_rows(dtype):
    every_byte = fixed(np.arange(256, dtype=np.uint8).view(dtype.as_numpy()), dtype.as_numpy())
    return [
        Row(
            ops.pow2scale_cast_to_fp8,
            lambda t, n, _: (t * 2.0**n).to(as_torch(dtype)).view(torch.uint8),
            [
                case(x(4, 8), fixed(0), dtype),
                case(x(32), fixed(-9), dtype),
                case(given([0.75, 124, 123, -0.0, np.inf, np.nan, 40000]), fixed(1), dtype),
                case(x(), fixed(3), dtype),
                case(x(0), fixed(3), dtype),
            ],
            gradient=False,
            result_dtype=dtype.as_numpy(),
        ),
        *(
            Row(
                ops.pow2scale_cast_from_fp8,
                lambda t, n, _: t.to(torch.uint8).view(as_torch(dtype)).double() * 2.0 ** int(n),
                [case(every_byte, fixed(n), xljax.dtype.from_name(wide)) for n in (0, -32, -3, 31)],
                (wide,),
                gradient=False,
                tolerance={wide: 0},
            )
            for wide in FLOATS
        ),
    ]


ROWS = [
    *map(cast_to, (*NUMBERS, "bool")),
    *float8_rows(xljax.float8_143),
    *float8_rows(xljax.float8_152),
]
