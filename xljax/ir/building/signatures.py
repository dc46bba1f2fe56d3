"""The signatures of users' functions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """Return a signature, even if its annotations name what only a type checker imports.

    Python 3.14 evaluates annotations when they are asked for. Those names become ForwardRefs.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)
