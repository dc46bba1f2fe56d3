"""The time from the first op to the first result, with nothing cached."""

import statistics
import time

import jax

from benchmarks.reporting import duration, judged
from benchmarks.timing import in_fresh_process
from benchmarks.trainers import with_jax, with_xljax
from benchmarks.workloads.table import ROWS

TITLE = "From the first op to the first result"
NAMES = [f"first-{model}-x{count}" for model in ("small", "transformer") for count in (1, 4)]
TARGET = 1.3


def fresh_trainer(framework, workload, layout):
    """Return a trainer that has not started, in a process in which JAX has not either."""
    _ = workload.weights, workload.split_batch()  # made now, so that they are not measured
    if framework == "xljax":
        return with_xljax.trainer(workload, layout)
    jax.config.update("jax_num_cpu_devices", workload.replicas)
    return with_jax.trainer(workload)


def measure(framework, workload, layout):
    trainer = fresh_trainer(framework, workload, layout)
    start = time.perf_counter()
    with trainer as train:
        train()
        return time.perf_counter() - start


def row(name, layout, quick):
    title, workload, _ = ROWS[name.removeprefix("first-")]
    rounds = [
        [in_fresh_process(measure, framework, workload, layout) for framework in ("xljax", "JAX")]
        for _ in range(1 if quick else 3)
    ]
    ours, theirs = map(statistics.median, zip(*rounds))
    return {
        "Name": name,
        "Workload": title,
        "Replicas": workload.replicas,
        "xljax": duration(ours),
        "JAX": duration(theirs),
        "xljax / JAX": judged(ours / theirs, TARGET),
        "Target": TARGET,
    }
