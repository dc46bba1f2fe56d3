"""The casts that let bfloat16 data stand in for float32, the one exception to strict dtypes.

A program that gives bfloat16 data without naming a dtype may expect a float32 tensor, and mix it
with others. So the casts are added only in an Ir that holds such data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context, ipu
from xljax.ir.placement import placement_of

if TYPE_CHECKING:
    from xljax.ir.operator import Operator
    from xljax.ir.tensor import Tensor

_PAIR = {dtypes.bfloat16, dtypes.float32}

ADVICE = "bfloat16 data makes a bfloat16 tensor. For float32, give it `dtype=xljax.float32`."


def note_data(t: Tensor, named: dtypes.dtype | None) -> None:
    """Allow the casts in a new tensor's Ir, if the tensor is bfloat16 only because its data is."""
    if named is None and t.dtype is dtypes.bfloat16:
        t.ir._mixes_bfloat16 = True


def is_lenient(t: Tensor | None) -> bool:
    """Return whether a tensor is of bfloat16, in an Ir that allows the casts."""
    return t is not None and t.ir._mixes_bfloat16 and t.dtype is dtypes.bfloat16


def needs_cast(t: Tensor, dtype: dtypes.dtype) -> bool:
    """Return whether one of the allowed casts would turn `t` into a tensor of `dtype`."""
    return t.ir._mixes_bfloat16 and {t.dtype, dtype} == _PAIR


def fitted(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Return `t` cast to `dtype` if that is one of the allowed casts, and otherwise `t` itself."""
    if not needs_cast(t, dtype):
        return t
    from xljax import ops  # the ops are defined in terms of the builder

    if dtype is dtypes.bfloat16:
        t.ir._warn(f"{t.describe()} is rounded to the bfloat16 of its destination. {ADVICE}")
    return ops.cast(t, dtype)


def fitted_result(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Like `fitted`, but add the cast to the tensor's own graph and on its own IPU."""
    if not needs_cast(t, dtype):
        return t
    placement = placement_of(t) or get_current_context().settings().placement
    with t.graph, ipu(placement.ipu):
        return fitted(t, dtype)


def fitted_operands(operator: Operator, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Cast an op's mixed inputs to float32 or, for an in-place op, to its target's dtype."""
    present = {index: t.dtype for index, t in enumerate(inputs) if t is not None}
    if operator.callees or not {*present.values()} >= _PAIR:
        return list(inputs)  # the arguments of a call are cast one by one, by the caller
    common = present[0] if operator.in_place else dtypes.float32
    return [
        t if t is None or index in operator.writes else fitted(t, common)
        for index, t in enumerate(inputs)
    ]
