"""The static type of a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from xljax.ir import dtypes
from xljax.ir.source import user_source

Shape = tuple[int, ...]

_KEYS = ("shape", "dtype", "meta_shape")


def as_integer(name: str, value: Any) -> int:
    """Return the argument `name` as a Python int, or raise TypeError if it is of another kind."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` ({user_source()}) must be an integer, but is {value!r}."
        ) from None


def as_shape(sizes: Iterable[int]) -> Shape:
    """Return any sequence of integers as a tuple of Python ints."""
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"A shape is a sequence of integers, but got {sizes!r}.") from None


class _ScalarMetaShape(tuple[int, ...]):
    """The meta shape of a scalar's shard. It equals `()`, but is truthy, like any other shard's.

    The tuple itself carries this, so that it survives `graph_input(..., meta_shape=t.meta_shape)`.
    """

    def __bool__(self) -> bool:
        return True


def as_meta_shape(whole: Shape) -> Shape:
    """Return the meta shape of the shards that are cut from a tensor of the shape `whole`."""
    return whole or _ScalarMetaShape()


def declared_spec(
    shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] | None = None
) -> TensorSpec:
    """Return the spec that a user gives a stream, buffer or input. Errors name their line."""
    try:
        spec = TensorSpec(shape, dtype, () if meta_shape is None else meta_shape)
        if min(spec.shape + spec.meta_shape, default=0) < 0:
            raise ValueError(f"All sizes must be known, and none negative, unlike in {spec}.")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} It is declared at {user_source()}.") from None
    return spec


class TensorSpec(Mapping[str, Any]):
    """The type of a tensor, which can stand in for one in `Ir.create_graph`. It unpacks with `**`.

    Args:
        shape: The shape on one replica.
        dtype: The type of the elements, as anything that `dtype.as_dtype` takes.
        meta_shape: For one replica's shard of a tensor, the shape of the whole.

    Raises:
        TypeError: A shape is not a sequence of integers.
        ValueError: The dtype is unknown.

    Examples:
        >>> spec = xljax.TensorSpec((2, 3), xljax.float16)
        >>> print(spec, spec.nelms, spec.nbytes)
        float16[2, 3] 6 12
    """

    __slots__ = _KEYS

    def __init__(
        self, shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] = ()
    ) -> None:
        self.shape = as_shape(shape)
        """The shape on one replica."""
        self.dtype = dtypes.dtype.as_dtype(dtype)
        """The type of the elements."""
        if not isinstance(meta_shape, _ScalarMetaShape):
            meta_shape = () if meta_shape is None else as_shape(meta_shape)
        self.meta_shape: Shape = meta_shape
        """For a shard, the shape of the whole. Otherwise `()`. See `Tensor.meta_shape`."""

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the tensor's value on the device, in bytes."""
        return self.nelms * self.dtype.as_jax().itemsize

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        """Return `(shape, dtype, meta_shape)`."""
        return self.shape, self.dtype, self.meta_shape

    def to_dict(self) -> dict[str, Any]:
        """Return the three fields by name."""
        return dict(zip(_KEYS, self.to_tuple()))

    def as_jax(self, *leading: int) -> jax.ShapeDtypeStruct:
        """Return the JAX type of the value on the device, with any `leading` axes put in front."""
        return jax.ShapeDtypeStruct((*leading, *self.shape), self.dtype.as_jax())

    def zeros(self, *leading: int) -> jax.Array:
        """Return a JAX array of zeros of this type, with any `leading` axes put in front."""
        return jnp.zeros((*leading, *self.shape), self.dtype.as_jax())

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TensorSpec):
            return self.to_tuple() == other.to_tuple()
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"

    def __str__(self) -> str:
        whole = f" sharding {list(self.meta_shape)}" if self.meta_shape else ""
        return f"{self.dtype.name}{list(self.shape)}{whole}"
