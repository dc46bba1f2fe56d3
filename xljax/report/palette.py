"""Colours that tell IPUs apart on light and dark pages, with any kind of colour vision."""

from __future__ import annotations

# Okabe and Ito's palette, without its black.
_COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#f0e442")

NEUTRAL = "#7b838d"
"""For lines and text that lie directly on the page."""


def colour_of(ipu: int) -> str:
    """Return an IPU's colour. They repeat, so it must go with the IPU's number."""
    return _COLOURS[ipu % len(_COLOURS)]


def round_of(ipu: int) -> int:
    """Return how many lower IPUs have the same colour."""
    return ipu // len(_COLOURS)


def tint_of(ipu: int) -> str:
    """Return an IPU's colour mixed with white, to lie under black text."""
    channels = bytes.fromhex(colour_of(ipu)[1:])
    return "#" + bytes(round(0.45 * channel + 0.55 * 255) for channel in channels).hex()
