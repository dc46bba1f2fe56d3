"""The checks and conversions that op functions use, for those who write their own."""

from __future__ import annotations

from typing import Any

import numpy as np

from xljax.ir.builder import check_operand, check_together, holds_tensors
from xljax.ir.graph import Graph
from xljax.ir.host_data import as_array
from xljax.ir.streams import Stream
from xljax.ir.tensor import Tensor
from xljax.ir.variables import constant, provisional_constants
from xljax.ops.casts import cast_if_needed

__all__ = [
    "cast_if_needed",
    "check_in_graph",
    "check_tensor_ipu_and_tile_set",
    "ensure_tensor",
    "handle_negative_axis",
]


def check_in_graph(graph: Graph, *args: Any, **tensors: Tensor) -> None:
    """Raise unless each keyword argument is a tensor of `graph`."""
    _refuse_positional(args)
    for parameter, tensor in tensors.items():
        check_operand(graph, parameter, tensor)


def check_tensor_ipu_and_tile_set(*args: Any, **tensors: Tensor) -> None:
    """Raise ValueError if two keyword arguments are on different IPUs or tile sets."""
    _refuse_positional(args)
    check_together(tensors.items())


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """Return an axis of `t` counted from the front."""
    return axis + t.rank if axis < 0 else axis


def ensure_tensor(value: Any, like: Tensor) -> Tensor:
    """Return a tensor as it is, and host data as a new constant with the dtype of `like`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Stream) or holds_tensors(value):
        check_operand(like.graph, "operand", value)
    with provisional_constants():
        tensor = constant(value, like.dtype)
        if not tensor.nelms:
            raise ValueError(f"The operand ({tensor.source}) for {like.describe()} is empty.")
        if like.dtype.is_int and _has_fraction(as_array(value)):
            like.ir._warn(
                f"The operand {value!r:.40} loses its fraction, as it takes the dtype of "
                f"{like.describe()}. Convert that first with `ops.cast`."
            )
    return tensor


def _has_fraction(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.any(array != np.trunc(array)))


def _refuse_positional(args: tuple[Any, ...]) -> None:
    if args:
        raise TypeError("Pass the tensors by keyword: the keywords name them in error messages.")
