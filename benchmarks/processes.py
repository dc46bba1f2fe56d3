"""The time of a data-parallel step whose replicas are in two processes, against one."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.reporting import duration
from benchmarks.timing import seconds
from benchmarks.trainers import with_xljax
from benchmarks.training import TOLERANCE
from benchmarks.workloads.table import ROWS

TITLE = "Training on 4 replicas under `xljax run`: the time of one step"
WORKLOADS = {f"processes-{n}": f"{n}-x4" for n in ("small", "loop", "transformer", "wide")}
NAMES = list(WORKLOADS)


def measure(name, layout, rounds):
    """Print the first losses and the time of a step. All instances make the same calls."""
    workload = ROWS[name].workload
    with with_xljax.trainer(workload, layout, launched=True) as train:
        losses = [float(train().mean()) for _ in range(3)]
        times = [seconds(train, 5) for _ in range(int(rounds))]
    print(json.dumps([losses, statistics.median(times) / workload.steps]))


def launch(instances, *arguments):
    """Return the mean losses of all instances, and the time of the slowest."""
    command = [sys.executable, "-m", "xljax", "run", "--num-replicas", 4, "--num-instances"]
    paths = filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
    output = subprocess.check_output(
        [*map(str, [*command, instances, __file__, *arguments])],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"},
    )
    losses, times = zip(*(json.loads(line.partition(b" ")[2]) for line in output.splitlines()))
    return np.mean(losses, axis=0), max(times)


def row(name, layout, quick):
    title, workload, _ = ROWS[WORKLOADS[name]]
    arguments = WORKLOADS[name], layout, 1 if quick else 9
    (expected, one), (losses, two) = launch(1, *arguments), launch(2, *arguments)
    np.testing.assert_allclose(losses, expected, TOLERANCE)
    return {
        "Name": name,
        "Workload": title,
        "Weights": f"{sum(weight.size for weight in workload.weights):,}",
        "1 process": duration(one),
        "2 processes": duration(two),
        "2 / 1": f"{two / one:.1f}",
    }


if __name__ == "__main__":
    measure(*sys.argv[1:])
