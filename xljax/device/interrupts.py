"""Deferring Ctrl-C during the steps in which it would lose state."""

from __future__ import annotations

# `signal` wraps these in conversions to enums, which take a tenth of the time of a small run.
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from typing import Any


class uninterrupted:
    """A context manager that defers any Ctrl-C until its block ends."""

    __slots__ = ("_handler", "_received")

    def __enter__(self) -> None:
        self._received: tuple[Any, ...] = ()
        self._handler = getsignal(SIGINT)
        try:
            if callable(self._handler):
                signal(SIGINT, self._receive)
        except ValueError:  # only the main thread can set a handler, or get a signal
            self._handler = None

    def __exit__(self, *exc_info: object) -> None:
        if callable(self._handler):
            signal(SIGINT, self._handler)
            if self._received:
                self._handler(*self._received)

    def _receive(self, *arguments: Any) -> None:
        self._received = arguments
