"""The time to make a Session for a program that trains in phases, under several conditions.

A row's ratio is its time over that of a plain Session. The row `compile-baseline` needs
`XLJAX_BASELINE`, the path of another checkout of xljax, and gives this one's time over that one's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import seconds
from benchmarks.workloads import phased

TITLE = "Making the Session of a program that trains in phases, on 2 replicas"
KINDS = ["plain", "cached", "watch", "debug_nans"] + ["baseline"] * ("XLJAX_BASELINE" in os.environ)
NAMES = [f"compile-{kind}" for kind in KINDS]
ROOT = Path(__file__).parent.parent
TARGETS = {"plain": 1, "cached": 0.1, "watch": 3, "debug_nans": 3, "baseline": 0.2}
OWN_SHARE = 0.1


def measure(kind, layout):
    """Print the time to make the Session, XLA's part of it, and the time of a run."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda *event, **_: events.append(event))
    ir, inputs, hidden = phased.build(layout)
    options = {"watch": {"watch": [hidden]}, "debug_nans": {"debug_nans": True}}.get(kind, {})
    start = time.perf_counter()
    session = xljax.Session(ir, "ipu_model", **options)
    total = time.perf_counter() - start
    xla = sum(spent for name, spent in events if name.endswith("backend_compile_duration"))
    with session:
        print(json.dumps([total, xla, min(seconds(lambda: session.run(inputs)) for _ in range(9))]))


def launch(kind, layout, source=ROOT, **variables):
    # The interpreter takes `xljax` from the working directory, and the benchmark from here.
    load = f"import sys, xljax; sys.path.insert(0, {str(ROOT)!r}); from benchmarks import compiling"
    command = [sys.executable, "-c", f"{load}; compiling.measure({kind!r}, {layout!r})"]
    return json.loads(subprocess.check_output(command, cwd=source, env=os.environ | variables))


def against_plain(kind, layout):
    """Return the time of a plain Session, and then the measurements for a kind."""
    with tempfile.TemporaryDirectory() as directory:
        cache = {"POPXL_CACHE_DIR": directory} if kind == "cached" else {}
        source = os.environ["XLJAX_BASELINE"] if kind == "baseline" else ROOT
        plain = launch("plain", layout, **cache)
        return plain[0], *(plain if kind == "plain" else launch(kind, layout, source, **cache))


def row(name, layout, quick):
    kind = name.removeprefix("compile-")
    rounds = [against_plain(kind, layout) for _ in range(1 if quick else 3)]
    plain, total, xla, run = map(statistics.median, zip(*rounds))
    share = 1 - xla / total
    ratio = plain / total if kind == "baseline" else total / plain
    return {
        "Name": name,
        "Session": duration(total),
        "Outside XLA": judged(share, OWN_SHARE if kind == "plain" else 1, "{:.0%}".format),
        "Ratio": judged(ratio, TARGETS[kind]),
        "Target": TARGETS[kind],
        "A run": duration(run),
    }
