"""The `poprun` command: `xljax run` with the command line of Graphcore's launcher."""

from __future__ import annotations

import argparse
import ipaddress
import itertools
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence

import psutil

from xljax_launcher.command import add_sizes, plan
from xljax_launcher.supervisor import Command, supervise

_HARDWARE = [
    "--print-topology",
    "--num-ilds",
    "--sync-type",
    "--vipu-partition",
    "--vipu-allocation",
    "--vipu-server-host",
    "--vipu-server-timeout",
]
_HARDWARE_SWITCHES = ["--update-partition", "--reset-partition", "--remove-partition"]
_WITHOUT_VALUE = re.compile(r"-v+|--verbose|-h|--help|--[^=]*=.*", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*t?")
# Python's switches can share a word, and an option and its value may end it, as in `-umtrain`.
_PYTHON_OPTIONS = re.compile(r"-([bBdEIOPqRsuv]*)(?:([cmWX])(.*))?", re.DOTALL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    own, words = _split(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(own)
    try:
        python, script = _python_and_script(words)
        instances = plan(options, os.environ)
        shown, total = options.only_output_from_instance, instances[0].total
        if shown is not None and max(shown) >= total:
            raise ValueError(f"--only-output-from-instance is from 0 to {total - 1}")
        exported = _exported([*options.mpi_global_args, *options.mpi_local_args])
    except ValueError as error:
        parser.error(str(error))
    return supervise(instances, Command(script, python, exported, shown), parser.prog)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="poprun",
        description='Run a script as instances that share the replicas of Ir("popdist").',
        usage="%(prog)s [options] python3 script.py [arguments ...]",
        allow_abbrev=False,
    )
    parser.set_defaults(coordinator=None, instance_index=None)
    add_sizes(parser)
    parser.add_argument(
        "--only-output-from-instance",
        type=_instance_numbers,
        metavar="N[,N]",
        help="discard the output of all other instances",
    )
    for flag in "--mpi-global-args", "--mpi-local-args":
        text = "each `-x NAME=value` is set for the instances; the rest has no effect"
        parser.add_argument(flag, action="append", default=[], metavar="ARGS", help=text)
    parser.add_argument("-H", "--host", type=_this_machine, help="only this machine is accepted")
    hardware = parser.add_argument_group("options that describe hardware, and have no effect")
    hardware.add_argument("-v", "--verbose", action="count")
    for flag in _HARDWARE:
        hardware.add_argument(flag, metavar="VALUE")
    for flag in _HARDWARE_SWITCHES:
        hardware.add_argument(flag, choices=["yes", "no"])
    return parser


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return poprun's options, and the command after them.

    Each value is joined to its option, since argparse would take `--tag-output` for another option.
    """
    own, rest = [], list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        own.append(word if _WITHOUT_VALUE.fullmatch(word) or not rest else f"{word}={rest.pop(0)}")
    return own, rest


def _python_and_script(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split a command into the interpreter with its options, and the script with its own."""
    if not words:
        raise ValueError("name what to run, as in `python3 script.py`")
    program, *rest = words
    if not _PYTHON.fullmatch(os.path.basename(program)):
        return [sys.executable], [_python_program(program), *rest]
    # A bare name stands for our own interpreter, which unlike the first on PATH surely has xljax.
    python = [program if os.path.dirname(program) else sys.executable]
    if not shutil.which(python[0]):
        raise ValueError(f"there is no interpreter {program!r}")
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word == "-" or not (match := _PYTHON_OPTIONS.fullmatch(word)):
            raise ValueError(f"Python's option {word} cannot be used for a job")
        switches, option, value = match.groups()
        python += [f"-{switch}" for switch in switches]
        if option:
            if not value and not rest:
                raise ValueError(f"Python's option -{option} needs a value")
            pair = [f"-{option}", value or rest.pop(0)]
            if option in "cm":
                return python, pair + rest
            python += pair
    if not rest:
        raise ValueError("name the Python script to run")
    if not os.path.isfile(rest[0]):
        raise ValueError(f"there is no Python script {rest[0]!r}")
    return python, rest


def _python_program(name: str) -> str:
    """Return the path of a script, or of a command that is written in Python, such as `pytest`."""
    path = name if os.path.isfile(name) else shutil.which(name)
    if path is None:
        raise ValueError(f"there is no Python script {name!r}")
    if not path.endswith(".py"):
        with open(path, "rb") as file:
            if not re.match(rb"#!.*python", file.readline(1000)):
                raise ValueError(f"only Python can be run, as in `python3 script.py`, not {name!r}")
    return path


def _exported(mpi_arguments: Sequence[str]) -> dict[str, str]:
    """Return the variables that `-x NAME=value` sets. All others are inherited anyway."""
    variables = {}
    for text in mpi_arguments:
        for flag, setting in itertools.pairwise([*shlex.split(text), ""]):
            if flag in ("-x", "--x"):
                name, has_value, value = setting.partition("=")
                if not name or name.startswith("-"):
                    raise ValueError(f"-x needs NAME or NAME=value in {text!r}")
                if has_value:
                    variables[name] = value
    return variables


def _instance_numbers(text: str) -> set[int]:
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError(f"expected the index of an instance, but got {text!r}")
    return set(map(int, text.split(",")))


def _this_machine(text: str) -> str:
    for host in text.split(","):
        if not _is_this_machine(host.strip().lower()):
            raise argparse.ArgumentTypeError(
                f"{host!r} is not this machine. For several hosts, start `xljax run` on each: "
                'see "Several hosts" in the manual (docs/scaling.md)'
            )
    return text


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        name = socket.gethostname().lower()
        if host.startswith(f"{name}."):
            name = socket.getfqdn().lower()
        return host in ("localhost", name, name.partition(".")[0])
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    return address.is_loopback or str(address) in own


if __name__ == "__main__":
    sys.exit(main())
