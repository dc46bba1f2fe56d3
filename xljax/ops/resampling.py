"""Resizing images and regions of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import Shape, TensorSpec, as_shape
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_tuple, check_choice
from xljax.ops.precision import as_float, widened

__all__ = ["interpolate", "roi_align"]

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
CoordinateMode: TypeAlias = Literal[
    "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_crop_and_resize"
]


@dataclass(frozen=True)
class Interpolate(Operator):
    scale_factor: tuple[float, ...]
    mode: Interpolation
    nearest_mode: Rounding
    coordinate_transformation_mode: CoordinateMode
    saves = Saves.NOTHING

    def infer(self, t: TensorSpec) -> TensorSpec:
        for name, choices in (
            ("mode", Interpolation),
            ("nearest_mode", Rounding),
            ("coordinate_transformation_mode", CoordinateMode),
        ):
            check_choice(name, getattr(self, name), choices)
        if len(self.scale_factor) != t.rank or not all(0 < s < math.inf for s in self.scale_factor):
            raise ProgramError(
                f"`scale_factor` must have a positive entry for each of the {t.rank} axes, "
                f"but is {self.scale_factor}."
            )
        return TensorSpec(map(math.floor, map(_length, t.shape, self.scale_factor)), t.dtype)

    def validate(self, op: Op) -> None:
        if self.coordinate_transformation_mode == "tf_crop_and_resize":
            raise ProgramError("The mode 'tf_crop_and_resize' is not supported.")

    def apply(self, x: Array) -> Array:
        y = widened(x)
        for axis, scale in enumerate(self.scale_factor):
            if scale != 1:
                sources = self._sources(x.shape[axis], scale)
                resample = self._pick if self.mode == "nearest" else self._blend
                y = resample(y, sources, axis)
        return y

    def _sources(self, size: int, scale: float) -> np.ndarray:
        """Return the coordinate in the input that each output index reads."""
        length = _length(size, scale)
        indices = np.arange(math.floor(length))
        match self.coordinate_transformation_mode:
            case "asymmetric":
                return indices / scale
            case "align_corners" | "pytorch_half_pixel" if length <= 1:
                return np.zeros(len(indices))
            case "align_corners":
                return indices * (size - 1) / (size * scale - 1)
        return (indices + 0.5) / scale - 0.5

    def _pick(self, x: Array, sources: np.ndarray, axis: int) -> Array:
        # Snap to the nearest half, so that the rounding error of a scale like 0.6 breaks no tie.
        halves = np.round(2 * sources) / 2
        sources = np.where(np.isclose(sources, halves, rtol=1e-7, atol=1e-7), halves, sources)
        nearest = {
            "floor": np.floor(sources),
            "ceil": np.ceil(sources),
            "round_prefer_floor": np.ceil(sources - 0.5),
            "round_prefer_ceil": np.floor(sources + 0.5),
        }
        return _take(x, nearest[self.nearest_mode], axis)

    def _blend(self, x: Array, sources: np.ndarray, axis: int) -> Array:
        x = as_float(x)
        kernel, radius = (_triangle, 1) if self.mode == "linear" else (_keys_cubic, 2)

        def term(offset: int) -> Array:
            taps = np.floor(sources) + offset
            weights = kernel(np.abs(sources - taps)).astype(x.dtype)
            return _take(x, taps, axis) * weights.reshape(-1, *(1,) * (x.ndim - axis - 1))

        return functools.reduce(lax.add, map(term, range(1 - radius, radius + 1)))


def _length(size: int, scale: float) -> float:
    """Return `size * scale`, computed in float32 and not rounded to a whole number."""
    return float(np.float32(size) * np.float32(scale))


def _triangle(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def _keys_cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), np.polyval([1, -5, 8, -4], distance)
    return np.where(distance <= 1, near, a * far)


def _take(x: Array, taps: np.ndarray, axis: int) -> Array:
    """Take whole-numbered coordinates along an axis, clamped to its edges."""
    size = x.shape[axis]
    indices = np.clip(taps, 0, size - 1).astype(np.int32)
    repeats = len(indices) // max(size, 1)
    if np.array_equal(indices, np.arange(size).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)  # a broadcast, whose gradient needs no scatter
    return jnp.take(x, indices, axis, mode="clip")


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: Interpolation = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    coordinate_transformation_mode: CoordinateMode = "half_pixel",
) -> Tensor:
    """Resize a tensor by interpolation, as ONNX's Resize does without antialiasing.

    Args:
        t: The tensor to resize, usually images of shape `(N, C, H, W)`.
        scale_factor: A positive scale for every axis, batch and channels included.
        mode: `"nearest"`, `"linear"` or `"cubic"`.
        nearest_mode: How `"nearest"` rounds a coordinate: `"round_prefer_floor"`,
            `"round_prefer_ceil"`, `"floor"` or `"ceil"`. The other modes do not use it.
        coordinate_transformation_mode: Which coordinate of the input output `i` reads.
            `"half_pixel"` reads `(i + 0.5) / scale - 0.5`, and so does `"pytorch_half_pixel"`,
            except that it reads 0 if `size * scale` is 1. `"asymmetric"` reads `i / scale`, and
            `"align_corners"` reads `i * (size - 1) / (size * scale - 1)`.

    Returns:
        A tensor with the dtype of `t`, in which each axis has the size `floor(size * scale)`.

    Raises:
        ValueError: If a mode is unknown.
        ProgramError: If `scale_factor` does not have a positive entry for each axis. At compile,
            for `"tf_crop_and_resize"`, which is not supported.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.interpolate(xljax.variable([0.0, 4.0]), (2,), mode="linear")
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    scales = tuple(map(float, as_tuple(scale_factor)))
    return Interpolate(scales, mode, nearest_mode, coordinate_transformation_mode)(t)


@dataclass(frozen=True)
class RoiAlign(Operator):
    output_size: Shape
    spatial_scale: float
    sampling_ratio: int
    operands = ("t", "rois", "batch_index")
    differentiable = (0,)
    saves = Saves.CONTROLS

    def infer(self, t: TensorSpec, rois: TensorSpec, batch_index: TensorSpec) -> TensorSpec:
        if (t.rank, rois.rank, batch_index.rank) != (4, 2, 1):
            raise ProgramError("`t`, `rois` and `batch_index` must have the ranks 4, 2 and 1.")
        if len(self.output_size) != 2 or min(self.output_size) < 1:
            raise ProgramError(f"`output_size` is a height and a width, not {self.output_size}.")
        return TensorSpec((rois.shape[0], t.shape[1], *self.output_size), t.dtype)

    def validate(self, op: Op) -> None:
        if op.operand(1).shape != (*op.operand(2).shape, 4):
            raise ProgramError("`rois` must have a row of 4 for each element of `batch_index`.")
        if self.sampling_ratio < 1:
            raise ProgramError(f"`sampling_ratio` must be positive, not {self.sampling_ratio}.")

    def apply(self, x: Array, rois: Array, batch_index: Array) -> Array:
        x = as_float(x)
        left, top, right, bottom = rois.astype(x.dtype).T * self.spatial_scale
        rows, row_weights = self._taps(top, bottom, self.output_size[0], x.shape[2])
        columns, column_weights = self._taps(left, right, self.output_size[1], x.shape[3])
        # The axes: region, the bin's row and column, the tap's row and column, channel.
        images = lax.expand_dims(batch_index.astype(jnp.int32), range(1, 5))
        rows, columns = rows[:, :, None, :, None], columns[:, None, :, None, :]
        pixels = x.transpose(0, 2, 3, 1).at[images, rows, columns]
        taps = pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        return jnp.einsum("rijyxc,rijyx->rcij", taps, weights)

    def _taps(self, start: Array, end: Array, bins: int, size: int) -> tuple[Array, Array]:
        """Return the pixels that each bin reads along one axis, and their weights.

        Both arrays have the axes (region, bin, tap). Each sample has two taps.
        """
        samples = bins * self.sampling_ratio
        centres = (np.arange(samples, dtype=start.dtype) + 0.5).reshape(bins, -1)
        spacing = jnp.maximum(end - start, 1) / samples
        sources = start[:, None, None] + spacing[:, None, None] * centres
        inside = (sources >= -1) & (sources <= size)
        fraction, below = jnp.modf(jnp.clip(sources, 0, size - 1))
        indices = jnp.concat([below, jnp.minimum(below + 1, size - 1)], axis=-1)
        weights = jnp.concat([(1 - fraction) * inside, fraction * inside], axis=-1)
        return indices.astype(jnp.int32), weights / self.sampling_ratio


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Resample regions of images to one size, as torchvision's `roi_align(aligned=False)` does.

    Each region is divided into a grid of bins, and each bin is the mean of some bilinear samples.
    Only `t` has a gradient.

    Args:
        t: Images of shape `(N, C, H, W)`.
        rois: The regions, of shape `(R, 4)`. Each row is `(x1, y1, x2, y2)`.
        batch_index: The image of each region, of shape `(R,)`. One out of range gives zeros.
        output_size: The height and width of the grid.
        spatial_scale: The factor that converts the regions' coordinates to pixels of `t`.
        sampling_ratio: The number of samples along each side of a bin. It must be positive.

    Returns:
        A tensor of shape `(R, C, *output_size)`, with the dtype of `t`.

    Raises:
        ProgramError: If a rank is wrong, or `output_size` is not two positive sizes. At compile, if
            `rois` has another shape or `sampling_ratio` is not positive.
    """
    operator = RoiAlign(as_shape(output_size), float(spatial_scale), sampling_ratio)
    return operator(t, rois, batch_index)
