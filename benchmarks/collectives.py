"""What each collective costs, beside a run without one."""

import contextlib

import numpy as np

import xljax
from benchmarks.reporting import duration
from benchmarks.timing import interleaved
from xljax import ops
from xljax.ops import collectives

TITLE = "A run that accumulates a collective of 512 by 512 floats on each of 4 replicas"
NAMES = ["collectives: one group", "collectives: pairs"]
REPLICAS, SIDE = 4, 512


def ring(x, group):
    pairs = [(rank, (rank + 1) % group.group_size) for rank in range(group.group_size)]
    return collectives.replicated_permute(x, pairs, group)


FUNCTIONS = {
    "None": lambda x, group: x,
    "Sum": lambda x, group: collectives.replicated_all_reduce(x, "add", group),
    "Maximum": lambda x, group: collectives.replicated_all_reduce(x, "max", group),
    "Reduce-scatter": lambda x, group: collectives.replicated_reduce_scatter(x, "add", group),
    "Gather": lambda x, group: collectives.replicated_all_gather(x, 1, group),
    "Slice": lambda x, group: collectives.replicated_slice(x, 1, group),
    "All-to-all": lambda x, group: collectives.replicated_all_to_all(x, 1, 0, group),
    "Permute": ring,
}


def session_for(function, stride, layout):
    ir = xljax.Ir(replication=REPLICAS)
    ir.options.replica_layout = layout
    with ir.main_graph, xljax.in_sequence():
        each = ir.replica_grouping(group_size=1)
        x = xljax.variable(np.ones((REPLICAS, SIDE, SIDE), np.float32), replica_grouping=each)
        y = function(x, ir.replica_grouping(stride=stride))
        total = xljax.variable(np.zeros((REPLICAS, *y.shape), np.float32), replica_grouping=each)
        ops.add_(total, y)
    return xljax.Session(ir, "ipu_model")


def row(name, layout, quick):
    stride = NAMES.index(name) + 1
    with contextlib.ExitStack() as stack:
        runs = {
            title: stack.enter_context(session_for(function, stride, layout)).run
            for title, function in FUNCTIONS.items()
        }
        times = interleaved(runs, 1 if quick else 9, 0.02)
    return {"Name": name, **{title: duration(time) for title, time in times.items()}}
