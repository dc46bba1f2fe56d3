"""Keeping the instances in step.

Gloo pairs collectives by their order alone, so instances that do different things would wait for
ever or exchange the wrong data. Before all that they do together, they therefore meet: each tells
the others what it is about to do, and all raise unless that is the same.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any

from xljax import errors
from xljax.device.distributed import exchange
from xljax.device.distributed.connection import is_connected
from xljax.device.interrupts import uninterrupted
from xljax.errors import ProgramError, RunError
from xljax.ir.source import user_source
from xljax_launcher.instances import this_instance

ENDS = "has ended"
"""What an instance says at its last meeting."""
_lock = threading.RLock()


class OutOfStep(RunError):
    """The instances did not make the same calls in the same order."""

    ended: int | None = None
    """An instance whose script ended too soon."""


def require_connection() -> None:
    """Raise in a process that has only inherited an instance's place."""
    if not is_connected():
        raise ProgramError(
            f"This process ({user_source()}) was started by an instance, not by `xljax run`, so it "
            "is not connected to the others."
        )


@contextlib.contextmanager
def in_step(what: str) -> Iterator[None]:
    """Give a block that starts once each instance `what`, as in "uploads weights".

    The others then count on its collectives, so neither Ctrl-C nor another thread comes between.
    """
    with _lock, uninterrupted():
        doings = _tell(what)
        if len({*doings}) > 1:
            raise _out_of_step(doings, _tell("" if what == ENDS else f" ({user_source()})"))
        yield


def meet(what: str) -> None:
    """Wait until each instance `what`."""
    with in_step(what):
        pass


@contextlib.contextmanager
def together(what: str) -> Iterator[bool]:
    """Give a block that raises on all instances if it does on any, and say if this is the first."""
    if not is_connected():
        yield True
        return
    meet(what)
    done = f"{what}, and has done its part"
    try:
        yield this_instance().number == 0
    except Exception as error:
        kinds = (kind.__name__ for kind in type(error).__mro__)
        with in_step(done):
            _tell([next(filter(_exception_type, kinds)), str(error)])
        raise
    with in_step(done):
        failures = _tell(None)
    for number, failure in enumerate(failures):
        if failure is not None:
            kind, message = failure
            raise _exception_type(kind)(f"{message} (This happened on instance {number}.)")


def _tell(news: Any) -> list[Any]:
    """Return the JSON value that each instance gives."""
    return [*map(json.loads, exchange.all_gather(json.dumps(news).encode()))]


def _out_of_step(doings: list[str], lines: list[str]) -> OutOfStep:
    each = (f"\n  Instance {n} {what}{line}." for n, (what, line) in enumerate(zip(doings, lines)))
    error = OutOfStep(
        "The instances are out of step. All must make the same runs, weight transfers and "
        f"checkpoints, in the same order.{''.join(each)}"
    )
    error.ended = doings.index(ENDS) if ENDS in doings else None
    return error


def _exception_type(name: str) -> Any:
    """Return one of our exceptions or of Python's, if it can be made from a message."""
    if name.startswith("Unicode") or name.endswith("Group"):
        return None
    return getattr(errors, name, None) or getattr(builtins, name, None)
