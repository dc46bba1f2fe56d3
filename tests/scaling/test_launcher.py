"""The `xljax run` command, with real processes on loopback."""

import contextlib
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


@contextlib.contextmanager
def training(folder, how):
    """Give the launcher of `endings.py`, its instances and all its processes, once those run."""
    with launched(folder, *TWO, HERE / "endings.py", how) as launcher:
        ready = await_lines(launcher, "ready", 2)
        yield launcher, [int(words[2]) for words in ready], descendants(launcher)


def test_killing_an_instance_ends_all_processes_and_leaves_a_whole_checkpoint(tmp_path):
    with training(tmp_path, "stubborn") as (launcher, instances, processes):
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


def test_ctrl_c_interrupts_each_instance(tmp_path):
    with training(tmp_path, "trains") as (launcher, _, processes):
        launcher.send_signal(signal.SIGINT)
        job = finish(launcher)
    assert job.returncode == 130
    assert "tidied up" in job.stdout
    assert job.stderr.endswith("xljax run: stopped by SIGINT\n")
    assert living(processes) == []


def test_instances_die_with_their_launcher(tmp_path):
    with training(tmp_path, "stubborn") as (launcher, _, processes):
        launcher.kill()
        deadline = time.monotonic() + TIMEOUT
        while living(processes) and time.monotonic() < deadline:
            time.sleep(0.1)
    assert living(processes) == []


def test_an_instance_that_ends_while_another_waits_for_it_is_named(tmp_path):
    job = launch(tmp_path, *TWO, HERE / "endings.py", "leaves")
    assert job.returncode == 1
    assert job.stderr.endswith("xljax run: instance 1 ended while the others still needed it\n")


def test_a_download_by_one_instance_alone_raises_at_its_line(tmp_path):
    job = launch(tmp_path, *TWO, HERE / "endings.py", "downloads")
    assert job.returncode == 1
    assert "out of step (endings.py:" in job.stderr
    assert "[1]   Instance 0 runs a program, at run 2." in job.stderr
    assert "[1]   Instance 1 downloads weights, at run 1." in job.stderr


def test_a_script_runs_as_python_would_run_it_with_its_output_labelled(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("")
    (tmp_path / "code/script.py").write_text("""
import json, sys, time, neighbour, popart, popdist, popxl, pytest
options = popxl.Ir("popdist")._pb_ir.getSessionOptions()
number = popdist.getInstanceIndex()
print(json.dumps([__name__, sys.argv[1:], popdist.getNumIpusPerReplica(),
                  options.enableDistributedReplicatedGraphs, options.replicatedGraphCount,
                  options.globalReplicationFactor, options.globalReplicaOffset]))
assert popdist.isBackendInitialized()
assert popdist.execute_on_instances({1}, int, "7") == (7 if number else None)
with pytest.raises(ValueError, match="seven"):
    popdist.execute_on_instances({1}, int, "seven")
print("no end of line", end="", file=sys.stderr)
popdist.synchronize()
sys.exit(3) if number else time.sleep(600)
""")
    arguments = ["--num-instances", "a b", "$HOME;*", "--", "-h", ""]
    options = *TWO, "--num-replicas", 6, "--ipus-per-replica", 4
    job = launch(tmp_path, *options, "code/script.py", *arguments)
    assert sorted(job.stdout.splitlines()) == [
        f"[{n}] " + json.dumps(["__main__", arguments, 4, True, 3, 6, 3 * n]) for n in range(2)
    ], job.stderr
    assert {"[0] no end of line", "[1] no end of line"} < {*job.stderr.splitlines()}
    assert job.stderr.endswith("xljax run: instance 1 exited with status 3\n")
    assert job.returncode == 3


def test_sigterm_stops_the_one_instance_of_python_m_xljax(tmp_path):
    (tmp_path / "script.py").write_text("import time; print('ready'); time.sleep(600)")
    with launched(tmp_path, "script.py", command=(sys.executable, "-m", "xljax")) as launcher:
        await_lines(launcher, "ready", 1)
        processes = descendants(launcher)
        launcher.terminate()
        assert finish(launcher).returncode == 128 + signal.SIGTERM
    assert living(processes) == []


def test_hosts_that_are_given_a_coordinator_work_together_and_fail_together(tmp_path):
    (tmp_path / "script.py").write_text(
        SUM + "import time; 1 / popdist.getInstanceIndex(); time.sleep(600)"
    )
    options = *TWO, "--coordinator", f"127.0.0.1:{free_port()}", "--instance-index"
    with launched(tmp_path, *options, 0, "script.py") as other:
        second, first = launch(tmp_path, *options, 1, "script.py"), finish(other)
    assert (first.stdout, second.stdout) == ("[0] sum 21\n", "[1] sum 21\n"), first.stderr
    assert first.stderr.endswith("xljax run: instance 0 failed with ZeroDivisionError\n")
    assert "runpy" not in first.stderr
    assert first.returncode == 1 and second.returncode != 0


def slurm_task(number):
    place = {"SLURM_NTASKS": "2", "SLURM_PROCID": str(number), "SLURM_LOCALID": str(number)}
    return place | {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}


def mpi_task(number):
    place = {"SIZE": 2, "RANK": number, "LOCAL_RANK": number}
    variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
    return variables | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}


def test_a_task_of_slurm_or_of_open_mpi_is_one_instance(tmp_path):
    (tmp_path / "script.py").write_text(SUM)
    port = free_port()
    local = {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    with launched(tmp_path, "script.py", environment=slurm_task(0) | local) as other:
        jobs = launch(tmp_path, "script.py", environment=mpi_task(1) | local), finish(other)
    assert [job.stdout for job in jobs] == ["[1] sum 21\n", "[0] sum 21\n"], jobs[0].stderr
    assert [job.returncode for job in jobs] == [0, 0]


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
    code = "import sys, xljax_launcher.command; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0
