"""The checks and conversions that op functions use, for those who write their own."""

from __future__ import annotations

from typing import Any

from xljax.ir.building.builder import check_operand, check_together, holds_tensors
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.host.data import cast
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import constant, warned
from xljax.ir.tensor import Tensor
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
    try:
        converted = cast(value, like.dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{error} In the operand ({get_current_context().source()}) for {like.describe()}."
        ) from None
    if not converted.array.size:
        source = get_current_context().source()
        raise ValueError(f"The operand ({source}) for {like.describe()} is empty.")
    cure = f"An operand takes the dtype of {like.describe()}. Convert that first with `ops.cast`."
    return constant(warned(converted, cure), like.dtype)


def _refuse_positional(args: tuple[Any, ...]) -> None:
    if args:
        raise TypeError("Pass the tensors by keyword: the keywords name them in error messages.")
