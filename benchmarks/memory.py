"""Resident memory, above that of a process which has made its imports and data. Needs Linux."""

import ctypes
import gc
import mmap
from pathlib import Path

from benchmarks.first_result import fresh_trainer
from benchmarks.reporting import judged, mebibytes
from benchmarks.timing import in_fresh_process
from benchmarks.workloads.table import ROWS

STATM = Path("/proc/self/statm")
RUNS = {"small-x1": 10_000, "small-x4": 10_000, "wide-x1": 100, "wide-x4": 100}

TITLE = "Resident memory"
NAMES = [f"memory-{name}" for name in RUNS] if STATM.exists() else []
TARGET = 1.1


def resident():
    """Return the bytes in use, without those that the allocator merely keeps for later."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return int(STATM.read_text().split()[1]) * mmap.PAGESIZE


def measure(framework, workload, layout, warm_up, runs):
    """Return the memory once warm, after more runs, and after dropping everything."""
    trainer = fresh_trainer(framework, workload, layout)
    before, sizes = resident(), []
    with trainer as train:
        for count in (warm_up, runs):
            for _ in range(count):
                train()
            sizes.append(resident() - before)
    del trainer, train
    return *sizes, resident() - before


def row(name, layout, quick):
    key = name.removeprefix("memory-")
    workload = ROWS[key].workload
    warm_up, runs = (3, RUNS[key] // 100) if quick else (30, RUNS[key])
    ours, later, left = in_fresh_process(measure, "xljax", workload, layout, warm_up, runs)
    theirs, _, their_left = in_fresh_process(measure, "JAX", workload, layout, warm_up, 0)
    copies = sum(weight.nbytes for weight in workload.weights)
    return {
        "Name": name,
        "xljax": mebibytes(ours),
        "JAX": mebibytes(theirs),
        "Host copies": mebibytes(copies),
        "xljax / (JAX + copies)": judged(ours / (theirs + copies), TARGET),
        "Target": TARGET,
        "Growth": f"{mebibytes(later - ours)} in {runs:,} runs",
        "Left when dropped": mebibytes(left),
        "Left by JAX": mebibytes(their_left),
    }
