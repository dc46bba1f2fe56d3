"""Arrays that are whole on the host, and of which each group of replicas holds one block."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.spec import Shape


class Cut(NamedTuple):
    """The division of one axis of an array into blocks of equal length."""

    axis: int
    blocks: int
    outer: int = 1
    """The axis has this many equal sections, and a block takes one piece of each."""

    def local(self, shape: Shape) -> Shape:
        """Return the shape of one block."""
        return (*shape[: self.axis], shape[self.axis] // self.blocks, *shape[self.axis + 1 :])

    def whole(self, shape: Shape) -> Shape:
        """Undo `local`."""
        return (*shape[: self.axis], shape[self.axis] * self.blocks, *shape[self.axis + 1 :])


class Split(NamedTuple):
    """How an array is divided. Each cut divides the blocks of the one before.

    Group `i` of the grouping holds block `i`, where the last cut counts fastest. Without any cut,
    all replicas hold the whole array.
    """

    cuts: tuple[Cut, ...]
    grouping: ReplicaGrouping

    def local(self, shape: Shape) -> Shape:
        """Return the shape of one block."""
        for cut in self.cuts:
            shape = cut.local(shape)
        return shape

    def whole(self, shape: Shape) -> Shape:
        """Undo `local`."""
        for cut in self.cuts:
            shape = cut.whole(shape)
        return shape

    def divide(self, array: np.ndarray, leading: int = 0) -> np.ndarray:
        """Return an array's blocks, stacked along a new axis after its `leading` uncut axes."""
        array = np.expand_dims(array, leading)
        for cut in self.cuts:
            at = leading + 1 + cut.axis
            shape = list(cut._replace(axis=at).local(array.shape))
            pieces = array.reshape(
                *shape[:at], cut.outer, cut.blocks, shape[at] // cut.outer, *shape[at + 1 :]
            )
            shape[leading] *= cut.blocks
            array = np.moveaxis(pieces, at + 1, leading + 1).reshape(shape)
        return array

    def join(self, blocks: np.ndarray, leading: int = 0) -> np.ndarray:
        """Undo `divide`."""
        for cut in reversed(self.cuts):
            at, shape = leading + 1 + cut.axis, list(blocks.shape)
            shape[leading] //= cut.blocks
            pieces = blocks.reshape(
                *shape[: leading + 1],
                cut.blocks,
                *shape[leading + 1 : at],
                cut.outer,
                shape[at] // cut.outer,
                *shape[at + 1 :],
            )
            shape[at] *= cut.blocks
            blocks = np.moveaxis(pieces, leading + 1, at + 1).reshape(shape)
        return blocks.squeeze(leading)


def split_along(axis: int, shape: Shape, grouping: ReplicaGrouping) -> Split:
    """Return the split that gives each group one block along an axis that a user has named."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"The axis to split must be an integer, not {axis!r}.")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"The shape {shape} has no axis {axis} to split.")
    if shape[axis] % grouping.num_groups:
        raise ValueError(
            f"Axis {axis} of the shape {shape} cannot be split evenly among "
            f"{grouping.num_groups} replica groups."
        )
    return Split((Cut(int(axis) % len(shape), grouping.num_groups),), grouping)
