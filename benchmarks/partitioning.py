"""The time to partition a deep model's training step, and to size plans for Llama."""

import re
import sys
import time
from pathlib import Path

from jax.sharding import PartitionSpec as P

import xljax
from benchmarks import plans
from benchmarks.reporting import duration, judged, mebibytes
from benchmarks.timing import in_fresh_process
from xljax import ops, parallel, trees

TITLE = "Partitioning and comparing, without compiling"
SECONDS = {"partition-32-layers": 5, "compare-7B": 60, "compare-70B": 60}
NAMES = list(SECONDS)


def partitioning():
    batch = plans.tokens()
    with xljax.Ir().main_graph as graph, xljax.in_sequence():
        model = trees.variables(plans.transformer(layers=32), "model")
        stream = xljax.h2d_stream(batch.shape, batch.dtype)
        _, grads = trees.value_and_grad(xljax.custom_op(plans.loss))(model, ops.host_load(stream))
        trees.Optimizer(plans.OPTIMIZER, model).update_(grads)
    specs = {w[name]: P(None, "tensor") for w in model["blocks"] for name in ("q", "k", "v", "up")}
    specs |= {w[name]: P("tensor") for w in model["blocks"] for name in ("o", "down")}
    return lambda: parallel.partition(
        graph.ir, {"data": 2, "tensor": 2}, specs | {stream: P("data")}
    )


def comparing(shape):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from llama import compare

    return lambda: compare.costs(compare.SHAPES[shape], length=512)


def measure(name):
    kind, _, shape = name.partition("-")
    function = partitioning() if kind == "partition" else comparing(shape)
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    # `resource` would give the peak of the process that this one was forked from.
    return seconds, 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    )


def row(name, layout, quick):
    seconds, peak = in_fresh_process(measure, name)
    return {
        "Name": name,
        "Time": judged(seconds, SECONDS[name], duration),
        "Target": duration(SECONDS[name]),
        "Peak memory of the process": mebibytes(peak),
    }
