"""The user's line, function and name scopes behind an equation of a jaxpr."""

from __future__ import annotations

import functools
import os
import sysconfig
from types import CodeType
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from xljax.ir.source import Source

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("stdlib"),
    "<f",
)


class Line(NamedTuple):
    """Where an equation was made."""

    source: Source | None = None
    """The user's file and line. None if the equation is in a library function that JAX traced."""
    function: str = ""
    scope: tuple[str, ...] = ()
    is_gradient: bool = False

    def inside(self, outer: Line) -> Line:
        """Return this line as seen through the call at `outer`.

        The scopes of the two are joined, and the caller's source stands in for a missing one.
        """
        own = self if self.source else outer
        scope, is_gradient = outer.scope + self.scope, outer.is_gradient or self.is_gradient
        return Line(own.source, own.function, scope, is_gradient)


def line_of(equation: JaxprEqn) -> Line:
    """Return the innermost line of the user's code that made an equation."""
    traceback: Any = equation.source_info.traceback
    scope, is_gradient = _scopes(equation.source_info.name_stack)
    for code, offset in zip(*(traceback.raw_frames() if traceback else ([], []))):
        if _is_users(code):
            source = Source(code.co_filename, traceback.code_addr2line(code, offset))
            return Line(source, _function(code), scope, is_gradient)
        if code.co_name.startswith("trace_to_jaxpr"):
            break  # JAX caches traces, so the frames further out may be those of another caller
    return Line(None, "", scope, is_gradient)


@functools.lru_cache(4096)
def _is_users(code: CodeType) -> bool:
    return "-packages" not in code.co_filename and not code.co_filename.startswith(_LIBRARIES)


@functools.lru_cache(4096)
def _function(code: CodeType) -> str:
    """Return a function's name, that of a callable's class, or that of a lambda's parent."""
    names = code.co_qualname.split(".")
    return next((n for n in reversed(names) if n != "__call__" and not n.startswith("<")), "")


@functools.lru_cache(4096)
def _scopes(name_stack: Any) -> tuple[tuple[str, ...], bool]:
    """Return the user's name scopes, and whether the equation is part of a backward pass."""
    names = [(type(entry).__name__, entry.name) for entry in name_stack.stack]
    # `einsum` adds a scope that is named after its subscripts, which is not the user's.
    scopes = tuple(name for kind, name in names if kind == "Scope" and "->" not in name)
    return scopes, ("Transform", "transpose") in names
