"""Changing what an existing call or loop passes to its graph, and what it takes back."""

from __future__ import annotations

import dataclasses

from xljax.errors import InternalError, ProgramError
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import LOOP_HEADER, Calling, Repeat


def set_modified(op: Op, index: int) -> None:
    """Mark an input, so that it is copied back when the called graph ends."""
    assert isinstance(op.operator, Calling)
    indices = {*op.operator.modified, index}
    op.graph.amend(op, operator=dataclasses.replace(op.operator, modified=tuple(sorted(indices))))


def add_loop_input(op: Op, index: int, outer: Tensor, inner: Tensor, replace: bool = False) -> None:
    """Pass `outer` to a loop, as the new input `inner` of its graph.

    With `replace`, it takes the place of the input at `index`. Otherwise it is inserted there, and
    later inputs keep their marks as modified. An input's index alone decides whether it is carried.
    """
    loop = _loop(op)
    _check_index(op, "input", index, LOOP_HEADER, len(loop.graph.inputs))
    loop.graph._insert_input(inner, index, replace)
    arguments = [outer, *op.inputs[index + replace :]]
    for old in range(index, len(op.inputs)):
        op.graph.disconnect(op, old)
    for new, t in enumerate(arguments, index):
        if t is not None:
            op.graph.connect(op, new, t)
    if not replace:
        modified = tuple(i + (i >= index) for i in loop.modified)
        op.graph.amend(op, operator=dataclasses.replace(loop, modified=modified))


def add_loop_output(
    op: Op, index: int, outer: Tensor, inner: Tensor, replace: bool = False
) -> None:
    """Carry `inner` to the next iteration as value `index`, and output its last value as `outer`.

    With `replace`, it takes the place of the output at `index`. Otherwise it is inserted there.
    """
    loop = _loop(op)
    _check_index(op, "output", index, 0, loop.carried)
    if outer.producer is not None and not (replace and outer is op.output_at(index)):
        raise InternalError(f"{outer.describe()} already has a producer.")
    loop.graph._insert_output(inner, 1 + index, replace)
    results = [*op.outputs[:index], *[None] * (index - len(op.outputs)), outer]
    results += op.outputs[index + replace :]
    op.graph.disconnect_outputs(op)
    for new, t in enumerate(results):
        if t is not None:
            op.graph.connect_output(op, new, t)
    op.graph.amend(outer, spec=inner.spec)
    if not replace or index == loop.carried:
        op.graph.amend(op, operator=dataclasses.replace(loop, carried=loop.carried + 1))


def _loop(op: Op) -> Repeat:
    assert isinstance(op.operator, Repeat)
    return op.operator


def _check_index(op: Op, what: str, index: int, first: int, last: int) -> None:
    if not first <= index <= last:
        raise ProgramError(
            f"A new {what} of {op.describe()} has an index from {first} to {last}, not {index}."
        )
