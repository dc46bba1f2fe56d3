"""Starting the `xljax` command, and looking at what it does."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
TIMEOUT = 200
ENVIRONMENT = {
    **{k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "OMPI_"))},
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "compat")]),
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # as compiling takes most of these tests' time
}
COMMAND = sys.executable, "-c", "from xljax_launcher.command import main; raise SystemExit(main())"


@contextlib.contextmanager
def launched(folder, *arguments, environment=(), command=(*COMMAND, "run")):
    """Give a running launcher, and end whatever is left of it afterwards."""
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=folder,
        env=ENVIRONMENT | dict(environment),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.terminate()


def finish(launcher):
    out, err = launcher.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(launcher.args, launcher.returncode, out, err)


def launch(folder, *arguments, **options):
    with launched(folder, *arguments, **options) as launcher:
        return finish(launcher)


def await_lines(launcher, word, count):
    """Read output up to the last of so many lines with a word. Return those, split into words."""
    lines = (line.split() for line in launcher.stdout if word in line.split())
    found = [words for _, words in zip(range(count), lines)]
    assert len(found) == count, launcher.stderr.read()
    return sorted(found)


def descendants(launcher):
    return psutil.Process(launcher.pid).children(recursive=True)


def living(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
