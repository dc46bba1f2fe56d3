"""Pooling of images, which have the shape `(N, C, *spatial)`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require_choice
from xljax.ops.extrema import larger
from xljax.ops.precision import as_number, widened
from xljax.ops.windows import (
    PadType,
    Sizes,
    Sweep,
    as_sizes,
    channels_first,
    channels_last,
    spatial_rank,
    sweeps,
)

__all__ = ["average_pool", "max_pool"]


@dataclass(frozen=True)
class Pool(Operator):
    """An operator that slides a window over an image, and reduces the elements under it."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    out_pads: Shape
    dilation: Shape
    in_dilations: Shape
    auto_pad: PadType
    ceil_mode: bool

    @classmethod
    def over(cls, t: Tensor, window: Sequence[Sizes], auto_pad: PadType, *others: Any) -> Tensor:
        """Add the op. `window` holds a user's arguments for the fields before `auto_pad`."""
        require_choice("auto_pad", auto_pad, PadType, KeyError)
        rank = spatial_rank(t)
        counts = (rank, rank, 2 * rank, 2 * rank, rank, rank)
        fields: list[Any] = [*map(as_sizes, window, counts), auto_pad, *others]
        return cls(*fields)(t)

    def sweeps(self, shape: Shape) -> list[Sweep]:
        """Return the window's path along each spatial axis."""
        axes = sweeps(shape[2:], self.kernel_size, self.stride, self.dilation, self.padding)
        axes = [axis.padded(self.auto_pad) for axis in axes]
        if self.ceil_mode and self.auto_pad in ("not_set", "valid"):
            return [axis.rounded_up() for axis in axes]
        return axes

    def infer(self, t: TensorSpec) -> TensorSpec:
        if t.rank < 3 or len(self.kernel_size) != t.rank - 2:
            raise ProgramError(
                f"`kernel_size` must have an entry for each spatial axis of an (N, C, *spatial) "
                f"image, but is {self.kernel_size}."
            )
        return TensorSpec((*t.shape[:2], *(axis.steps for axis in self.sweeps(t.shape))), t.dtype)

    def validate(self, op: Op) -> None:
        if any(self.out_pads) or set(self.in_dilations) - {1}:
            raise ProgramError("Pools support only `out_pads` of 0 and `in_dilations` of 1.")

    def reduce(self, x: Array, identity: Any, combine: Callable[[Array, Array], Array]) -> Array:
        """Combine the elements of each window, with `identity` as the padding."""
        axes = self.sweeps(x.shape)
        reduced = lax.reduce_window(
            channels_last(x),
            np.asarray(identity, x.dtype),
            combine,
            window_dimensions=(1, *self.kernel_size, 1),
            window_strides=(1, *(axis.stride for axis in axes), 1),
            padding=((0, 0), *((axis.start, axis.end) for axis in axes), (0, 0)),
            window_dilation=(1, *(axis.dilation for axis in axes), 1),
        )
        return channels_first(reduced)


class AveragePool(Pool):
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        sums = self.reduce(as_number(x), 0, lax.add)
        counts = functools.reduce(np.multiply.outer, map(_taps_inside, self.sweeps(x.shape)))
        return lax.div(sums, np.maximum(counts, 1).astype(sums.dtype)[None, None])


def _taps_inside(axis: Sweep) -> np.ndarray:
    """Count, for each position of the window, the elements under it that are not padding."""
    firsts = np.arange(axis.steps) * axis.stride - axis.start
    taps = np.add.outer(firsts, np.arange(axis.kernel) * axis.dilation)
    return ((taps >= 0) & (taps < axis.size)).sum(axis=1)


def average_pool(
    t: Tensor,
    kernel_size: int | Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Return the mean of each window of an image. Padding does not count towards a mean.

    Narrow types are summed in 32 bits, and the mean of integers is truncated towards zero.

    A size that is given as one int applies to all spatial axes, and as padding to both their ends.
    If `stride`, `padding` or `dilation` is a list that is too short, the missing entries take their
    defaults, so `padding=(1, 1)` pads only the top and left of a 2-D image.

    Args:
        t: Images of shape `(N, C, *spatial)`.
        kernel_size: The window's size on each spatial axis.
        stride: The window's step on each spatial axis. It defaults to 1, not to the window's size.
        padding: The padding at the start of each spatial axis, then that at the end of each, as in
            `(top, left, bottom, right)`. It is used only if `auto_pad` is `"not_set"`.
        out_pads: Only zeros are supported.
        dilation: The spacing of the window's elements on each spatial axis, by default 1.
        in_dilations: Only ones are supported.
        auto_pad: `"valid"` does not pad. `"same_upper"` and `"same_lower"` pad so that an axis has
            `ceil(size / stride)` outputs. If the padding is odd, the extra element goes at the end
            or at the start, respectively.
        ceil_mode: Whether to round the number of windows up. Unlike in PyTorch, the last window is
            kept even if it starts beyond the image.

    Returns:
        A tensor of shape `(N, C, *positions)`, with an element for each position of the window.

    Raises:
        KeyError: If `auto_pad` is none of those names.
        ProgramError: If `kernel_size` does not match the spatial axes, or a size, stride or
            dilation is not positive. At compile, for unsupported `out_pads` or `in_dilations`.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.average_pool(xljax.variable([[[1.0, 3.0, 8.0]]]), (2,), padding=(1, 0))
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[[1.0, 2.0, 5.5]]]
    """
    window = (kernel_size, stride, padding, out_pads, dilation, in_dilations)
    return AveragePool.over(t, window, auto_pad, ceil_mode)


@dataclass(frozen=True)
class MaxPool(Pool):
    storage_order: str
    saves = Saves.INPUTS | Saves.RESULT

    def infer(self, t: TensorSpec) -> TensorSpec:
        if self.storage_order != "row":
            raise ProgramError(f"`storage_order` must be 'row', not {self.storage_order!r}.")
        return super().infer(t)

    def apply(self, x: Array) -> Array:
        # bool and float8 have no minus infinity, and XLA's CPU compiler aborts on bfloat16 here.
        if x.dtype.itemsize == 1 or x.dtype == jnp.bfloat16:
            x = x.astype(jnp.float32)
        lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
        return self.reduce(x, lowest, larger)

    def grad(self, dy: Array, x: Array, y: Array) -> Array:
        # Each axis is cut into blocks of one stride, so that window `i` starts at block `i`. Moving
        # the outputs along by whole blocks then lines them up with their inputs, with no scatter.
        axes = [*map(_with_fewest_blocks, self.sweeps(x.shape))]
        taps = [*map(_taps_by_block, axes)]
        cuts = [(axis.steps + len(own) - 1, axis.stride) for axis, own in zip(axes, taps)]
        margins = [(a.start, n * s - a.start - a.size) for a, (n, s) in zip(axes, cuts)]
        dy, x, y = map(channels_last, (dy, x, y))
        padded = _pad(x, margins)
        blocks = padded.reshape(len(x), *itertools.chain(*cuts), x.shape[-1])

        def contribution(shifts: Shape) -> Array:
            moves = [(shift, len(own) - 1 - shift) for shift, own in zip(shifts, taps)]
            masks = [own[shift, None] for shift, own in zip(shifts, taps)]
            maxima, slopes = (
                lax.expand_dims(_pad(value, moves), range(2, blocks.ndim, 2))
                for value in (y, widened(dy))
            )
            is_tap = functools.reduce(np.logical_and.outer, masks)
            return jnp.where((blocks == maxima) & is_tap[..., None], slopes, 0)

        all_shifts = itertools.product(*(range(len(own)) for own in taps))
        dx = functools.reduce(lax.add, map(contribution, all_shifts))
        return channels_first(_pad(dx.reshape(padded.shape), [(-a, -b) for a, b in margins]))


def _with_fewest_blocks(axis: Sweep) -> Sweep:
    """Give a window that never moves, as in global pooling, a stride that spans it."""
    return axis._replace(stride=max(axis.stride, axis.extent)) if axis.steps == 1 else axis


def _taps_by_block(axis: Sweep) -> np.ndarray:
    """Return a mask of the elements that a window reads, in rows of one stride."""
    blocks = -(-axis.extent // axis.stride)
    offsets = np.arange(blocks * axis.stride).reshape(blocks, axis.stride)
    return (offsets < axis.extent) & (offsets % axis.dilation == 0)


def _pad(x: Array, margins: Sequence[tuple[int, int]]) -> Array:
    """Pad the spatial axes with zeros. A negative margin crops."""
    config = [(start, end, 0) for start, end in ((0, 0), *margins, (0, 0))]
    return lax.pad(x, np.zeros((), x.dtype), config)


def max_pool(
    t: Tensor,
    kernel_size: int | Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """Return the maximum of each window of an image. Tied maxima each get the whole gradient.

    A size that is given as one int applies to all spatial axes, and as padding to both their ends.
    If `stride`, `padding` or `dilation` is a list that is too short, the missing entries take their
    defaults, so `padding=(1, 1)` pads only the top and left of a 2-D image.

    Args:
        t: Images of shape `(N, C, *spatial)`.
        kernel_size: The window's size on each spatial axis.
        stride: The window's step on each spatial axis. It defaults to 1, not to the window's size.
        padding: The padding at the start of each spatial axis, then that at the end of each, as in
            `(top, left, bottom, right)`. It is used only if `auto_pad` is `"not_set"`.
        out_pads: Only zeros are supported.
        dilation: The spacing of the window's elements on each spatial axis, by default 1.
        in_dilations: Only ones are supported.
        auto_pad: `"valid"` does not pad. `"same_upper"` and `"same_lower"` pad so that an axis has
            `ceil(size / stride)` outputs. If the padding is odd, the extra element goes at the end
            or at the start, respectively.
        ceil_mode: Whether to round the number of windows up. Unlike in PyTorch, the last window is
            kept even if it starts beyond the image.
        storage_order: Only `"row"` is supported.

    Returns:
        A tensor of shape `(N, C, *positions)`, with an element for each position of the window.

    Raises:
        KeyError: If `auto_pad` is none of those names.
        ProgramError: If `kernel_size` does not match the spatial axes, a size, stride or dilation
            is not positive, or `storage_order` is not `"row"`. At compile, for unsupported
            `out_pads` or `in_dilations`.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     image = xljax.variable(np.arange(16.0).reshape(1, 1, 4, 4))
        ...     y = ops.max_pool(image, kernel_size=(2, 2), stride=(2, 2))
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[[[5.0, 7.0], [13.0, 15.0]]]]
    """
    window = (kernel_size, stride, padding, out_pads, dilation, in_dilations)
    return MaxPool.over(t, window, auto_pad, ceil_mode, storage_order)
