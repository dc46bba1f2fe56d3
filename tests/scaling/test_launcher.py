"""The `xljax run` command, with real processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import safetensors.numpy

from launching import (
    ENVIRONMENT,
    HERE,
    ROOT,
    TIMEOUT,
    await_lines,
    descendants,
    finish,
    free_port,
    launch,
    launched,
    living,
)
from xljax_launcher import command

TWO = "--num-instances", 2
SUM = """
import sys, popdist, xljax
from xljax import ops
ir = xljax.Ir("popdist")
with ir.main_graph:
    x, y = xljax.h2d_stream((), xljax.int32), xljax.d2h_stream((), xljax.int32)
    ops.host_store(y, ops.collectives.replicated_all_reduce(ops.host_load(x)))
with xljax.Session(ir) as session:
    print("sum", session.run({x: 10 + popdist.getInstanceIndex()})[y].tolist())
"""


def test_killing_an_instance_ends_all_processes_and_leaves_a_whole_checkpoint(tmp_path):
    with launched(tmp_path, *TWO, HERE / "stubborn_training.py") as launcher:
        instances = [int(words[2]) for words in await_lines(launcher, "ready", 2)]
        processes = descendants(launcher)
        assert len(processes) == 4
        sockets = [s for process in processes for s in process.net_connections()]
        os.kill(instances[0], signal.SIGKILL)
        job = finish(launcher)
    assert job.returncode == 128 + signal.SIGKILL
    assert job.stderr.splitlines()[-1].startswith("xljax run: instance 0 was killed by signal 9")
    assert living(processes) == []
    saved = safetensors.numpy.load_file(tmp_path / "last.safetensors")
    (steps,) = np.unique([saved["a"], saved["b"]])
    assert steps >= 1

    # The coordinator, and Gloo in each instance.
    assert sum(s.status == psutil.CONN_LISTEN for s in sockets) == 3
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}


def test_ctrl_c_interrupts_a_busy_instance_and_one_that_waits_for_it(tmp_path):
    (tmp_path / "script.py").write_text("""
import time, popdist
try:
    if popdist.getInstanceIndex() == 1:
        time.sleep(0.5)
        print("ready")
        time.sleep(600)
    popdist.synchronize()
except KeyboardInterrupt:
    raise SystemExit("interrupted")
""")
    with launched(tmp_path, *TWO, "script.py") as launcher:
        await_lines(launcher, "ready", 1)
        processes = descendants(launcher)
        launcher.send_signal(signal.SIGINT)
        job = finish(launcher)
    assert job.returncode == 130
    assert {"[0] interrupted", "[1] interrupted"} < {*job.stderr.splitlines()}
    assert job.stderr.endswith("xljax run: stopped by SIGINT\n")
    assert living(processes) == []


def test_a_script_runs_as_python_would_run_it_with_its_output_labelled(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("")
    (tmp_path / "code/script.py").write_text("""
import json, sys, time, neighbour, popart, popdist, popxl
options = popxl.Ir("popdist")._pb_ir.getSessionOptions()
number = popdist.getInstanceIndex()
print(json.dumps([__name__, sys.argv[1:], popdist.getNumIpusPerReplica(),
                  options.enableDistributedReplicatedGraphs, options.replicatedGraphCount,
                  options.globalReplicationFactor, options.globalReplicaOffset]))
assert popdist.isBackendInitialized()
assert popdist.execute_on_instances({1}, int, "7") == (7 if number else None)
print("no end of line" * (not number), end="", file=sys.stderr)
popdist.synchronize()
1 / 0 if number else time.sleep(600)
""")
    arguments = ["--num-instances", "a b", "$HOME;*", "--", "-h", ""]
    options = *TWO, "--num-replicas", 6, "--ipus-per-replica", 4
    # JAX skips this platform where there is no GPU, which leaves only the CPU that we add.
    job = launch(
        tmp_path, *options, "code/script.py", *arguments, environment={"JAX_PLATFORMS": "cuda"}
    )
    assert sorted(job.stdout.splitlines()) == [
        f"[{n}] " + json.dumps(["__main__", arguments, 4, True, 3, 6, 3 * n]) for n in range(2)
    ], job.stderr
    assert "[0] no end of line" in job.stderr.splitlines()
    assert job.stderr.endswith("xljax run: instance 1 failed with ZeroDivisionError\n")
    assert "runpy" not in job.stderr
    assert job.returncode == 1


def test_the_main_module_exits_with_the_status_of_its_one_instance(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(3)")
    main = sys.executable, "-P", ROOT / "xljax/__main__.py", "run"
    job = launch(tmp_path, "script.py", command=main)
    assert (job.returncode, job.stderr) == (3, "xljax run: instance 0 exited with status 3\n")


def test_a_waiting_host_dies_on_sigterm_and_a_busy_one_with_its_launcher(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, subprocess, popdist
if popdist.getInstanceIndex() == 0:
    subprocess.run("sleep 600 & echo ready; wait", shell=True, process_group=0)
print("ready", "--xla_cpu_collective_timeout_seconds=604800" in os.environ["XLA_FLAGS"])
popdist.synchronize()
""")
    options = *TWO, "--coordinator", f"127.0.0.1:{free_port()}", "--instance-index"
    with (
        launched(tmp_path, *options, 0, "script.py") as busy,
        launched(tmp_path, *options, 1, "script.py") as waiting,
    ):
        await_lines(busy, "ready", 1)
        assert await_lines(waiting, "ready", 1) == [["[1]", "ready", "True"]]
        (instance,) = descendants(waiting)
        instance.terminate()
        assert "xljax run: instance 1 was killed by signal 15" in finish(waiting).stderr

        processes = descendants(busy)
        assert len(processes) == 3
        busy.kill()
        deadline = time.monotonic() + TIMEOUT
        while living(processes) and time.monotonic() < deadline:
            time.sleep(0.1)
    assert living(processes) == []


def slurm_task(number):
    place = {"SLURM_NTASKS": "2", "SLURM_PROCID": str(number), "SLURM_LOCALID": str(number)}
    return place | {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}


def mpi_task(number):
    place = {"SIZE": 2, "RANK": number, "LOCAL_RANK": number}
    variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
    return variables | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}


def test_tasks_of_slurm_and_open_mpi_are_instances_and_both_name_one_that_ends_early(tmp_path):
    (tmp_path / "script.py").write_text(SUM + "popdist.getInstanceIndex() or popdist.synchronize()")
    port = free_port()
    local = {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    with launched(tmp_path, "script.py", environment=slurm_task(0) | local) as other:
        jobs = launch(tmp_path, "script.py", environment=mpi_task(1) | local), finish(other)
    assert [job.stdout for job in jobs] == ["[1] sum 21\n", "[0] sum 21\n"], jobs[0].stderr
    for job in jobs:
        assert job.stderr.endswith("xljax run: instance 1 ended while the others still needed it\n")
        assert job.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ("", {}, "name the Python script"),
        ("python SCRIPT", {}, "there is no Python script 'python'"),
        ("--num-instances 0 SCRIPT", {}, "expected a positive integer"),
        ("--num-instances 2 --num-replicas 3 SCRIPT", {}, "cannot share 3 replicas equally"),
        ("--instance-index 0 SCRIPT", {}, "needs --coordinator"),
        ("--coordinator 127.0.0.1 SCRIPT", {}, "expected HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --instance-index 1 SCRIPT", {}, "is from 0 to 0"),
        ("--num-instances 3 SCRIPT", slurm_task(0), "each of the 2 tasks of this slurm job"),
    ],
)
def test_a_wrong_command_line_starts_nothing(arguments, environment, message, monkeypatch, capsys):
    monkeypatch.setattr(command, "supervise", pytest.fail)
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(SystemExit, match="2"):
        command.main(["run", *(__file__ if a == "SCRIPT" else a for a in arguments.split())])
    assert message in capsys.readouterr().err


def test_the_command_starts_without_importing_jax():
    code = "import sys, xljax_launcher.poprun; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0
