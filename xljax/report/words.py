"""Small pieces of text that tables and pictures share."""

from collections.abc import Sequence


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return the first names, and the number of the others."""
    others = len(names) - most
    return ", ".join(names[:most]) + f" and {others:,} more" * (others > 0)


def one_line(text: str) -> str:
    """Return text with its newlines and other control characters written as Python's escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
