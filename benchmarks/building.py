"""xljax's own share of compiling, without XLA, and how it grows with the program."""

import statistics
import time

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import in_fresh_process, seconds
from xljax import ops

TITLE = "Building, validating and tracing, without XLA"
NAMES = ["build-1k", "build-10k"]
TARGET = 100e-6


def chain(count):
    """Return a program of about `count` ops: residual layers, with an in-place op in each."""
    ir = xljax.Ir()
    with ir.main_graph:
        w, b = xljax.variable(np.eye(8, dtype=np.float32)), xljax.variable(np.ones(8, np.float32))
        x = ops.host_load(xljax.h2d_stream((4, 8), xljax.float32))
        for _ in range(count // 4):
            x = x + ops.relu_(x @ w + b)
        ops.host_store(xljax.d2h_stream(x.shape, x.dtype), x)
    return ir


def measure(count):
    chain(4).to_jaxpr()  # what happens only once in a process is not a cost of each op
    start = time.perf_counter()
    ir = chain(count)
    return time.perf_counter() - start, seconds(ir.to_jaxpr), len(ir.main_graph.ops)


def row(name, layout, quick):
    size = 1000 * int(name.removeprefix("build-").removesuffix("k"))
    rounds = [in_fresh_process(measure, size) for _ in range(1 if quick else 3)]
    build, trace, count = map(statistics.median, zip(*rounds))
    return {
        "Name": name,
        "Ops": f"{count:,}",
        "Build": duration(build),
        "Validate and trace": duration(trace),
        "Build, an op": judged(build / count, TARGET, duration),
        "Target": duration(TARGET),
        "In all, an op": duration((build + trace) / count),
    }
