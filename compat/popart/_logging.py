"""PopART's logger, which is Python's logger `xljax` with other names for its levels."""

from __future__ import annotations

import logging

from xljax.ir.source import user_source

_LEVELS = {
    "TRACE": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "WARNING": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}


class Logger(logging.LoggerAdapter):
    def setLevel(self, level: int | str) -> None:
        if isinstance(level, str) and level.upper() not in _LEVELS:
            raise ValueError(f"A level ({user_source()}) is one of {[*_LEVELS]}, not {level!r}.")
        super().setLevel(_LEVELS[level.upper()] if isinstance(level, str) else level)


def getLogger(name: str = "all") -> Logger:
    """Return Python's logger `xljax`, which also takes PopART's levels. `name` is ignored."""
    return Logger(logging.getLogger("xljax"))
