"""The time of a whole training step, in each framework."""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import jax
import numpy as np

from benchmarks.reporting import duration, judged
from benchmarks.timing import in_fresh_process, interleaved
from benchmarks.trainers import with_jax, with_xljax
from benchmarks.workloads.table import ROWS
from xljax.device.replicas import cpu_devices

TITLE = "Training: the time of one run"
NAMES = list(ROWS)
TOLERANCE = 2e-4
OVER_LIMIT = {"small-x1": 1.15}


@contextmanager
def all_trainers(workload, layout="auto", devices=None):
    """Yield each implementation's training function, by name."""
    trainers = {
        "xljax": with_xljax.trainer(workload, layout),
        "JAX": with_jax.trainer(workload, devices),
    }
    if find_spec("torch"):
        from benchmarks.trainers import with_torch

        trainers["PyTorch"] = with_torch.trainer(workload)
    if workload.replicas > 1:
        # A client with one device has the thread pool that a plain `jit` user would have.
        trainers["Limit"] = with_jax.jit_trainer(workload, cpu_devices(1)[0])
    with ExitStack() as stack:
        yield {name: stack.enter_context(trainer) for name, trainer in trainers.items()}


def check_agreement(workload, trainers, calls=3):
    """Raise AssertionError unless all give the same losses, averaged over the replicas."""
    losses = {
        name: np.concatenate([train().reshape(workload.steps, -1).mean(1) for _ in range(calls)])
        for name, train in trainers.items()
    }
    expected = losses.pop("JAX")
    if not expected[-workload.steps] < expected[0] * (1 - 5 * TOLERANCE):
        raise AssertionError(f"The losses {expected} fall too little to show a wrong update.")
    for name, actual in losses.items():
        np.testing.assert_allclose(actual, expected, TOLERANCE, err_msg=f"{name} differs from JAX")


def measure(workload, layout, quick):
    jax.config.update("jax_num_cpu_devices", workload.replicas)
    with all_trainers(workload, layout) as trainers:
        check_agreement(workload, trainers)
        return interleaved(trainers, *((1, 0.01) if quick else (9, 0.1)))


def row(name, layout, quick):
    title, workload, target = ROWS[name]
    times = in_fresh_process(measure, workload, layout, quick)
    times.setdefault("Limit", times["JAX"])  # on one replica they are the same program
    ours = times["xljax"]
    cells = {"Name": name, "Workload": title, "Replicas": workload.replicas}
    cells["Batch a replica"] = workload.batch
    cells |= {implementation: duration(time) for implementation, time in times.items()}
    cells |= {"xljax / JAX": judged(ours / times["JAX"], target), "Target": target}
    if "PyTorch" in times:
        cells["xljax / PyTorch"] = judged(ours / times["PyTorch"], 1)
    target = OVER_LIMIT.get(name, 1.1)
    return cells | {"xljax / Limit": judged(ours / times["Limit"], target), "Its target": target}
