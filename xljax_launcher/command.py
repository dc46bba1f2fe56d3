"""The command line, and the instances that it asks for."""

from __future__ import annotations

import argparse
import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from xljax_launcher.instances import Instance
from xljax_launcher.supervisor import Command, supervise


class _Scheduler(NamedTuple):
    """The environment variables with which a job scheduler gives each task its place."""

    total: str
    number: str
    number_on_host: str
    others: tuple[str, ...] = ()


_SCHEDULERS = {  # by JAX's names, and `mpirun` first, as it may itself run in a Slurm job
    "ompi": _Scheduler(
        "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"
    ),
    "slurm": _Scheduler(
        "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", ("SLURM_JOB_ID", "SLURM_STEP_NODELIST")
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="xljax")
    run = parser.add_subparsers(required=True, dest="command").add_parser(
        "run",
        prog="xljax run",
        help="run a script as several processes that share its replicas",
        description='Run a script as instances that share the replicas of Ir("popdist").',
        usage="%(prog)s [options] script.py [arguments ...]",
        allow_abbrev=False,
    )
    _add_options(run)
    options = parser.parse_args(arguments)
    script = options.script[options.script[:1] == ["--"] :]
    try:
        if not script:
            raise ValueError("name the Python script to run")
        if not os.path.isfile(script[0]):
            raise ValueError(f"there is no Python script {script[0]!r}")
        instances = plan(options, os.environ)
    except ValueError as error:
        run.error(str(error))
    return supervise(instances, Command(script), run.prog)


def add_sizes(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how large a job is."""
    for flag, metavar, text in [
        ("--num-instances", "N", "the processes on all hosts (default: 1)"),
        ("--num-replicas", "R", "the replicas of all instances (default: one each)"),
        ("--ipus-per-replica", "K", "only passed on, for popdist to report (default: 1)"),
    ]:
        parser.add_argument(flag, type=_count, metavar=metavar, help=text)


def _add_options(run: argparse.ArgumentParser) -> None:
    add_sizes(run)
    for flag, kind, metavar, text in [
        ("--coordinator", _address, "HOST:PORT", "where instance 0 listens (default: loopback)"),
        ("--instance-index", int, "I", "start only this instance, as other hosts start the rest"),
    ]:
        run.add_argument(flag, type=kind, metavar=metavar, help=text)  # type: ignore[arg-type]
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")


def plan(options: argparse.Namespace, environment: Mapping[str, str]) -> list[Instance]:
    """Return the instances to start here, or raise ValueError."""
    total, number, number_on_host = options.num_instances or 1, options.instance_index, 0
    coordinator = options.coordinator
    scheduler = _scheduler(environment) if number is None else None
    if scheduler is not None:
        total, number, number_on_host = (int(environment[v]) for v in _SCHEDULERS[scheduler][:3])
        if options.num_instances not in (None, total):
            raise ValueError(
                f"--num-instances is {options.num_instances}, but each of the {total} tasks of "
                f"this {scheduler} job is one instance"
            )
    elif number is None:
        coordinator = coordinator or _free_loopback_address()
    elif coordinator is None:
        raise ValueError("--instance-index needs --coordinator, the address of instance 0")
    elif not 0 <= number < total:
        raise ValueError(f"--instance-index is from 0 to {total - 1} with --num-instances {total}")

    replicas, rest = divmod(options.num_replicas or total, total)
    if rest:
        raise ValueError(f"{total} instances cannot share {options.num_replicas} replicas equally")
    common = Instance(
        total=total,
        replicas=replicas,
        ipus_per_replica=options.ipus_per_replica or 1,
        coordinator=coordinator,
        scheduler=scheduler,
    )
    if number is not None:
        return [common._replace(number=number, number_on_host=number_on_host)]
    return [common._replace(number=n, number_on_host=n, started_here=total) for n in range(total)]


def _scheduler(environment: Mapping[str, str]) -> str | None:
    """Return the scheduler that has started this command as one of several tasks, if any has."""
    for name, (*place, others) in _SCHEDULERS.items():
        if all(v in environment for v in (*place, *others)) and environment[place[0]] != "1":
            return name
    return None


def _free_loopback_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def _address(text: str) -> str:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text:
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected HOST:PORT, but got {text!r}")
