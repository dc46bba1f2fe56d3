"""How much a float16 or bfloat16 matrix product costs, relative to a float32 one.

The operands and the result are variables, so a run moves no data to or from the host.
"""

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import interleaved
from xljax import ops

TITLE = "A 1024-square matrix product"
NAMES = ["float16", "bfloat16"]
TARGET = 1.5


def matmul_session(dtype):
    rng = np.random.default_rng(0)
    ir = xljax.Ir()
    with ir.main_graph:
        lhs, rhs, result = (xljax.variable(rng.normal(size=(1024, 1024)), dtype) for _ in range(3))
        ops.var_updates.copy_var_update_(result, lhs @ rhs)
    return xljax.Session(ir)


def row(name, layout, quick):
    with matmul_session(name) as half, matmul_session(xljax.float32) as single:
        times = interleaved({"16 bits": half.run, "float32": single.run}, 1 if quick else 9, 0.1)
    cells = {"Name": name} | {dtype: duration(time) for dtype, time in times.items()}
    ratio = times["16 bits"] / times["float32"]
    return cells | {"16 bits / float32": judged(ratio, TARGET), "Target": TARGET}
