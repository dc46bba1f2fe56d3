"""Compiling many calls of one graph: as they are, inlined, and on 2 packed or spread replicas."""

import math
import time
import warnings

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import in_fresh_process, seconds
from xljax import ops
from xljax.tracing import outlining

TITLE = "Compiling many calls of a graph of 100 ops (calls are kept only from JAX 0.11)"
NAMES = ["reuse-48", "reuse-100"]
TARGET = 1.5


def layers(x, w, b):
    for _ in range(25):
        x = ops.tanh(x @ w * b + b)
    return x


def measure(calls, inlined=False, replicas=1, layout="auto"):
    warnings.filterwarnings("ignore", "XLA has to compile")
    if inlined:
        outlining.BIG_PROGRAM = math.inf
    ir = xljax.Ir(replication=replicas)
    ir.options.replica_layout = layout
    with ir.main_graph:
        stream = xljax.h2d_stream((32, 64), xljax.float32)
        x, w, b = ops.host_load(stream), xljax.variable(np.eye(64)), xljax.variable(np.ones(64))
        graph = ir.create_graph(layers, x, w, b)
        for _ in range(calls):
            (x,) = ops.call(graph, x, w, b)
        ops.host_store(xljax.d2h_stream(x.shape, x.dtype), x)
    inputs = {stream: np.ones((replicas,) * (replicas > 1) + stream.shape, np.float32)}
    start = time.perf_counter()
    with xljax.Session(ir, "ipu_model") as session:
        session.run(inputs)
        first = time.perf_counter() - start
        return first, min(seconds(lambda: session.run(inputs)) for _ in range(10))


def row(name, layout, quick):
    calls = int(name.removeprefix("reuse-"))
    cells = {"Name": name, "Calls": calls}
    for label, inlined in (("kept", False), ("inlined", True)):
        first, later = in_fresh_process(measure, calls, inlined)
        cells |= {f"First result, {label}": duration(first), f"A run, {label}": duration(later)}
    packed, spread = (
        in_fresh_process(measure, calls, False, 2, layout)[0] for layout in ("packed", "spread")
    )
    return cells | {
        "2 replicas, spread": duration(spread),
        "Packed / spread": judged(packed / spread, TARGET),
        "Target": TARGET,
    }
