"""Lines of the user's program, kept on ops and tensors for error messages."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARY_PACKAGES = frozenset({"xljax", "popxl", "popart"})


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{_cell_name(self.file) or os.path.basename(self.file)}:{self.line}"


def _cell_name(file: str) -> str | None:
    """Return a name such as `In[3]` if the file is a cell of a running IPython."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    kind_and_name = shell.compile.format_code_name(file) if shell else None
    return kind_and_name[1] if kind_and_name else None


def user_source(skip: int = 0) -> Source:
    """Return the innermost line on the stack outside the library, or one `skip` callers further."""
    found = Source("<unknown>", 0)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and skip >= 0:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _LIBRARY_PACKAGES and module != contextlib.__name__:
            found = Source(frame.f_code.co_filename, frame.f_lineno)
            skip -= 1
        frame = frame.f_back
    return found
