"""Parts of a tensor. Writes are tracked for whole tensors, so only emptiness has an effect."""

from __future__ import annotations

import math
from collections.abc import Iterable

from xljax.ir.spec import as_shape

__all__ = ["Region"]


class Region:
    """The box of elements from the indices `lower`, inclusive, to `upper`, exclusive."""

    def __init__(self, lower: Iterable[int], upper: Iterable[int]) -> None:
        self._lower, self._upper, self._empty = as_shape(lower), as_shape(upper), False
        if len(self._lower) != len(self._upper):
            raise ValueError(f"The bounds {self._lower} and {self._upper} differ in rank.")

    @classmethod
    def getFull(cls, shape: Iterable[int]) -> Region:
        sizes = as_shape(shape)
        return cls([0] * len(sizes), sizes)

    @classmethod
    def getEmpty(cls, rank: int) -> Region:
        region = cls([0] * rank, [0] * rank)
        region._empty = True  # at rank 0, the bounds cannot say so
        return region

    def getLower(self) -> list[int]:
        return list(self._lower)

    def getUpper(self) -> list[int]:
        return list(self._upper)

    def rank(self) -> int:
        return len(self._lower)

    def nelms(self) -> int:
        sizes = (max(upper - lower, 0) for lower, upper in zip(self._lower, self._upper))
        return 0 if self._empty else math.prod(sizes)

    def isEmpty(self) -> bool:
        return not self.nelms()
