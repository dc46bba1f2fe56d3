"""Index handling that ops share. A negative index is out of range: it does not wrap around."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.tensor import Tensor
from xljax.ops.bases import resized
from xljax.ops.precision import is_narrow_float, widened


def check_indices(indices: Tensor) -> None:
    """Raise unless a tensor holds integers."""
    if not indices.dtype.is_int:
        raise ProgramError(f"Indices must be integers, but are {indices.dtype.name}.")


def check_groups(group_size: int, operands: Iterable[Tensor]) -> None:
    """Raise unless there is one group, or every operand has a leading axis of groups."""
    if group_size < 1:
        raise ProgramError(f"`group_size` must be at least 1, but is {group_size}.")
    if group_size > 1 and any(t.shape[:1] != (group_size,) for t in operands):
        raise ProgramError(f"Axis 0 of each operand must have the size `group_size`, {group_size}.")


def unwrapped(indices: Array) -> Array:
    """Return indices as unsigned numbers, so that JAX takes negative ones as out of range."""
    return indices.astype(jnp.uint32)


def take(x: Array, indices: Array, axis: int) -> Array:
    """Return the slices at `indices` along a non-negative axis, with zeros where out of range."""
    if not x.size:
        return jnp.zeros(resized(x.shape, axis, *indices.shape), x.dtype)
    return (_take_narrow if is_narrow_float(x) else _take)(x, unwrapped(indices), axis)


def _take(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take(x, indices, axis, mode="fill", fill_value=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _take_narrow(x: Array, indices: Array, axis: int) -> Array:
    """Take from narrow floats, with a derivative that sums over repeated indices in float32."""
    return _take(x, indices, axis)


@_take_narrow.defjvp
def _(axis: int, primals: tuple[Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, indices = primals
    return _take(x, indices, axis), _take(widened(tangents[0]), indices, axis).astype(x.dtype)
