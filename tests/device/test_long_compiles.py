"""What a user sees of a compile that takes long, and what keeps it from doing so."""

import io
import os
import re
import sys
import threading
import time
from unittest import mock

import pytest
from IPython.core.interactiveshell import InteractiveShell

import xljax
from programs import accumulator
from xljax import ops
from xljax.device import progress, size
from xljax.device.backend.compiler import compile_plainly
from xljax.device.progress import Progress
from xljax.device.replicas import Replicas
from xljax.tracing import outlining


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def line(self):
        """Return what is left on the screen."""
        line = ""
        for text in self.getvalue().split("\r"):
            line = text + line[len(text) :]
        return line.strip()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_INTERVAL", 0.005)


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("error", [None, MemoryError, KeyboardInterrupt])
def test_a_terminal_shows_the_stage_until_compiling_ends(monkeypatch, error):
    compile_, threads = Replicas.compile, threading.active_count()

    def slowly(*arguments):
        wait_until(lambda: re.fullmatch(r"xljax: XLA is compiling 4 ops \(\d+ s\)", screen.line()))
        if error:
            raise error
        return compile_(*arguments)

    monkeypatch.setattr(Replicas, "compile", slowly)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with pytest.raises(error) if error else mock.MagicMock():
        xljax.Session(accumulator().ir)
    assert "compiling" in screen.getvalue()
    assert (screen.line(), threading.active_count()) == ("", threads)


@pytest.mark.parametrize("reason", ["quick", "no terminal", "turned off", "second instance"])
def test_nothing_is_shown(monkeypatch, reason):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600 if reason == "quick" else 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO() if reason == "no terminal" else Terminal())
    monkeypatch.setenv("XLJAX_PROGRESS", "0" if reason == "turned off" else "1")
    if reason == "second instance":
        monkeypatch.setattr(progress, "this_instance", lambda: mock.Mock(number=1))
    xljax.Session(accumulator().ir)
    assert sys.stderr.getvalue() == ""


@pytest.mark.usefixtures("impatient")
def test_the_line_fits_its_terminal_wherever_the_standard_output_goes(monkeypatch):
    termios = pytest.importorskip("termios")
    screen, program = os.openpty()
    termios.tcsetwinsize(program, (24, 11))
    with open(screen, "rb", buffering=0) as shown, open(program, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with Progress("tracing", True):
            assert shown.read(100).split(b"\r")[1] == b"xljax: tra"


@pytest.mark.usefixtures("impatient")
def test_compiles_in_two_threads_take_turns(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    first = Progress("first", True).__enter__()
    wait_until(lambda: "first" in screen.line())
    with Progress("second", True):
        time.sleep(0.05)
        assert "second" not in screen.getvalue()
        first.__exit__()
        wait_until(lambda: "second" in screen.line())
    assert screen.line() == ""


@pytest.mark.usefixtures("impatient")
def test_a_notebook_updates_one_display_and_empties_it(monkeypatch):
    monkeypatch.setattr("IPython.get_ipython", lambda: mock.Mock(InteractiveShell, kernel=object()))
    monkeypatch.setattr("IPython.display.display", display := mock.Mock())
    with Progress("tracing", True):
        wait_until(lambda: display.call_count > 1)
    first, *updates = display.call_args_list
    assert "tracing" in first.args[0]["text/plain"]
    assert not first.kwargs["update"]
    assert all(update.kwargs == first.kwargs | {"update": True} for update in updates)
    assert updates[-1].args == ({},)


def test_another_platform_gets_none_of_the_cpus_options():
    compile_plainly(lowered := mock.Mock(), "gpu")
    lowered.compile.assert_called_once_with()


def layers(count):
    def layer(x):
        for _ in range(count):
            x = ops.sin(x)
        return x

    return layer


def test_a_large_program_is_warned_of_before_it_is_traced(ir, monkeypatch):
    monkeypatch.setattr(outlining, "_KEEP_CALL", None)
    monkeypatch.setattr("xljax.tracing.trace_phases", None)
    x = xljax.variable(1.0)
    graph = ir.create_graph(layers(99), x)
    for _ in range(100):
        (x,) = ops.call(graph, x)
    message = r"10,000 ops.* 9,900 .*layer.*test_long_compiles.py:\d+.* 100 calls.*`ops.repeat`"
    with pytest.raises(xljax.errors.ProgramWarning, match=message):
        xljax.Session(ir)


def test_a_loop_and_a_kept_call_count_once(ir, monkeypatch):
    monkeypatch.setattr(outlining, "_KEEP_CALL", object())
    x = xljax.variable(1.0)
    called, looped = (ir.create_graph(layers(100), x) for _ in range(2))
    for _ in range(200):
        (x,) = ops.call(called, x)
    ops.repeat(looped, 200, x)
    (signature,) = xljax.tracing.check(ir, [ir.main_graph.ops[0].phase]).values()
    assert size.count_ops(signature.usage) == 201 + 100 + 1 + 100  # a loop's body is one call
