"""Trains and saves for ever, with a child process. Both ignore SIGTERM."""

import itertools
import os
import signal
import subprocess

import numpy as np

import xljax
from xljax import ops

ir = xljax.Ir("popdist")
with ir.main_graph:
    first, second = (xljax.variable(np.zeros(100_000, np.float32), name=n) for n in "ab")
    one = ops.collectives.replicated_all_reduce(xljax.variable(1.0), "mean")
    for variable in first, second:
        variable += one

signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)

with xljax.Session(ir, "ipu_model") as session:
    for step in itertools.count():
        session.run()
        session.save("last.safetensors")
        if step == 0:
            print("ready", os.getpid())
