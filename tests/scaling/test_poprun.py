"""The `poprun` command: what it makes of a command line, and real jobs on loopback."""

import json
import os
import shlex
import socket
import sys

import pytest

from launching import launch
from xljax_launcher import poprun

POPRUN = sys.executable, "-m", "xljax_launcher.poprun"
OURS = [sys.executable]


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Return a function from a command line to the instances and the command that it starts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    programs = {"a.py": "", "bin/python3": "", "bin/tool": "#!/bin/python3", "a.sh": "#!/bin/sh"}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": "bin"})
    monkeypatch.setattr(poprun, "supervise", lambda instances, command, _: (instances, command))
    return lambda line: poprun.main(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "python", "script"),
    [
        ("python a.py -v --host=x", OURS, ["a.py", "-v", "--host=x"]),
        ("-- python3.8 -u -W error a.py -m", [*OURS, "-u", "-W", "error"], ["a.py", "-m"]),
        ("bin/python3 -Xdev -- a.py", ["bin/python3", "-X", "dev"], ["a.py"]),
        ("python3 -m train.main -u", OURS, ["-m", "train.main", "-u"]),
        ("python3 -Oumtrain x", [*OURS, "-O", "-u"], ["-m", "train", "x"]),
        ("python3 -c 'print(1)' x", OURS, ["-c", "print(1)", "x"]),
        ("-vv a.py '' -- x", OURS, ["a.py", "", "--", "x"]),
        ("tool -k x", OURS, ["bin/tool", "-k", "x"]),
    ],
)
def test_the_command_is_split_into_the_interpreter_and_what_it_runs(line, python, script, parse):
    _, command = parse(line)
    assert (command.python, command.script) == (python, script)


@pytest.mark.parametrize("between", [" ", "="])
def test_the_options_take_their_values_after_a_space_or_an_equals_sign(between, parse):
    line = f"""
        --num-instances:2 --num-replicas:6 --ipus-per-replica:4 --only-output-from-instance:1 -v
        --mpi-local-args:'-x A=local -x HOME -x "B=b c=d"' --mpi-global-args:--tag-output
        --mpi-global-args:'--mca btl tcp -x A=global -x C=' -vv --print-topology:yes --num-ilds:1
        --host:localhost,127.0.0.1,{socket.gethostname()} --sync-type:ST_POD_NATIVE_DEFAULT
        --vipu-partition:p --vipu-allocation:a --vipu-server-host:h --vipu-server-timeout:600
        --update-partition:yes --reset-partition:no --remove-partition:no python3 a.py
    """
    instances, command = parse(line.replace(":", between))
    assert [(i.number, i.replicas, i.ipus_per_replica) for i in instances] == [(0, 3, 4), (1, 3, 4)]
    assert (command.environment, command.shown) == ({"A": "local", "B": "b c=d", "C": ""}, {1})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-instances 2", "name what to run"),
        ("--num-instances", "expected one argument"),
        ("python3 -u", "name the Python script"),
        ("python3 b.py", "no Python script 'b.py'"),
        ("python3 -m", "-m needs a value"),
        ("python3 -i a.py", "option -i cannot be used"),
        ("gone/python3 a.py", "no interpreter 'gone/python3'"),
        ("./a.sh", "only Python can be run"),
        ("--host localhost,elsewhere a.py", "'elsewhere' is not this machine"),
        ("--host 192.0.2.1 a.py", "docs/scaling.md"),
        ("--only-output-from-instance 1 a.py", "is from 0 to 0"),
        ("--only-output-from-instance -1 a.py", "expected the index"),
        ("--mpi-local-args -x a.py", "-x needs NAME"),
        ("--reset-partition maybe a.py", "invalid choice"),
        ("--num-replica 2 a.py", "unrecognized arguments"),
    ],
)
def test_a_wrong_command_line_starts_nothing(line, message, parse, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert message in capsys.readouterr().err


def test_a_module_runs_with_its_options_and_only_one_instance_is_heard(tmp_path):
    (tmp_path / "train.py").write_text("""
import json, os, sys, popdist
replicas = popdist.getNumTotalReplicas()
print(json.dumps([__name__, sys.argv[1:], sys._xoptions["k"], os.environ["A"], replicas]))
print("to stderr", file=sys.stderr)
popdist.synchronize()
""")
    line = "--num-instances=2 --only-output-from-instance 1 --mpi-local-args '-x A=b'"
    job = launch(tmp_path, *shlex.split(f"{line} python3 -X k=v -m train -v"), command=POPRUN)
    assert job.stdout == f"[1] {json.dumps(['__main__', ['-v'], 'v', 'b', 2])}\n", job.stderr
    assert "[1] to stderr" in job.stderr
    assert "[0]" not in job.stderr
    assert job.returncode == 0


def test_code_runs_as_the_main_module_and_gives_the_exit_status(tmp_path):
    code = "import sys, __main__; print(__main__.sys.argv); sys.exit(3)"
    job = launch(tmp_path, sys.executable, "-c", code, "x", command=POPRUN)
    assert (job.stdout, job.returncode) == ("[0] ['-c', 'x']\n", 3)
    assert job.stderr == "poprun: instance 0 exited with status 3\n"
