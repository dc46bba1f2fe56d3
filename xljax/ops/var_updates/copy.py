"""Assignment."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.var_updates.base import Update


class CopyVarUpdate(Update):
    operands = ("t", "X")
    takes_widest_float = True
    sources = ((1,),)

    def validate(self, op: Op) -> None:
        t, x = op.operands
        if (t.nelms, t.dtype) != (x.nelms, x.dtype):
            raise ProgramError("`X` must have the shape and dtype of `t`.")

    def apply(self, t: Array, x: Array) -> Array:
        return x.reshape(t.shape)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"updated__{inputs[0].name}"


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """Overwrite `t` with `X`, which may overlap it."""
    return CopyVarUpdate(in_place=True)(t, X)
