"""Convolutions of images, which have the shape `(N, C, *spatial)`."""

from __future__ import annotations

import numbers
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
    spatial_rank,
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
        rank: int = 1,
        **sizes: Sizes,
    ) -> Self:
        """Make the operator from a user's arguments.

        `window` is the stride, padding and dilation. A single int applies to `rank` spatial axes.
        """
        require_choice("pad_type", pad_type, PadType)
        fields: list[Any] = [*map(as_sizes, window, (rank, 2 * rank, rank)), groups, pad_type]
        fields += map(_as_hint, hints)
        named: dict[str, Any] = {name: as_sizes(value, rank) for name, value in sizes.items()}
        return cls(*fields, **named)

    def check_ranks_and_groups(self, t: Shape, weight: Shape) -> None:
        """Raise unless the ranks are equal and at least 3, and `groups` divides `weight[0]`."""
        if not 3 <= len(t) == len(weight):
            raise ProgramError("`t` and `weight` must have the same rank, of at least 3.")
        if not isinstance(self.groups, numbers.Integral):
            raise TypeError(f"`groups` must be an integer, not {self.groups!r}.")
        if self.groups < 1 or weight[0] % self.groups:
            raise ProgramError(
                f"`groups` must be positive and divide the {weight[0]} channels on axis 0 of "
                f"`weight`, but is {self.groups}."
            )

    def given_sweeps(self, t: Shape, weight: Shape) -> list[Sweep]:
        """Return the kernel's path along each spatial axis, using `padding` and not `pad_type`."""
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
    """Convolve a batch of images with a kernel. As in PyTorch, the kernel is not flipped.

    The defaults suit any number of spatial axes. A size that is given as one int applies to all of
    them, and as padding to both their ends. 16-bit floats always accumulate in float32.

    Args:
        t: The images, of shape `(N, C_in, *spatial)`.
        weight: The kernel, of shape `(C_out, C_in / groups, *kernel)`.
        stride: The step between windows, for each spatial axis.
        padding: The number of zeros to add at the start of each spatial axis, and then at the end
            of each: `(top, left, bottom, right)`. It is used only if `pad_type` is `"not_set"`.
        dilation: The spacing of the kernel's elements, for each spatial axis.
        groups: The number of groups of channels. Each group is convolved separately.
        pad_type: `"not_set"` uses `padding`, and `"valid"` pads nothing. `"same_upper"` and
            `"same_lower"` pad so that an axis has `ceil(size / stride)` outputs. If the padding is
            odd, the extra zero goes at the end or at the start, respectively.
        available_memory_proportions: A hint with no effect on results.
        partials_types: A hint with no effect on results.
        enable_conv_dithering: A hint with no effect on results.

    Returns:
        A tensor of shape `(N, C_out, *out)` with the dtype of `t`. On each spatial axis, `out` is
        `(padded_size - dilation * (kernel - 1) - 1) // stride + 1`.

    Raises:
        ValueError: If `pad_type` is unknown.
        ProgramError: If the ranks, channels and `groups` do not fit together, if `stride`,
            `padding` or `dilation` has the wrong length, if a stride or dilation is below 1, or if
            an operand is float8, which needs `conv_pow2scaled`.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     images = xljax.constant(np.zeros((8, 3, 32, 32)))
        ...     weight = xljax.variable(np.zeros((16, 3, 3, 3)))
        ...     print(ops.conv(images, weight).shape)
        ...     print(ops.conv(images, weight, stride=(2, 2), padding=(1, 1, 1, 1)).shape)
        (8, 16, 30, 30)
        (8, 16, 16, 16)
    """
    hints = (available_memory_proportions, partials_types, enable_conv_dithering)
    return Conv.of((stride, padding, dilation), groups, pad_type, hints, spatial_rank(t))(t, weight)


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
    """Return the convolution of float8 tensors, multiplied by `2**log2_scale`.

    The op cannot be differentiated.

    Args:
        t: The float8 images, of shape `(N, C_in, *spatial)`.
        weight: The float8 kernel, of shape `(C_out, C_in / groups, *kernel)`.
        log2_scale: The exponent of the scale: an int32 scalar tensor in the range [-32, 32).
        stride: The step between windows, for each spatial axis.
        padding: The number of zeros to add at the start of each spatial axis, and then at each end.
        dilation: The spacing of the kernel's elements, for each spatial axis.
        groups: The number of groups of channels. Each group is convolved separately.
        pad_type: How to choose the padding, as in `conv`.
        available_memory_proportions: A hint with no effect on results.
        enable_conv_dithering: A hint with no effect on results.

    Returns:
        A float16 tensor, with the shape that `conv` would give.

    Raises:
        TypeError: If `t` or `weight` is not float8, or `log2_scale` is not int32.
        ValueError: If `log2_scale` is not a scalar, or `pad_type` is unknown.
        ProgramError: If the shapes or sizes do not fit together, as in `conv`.
        DeviceError: From `Session.run`, if `log2_scale` is out of range and
            `ir.options.check_log2_scale` is on.
    """
    hints = (available_memory_proportions, None, enable_conv_dithering)
    window = (stride, padding, dilation)
    operator = ConvPow2scaled.of(window, groups, pad_type, hints, spatial_rank(t))
    return operator(t, weight, log2_scale)


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    output_padding: Shape
    output_shape: Shape

    def sweeps(self, t: Shape, weight: Shape) -> list[Sweep]:
        """Return sweeps whose padding is cropped from the result, or extends it if negative."""
        axes = self.given_sweeps(t, weight)
        extras = fitted(self.output_padding, len(axes), 0)
        if len(self.output_shape) == len(axes):
            axes = [*map(self._cropped_to, self.output_shape, axes, extras)]
        return [axis._replace(end=axis.end - extra) for axis, extra in zip(axes, extras)]

    def _cropped_to(self, size: int, axis: Sweep, extra: int) -> Sweep:
        """Return the sweep that crops the result, with `extra` output padding, to `size`."""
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
    """Return the size of a transposed convolution's result on one axis, before it is cropped."""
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
    """Apply a transposed convolution, which is the gradient of `conv` for its images.

    With a stride above 1, it enlarges the images. The defaults suit any number of spatial axes. If
    `stride`, `padding`, `dilation` or `output_padding` has too few entries, the missing ones take
    their defaults, and surplus entries are ignored. One int applies to all spatial axes, and as
    `padding` to both their ends.

    Args:
        t: The images, of shape `(N, C_in, *spatial)`.
        weight: The kernel, of shape `(C_in, C_out / groups, *kernel)`.
        stride: The distance in the result between neighbouring inputs, for each spatial axis.
        padding: How much to crop from the start of each spatial axis of the result, and then from
            the end of each: `(top, left, bottom, right)`.
        dilation: The spacing of the kernel's elements, for each spatial axis.
        groups: The number of groups of channels. Each group is convolved separately.
        pad_type: It matters only if `output_shape` holds the spatial sizes. If the amount to crop
            is odd, the extra element comes off the start for `"same_upper"`, and otherwise off the
            end. `"valid"` is then refused.
        output_padding: How much to extend each spatial axis of the result at its end.
        output_shape: The spatial sizes of the result, which then determine the cropping instead of
            `padding`. A shape with all axes changes nothing, and must match the result.
        available_memory_proportions: A hint with no effect on results.
        partials_types: A hint with no effect on results.
        enable_conv_dithering: A hint with no effect on results.

    Returns:
        A tensor of shape `(N, C_out, *out)` with the dtype of `t`. On each spatial axis, `out` is
        `stride * (size - 1) + dilation * (kernel - 1) + 1 + output_padding`, less the cropping.

    Raises:
        ValueError: If `pad_type` is unknown.
        ProgramError: If the ranks, channels, `groups` and `output_shape` do not fit together, if a
            stride or dilation is below 1, or if an operand is float8, which needs
            `conv_transpose_pow2scaled`.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     images = xljax.constant(np.zeros((8, 16, 4, 4)))
        ...     weight = xljax.variable(np.zeros((16, 3, 2, 2)))
        ...     print(ops.conv_transpose(images, weight, stride=(2, 2)).shape)
        (8, 3, 8, 8)
    """
    hints = (available_memory_proportions, partials_types, enable_conv_dithering)
    sizes = {"output_padding": output_padding, "output_shape": output_shape}
    window = (stride, padding, dilation)
    return ConvTranspose.of(window, groups, pad_type, hints, spatial_rank(t), **sizes)(t, weight)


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
    """Return the transposed convolution of float8 tensors, multiplied by `2**log2_scale`.

    The op cannot be differentiated.

    Args:
        t: The float8 images, of shape `(N, C_in, *spatial)`.
        weight: The float8 kernel, of shape `(C_in, C_out / groups, *kernel)`.
        log2_scale: The exponent of the scale: an int32 scalar tensor in the range [-32, 32).
        stride: The distance in the result between neighbouring inputs, for each spatial axis.
        padding: How much to crop from the start of each spatial axis, and then from each end.
        dilation: The spacing of the kernel's elements, for each spatial axis.
        groups: The number of groups of channels. Each group is convolved separately.
        pad_type: How to crop to `output_shape`, as in `conv_transpose`.
        output_padding: How much to extend each spatial axis of the result at its end.
        output_shape: The shape or the spatial sizes of the result, as in `conv_transpose`.
        available_memory_proportions: A hint with no effect on results.
        enable_conv_dithering: A hint with no effect on results.

    Returns:
        A float16 tensor, with the shape that `conv_transpose` would give.

    Raises:
        TypeError: If `t` or `weight` is not float8, or `log2_scale` is not int32.
        ValueError: If `log2_scale` is not a scalar, or `pad_type` is unknown.
        ProgramError: If the shapes or sizes do not fit together, as in `conv_transpose`.
        DeviceError: From `Session.run`, if `log2_scale` is out of range and
            `ir.options.check_log2_scale` is on.
    """
    hints = (available_memory_proportions, None, enable_conv_dithering)
    sizes = {"output_padding": output_padding, "output_shape": output_shape}
    window = (stride, padding, dilation)
    operator = ConvTransposePow2scaled.of(window, groups, pad_type, hints, spatial_rank(t), **sizes)
    return operator(t, weight, log2_scale)
