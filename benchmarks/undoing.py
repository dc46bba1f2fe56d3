"""What it costs that a run which stores at a run-time offset can be undone."""

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import interleaved
from xljax import ops

TITLE = "A run that stores one entry of 1,024 elements, by the number of variables in the buffer"
NAMES = ["undo"]
COUNTS = (10, 1000)
TARGET = 1.2


def session_for(count):
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((1024,), xljax.float32, count)
        for entry in range(count):
            xljax.remote_variable(np.zeros(1024, np.float32), buffer, entry)
        ops.remote_store(buffer, xljax.variable(3), xljax.variable(np.ones(1024, np.float32)))
    return xljax.Session(ir)


def row(name, layout, quick):
    first, second = map(session_for, COUNTS)
    with first, second:
        times = interleaved(dict(zip(COUNTS, (first.run, second.run))), 1 if quick else 9, 0.02)
    cells = {f"{count:,} variables": duration(time) for count, time in times.items()}
    return {
        "Name": name,
        **cells,
        "Ratio": judged(times[1000] / times[10], TARGET),
        "Target": TARGET,
    }
