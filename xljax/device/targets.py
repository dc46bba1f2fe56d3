"""The configurations that programs are compiled for."""

from __future__ import annotations

import enum
import numbers
import re
from dataclasses import dataclass

from xljax.errors import ProgramError

_TILES = {"ipu1": 1216, "ipu2": 1472, "ipu21": 1472}
_KIB_PER_TILE = {"ipu1": 256, "ipu2": 624, "ipu21": 624}
_PRODUCTS = {r"(ipu|bow)-?pod-?\d+": "ipu2", r"c600": "ipu21"}


class SyncPattern(enum.Enum):
    """Which IPUs wait for each other. It is part of a target, and has no effect on results."""

    FULL = enum.auto()
    """All IPUs wait for each other."""
    SINGLE_PIPELINE = enum.auto()
    """Each IPU waits only for the host."""
    REPLICA_AND_LADDER = enum.auto()
    """The IPUs wait for each other in groups."""


@dataclass(frozen=True)
class Target:
    """What an Executable is compiled for. It loads only on a device with an equal target.

    No field changes a program's results.

    Args:
        num_ipus: The number of IPUs.
        architecture: `"ipu1"`, `"ipu2"` or `"ipu21"`.
        tiles_per_ipu: The tiles of each IPU, from which reports take its memory. 0 means all.
        sync_pattern: Which IPUs wait for each other on real hardware.

    Raises:
        ProgramError: The architecture is unknown, or a number is out of range.
        TypeError: `sync_pattern` is not a SyncPattern.

    Examples:
        >>> print(xljax.device.Target(num_ipus=4))
        4 x ipu2 with 1472 tiles and the sync pattern FULL
    """

    num_ipus: int = 1
    architecture: str = "ipu2"
    """`"ipu1"`, `"ipu2"` or `"ipu21"`. All compute the same results."""
    tiles_per_ipu: int = 0
    """The number of tiles. If 0 is given, it becomes the architecture's full number."""
    sync_pattern: SyncPattern = SyncPattern.FULL

    def __post_init__(self) -> None:
        if self.architecture not in _TILES:
            raise ProgramError(
                f"The architecture is one of {', '.join(_TILES)}, not {self.architecture!r}."
            )
        if not isinstance(self.num_ipus, numbers.Integral) or self.num_ipus < 1:
            raise ProgramError(f"The number of IPUs must be 1 or more, not {self.num_ipus!r}.")
        most, tiles = _TILES[self.architecture], self.tiles_per_ipu
        if not isinstance(tiles, numbers.Integral) or not 0 <= tiles <= most:
            raise ProgramError(f"An {self.architecture} has up to {most} tiles, not {tiles!r}.")
        if not isinstance(self.sync_pattern, SyncPattern):
            raise TypeError(f"Expected a SyncPattern, but got {self.sync_pattern!r}.")
        object.__setattr__(self, "tiles_per_ipu", tiles or most)

    @property
    def bytes_per_ipu(self) -> int:
        """The memory of all tiles of one IPU. Reports compare with it, but runs may exceed it."""
        return self.tiles_per_ipu * _KIB_PER_TILE[self.architecture] * 1024

    @classmethod
    def from_system(cls, name: str, num_ipus: int = 1) -> Target:
        """Return the target of a named system.

        Args:
            name: An architecture or a product, such as `"ipu21"` or `"IPU-POD16"`, in any case.
            num_ipus: The number of IPUs. It is not taken from a product's name.

        Raises:
            ProgramError: There is no system of that name, or `num_ipus` is less than 1.
        """
        if (architecture := architecture_of(name)) is None:
            raise ProgramError(f'{name!r} is not the name of a system, like "ipu2" or "IPU-POD16".')
        return cls(num_ipus, architecture)

    def __str__(self) -> str:
        return (
            f"{self.num_ipus} x {self.architecture} with {self.tiles_per_ipu} tiles "
            f"and the sync pattern {self.sync_pattern.name}"
        )


def architecture_of(system: str) -> str | None:
    """Return the architecture of a named system, if there is such a system."""
    name = str(system).lower()
    products = (chip for pattern, chip in _PRODUCTS.items() if re.fullmatch(pattern, name))
    return name if name in _TILES else next(products, None)
