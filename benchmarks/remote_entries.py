"""How the time of a run grows with the number of entries in its remote buffer.

Each program touches the same few entries, so the ratio should be close to 1.
"""

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import interleaved
from xljax import ops

TITLE = "A run that transfers remote entries of 1,024 elements, by the size of the buffer"
TARGET = 1.5
WIDTH = 1024
SIZES = (8, 8192)


def load(buffer, offset, x):
    return ops.remote_load(buffer, offset)


def store(buffer, offset, x):
    ops.remote_store(buffer, offset, x)
    return x


def load_then_store(buffer, offset, x):
    old = ops.remote_load(buffer, offset)
    ops.remote_store(buffer, 5, x)
    return old


def as_graph(body, buffer, offset, x):
    def function(x, offset):
        with xljax.in_sequence():
            return body(buffer, offset, x)

    return xljax.gir().create_graph(function, x, offset)


def loop(buffer, offset, x):
    return ops.repeat(as_graph(load_then_store, buffer, offset, x), 20, x, offset)[0]


def branch(buffer, offset, x):
    graphs = [as_graph(body, buffer, offset, x) for body in (load_then_store, load)]
    return ops.conditional(xljax.variable(True), *graphs, [x, offset], [x, offset])[0]


def session_for(pattern, dtype, entries):
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((WIDTH,), dtype, entries)
        x = xljax.variable(np.ones(WIDTH, np.float32), dtype)
        ops.host_store(xljax.d2h_stream(x.shape, dtype), pattern(buffer, xljax.variable(3), x))
    return xljax.Session(ir)


PATTERNS = {f"remote-{p.__name__}": p for p in (load, store, load_then_store, loop, branch)}
NAMES = list(PATTERNS)


def row(name, layout, quick):
    cells = {"Name": name}
    for dtype in (xljax.float32, xljax.float8_143):
        first, second = (session_for(PATTERNS[name], dtype, entries) for entries in SIZES)
        with first, second:
            times = interleaved(dict(zip(SIZES, (first.run, second.run))), 1 if quick else 9, 0.02)
        small, large = times.values()
        cells[f"{dtype.name}, {SIZES[0]} entries"] = duration(small)
        cells[f"{dtype.name}, {SIZES[1]:,} / {SIZES[0]}"] = judged(large / small, TARGET)
    return cells | {"Target": TARGET}
