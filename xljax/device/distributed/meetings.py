"""The barriers that keep the instances in step.

Gloo pairs collectives by their order alone, so instances that do different things would wait for
ever or exchange the wrong data. So every joint action begins with a barrier: each instance
tells the others what it is about to do, and all raise unless that is the same.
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
"""The action that an instance gives at its last barrier."""
_lock = threading.RLock()


class OutOfStep(RunError):
    """The instances did not make the same calls in the same order."""

    ended: int | None = None
    """An instance whose script ended too soon."""


def require_connection() -> None:
    """Raise in a child process of an instance, which inherits its environment but no connection."""
    if not is_connected():
        raise ProgramError(
            f"This process ({user_source()}) was started by an instance, not by `xljax run`, so it "
            "is not connected to the others."
        )


@contextlib.contextmanager
def in_step(what: str) -> Iterator[None]:
    """Start a block with a barrier, and raise OutOfStep unless all instances give the same `what`.

    `what` describes the action for the message, as in "uploads weights". The other instances rely
    on the block's collectives, so Ctrl-C is deferred and other threads are locked out.
    """
    with _lock, uninterrupted():
        doings = _tell(what)
        if len({*doings}) > 1:
            raise _out_of_step(doings, _tell("" if what == ENDS else f" ({user_source()})"))
        yield


def meet(what: str) -> None:
    """Wait at a barrier until all instances have reached it with the same action `what`."""
    with in_step(what):
        pass


@contextlib.contextmanager
def together(what: str) -> Iterator[bool]:
    """Run a block between two barriers. If it raises on one instance, it raises on all.

    It yields whether this is instance 0.
    """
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
    """Send a JSON value to all instances, and return the value that each has sent."""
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
    """Return our or Python's exception class of this name, if a message alone can construct it."""
    if name.startswith("Unicode") or name.endswith("Group"):
        return None
    return getattr(errors, name, None) or getattr(builtins, name, None)
