"""Host data of any kind as NumPy arrays, and those arrays in the device's types."""

from __future__ import annotations

import numbers
import sys
import warnings
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from xljax.errors import ProgramWarning
from xljax.ir import dtypes
from xljax.ir.source import user_source
from xljax.ir.spec import as_integer

HostTensor: TypeAlias = Any
"""A number, a nested sequence of numbers, or a NumPy, JAX or PyTorch array."""

DOWNCASTS: dict[np.dtype, np.dtype] = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): np.dtype(np.float32),
}


class Cast(NamedTuple):
    """The result of a conversion that lets values wrap around, overflow or lose their fractions."""

    array: np.ndarray
    misfit: str | None = None
    """A sentence about the first value that changed by more than rounding, if any did."""

    def checked(self) -> np.ndarray:
        """Return the array, or raise ValueError if a value did not fit."""
        if self.misfit:
            raise ValueError(self.misfit)
        return self.array


def to_numpy(
    x: HostTensor,
    dtype: Any = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Return host data as a C-ordered array in the machine's byte order.

    A value that does not fit the type gives a ProgramWarning.

    Args:
        x: The data.
        dtype: The type to convert to. By default it is the data's own or, for one that tensors
            cannot have, such as int4, a wider one.
        downcast: Whether an inferred 64-bit type becomes a 32-bit one.
        copy: If false, the result shares memory with `x` when nothing needs converting.
        log2_scale: Data that is converted to float8 is first multiplied by `2**log2_scale`.
        nan_on_overflow: For a float8 `dtype`, whether overflow gives NaN (the default) or
            the largest value.
    """
    array, misfit = cast(x, dtype, downcast, copy, log2_scale, nan_on_overflow)
    if misfit:
        warnings.warn_explicit(misfit, ProgramWarning, *user_source())
    return array


def cast(
    x: HostTensor,
    dtype: Any = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Cast:
    """Convert host data by the rules of `to_numpy`, and leave the warning to the caller."""
    dtype = None if dtype is None else dtypes.dtype.as_dtype(dtype)
    is_float8 = dtype is not None and dtype.is_float8
    if not is_float8 and (log2_scale is not None or nan_on_overflow is not None):
        raise RuntimeError("`log2_scale` and `nan_on_overflow` apply only with a float8 `dtype`.")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return Cast(np.array(x) if copy else x)

    array = as_array(x, dtype)
    own = _holder_of(array.dtype)
    if dtype is None:
        narrow = DOWNCASTS.get(own.as_numpy(), own) if downcast else own
        result = _cast(array, dtypes.dtype.as_dtype(narrow), copy)
        return Cast(result.checked()) if own.is_int else result
    if dtype is not own and array.dtype.names:
        raise TypeError(f"Packed float8 data cannot be converted to {dtype.name} here.")
    if dtype is not own and is_float8:
        packed = pack_float8(array, dtype, log2_scale or 0, nan_on_overflow is not False)
        return Cast(packed, _misfit(array, packed, dtype) if nan_on_overflow is None else None)
    result = _cast(array, dtype, copy)
    return Cast(result.array) if dtype is dtypes.bool else result  # asking for bool tests for zero


def convert(data: HostTensor, dtype: dtypes.dtype) -> np.ndarray:
    """Return host data of any type as a C-ordered array of `dtype`, which may share its memory.

    Raises:
        TypeError: The data does not consist of numbers.
        ValueError: A value would change by more than the rounding of floating-point numbers.
    """
    return _cast(as_array(data, dtype), dtype, copy=False).checked()


def stands_for(given: np.dtype, dtype: dtypes.dtype) -> bool:
    """Return whether a stream or a variable of `dtype` accepts host arrays of the type `given`.

    PopXL requires the same type. We also accept its device form, 64-bit integers in place of
    32-bit ones, and numbers of the same kind in a type that PopXL lacks, such as bfloat16 or int4.
    bfloat16, which NumPy lacks, also accepts float32.
    """
    if given in (dtype.as_numpy(), dtype.as_jax()):
        return True
    if dtype is dtypes.bfloat16 and given == np.float32:
        return True
    if given in DOWNCASTS:
        return dtype.is_int and DOWNCASTS[given] == dtype.as_numpy()
    own = _holder_of(given)
    is_alike = (own.is_int, own.is_complex) == (dtype.is_int, dtype.is_complex)
    is_foreign = given != own.as_numpy() or own is dtypes.bfloat16
    return is_alike and is_foreign and not (dtype.is_float8 or dtype is dtypes.bool)


def as_array(x: HostTensor, dtype: dtypes.dtype | None = None) -> np.ndarray:
    """Return host data as an array of its own type and layout, in the machine's byte order.

    Args:
        x: The data. Typed random keys give their integers.
        dtype: The type that the data will be converted to, if known. Integers beyond 64 bits are
            accepted only if this is a floating-point type.
    """
    if isinstance(x, jax.core.Tracer):
        raise TypeError("A traced JAX array has no value, and cannot be combined with a Tensor.")
    if isinstance(x, np.ma.MaskedArray) and np.ma.getmaskarray(x).view(bool).any():
        raise ValueError("Some elements are masked. Give them values with the method `filled`.")
    if is_torch_tensor(x):
        x = _from_torch(x)
    elif is_key(x):
        x = jax.random.key_data(x)
    elif isinstance(x, list | tuple) and not {*map(type, x)} <= {bool, int, float}:
        x = [as_array(item, dtype) for item in x]
    array = np.asarray(x)
    if array.dtype == object and all(isinstance(item, numbers.Real) for item in array.flat):
        largest = max(map(abs, array.flat), default=0)
        if largest >= (2**1023 if dtype is not None and dtype.is_floating_point else 2**63):
            raise ValueError(f"The value {largest} is out of range.")
        array = np.array(array.tolist() if largest < 2**63 else array.astype(float))
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"Expected numbers or an array, but got a {type(x).__name__}: {x!r:.60}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def is_torch_tensor(x: Any) -> bool:
    """Return whether a value is a tensor of PyTorch's, without importing that."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor)


def is_key(x: Any) -> bool:
    """Return whether a value is an array of typed random keys."""
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _from_torch(x: Any) -> np.ndarray:
    torch, name = sys.modules["torch"], str(x.dtype).removeprefix("torch.")
    if x.is_meta:
        raise ValueError('A PyTorch tensor on the device "meta" has no values.')
    x = x.detach().dequantize() if x.is_quantized else x.detach().to_dense()
    if name == "complex32":
        x = x.to(torch.complex64)
    elif name.startswith(("bfloat", "float8")):  # PyTorch hands NumPy only its own types
        bits = x.resolve_neg().view(torch.int16 if x.itemsize == 2 else torch.uint8)
        return bits.numpy(force=True).view(name)
    return x.numpy(force=True)


def _holder_of(given: np.dtype) -> dtypes.dtype:
    """Return the dtype for a NumPy type or, for one such as int4, a dtype that can hold it."""
    try:
        return dtypes.dtype.as_dtype(given)
    except ValueError:
        if jnp.issubdtype(given, jnp.floating):
            return dtypes.float32 if given.itemsize < 4 else dtypes.float64
        if jnp.issubdtype(given, jnp.integer):
            return dtypes.int8 if jnp.iinfo(given).min else dtypes.uint8
        if given.kind == "c":
            return dtypes.complex128
        raise


def as_numbers(array: np.ndarray) -> np.ndarray:
    """Return an array in one of NumPy's built-in types. float8 and bfloat16 become float32."""
    own = _holder_of(array.dtype)
    if own.is_float8 or own is dtypes.bfloat16:
        return array.view(own.as_jax()).astype(np.float32)
    return array if array.dtype.isbuiltin == 1 else array.astype(own.as_numpy(), copy=False)


def _cast(array: np.ndarray, dtype: dtypes.dtype, copy: bool) -> Cast:
    wanted = dtype.as_numpy()
    if array.dtype == wanted or (dtype.is_float8 and array.dtype == dtype.as_jax()):
        return Cast(array.view(wanted).astype(wanted, order="C", copy=copy))
    array = as_numbers(array)
    kept = array if dtype.is_complex or dtype is dtypes.bool else array.real
    if dtype.is_float8:
        result = pack_float8(kept.astype(np.float64), dtype, 0, True)
    else:
        with np.errstate(all="ignore"):
            result = kept.astype(wanted, order="C", copy=copy)
    return Cast(result, _misfit(array, result, dtype))


def _misfit(array: np.ndarray, result: np.ndarray, dtype: dtypes.dtype) -> str | None:
    """Describe the first value that a conversion changed by more than rounding, if any."""
    array, result = as_numbers(array), as_numbers(result)
    if array.dtype.kind == "c" and not dtype.is_complex and array.imag.any():
        value = array[array.imag != 0][0]
        return f"The value {value} loses its imaginary part in {dtype.name}."
    if result.dtype.kind not in "fc":
        wrong = result != array
    elif np.isfinite(result).all():
        return None
    else:
        wrong = np.isinf(result) & np.isfinite(array) | np.isnan(result) & ~np.isnan(array)
    if not wrong.any():
        return None
    value, changed = array[wrong][0], result[wrong][0]
    is_truncated = dtype.is_int and np.trunc(float(value.real)) == changed
    verb = "loses its fraction" if is_truncated else "does not fit"
    return f"The value {value!s} {verb} in {dtype.name}, where it would be {changed!s}."


def _check_memmap(array: np.memmap, dtype: dtypes.dtype | None) -> None:
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        raise ValueError("A memmap must be C-contiguous, aligned and in native byte order.")
    if array.dtype in DOWNCASTS:
        raise ValueError(f"A memmap cannot be of type {array.dtype}: it would need downcasting.")
    if dtype is not None and dtype.as_numpy() != array.dtype:
        raise ValueError(f"A memmap of type {array.dtype} cannot be used as {dtype.name}.")


def pack_float8(
    array: np.ndarray, dtype: dtypes.dtype, log2_scale: int, nan_on_overflow: bool
) -> np.ndarray:
    """Return `array * 2**log2_scale`, rounded to a float8 type."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"Only floating-point data converts to {dtype.name}, not {array.dtype}.")
    check_log2_range(log2_scale)
    with np.errstate(all="ignore"):
        scaled = np.ldexp(array := array.astype(np.float64), log2_scale)
        if not nan_on_overflow:
            largest = float(np.uint8(0x7F).view(dtype.as_jax()))
            scaled = np.where(np.isfinite(array), scaled.clip(-largest, largest), scaled)
        return np.asarray(scaled).astype(dtype.as_jax(), order="C").view(dtype.as_numpy())


def check_log2_range(log2_scale: int) -> None:
    """Raise unless float8 hardware can scale by this power of two."""
    if not -32 <= log2_scale < 32:
        raise ValueError(f"`log2_scale` must be in the range [-32, 32), but is {log2_scale}.")
    as_integer("log2_scale", np.asarray(log2_scale).item())


def to_device_type(array: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    """Return a host array of `dtype` in the type that the device computes in."""
    if dtype.is_float8:
        return array.view(dtype.as_jax())
    if array.dtype == dtype.as_jax():
        return array
    return convert(array, dtypes.dtype.as_dtype(dtype.as_jax()))


def to_jax_type(x: HostTensor) -> np.ndarray:
    """Return an array with its own values, in a type and byte order that JAX takes."""
    if isinstance(x, np.ndarray) and x.dtype.isnative and not x.dtype.names:
        return x  # it may hold other things than numbers
    array = as_array(x)
    return array.view(_holder_of(array.dtype).as_jax()) if array.dtype.names else array


def to_host_type(array: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    """Undo `to_device_type`."""
    if dtype.is_float8:
        return array.view(dtype.as_numpy())
    return array.astype(dtype.as_numpy(), copy=False)
