"""What `xljax run` starts: a script, run once this process is connected to the others.

The arguments are the launcher's two pipes, and then what Python itself would be given: a script,
`-m` and a module, or `-c` and code, followed by its own arguments.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import runpy
import signal
import sys
import threading
from types import ModuleType

import psutil

from xljax.device.distributed import meetings
from xljax.device.distributed.connection import connect
from xljax_launcher.instances import Report, this_instance

_orphaned = threading.Event()


class _Runner:
    """Runs the script, and tells the launcher how it ended."""

    def __init__(self, reports: int) -> None:
        self._reports, self._instance, self._pid = reports, this_instance(), os.getpid()
        self._status = 0

    def run(self) -> int:
        try:
            if self._instance.total > 1:
                connect(self._instance)
            atexit.register(self._leave)  # it runs after the script's handlers, and before JAX's
            _run_as_main()
        except SystemExit as request:
            if not isinstance(code := request.code or 0, int):
                print(code, file=sys.stderr)
                code = 1
            if code:
                self._fail(code, f"exited with status {code}")
        except BaseException as error:
            self._fail_with(error)
        return self._status

    def _leave(self) -> None:
        """Wait for the others, since JAX aborts them if instance 0 goes first."""
        if os.getpid() != self._pid:  # the script has forked
            return
        while _orphaned.is_set():  # let `_die_with_launcher` finish killing the children
            signal.pause()
        if not self._status:
            try:
                if self._instance.total > 1:
                    meetings.meet(meetings.ENDS)
                self._report(self._instance.number, None)
                return
            except BaseException as error:
                self._fail_with(error)
        if self._instance.total > 1:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(self._status)  # JAX's own handler would wait for the others

    def _fail_with(self, error: BaseException) -> None:
        frames, hidden = error.__traceback__, (globals(), vars(runpy))
        while frames and any(frames.tb_frame.f_globals is module for module in hidden):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        if isinstance(error, meetings.OutOfStep) and error.ended is not None:
            self._report(error.ended, "ended while the others still needed it")
        lost_peer = "Gloo" in str(error)  # JAX has no exception type for this
        self._fail(1, f"failed with {type(error).__name__}", lost_peer)

    def _fail(self, status: int, problem: str, may_be_effect: bool = False) -> None:
        self._status = status
        self._report(self._instance.number, problem, may_be_effect)

    def _report(self, number: int, problem: str | None, may_be_effect: bool = False) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                os.write(self._reports, Report(number, problem, may_be_effect).encode())


def _run_as_main() -> None:
    """Run what `sys.argv` names, with the `sys.argv` and `sys.path` that Python would give it."""
    if sys.argv[0] == "-m":
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    elif sys.argv[0] == "-c":
        module = sys.modules["__main__"] = ModuleType("__main__")
        exec(compile(sys.argv.pop(1), "<string>", "exec", dont_inherit=True), vars(module))
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    _orphaned.set()
    try:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> int:
    """Run the script as Python would, and return its exit status."""
    reports, lifeline = map(int, sys.argv[1:3])
    for pipe in (reports, lifeline):
        os.set_inheritable(pipe, False)
    threading.Thread(target=_die_with_launcher, args=(lifeline,), daemon=True).start()
    del sys.argv[:3]
    return _Runner(reports).run()


if __name__ == "__main__":
    sys.exit(main())
