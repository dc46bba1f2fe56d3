"""The base of the low-level views."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class View(Generic[T]):
    """PopART's interface to an xljax object. A view has no state, and each object has one view."""

    target: T

    @classmethod
    def of(cls, target: Any) -> Self:
        if "_popart_view" not in vars(target):
            target._popart_view = object.__new__(cls)
            target._popart_view.target = target
        return target._popart_view

    @classmethod
    def unwrap(cls, view: Any) -> T:
        """Return the xljax object behind an argument, which must be of this class."""
        if not isinstance(view, cls):
            raise TypeError(f"Expected a low-level {cls.__name__}, but got {view!r}.")
        return view.target
