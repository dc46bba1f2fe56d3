"""Convolutions of images, which have the shape `(N, C, *spatial)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.spec import Shape
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_tuple, require_choice
from xljax.ops.products import Pow2Scaled, Product
from xljax.ops.windows import (
    PadType,
    Sizes,
    Sweep,
    as_sizes,
    channels_first,
    channels_last,
    fitted,
    sweeps,
)

__all__ = ["PadType", "conv", "conv_pow2scaled", "conv_transpose", "conv_transpose_pow2scaled"]


@dataclass(frozen=True)
class Convolution(Product):
    """The attributes that a convolution and its transpose share."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    pad_type: PadType
    available_memory_proportions: tuple[float, ...]
    partials_types: tuple[str, ...]
    enable_conv_dithering: tuple[int, ...]
    operands: ClassVar[tuple[str, ...]] = ("t", "weight")

    @classmethod
    def of(
        cls,
        window: Sequence[Sizes],
        groups: int,
        pad_type: PadType,
        hints: Sequence[Any],
        **sizes: Sizes,
    ) -> Self:
        """Make the operator from a function's arguments, given in the order of the fields."""
        require_choice("pad_type", pad_type, PadType)
        fields: list[Any] = [*map(as_sizes, window), groups, pad_type]
        fields += map(_as_hint, hints)
        named: dict[str, Any] = {name: as_sizes(value) for name, value in sizes.items()}
        return cls(*fields, **named)

    def check_ranks_and_groups(self, t: Shape, weight: Shape) -> None:
        """Raise unless both operands are images whose channels can be grouped."""
        if not 3 <= len(t) == len(weight):
            raise ProgramError("`t` and `weight` must have the same rank, of at least 3.")
        if self.groups < 1 or weight[0] % self.groups:
            raise ProgramError(
                f"`groups` must be positive and divide the {weight[0]} channels on axis 0 of "
                f"`weight`, but is {self.groups}."
            )

    def given_sweeps(self, t: Shape, weight: Shape) -> list[Sweep]:
        """Return the sweeps with the padding that was given."""
        return sweeps(t[2:], weight[2:], self.stride, self.dilation, self.padding)


def _as_hint(value: Any) -> tuple[Any, ...]:
    return () if value is None else as_tuple(value)


def _convolve(x: Array, weight: Array, **options: Any) -> Array:
    spatial = tuple(range(1, x.ndim - 1))
    image = (0, x.ndim - 1, *spatial)
    kernel = (x.ndim - 1, x.ndim - 2, *range(len(spatial)))
    layout = lax.ConvDimensionNumbers(image, kernel, image)
    x, weight = channels_last(x), jnp.moveaxis(weight, (0, 1), (-1, -2))
    return channels_first(lax.conv_general_dilated(x, weight, dimension_numbers=layout, **options))


class Conv(Convolution):
    def sweeps(self, t: Shape, weight: Shape) -> list[Sweep]:
        """Return the kernel's path along each spatial axis."""
        return [sweep.padded(self.pad_type) for sweep in self.given_sweeps(t, weight)]

    def result_shape(self, t: Shape, weight: Shape) -> Shape:
        self.check_ranks_and_groups(t, weight)
        if t[1] != weight[1] * self.groups:
            raise ProgramError(
                f"`t` has {t[1]} channels, but `weight` takes {weight[1]} for each of "
                f"{self.groups} groups."
            )
        rank = len(t) - 2
        for name, default in (("stride", (1, 1)), ("dilation", (1, 1)), ("padding", (0, 0, 0, 0))):
            given, length = getattr(self, name), len(default) // 2 * rank
            if given not in ((), default) and len(given) != length:
                raise ProgramError(
                    f"With {rank} spatial axes `{name}` must have length {length}, but is {given}."
                )
        return (t[0], weight[0], *(sweep.steps for sweep in self.sweeps(t, weight)))

    def multiply(self, x: Array, weight: Array) -> Array:
        axes = self.sweeps(x.shape, weight.shape)
        return _convolve(
            x,
            weight,
            window_strides=[axis.stride for axis in axes],
            padding=[(axis.start, axis.end) for axis in axes],
            rhs_dilation=[axis.dilation for axis in axes],
            feature_group_count=self.groups,
        )


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Cross-correlate images with a `weight` of shape `(C_out, C_in / groups, *kernel)`.

    `padding` holds all the starts, then all the ends: `(top, left, bottom, right)`. It counts only
    if `pad_type` is `"not_set"`. The defaults suit any number of spatial axes. The last three
    arguments are hints with no effect on results: 16-bit floats always accumulate in float32.
    """
    hints = (available_memory_proportions, partials_types, enable_conv_dithering)
    return Conv.of((stride, padding, dilation), groups, pad_type, hints)(t, weight)


class ConvPow2scaled(Pow2Scaled, Conv):
    operands = ("t", "weight", "log2_scale")


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Return `conv` of float8 tensors times `2**log2_scale`, in float16."""
    hints = (available_memory_proportions, None, enable_conv_dithering)
    operator = ConvPow2scaled.of((stride, padding, dilation), groups, pad_type, hints)
    return operator(t, weight, log2_scale)


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    output_padding: Shape
    output_shape: Shape

    def sweeps(self, t: Shape, weight: Shape) -> list[Sweep]:
        """Return sweeps whose padding is what to crop from the full result. Negative extends it."""
        axes = self.given_sweeps(t, weight)
        extras = fitted(self.output_padding, len(axes), 0)
        if len(self.output_shape) == len(axes):
            axes = [*map(self._cropped_to, self.output_shape, axes, extras)]
        return [axis._replace(end=axis.end - extra) for axis, extra in zip(axes, extras)]

    def _cropped_to(self, size: int, axis: Sweep, extra: int) -> Sweep:
        if self.pad_type == "valid":
            raise ProgramError("`pad_type` cannot be 'valid' if `output_shape` sets the padding.")
        if (total := _full_size(axis) + extra - size) < 0:
            return axis._replace(start=0, end=total)
        return axis.with_total(total, odd_at_start=self.pad_type == "same_upper")

    def result_shape(self, t: Shape, weight: Shape) -> Shape:
        self.check_ranks_and_groups(t, weight)
        if t[1] != weight[0]:
            raise ProgramError(f"`t` has {t[1]} channels, but `weight` takes {weight[0]}.")
        if len(self.output_shape) not in (0, len(t) - 2, len(t)):
            raise ProgramError(
                f"`output_shape` gives all axes or the spatial ones, not {self.output_shape}."
            )
        sizes = [_full_size(axis) - axis.start - axis.end for axis in self.sweeps(t, weight)]
        if len(self.output_shape) == len(t):
            return self.output_shape
        return (t[0], weight[1] * self.groups, *sizes)

    def multiply(self, x: Array, weight: Array) -> Array:
        axes = self.sweeps(x.shape, weight.shape)
        inputs, outputs, *kernel = weight.shape
        grouped = weight.reshape(self.groups, inputs // self.groups, outputs, *kernel)
        swapped = grouped.swapaxes(1, 2).reshape(self.groups * outputs, grouped.shape[1], *kernel)
        return _convolve(
            x,
            jnp.flip(swapped, range(2, weight.ndim)),
            window_strides=[1] * len(axes),
            padding=[(axis.extent - 1 - axis.start, axis.extent - 1 - axis.end) for axis in axes],
            lhs_dilation=[axis.stride for axis in axes],
            rhs_dilation=[axis.dilation for axis in axes],
            feature_group_count=self.groups,
        )


def _full_size(axis: Sweep) -> int:
    return axis.stride * (axis.size - 1) + axis.extent


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Apply the transpose of `conv`, with a `weight` of shape `(C_in, C_out / groups, *kernel)`.

    `padding` is cropped from the result and `output_padding` added at its end. An `output_shape`
    of spatial sizes replaces `padding`, and only then does `pad_type` count: an odd unit is cropped
    at the start for `"same_upper"`, else at the end. One of full rank must match the result.
    The last three arguments are hints with no effect on results.
    """
    hints = (available_memory_proportions, partials_types, enable_conv_dithering)
    sizes = {"output_padding": output_padding, "output_shape": output_shape}
    operator = ConvTranspose.of((stride, padding, dilation), groups, pad_type, hints, **sizes)
    return operator(t, weight)


class ConvTransposePow2scaled(Pow2Scaled, ConvTranspose):
    operands = ("t", "weight", "log2_scale")


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """Return `conv_transpose` of float8 tensors times `2**log2_scale`, in float16."""
    hints = (available_memory_proportions, None, enable_conv_dithering)
    sizes = {"output_padding": output_padding, "output_shape": output_shape}
    window = (stride, padding, dilation)
    operator = ConvTransposePow2scaled.of(window, groups, pad_type, hints, **sizes)
    return operator(t, weight, log2_scale)
