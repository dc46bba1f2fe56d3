"""What `import xljax` adds to `import jax`."""

import statistics
import subprocess
import sys

from benchmarks.reporting import duration, judged

TITLE = "Importing"
NAMES = ["import"]
TARGET = 0.3

SCRIPT = """
from time import perf_counter
start = perf_counter()
import jax
middle = perf_counter()
import xljax
print(middle - start, perf_counter() - middle)
"""


def row(name, layout, quick):
    rounds = [
        map(float, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
        for _ in range(1 if quick else 7)
    ]
    base, extra = map(statistics.median, zip(*rounds))
    return {
        "Name": name,
        "`import jax`": duration(base),
        "then `import xljax`": judged(extra, TARGET, duration),
        "Target": duration(TARGET),
    }
