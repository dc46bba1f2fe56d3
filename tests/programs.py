"""Programs that the tests of sessions and devices share, and a way to run code in a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

import xljax
from helpers import store
from xljax import ops


class Accumulator(NamedTuple):
    """Each run adds `x` to `w`, and sends the sum to `y`."""

    ir: xljax.Ir
    w: xljax.Variable
    x: xljax.HostToDeviceStream
    y: xljax.DeviceToHostStream


def accumulator(initial=(1.0, 2.0), replicas=1):
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph, xljax.in_sequence():
        w = xljax.variable(initial, name="w")
        x = xljax.h2d_stream(w.shape, w.dtype, "x")
        w += ops.host_load(x)
        y = store(w, "y")
    return Accumulator(ir, ir.main_graph.variables[0], x, y)


def echo(shape, dtype, transfers=1, replicas=1, copies=None):
    """Return a session that copies rows, by default all, from one stream to another, and both."""
    ir = xljax.Ir(replication=replicas)
    ir.num_host_transfers = transfers
    with ir.main_graph, xljax.in_sequence():
        x, y = xljax.h2d_stream(shape, dtype, "x"), xljax.d2h_stream(shape, dtype, "y")
        for _ in range(copies or transfers):
            ops.host_store(y, ops.host_load(x))
    return xljax.Session(ir, "ipu_model"), x, y


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def run_python(code, *arguments, check=True, **environment):
    """Run code in a new process that can import these helpers, and return the finished process."""
    path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    # PyTorch takes seconds to import, and no such code needs it.
    inherited.pop("XLJAX_REQUIRE_TORCH", None)
    code = f"import sys; sys.modules['torch'] = None\n{textwrap.dedent(code)}"
    process = subprocess.run(
        [sys.executable, "-W", "error", "-c", code, *map(str, arguments)],
        env=inherited | {"PYTHONPATH": os.pathsep.join(filter(None, path))} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process
