"""Results as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import xljax


def machine():
    """Return a sentence about the hardware and the versions."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = found[1] if found else platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = [f"Python {platform.python_version()}", f"xljax {xljax.__version__}"]
    for package in ("jax", "jaxlib", "numpy", "torch"):
        versions += [f"{package} {d.version}" for d in metadata.distributions(name=package)][:1]
    return f"{processor}, {cores} cores, {platform.system()}. {', '.join(versions)}."


def duration(seconds):
    if abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.2f} ms" if abs(seconds) < 0.1 else f"{seconds:.3f} s"


def mebibytes(count):
    return f"{count / 2**20:.1f} MiB"


def judged(value, target, show="{:.2f}".format):
    """Return a value as text, marked if it is above its target."""
    return show(value) if value <= target else f"**{show(value)} (miss)**"


def print_table(title, rows):
    """Print rows as they come, each a dict from heading to cell. No rows print nothing."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n### {title}\n\n| {' | '.join(row)} |\n|{' --- |' * len(row)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
