"""Compiling and running pipelines of 4 and 16 stages."""

import time

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import in_fresh_process, seconds
from xljax import ops
from xljax.transforms import Stage, pipeline

TITLE = "Pipelines of 32 micro-batches: building and compiling 16 stages, against 4"
NAMES = ["pipeline-infer-x1", "pipeline-train-x1", "pipeline-infer-x2", "pipeline-train-x2"]
MICRO_BATCHES = 32
TARGET = 4.5


def block(x, w, b):
    return x + ops.tanh(ops.gelu(x @ w + b) @ w)


def build(stages, trains, replicas, layout, rows=16, width=64):
    rng = np.random.default_rng(0)
    ir = xljax.Ir(replication=replicas)
    ir.options.replica_layout = layout
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream((MICRO_BATCHES, rows, width), xljax.float32)
        weights = [
            [
                xljax.variable(rng.normal(size=s) / width, xljax.float32)
                for s in ((width,) * 2, width)
            ]
            for _ in range(stages)
        ]
        graph = ir.create_graph(block, xljax.TensorSpec((rows, width), xljax.float32), *weights[0])
        first = Stage(graph, ops.host_load(stream), *weights[0])
        (outputs,), grads = pipeline(
            [first, *(Stage(graph, *own) for own in weights[1:])],
            MICRO_BATCHES,
            grads_required=[w for own in weights for w in own if trains],
        )
        for w, grad in grads.items():
            with xljax.ipu(w.ipu):
                mean = ops.collectives.replicated_all_reduce(grad, "mean")
                ops.var_updates.accumulate_(w, mean, -1e-6)
        with xljax.ipu(outputs.ipu):
            ops.host_store(xljax.d2h_stream(outputs.shape, outputs.dtype), outputs)
    shape = (replicas,) * (replicas > 1) + stream.shape
    return ir, {stream: rng.normal(size=shape).astype(np.float32)}


def measure(stages, *options):
    """Return the wall and the processor time until there is a session, and the time of a run."""
    xljax.Session(build(1, *options)[0], "ipu_model")  # pays for what a process does only once
    wall, processor = time.perf_counter(), time.process_time()
    ir, inputs = build(stages, *options)
    session = xljax.Session(ir, "ipu_model")
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    with session:
        return wall, processor, min(seconds(lambda: session.run(inputs)) for _ in range(20))


def row(name, layout, quick):
    options = "train" in name, int(name.rpartition("x")[2]), layout
    few, many = (in_fresh_process(measure, stages, *options) for stages in (4, 16))
    return {
        "Name": name,
        "4 stages": duration(few[0]),
        "16 stages": duration(many[0]),
        "Ratio": judged(many[0] / few[0], TARGET, "{:.1f}".format),
        "Target": TARGET,
        "Ratio of processor time": f"{many[1] / few[1]:.1f}",
        "A run, 4 stages": duration(few[2]),
        "A run, 16 stages": duration(many[2]),
    }
