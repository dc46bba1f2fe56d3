"""Host data of any kind as NumPy arrays, and those arrays in the device's types."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import jax
import numpy as np

from xljax.ir import dtypes

HostTensor: TypeAlias = Any
"""A number, a nested sequence of numbers, or a NumPy, JAX or PyTorch array."""

DOWNCASTS: dict[np.dtype, np.dtype] = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): np.dtype(np.float32),
}


def to_numpy(
    x: HostTensor,
    dtype: Any = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Return host data as a C-ordered array in the machine's byte order.

    Args:
        x: The data.
        dtype: The type to convert to. By default NumPy infers it.
        downcast: Whether an inferred 64-bit type becomes a 32-bit one.
        copy: If false, the result shares memory with `x` when nothing needs converting.
        log2_scale: For a float8 `dtype`, the power of two to multiply by first.
        nan_on_overflow: For a float8 `dtype`, whether overflow gives NaN (the default) or
            the largest value.
    """
    dtype = None if dtype is None else dtypes.dtype.as_dtype(dtype)
    is_float8 = dtype is not None and dtype.is_float8
    if not is_float8 and (log2_scale is not None or nan_on_overflow is not None):
        raise RuntimeError("`log2_scale` and `nan_on_overflow` apply only with a float8 `dtype`.")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return np.array(x) if copy else x

    array = as_array(x)
    if dtype is None:
        wanted = dtypes.dtype.as_dtype(array.dtype).as_numpy()
        if downcast and wanted in DOWNCASTS:
            wanted = DOWNCASTS[wanted]
            _check_fits(array, wanted)
    else:
        wanted = dtype.as_numpy()
        if array.dtype != wanted and is_float8:
            return pack_float8(array, dtype, log2_scale or 0, nan_on_overflow is not False)
        if array.dtype != wanted and array.dtype.names:
            raise TypeError(f"Packed float8 data cannot be converted to {dtype.name} here.")
    return array.astype(wanted, order="C", copy=copy)


def as_array(x: HostTensor) -> np.ndarray:
    """Return host data as an array of whatever type and layout it has."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        x = x.numpy(force=True)
    if isinstance(x, jax.core.Tracer):
        raise TypeError("A traced JAX array has no value, and cannot be combined with a Tensor.")
    array = np.asarray(x)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"Expected numbers or an array, but got a {type(x).__name__}: {x!r:.60}.")
    return array


def _check_memmap(array: np.memmap, dtype: dtypes.dtype | None) -> None:
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        raise ValueError("A memmap must be C-contiguous, aligned and in native byte order.")
    if array.dtype in DOWNCASTS:
        raise ValueError(f"A memmap cannot be of type {array.dtype}: it would need downcasting.")
    if dtype is not None and dtype.as_numpy() != array.dtype:
        raise ValueError(f"A memmap of type {array.dtype} cannot be used as {dtype.name}.")


def _check_fits(array: np.ndarray, narrow: np.dtype) -> None:
    if narrow.kind in "iu" and array.size:
        limits = np.iinfo(narrow)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"The value {extreme} does not fit in {narrow}.")


def pack_float8(
    array: np.ndarray, dtype: dtypes.dtype, log2_scale: int, nan_on_overflow: bool
) -> np.ndarray:
    """Return `array * 2**log2_scale`, rounded to a float8 type."""
    if array.dtype.kind != "f":
        raise TypeError(f"Only floating-point data converts to {dtype.name}, not {array.dtype}.")
    check_log2_range(log2_scale)
    with np.errstate(all="ignore"):
        scaled = np.ldexp(array.astype(np.float64), log2_scale)
        if not nan_on_overflow:
            largest = float(np.uint8(0x7F).view(dtype.as_jax()))
            scaled = np.where(np.isfinite(array), scaled.clip(-largest, largest), scaled)
        return np.asarray(scaled).astype(dtype.as_jax(), order="C").view(dtype.as_numpy())


def check_log2_range(log2_scale: int) -> None:
    """Raise unless float8 hardware can scale by this power of two."""
    if not -32 <= log2_scale < 32:
        raise ValueError(f"`log2_scale` must be in the range [-32, 32), but is {log2_scale}.")


def to_device_type(array: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    """Return a host array of `dtype` in the type that the device computes in."""
    if dtype.is_float8:
        return array.view(dtype.as_jax())
    if array.dtype != dtype.as_jax():
        _check_fits(array, dtype.as_jax())
    return array.astype(dtype.as_jax(), copy=False)


def to_host_type(array: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    """Undo `to_device_type`."""
    if dtype.is_float8:
        return array.view(dtype.as_numpy())
    return array.astype(dtype.as_numpy(), copy=False)
