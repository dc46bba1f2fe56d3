"""Starting instances, labelling their output, and stopping them and all their children."""

from __future__ import annotations

import contextlib
import ctypes
import io
import itertools
import math
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TextIO

import psutil

from xljax_launcher.instances import Instance, Report

_GRACE = 5.0
"""The seconds that processes have to end by themselves, once asked to."""
_INQUIRY = 2.0
"""The seconds to wait for the cause of a failure that looks like the loss of a peer."""
_TICK = 0.02
_PR_SET_CHILD_SUBREAPER = 36
# Gloo prints these phrases as it connects, from several threads, so they may be interleaved.
_GLOO_WORDS = (
    r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : "
)
_CHATTER = re.compile(rf"\d*(({_GLOO_WORDS})\d*)+\n")
_output_lock = threading.Lock()


class Command(NamedTuple):
    """What each instance runs, and how."""

    script: Sequence[str]
    """A script's path, `-m` and a module, or `-c` and code. Its own arguments follow."""
    python: Sequence[str] = (sys.executable,)
    """The interpreter and its options."""
    environment: Mapping[str, str] = {}
    """Variables to set, besides those that are inherited."""
    shown: Collection[int] | None = None
    """The instances whose output is passed on. None stands for all."""


class _Ending(NamedTuple):
    """Why a job ends early, and the signal with which to ask the instances to stop."""

    message: str
    status: int = 1
    request: int = signal.SIGTERM
    culprit: int = -1
    may_be_effect: bool = False


def supervise(instances: Sequence[Instance], command: Command, launcher: str) -> int:
    """Run a command as each instance until all have finished or one fails. Return a status.

    The message about a failure begins with `launcher`, the name of the user's command.
    """
    if sys.platform == "linux":  # so that daemons which the script starts stay our descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    job = _Job()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by `nohup`
            signal.signal(number, lambda received, _: job.signals.append(received))
    ending = None
    try:
        for instance in instances:
            job.start(instance, command)
        ending = job.wait()
    finally:
        job.stop(ending)
    if ending is None:
        return 0
    code = job.processes[ending.culprit].returncode if ending.culprit in job.processes else 0
    _write(sys.stderr, f"{launcher}: {ending.message}\n".encode())
    return (128 - code if code < 0 else code) or ending.status


class _Job:
    """The instances on this host. Each leads a session of its own, which its children share."""

    def __init__(self) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.signals: list[int] = []
        self._relays: list[threading.Thread] = []
        self._heard: list[Report] = []
        self._reports, self._reports_end = os.pipe()
        # Nothing is written here. It closes when we die, even by SIGKILL, and instances see that.
        self._lifeline_end, self._lifeline = os.pipe()

    def start(self, instance: Instance, command: Command) -> None:
        pipes = (self._reports_end, self._lifeline_end)
        runner = ["-u", "-m", "xljax_launcher.bootstrap", *map(str, pipes)]
        is_shown = command.shown is None or instance.number in command.shown
        output = subprocess.PIPE if is_shown else subprocess.DEVNULL
        self.processes[instance.number] = process = subprocess.Popen(
            [*command.python, *runner, *command.script],
            stdin=subprocess.DEVNULL if self.processes else None,
            stdout=output,
            stderr=output,
            env={**os.environ, **command.environment, **instance.environment()},
            pass_fds=pipes,
            start_new_session=True,
        )
        label = f"[{instance.number}] ".encode()
        for source, sink in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if source is not None:
                self._relays.append(threading.Thread(target=_relay, args=(source, label, sink)))
                self._relays[-1].start()

    def wait(self) -> _Ending | None:
        """Wait for the first failure, or else for all instances to finish."""
        deadline = math.inf
        failures: dict[_Ending, None] = {}  # in the order in which we learn of them
        while not self.signals:
            self._reap()
            failures |= dict.fromkeys(self._failures())
            all_ended = all(p.returncode is not None for p in self.processes.values())
            if failures:
                deadline = min(deadline, time.monotonic() + _INQUIRY)
            first = min(failures, key=lambda failure: failure.may_be_effect, default=None)
            if all_ended or (first and not first.may_be_effect) or time.monotonic() > deadline:
                return first
            select.select([self._reports], [], [], _TICK)
        received = signal.Signals(self.signals[0])
        request = signal.SIGINT if received == signal.SIGINT else signal.SIGTERM
        return _Ending(f"stopped by {received.name}", 128 + received, request)

    def stop(self, ending: _Ending | None) -> None:
        """End the instances and all that they have started, and pass on their last output."""
        # An instance that has reported its own failure is already exiting, so let it clean up.
        leaving = self.processes.get(ending.culprit) if ending else None
        spared = leaving.pid if leaving and leaving.returncode is None else None
        known = self._survivors(set())
        for process in known:
            if process.pid != spared:
                _send(process, ending.request if ending else signal.SIGTERM)
        deadline, signals = time.monotonic() + _GRACE, len(self.signals)
        while known := self._survivors(known):
            if time.monotonic() > deadline or len(self.signals) > signals:
                for process in known:
                    _send(process, signal.SIGKILL)
            time.sleep(_TICK)
        for process in self.processes.values():  # orphans, on systems where they are not ours
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        for relay in self._relays:
            relay.join()

    def _failures(self) -> list[_Ending]:
        """Return the instances that exited without a report, and then the reported failures."""
        if select.select([self._reports], [], [], 0)[0]:
            self._heard += map(Report.decode, os.read(self._reports, 1 << 20).splitlines())
        blamed = {report.number for report in self._heard if report.problem}
        finished = {report.number for report in self._heard} - blamed
        failures = []
        for number, process in self.processes.items():
            code = process.returncode
            if code is not None and number not in blamed and (code or number not in finished):
                # JAX aborts a process that has lost its coordinator.
                failures.append(_failure(number, _fate(code), code == -signal.SIGABRT))
        return failures + [_failure(*report) for report in self._heard if report.problem]

    def _reap(self) -> None:
        """Collect the instances that have ended, and the orphans that we have adopted."""
        by_id = {process.pid: process for process in self.processes.values()}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if process := by_id.get(ended[0]):
                    process.returncode = os.waitstatus_to_exitcode(ended[1])

    def _survivors(self, known: set[psutil.Process]) -> set[psutil.Process]:
        self._reap()
        descendants = psutil.Process().children(recursive=True)
        return {process for process in known.union(descendants) if _can_be_signalled(process)}


def _failure(number: int, problem: str | None, may_be_effect: bool) -> _Ending:
    return _Ending(f"instance {number} {problem}", culprit=number, may_be_effect=may_be_effect)


def _fate(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}" if code else "exited without waiting for the others"


def _can_be_signalled(process: psutil.Process) -> bool:
    return process.is_running() and _send(process, 0)


def _send(process: psutil.Process, number: int) -> bool:
    try:
        process.send_signal(number)
    except psutil.Error:
        return False
    return True


def _relay(source: io.BufferedReader, label: bytes, sink: TextIO) -> None:
    """Copy output line by line. A carriage return ends a line too, as in a progress bar."""
    with io.TextIOWrapper(source, "latin-1", newline="") as lines:  # which passes on any bytes
        for line in itertools.filterfalse(_CHATTER.fullmatch, lines):
            ending = b"" if line.endswith(("\n", "\r")) else b"\n"
            _write(sink, label + line.encode("latin-1") + ending)


def _write(sink: TextIO, data: bytes) -> None:
    with _output_lock, contextlib.suppress(OSError):  # the job goes on if its reader has gone
        while data:
            data = data[os.write(sink.fileno(), data) :]
