"""Float8 on the host: scaled conversions, and the choice of a scale.

Float8 arrays have the structured types `dtypes.np_dtype_float8_143` and `np_dtype_float8_152`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from xljax.ir import dtypes
from xljax.ir.host.data import HostTensor, as_array, as_numbers, check_log2_range, pack_float8

__all__ = [
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
]

_FLOAT8 = (dtypes.float8_143, dtypes.float8_152)
_WIDER = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)

LOG2_SCALES = np.arange(31, -32, -1)
"""The scales among which the best is sought."""


def host_pow2scale_cast_to_fp8(
    src: HostTensor,
    dtype: dtypes.dtype | None = None,
    log2_scale: int = 0,
    nan_on_overflow: bool = True,
) -> np.ndarray:
    """Return `src * 2**log2_scale`, rounded to the nearest value of a float8 type.

    Args:
        src: Floating-point data.
        dtype: `float8_143` or `float8_152`. It must be given.
        log2_scale: An integer from -32 to 31.
        nan_on_overflow: Whether a finite value that overflows gives NaN, or the largest magnitude.
            Infinities always give NaN.

    Returns:
        An array of the structured type `dtype.as_numpy()`.

    Raises:
        RuntimeError: `src` or `dtype` is of another type.
        ValueError: The scale is out of range.

    Examples:
        >>> fp8 = xljax.fp8_utils
        >>> packed = fp8.host_pow2scale_cast_to_fp8([1.1, 1000.0], xljax.float8_143, log2_scale=-3)
        >>> fp8.host_pow2scale_cast_from_fp8(packed, xljax.float32, log2_scale=3).tolist()
        [1.125, 1024.0]
    """
    array = _as_floats(src)
    _one_of(_WIDER, array.dtype, "`src`")
    return pack_float8(array, _one_of(_FLOAT8, dtype, "`dtype`"), log2_scale, nan_on_overflow)


def host_pow2scale_cast_from_fp8(
    src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> np.ndarray:
    """Return float8 data times `2**log2_scale`, in a wider type.

    Args:
        src: Float8 data, as from `host_pow2scale_cast_to_fp8`.
        dtype: `float16`, `bfloat16`, `float32` or `float64`. It must be given.
        log2_scale: An integer from -32 to 31. To undo a cast to float8, negate that cast's scale.

    Raises:
        RuntimeError: `src` or `dtype` is of another type.
        ValueError: The scale is out of range.
    """
    array = as_array(src)
    source, target = _one_of(_FLOAT8, array.dtype, "`src`"), _one_of(_WIDER, dtype, "`dtype`")
    check_log2_range(log2_scale)
    scaled = np.ldexp(array.view(source.as_jax()).astype(np.float64), log2_scale)
    with np.errstate(over="ignore"):
        return np.asarray(scaled).astype(target.as_numpy(), order="C")


def host_fp8_mse_scale(src: HostTensor, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """Find the scale at which a cast to float8 has the least mean squared error.

    The error is estimated from the elements' exponents alone. Of equally good scales, the middle
    one is chosen.

    Args:
        src: Data of float16, bfloat16 or float32, or Python floats.
        dtype: The float8 type. Anything that does not name `float8_152` stands for `float8_143`.

    Returns:
        The estimated error, and the `log2_scale` for `host_pow2scale_cast_to_fp8`.

    Raises:
        RuntimeError: `src` is of another type.
    """
    array = _as_floats(src)
    if array.dtype == np.float64 and not hasattr(src, "dtype"):  # Python's own floats
        array = array.astype(np.float32)
    source = _one_of(_WIDER[:-1], array.dtype, "`src`")
    target = dtypes.float8_143
    with contextlib.suppress(RuntimeError):
        target = _one_of(_FLOAT8, dtype, "`dtype`")

    array = as_numbers(array)
    _, exponents = np.frexp(array[np.isfinite(array) & (array != 0)])
    powers, counts = np.unique(exponents - 1, return_counts=True)
    costs = (squared_errors(powers, source, target) * counts).sum(axis=1) / max(array.size, 1)
    best = LOG2_SCALES[costs == costs.min()]
    return float(costs.min()), int(best[len(best) // 2])


def squared_errors(powers: np.ndarray, source: dtypes.dtype, target: dtypes.dtype) -> np.ndarray:
    """Estimate a cast's squared error for values near `2**powers`, with a row for each scale."""
    wide, narrow = jnp.finfo(source.as_jax()), jnp.finfo(target.as_jax())
    scaled = powers + LOG2_SCALES[:, None]
    fits = (scaled >= narrow.minexp - narrow.nmant) & (scaled < narrow.maxexp)
    return 4.0 ** (powers - fits * (wide.nmant - narrow.nmant))


def host_fp8_mse_scale_pb(src: HostTensor, dtype: dtypes.dtype | None = None) -> int:
    """Return only the `log2_scale` that `host_fp8_mse_scale` finds for `src`.

    `dtype` defaults to `float8_143`. One that is not a float8 type raises RuntimeError.
    """
    return host_fp8_mse_scale(src, None if dtype is None else _one_of(_FLOAT8, dtype, "`dtype`"))[1]


def _as_floats(src: HostTensor) -> np.ndarray:
    """Return host data as an array. JAX's float8 types widen, and our structured ones do not."""
    array = as_array(src)
    return array if array.dtype.names or array.dtype == jnp.bfloat16 else as_numbers(array)


def _one_of(allowed: Sequence[dtypes.dtype], given: Any, what: str) -> dtypes.dtype:
    with contextlib.suppress(ValueError):
        if (dtype := dtypes.dtype.as_dtype(given)) in allowed:
            return dtype
    raise RuntimeError(f"{what} must be {' or '.join(d.name for d in allowed)}, but is {given}.")
