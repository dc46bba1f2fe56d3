"""Keeping the instances in step.

Gloo pairs collectives by their order alone, so instances that do different things would wait for
ever or exchange the wrong data. Before all but a run, they therefore meet at the coordinator and
compare what they are about to do, and how many runs they have made. Runs are too frequent for
that. Instead a thread notices when another instance has come to a meeting with fewer runs, and
goes there on our behalf.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from xljax import errors
from xljax.errors import ProgramError, RunError
from xljax.ir.source import user_source
from xljax_launcher.instances import Instance

_ENDS, _RUNS, _FAILED = "has ended", "runs a program", "xljax/failed/"
_WATCH_PERIOD = 0.5


class OutOfStep(RunError):
    """The instances did not make the same calls in the same order."""

    ended: int | None = None
    """An instance whose script ended too soon."""


class _Arrival(NamedTuple):
    number: int
    what: str
    runs: int
    news: Any


class _Cluster:
    """This instance's dealings with the coordinator."""

    def __init__(self, instance: Instance, on_failure: Callable[[int], None]) -> None:
        from xljax.device import connection

        self.instance, self.client = instance, connection.connect(instance)
        self._timeout = 1000 * connection.PATIENCE
        self.runs = self._meetings = 0
        self._lock = threading.Lock()
        self._broken: list[_Arrival] = []
        self._on_failure = on_failure
        self.closing = threading.Event()
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        self.watcher.start()

    def meet(self, what: str, news: Any) -> list[Any]:
        with self._lock:
            arrivals = self._broken or self._attend(what, news)
        if not self._broken:
            return [arrival.news for arrival in arrivals]
        doings = (f"\n  Instance {a.number} {a.what}, at run {a.runs}." for a in arrivals)
        where = "" if what == _ENDS else f" ({user_source()})"
        error = OutOfStep(
            f"The instances are out of step{where}. All must make the same runs, weight transfers "
            f"and checkpoints, in the same order.{''.join(doings)}"
        )
        ended = [arrival for arrival in arrivals if arrival.what == _ENDS]
        error.ended = min(ended, key=lambda arrival: arrival.runs).number if ended else None
        raise error

    def _attend(self, what: str, news: Any) -> list[_Arrival]:
        number, place = self.instance.number, self._place()
        arrival = _Arrival(number, what, self.runs, news)
        self.client.key_value_set(f"{place}{number}", json.dumps(arrival))
        self.client.wait_at_barrier(place, self._timeout)
        arrivals = self._arrivals()
        self._meetings += 1
        if self._meetings > 1:  # all have read the meeting before this one
            self.client.key_value_delete(f"{self._place(-2)}{number}")
        if len({(arrival.what, arrival.runs) for arrival in arrivals}) > 1:
            self._broken = arrivals
        return arrivals

    def _place(self, later: int = 0) -> str:
        return f"xljax/meetings/{self._meetings + later}/"

    def _arrivals(self) -> list[_Arrival]:
        entries = self.client.key_value_dir_get(self._place())
        return sorted(_Arrival(*json.loads(text)) for _, text in entries)

    def _watch(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator has gone
            while not self.closing.wait(_WATCH_PERIOD):
                for _, number in self.client.key_value_dir_get(_FAILED):
                    return self._on_failure(int(number))
                if not self._broken and self._lock.acquire(blocking=False):
                    try:
                        if any(arrival.runs < self.runs for arrival in self._arrivals()):
                            self._attend(_RUNS, None)
                    finally:
                        self._lock.release()
        return None


_cluster: _Cluster | None = None


def join(instance: Instance, on_failure: Callable[[int], None]) -> None:
    """Connect to the other instances. A thread calls `on_failure` with one that gives up."""
    global _cluster
    _cluster = _Cluster(instance, on_failure)


def require() -> _Cluster:
    """Return the connection, or raise in a process that only inherited an instance's place."""
    if _cluster is None:
        raise ProgramError(
            f"This process ({user_source()}) was started by an instance, not by `xljax run`, so it "
            "is not connected to the others."
        )
    return _cluster


def count_run() -> None:
    """Note that this instance starts a run in which the others must take part."""
    require().runs += 1


def meet(what: str, news: Any = None) -> list[Any]:
    """Wait until each instance `what`, as in "uploads weights". Return the JSON that each gave."""
    return require().meet(what, news)


@contextlib.contextmanager
def together(what: str) -> Iterator[bool]:
    """Give a block that raises on all instances if it does on any, and say if this is the first."""
    if _cluster is None:
        yield True
        return
    meet(what)
    try:
        yield _cluster.instance.number == 0
    except Exception as error:
        kinds = (kind.__name__ for kind in type(error).__mro__)
        meet(what, [next(name for name in kinds if _exception_type(name)), str(error)])
        raise
    for number, news in enumerate(meet(what)):
        if news is not None:
            raise _exception_type(news[0])(f"{news[1]} (This happened on instance {number}.)")


def _exception_type(name: str) -> Any:
    """Return one of our exceptions or of Python's, if it can be made from a message."""
    if not name.startswith("Unicode") and not name.endswith("Group"):
        return getattr(errors, name, None) or getattr(builtins, name, None)
    return None


def finish() -> None:
    """Wait for the others to finish too."""
    if _cluster is not None:
        meet(_ENDS)
        _cluster.closing.set()
        _cluster.watcher.join()


def abandon() -> None:
    """Tell instances that have another launcher that this one has failed."""
    if _cluster is not None and _cluster.instance.started_here == 1:
        number = str(_cluster.instance.number)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            _cluster.client.key_value_set(_FAILED + number, number)
        time.sleep(2 * _WATCH_PERIOD)  # for them to read it, in case we are the coordinator
