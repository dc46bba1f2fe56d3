"""A status line that shows the stage of a long compilation, and is erased at its end."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable

from xljax_launcher.instances import this_instance

QUIET_SECONDS = 3.0
_INTERVAL = 0.25
_USUAL_COLUMNS = 80

_screen = threading.Lock()
"""If several threads compile at once, only the one that holds this shows its progress."""


class Progress:
    """A context manager that shows `stage` and the elapsed time, after the first few seconds."""

    def __init__(self, stage: str, enabled: bool) -> None:
        self.stage = stage
        self._show = _find_display() if enabled else None
        self._ended = threading.Event()
        # The context tells a notebook which cell the output belongs to.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=[self._report], daemon=True)

    def __enter__(self) -> Progress:
        self._start = time.monotonic()
        if self._show is not None:
            try:
                self._thread.start()
            except RuntimeError:  # the system cannot start another thread
                self._show = None
            except BaseException:  # Ctrl-C
                self._ended.set()
                raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._ended.set()
        if self._show is not None:
            self._thread.join()  # so that the line is gone before a result or a traceback comes

    def _report(self) -> None:
        assert self._show is not None
        pause = QUIET_SECONDS
        while not self._ended.wait(pause):
            pause = _INTERVAL
            if _screen.acquire(blocking=False):
                try:
                    self._show_until_end(self._show)
                finally:
                    _screen.release()
                return

    def _show_until_end(self, show: Callable[[str], None]) -> None:
        with contextlib.suppress(Exception):  # a closed terminal is no reason to make noise
            while not self._ended.is_set():
                show(f"xljax: {self.stage} ({time.monotonic() - self._start:.0f} s)")
                self._ended.wait(_INTERVAL)
            show("")


class _Terminal:
    def __init__(self) -> None:
        self._stream, self._width = sys.stderr, 0

    def __call__(self, text: str) -> None:
        text = text[: self._columns() - 1]  # a line that wraps cannot be erased
        # The cursor returns to the start, so that other output writes over the line.
        self._stream.write(f"\r{text:<{self._width}}\r")
        self._stream.flush()
        self._width = len(text)

    def _columns(self) -> int:
        """Return the terminal's width. `shutil` would ask stdout, which may be a file."""
        with contextlib.suppress(OSError):
            return os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        return _USUAL_COLUMNS


class _Notebook:
    def __init__(self) -> None:
        self._id, self._exists = uuid.uuid4().hex, False

    def __call__(self, text: str) -> None:
        display = sys.modules["IPython.display"].display
        data = {"text/plain": text} if text else {}
        display(data, raw=True, display_id=self._id, update=self._exists)
        self._exists = True


def _find_display() -> Callable[[str], None] | None:
    """Return a function that replaces the line, if someone is likely to be watching."""
    if this_instance().number != 0:
        return None
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if getattr(shell, "kernel", None) is not None:
        return _Notebook()
    with contextlib.suppress(AttributeError, ValueError):  # there is no stream, or it is closed
        return _Terminal() if sys.stderr.isatty() else None
    return None
