"""Compiling a program that calls one graph many times, with that graph kept as a call and not."""

import math
import time

import numpy as np

import xljax
from benchmarks.reporting import duration
from benchmarks.timing import in_fresh_process, seconds
from xljax import ops
from xljax.tracing import outlining

TITLE = "Compiling many calls of a graph of 100 ops (calls are kept only from JAX 0.11)"
NAMES = ["reuse-4k", "reuse-10k"]


def layers(x, w, b):
    for _ in range(25):
        x = ops.tanh(x @ w * b + b)
    return x


def measure(calls, inlined):
    if inlined:
        outlining.BIG_PROGRAM = math.inf
    ir = xljax.Ir()
    with ir.main_graph:
        x, w, b = (xljax.variable(a) for a in (np.ones((32, 64)), np.eye(64), np.ones(64)))
        graph = ir.create_graph(layers, x, w, b)
        for _ in range(calls):
            (x,) = ops.call(graph, x, w, b)
        ops.host_store(xljax.d2h_stream(x.shape, x.dtype), x)
    start = time.perf_counter()
    with xljax.Session(ir) as session:
        session.run()
        return time.perf_counter() - start, min(seconds(session.run) for _ in range(10))


def row(name, layout, quick):
    calls = 10 * int(name.removeprefix("reuse-").removesuffix("k"))
    cells = {"Name": name, "Calls": calls}
    for label, inlined in (("kept", False), ("inlined", True)):
        first, later = in_fresh_process(measure, calls, inlined)
        cells |= {f"First result, {label}": duration(first), f"A run, {label}": duration(later)}
    return cells
