"""Trains and saves for ever, with a child process. If `stubborn`, both ignore SIGTERM."""

import os
import signal
import subprocess
import sys

import numpy as np

import xljax
from xljax import ops

STUBBORN = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(600)"
how = sys.argv[1]

ir = xljax.Ir("popdist")
with ir.main_graph:
    first, second = (xljax.variable(np.zeros(100_000, np.float32), name=n) for n in "ab")
    one = ops.collectives.replicated_all_reduce(xljax.variable(1.0), "mean")
    for variable in first, second:
        variable += one

if how == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
command = [sys.executable, "-c", STUBBORN if how == "stubborn" else "print(); input()"]
child = subprocess.Popen(command, stdin=-1, stdout=-1, start_new_session=True)
child.stdout.readline()

try:
    with xljax.Session(ir, "ipu_model") as session:
        session.run()
        session.save("last.safetensors")
        print("ready", os.getpid(), child.pid)
        while True:
            session.run()
            session.save("last.safetensors")
finally:
    print("tidied up")
