"""The element types of tensors."""

from __future__ import annotations

import builtins
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

__all__ = [
    "bfloat16",
    "bool",
    "complex64",
    "complex128",
    "double",
    "dtype",
    "float",
    "float8_143",
    "float8_152",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "np_dtype_float8_143",
    "np_dtype_float8_152",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
"""The NumPy type that holds `float8_143` on the host."""
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])
"""The NumPy type that holds `float8_152` on the host."""

_BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype, dtype] = {}
_BY_JAX: dict[np.dtype, dtype] = {}


class dtype:
    """An element type. Each is a singleton, such as `xljax.float32`."""

    _name: str
    _on_host: np.dtype
    _on_device: np.dtype

    def __init__(self) -> None:
        raise TypeError("A dtype cannot be constructed. Use one such as `xljax.float32`.")

    @property
    def name(self) -> str:
        """The canonical name, such as `"float32"`."""
        return self._name

    @property
    def is_complex(self) -> builtins.bool:
        """Whether this is a complex type."""
        return self._on_host.kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        """Whether this is an integer type, which `bool` is not."""
        return self._on_host.kind in "iu"

    @property
    def is_float8(self) -> builtins.bool:
        """Whether this is one of the two 8-bit floating-point types."""
        return self._on_host.names is not None

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether this is a real floating-point type, float8 included."""
        return self._on_host.kind in "fV"  # to NumPy, bfloat16 and float8 are opaque

    @property
    def is_signed(self) -> builtins.bool:
        """Whether values can be negative."""
        return self._on_host.kind not in "bu"

    @classmethod
    def from_name(cls, name: str) -> dtype:
        """Return the dtype with a canonical name such as `"float32"`, or else raise ValueError."""
        if name not in _BY_NAME:
            raise ValueError(f"There is no dtype {name!r}. The names are: {', '.join(_BY_NAME)}.")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """Return the dtype that corresponds to a type, a name or an array.

        Args:
            type_value: A Python, NumPy, JAX or PyTorch type, the name of one, or an array or
                tensor. Python's `float` stands for float32, and `int` for int64.

        Raises:
            ValueError: No dtype corresponds to it.

        Examples:
            >>> [xljax.dtype.as_dtype(x).name for x in (float, "int8", np.zeros(2), jnp.bfloat16)]
            ['float32', 'int8', 'float64', 'bfloat16']
        """
        wanted = type_value.dtype if hasattr(type(type_value), "dtype") else type_value
        if isinstance(wanted, dtype):
            return wanted
        if isinstance(wanted, builtins.bool):
            return bool
        if wanted is builtins.float:
            return float32
        if isinstance(wanted, str) and wanted in _BY_NAME:
            return _BY_NAME[wanted]
        if (torch := sys.modules.get("torch")) and isinstance(wanted, torch.dtype):
            wanted = str(wanted).removeprefix("torch.")
        try:
            if wanted is not None:
                native = np.dtype(wanted).newbyteorder("=")
                return _BY_NUMPY.get(native) or _BY_JAX[native]
        except (KeyError, TypeError, ValueError):
            pass
        raise ValueError(f"There is no dtype that corresponds to {wanted!r}.")

    def as_numpy(self) -> np.dtype:
        """Return the type of host arrays. For float8 it is a structured type of one byte."""
        return self._on_host

    def as_jax(self) -> np.dtype:
        """Return the type that the device computes in. 64-bit integers have 32 bits there."""
        return self._on_device

    def as_torch(self) -> Any:
        """Return the PyTorch type. Raises TypeError for float8, uint16, uint32 and uint64."""
        import torch

        if self.is_float8 or self in (uint16, uint32, uint64):
            raise TypeError(f"{self.name} has no counterpart in PyTorch.")
        return getattr(torch, self.name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype.from_name, (self.name,)


def _define(name: str, on_host: Any = None, on_device: Any = None) -> dtype:
    self = _BY_NAME[name] = object.__new__(dtype)
    self._name = name
    self._on_host = np.dtype(on_host or name)
    self._on_device = np.dtype(on_device or name)
    _BY_NUMPY[self._on_host] = self
    _BY_JAX.setdefault(self._on_device, self)
    return self


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64", on_device=np.int32)
"""A 64-bit integer with 32 bits on the device. Host data that does not fit raises ValueError."""
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64", on_device=np.uint32)
"""An unsigned 64-bit integer on the host, with 32 bits on the device, like `int64`."""
float8_143 = _define("float8_143", np_dtype_float8_143, jnp.float8_e4m3fnuz)
"""A float with 4 bits of exponent and 3 of mantissa. It reaches 240, and has no infinity."""
float8_152 = _define("float8_152", np_dtype_float8_152, jnp.float8_e5m2fnuz)
"""A float with 5 bits of exponent and 2 of mantissa. It reaches 57344, and has no infinity."""
float16 = half = _define("float16")
bfloat16 = _define("bfloat16", jnp.bfloat16, jnp.bfloat16)
"""A float with the range of float32 and 7 bits of mantissa. Host arrays are `jnp.bfloat16`."""
float32 = float = _define("float32")
float64 = double = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")
