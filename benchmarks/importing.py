"""What `import xljax` adds to `import jax`."""

import os
import statistics
import subprocess
import sys
import tempfile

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
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode. The first round writes it, and does not count.
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        _, *rounds = (
            map(float, subprocess.check_output([sys.executable, "-c", SCRIPT], env=env).split())
            for _ in range(2 if quick else 8)
        )
    base, extra = map(statistics.median, zip(*rounds))
    return {
        "Name": name,
        "`import jax`": duration(base),
        "then `import xljax`": judged(extra, TARGET, duration),
        "Target": duration(TARGET),
    }
