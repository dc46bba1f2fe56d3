"""How the window of a convolution or a pool moves over an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.spec import Shape
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_integers, is_several, require

PadType: TypeAlias = Literal["not_set", "same_upper", "same_lower", "valid"]
"""How an image is padded. `"not_set"` uses the given padding, and `"valid"` pads nothing.
`"same_upper"` and `"same_lower"` pad so that an axis has `ceil(size / stride)` outputs. If that
padding is odd, the extra element goes at the end or at the start, respectively."""

Sizes: TypeAlias = int | Sequence[int] | None


class Sweep(NamedTuple):
    """A window's path along one axis, which is padded by `start` and `end`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    start: int
    end: int

    @property
    def extent(self) -> int:
        """The length that the dilated kernel spans."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def travel(self) -> int:
        """The distance that the window can move within the padded axis."""
        return self.start + self.size + self.end - self.extent

    @property
    def steps(self) -> int:
        """The number of positions that the window takes."""
        return self.travel // self.stride + 1

    def padded(self, pad_type: PadType) -> Sweep:
        """Return the sweep with the padding that a mode asks for."""
        if pad_type == "not_set":
            return self
        last_position = (self.size - 1) // self.stride * self.stride
        total = 0 if pad_type == "valid" else max(0, last_position + self.extent - self.size)
        return self.with_total(total, odd_at_start=pad_type == "same_lower")

    def with_total(self, total: int, odd_at_start: bool) -> Sweep:
        """Return the sweep with this much padding, shared between the two ends."""
        start = (total + odd_at_start) // 2
        return self._replace(start=start, end=total - start)

    def rounded_up(self) -> Sweep:
        """Return the sweep padded at the end, so that a partial last window counts."""
        return self._replace(end=self.end + -self.travel % self.stride)


def sweeps(
    sizes: Shape, kernel: Shape, stride: Shape, dilation: Shape, padding: Shape
) -> list[Sweep]:
    """Return a sweep for each spatial axis. `padding` has all the starts, then all the ends."""
    rank = len(sizes)
    stride, dilation = fitted(stride, rank, 1), fitted(dilation, rank, 1)
    if min(*kernel, *stride, *dilation) < 1:
        raise ProgramError(
            f"The kernel size {kernel}, stride {stride} and dilation {dilation} must be positive."
        )
    padding = fitted(padding, 2 * rank, 0)
    return [*map(Sweep, sizes, kernel, stride, dilation, padding[:rank], padding[rank:])]


def fitted(values: Shape, length: int, filler: int) -> Shape:
    """Return `values` truncated to `length`, or extended to it with `filler`."""
    return (values + (filler,) * length)[:length]


def spatial_rank(t: Tensor) -> int:
    """Return the number of spatial axes of the operand `t`, which holds images."""
    require(t=t)
    return t.rank - 2


def as_sizes(value: Sizes, count: int) -> Shape:
    """Return an argument as a tuple. None gives no sizes, and one int is repeated `count` times."""
    if value is None:
        return ()
    return as_integers(value) * (1 if is_several(value) else count)


def channels_last(images: Array) -> Array:
    """Move the channels to the last axis, which is the layout of XLA's fast CPU kernels.

    Between one windowed op and the next, XLA cancels this against `channels_first`.
    """
    return jnp.moveaxis(images, 1, -1)


def channels_first(images: Array) -> Array:
    """Move the channels from the last axis back to axis 1."""
    return jnp.moveaxis(images, -1, 1)
