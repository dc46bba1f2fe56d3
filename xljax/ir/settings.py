"""Where and when an op runs."""

from __future__ import annotations

import enum
from typing import Literal, NamedTuple

from xljax.ir.source import Source


class TileSet(enum.Enum):
    """The two sets of an IPU's tiles: those that compute, and those that transfer data."""

    Compute = "compute"
    IO = "io"


class ExecutionContext(enum.IntEnum):
    """The phases of the main graph, in their order."""

    WeightsFromHostFragment = 0
    """Runs when weights are written to the device."""
    Normal = 1
    """Runs in each `Session.run`."""
    WeightsToHostFragment = 2
    """Runs when weights are read back."""


class Placement(NamedTuple):
    """An IPU of a replica, and a tile set on it."""

    ipu: int | None = 0
    tile_set: Literal["compute", "io"] = "compute"


class Settings(NamedTuple):
    """What an op takes from the contexts in which it is made."""

    placement: Placement
    phase: ExecutionContext
    scope: tuple[str, ...]
    source: Source
