"""The implementations of `tensor[key]` and `tensor.diag()`."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context, in_transaction
from xljax.ir.host.data import to_numpy
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops import shapes, slicing
from xljax.ops.indexing import gather
from xljax.ops.logic import where


@in_transaction
def subscript(t: Tensor, key: Any) -> Tensor:
    """Return `t[key]`, always as a copy."""
    parts = key if isinstance(key, tuple) else (key,)
    if all(isinstance(part, slice) or _is_int(part) for part in parts):
        return _sliced(t, parts)
    if isinstance(key, list) or hasattr(key, "shape"):
        indices = key if isinstance(key, Tensor) else _from_front(to_numpy(key), t)
        dtype = dtypes.dtype.as_dtype(indices.dtype)
        if dtype is dtypes.bool or dtype.is_int:
            key = key if isinstance(key, Tensor) else constant(indices)
            return gather(t, key) if dtype.is_int else where(key, t, constant(0, t.dtype))
    raise TypeError(
        f"{_use_of(t)} cannot be indexed by {key!r}. Use ints and slices, or a tensor, array or "
        "list of integers or booleans."
    )


def diagonal(t: Tensor) -> Tensor:
    """Return the diagonal of a matrix."""
    if t.rank != 2:
        raise ValueError(f"{_use_of(t)} has no diagonal: it is not of rank 2.")
    step = t.shape[1] + 1
    return slicing.slice(shapes.flatten(t), 0, min(t.shape) * step, step)


def _sliced(t: Tensor, parts: tuple[Any, ...]) -> Tensor:
    if len(parts) > t.rank:
        raise ValueError(f"{_use_of(t)} has too few axes for {len(parts)} indices.")
    cuts = []
    for axis, (part, size) in enumerate(zip(parts, t.shape)):
        if _is_int(part):
            if not -size <= part < size:
                raise ValueError(
                    f"The index {part} is out of range on axis {axis} of {_use_of(t)}."
                )
            part = slice(int(part) % size, int(part) % size + 1)
        cuts.append(slicing.Cut.of(axis, part.start, part.stop, part.step))
    result = slicing.Slice(tuple(cuts))(t)
    dropped = [axis for axis, part in enumerate(parts) if _is_int(part)]
    return shapes.squeeze(result, dropped) if dropped else result


def _from_front(indices: np.ndarray, t: Tensor) -> np.ndarray:
    """Make negative host indices count from the end. `gather` would give zeros for them."""
    if indices.dtype.kind != "i" or not t.rank or not (indices < 0).any():
        return indices
    return np.where(indices < 0, indices.astype(np.int32) + len(t), indices)


def _is_int(part: Any) -> bool:
    return isinstance(part, numbers.Integral) and not isinstance(part, bool)


def _use_of(t: Tensor) -> str:
    return f"{t.describe()} at {get_current_context().source()}"
