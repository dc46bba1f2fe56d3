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
    """Check that tensors belong to a graph.

    Args:
        graph: The graph that they must be in.
        args: Must be empty.
        tensors: The tensors, each under the name that an error should call it by.

    Raises:
        TypeError: If a value is not a tensor, or is passed by position.
        ValueError: If a tensor is not in `graph`.
    """
    _refuse_positional(args)
    for parameter, tensor in tensors.items():
        check_operand(graph, parameter, tensor)


def check_tensor_ipu_and_tile_set(*args: Any, **tensors: Tensor) -> None:
    """Check that tensors are on one IPU and tile set, as far as their placement is known yet.

    Args:
        args: Must be empty.
        tensors: The tensors, each under the name that an error should call it by.

    Raises:
        TypeError: If a tensor is passed by position.
        ValueError: If two tensors are on different IPUs or tile sets.
    """
    _refuse_positional(args)
    check_together(tensors.items())


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """Return `axis` counted from the front of `t`. It is not checked against the rank."""
    return axis + t.rank if axis < 0 else axis


def ensure_tensor(value: Any, like: Tensor) -> Tensor:
    """Return a value as a tensor, in the way that Python's operators convert their operands.

    Args:
        value: A tensor, which is returned as it is, or host data, which becomes a new constant.
        like: The tensor whose dtype that constant takes.

    Raises:
        TypeError: If `value` is neither, as a stream or a list of tensors is.
        ValueError: If the data is empty or cannot be converted.
    """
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
