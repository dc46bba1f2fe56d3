"""The one place where a user's op enters a graph, with the checks that all ops share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from xljax.errors import ProgramError
from xljax.ir.building import promotion
from xljax.ir.building.context import get_current_context
from xljax.ir.placement import placement_of
from xljax.ir.storage.streams import Stream
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.op import Op
    from xljax.ir.operator import Operator


def emit(operator: Operator, inputs: Sequence[Tensor | None], names: Sequence[str | None]) -> Op:
    """Add an op under the active contexts. If its inputs do not fit, nothing is added."""
    context = get_current_context()
    graph = context.graph
    placed = []
    for index, tensor in enumerate(inputs):
        parameter = operator.operand_name(index)
        if tensor is not None or parameter not in operator.optional:
            check_operand(graph, parameter, tensor)
        if tensor is not None and parameter not in operator.unplaced:
            placed.append((parameter, tensor))
    if len(placed) > 1:
        check_together(placed, f" of `{operator.name}`")
    if graph.ir._mixes_bfloat16:
        op = _append_with_casts(operator, inputs, names)
    else:
        op = graph.append(operator, inputs, context.settings(), names)
    context.announce(op)
    return op


def _append_with_casts(
    operator: Operator, inputs: Sequence[Tensor | None], names: Sequence[str | None]
) -> Op:
    """Add an op, with casts between bfloat16 and float32 if it does not take its inputs mixed."""
    context = get_current_context()
    graph = context.graph
    if not operator.takes_widest_float:
        with contextlib.suppress(ProgramError, ValueError, TypeError):
            return graph.append(operator, inputs, context.settings(), names)
    try:
        with graph.ir.transaction():
            fitted = promotion.fitted_operands(operator, inputs)
            return graph.append(operator, fitted, context.settings(), names)
    except (ProgramError, ValueError, TypeError) as error:
        if any(map(promotion.is_lenient, inputs)) and "float32" in str(error):
            raise type(error)(f"{error} {promotion.ADVICE}") from None
        raise


def check_operand(graph: Graph, parameter: str, value: Any) -> None:
    """Raise unless `value` is a tensor of `graph`."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"`{parameter}` must be a Tensor, but is of type {type(value).__name__} "
            f"({get_current_context().source()}). {_how_to_make_a_tensor(value)}"
        )
    if value.graph is not graph:
        if value.ir is not graph.ir:
            cure = "It belongs to another Ir; make it again in this one."
        elif value.graph.is_main or not graph.is_main:
            cure = "Pass it in as an input of the graph, or in a pytree to `trees.create_graph`."
        else:
            cure = "Return it from that graph, and use the result of `ops.call`."
        raise ValueError(
            f"{parameter} {value.describe()} is not in the current Graph {graph.describe()} "
            f"({get_current_context().source()}), but in {value.graph.describe()}. {cure}"
        )
    if value not in graph:
        raise undone(f"{parameter} {value.describe()}")


def undone(what: str) -> ValueError:
    """Return the error for using something that is no longer part of its program."""
    return ValueError(
        f"{what} is no longer in the program ({get_current_context().source()}). It was removed, "
        "or made in a step that failed and was undone. Make it again."
    )


def holds_tensors(value: Any) -> bool:
    """Return whether a value is a sequence of tensors, as a call returns."""
    return isinstance(value, tuple | list) and bool(value) and isinstance(value[0], Tensor)


def _how_to_make_a_tensor(value: Any) -> str:
    if isinstance(value, Stream):
        return "Read a stream with `ops.host_load`."
    if holds_tensors(value):
        return "A call returns a tuple even for one output. Unpack it: `(y,) = ops.call(...)`."
    if value is None:
        return "Did a function forget to return its result?"
    return "Wrap host data with `constant`."


def check_together(operands: Iterable[tuple[str, Tensor]], of_op: str = "") -> None:
    """Raise if two of the named tensors are known to be on different IPUs or tile sets."""
    known = [
        (f"{parameter} {t.describe()}", placement)
        for parameter, t in operands
        if len(t.ir._placements) > 1 and (placement := placement_of(t))
    ]
    for (first, here), (second, there) in itertools.pairwise(known):
        if here.ipu != there.ipu:
            problem = f"IPUs: {first} is on IPU {here.ipu} and {second} is on IPU {there.ipu}"
            cure = f"`t.copy_to_ipu({there.ipu})`"
        elif here.tile_set != there.tile_set:
            problem = (
                f"tile sets: {first} is on the {here.tile_set} tiles "
                f"and {second} is on the {there.tile_set} tiles"
            )
            cure = "`ops.io_tile_copy(t)`"
        else:
            continue
        raise ValueError(
            f"The operands{of_op} ({get_current_context().source()}) are on different {problem}. "
            f"Copy one first, as in {cure}."
        )
