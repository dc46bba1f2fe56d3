"""Finding, on the host, the replicas whose values differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xljax.analysis.equality import Labels, classes_of


class Difference(NamedTuple):
    """Two replicas that should hold the same value, and a phrase for how much they differ."""

    replicas: tuple[int, int]
    extent: str

    def __str__(self) -> str:
        first, second = self.replicas
        return f"The values of replicas {first} and {second} differ {self.extent}."


def find(read: Callable[[Sequence[int]], np.ndarray], labels: Labels) -> Difference | None:
    """Return the first pair of replicas with the same label whose values differ in any bit.

    `read` returns an array with a row for each replica that it is given.
    """
    for first, *others in classes_of(labels):
        reference = read([first])[0, ...] if others else np.empty(0)
        for other in others:
            value = read([other])[0, ...]
            if not np.array_equal(_bytes(reference), _bytes(value)):
                return Difference((first, other), _extent(reference, value))
    return None


def by_distance(replicas: tuple[int, int], distance: np.uint32, dtype: np.dtype) -> Difference:
    """Return the difference for which a comparison on the device gave this distance."""
    if dtype.kind in "biu":
        return Difference(replicas, f"by up to {distance}")
    return Difference(replicas, _by(0 if distance == 1 else float(distance.view(np.float32))))


def _extent(first: np.ndarray, second: np.ndarray) -> str:
    places = np.flatnonzero((_bytes(first) != _bytes(second)).any(axis=1))
    x, y = (value.ravel()[places] for value in (first, second))
    wide = np.complex128 if first.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        gaps = np.abs(x.astype(wide) - y.astype(wide))
    worst = gaps.argmax()
    by = f"by up to {gaps[worst]:.0f}" if first.dtype.kind in "biu" else _by(gaps[worst])
    held = f"they hold {x[worst]!s} and {y[worst]!s}"
    if first.size == 1:
        return f"{by.replace('up to ', '')}: {held}"
    index = [*map(int, np.unravel_index(places[worst], first.shape))]
    return f"in {len(places):,} of {first.size:,} elements, {by}: at index {index} {held}"


def _by(gap: float) -> str:
    if np.isnan(gap):
        return "by an unknown amount, because of a NaN"
    return f"by up to {gap:.4g}" if gap else "by the sign of a zero, or by less than 1e-38"


def _bytes(value: np.ndarray) -> np.ndarray:
    """Return a row of bytes for each element."""
    return value.ravel().view(np.uint8).reshape(value.size, value.itemsize)
