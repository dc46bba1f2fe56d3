"""Overwriting one tensor with another."""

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
    """Overwrite `t` with `X` in place. The op has no gradient.

    Args:
        t: The tensor to assign to.
        X: The new value, with the shape and dtype of `t`. It may overlap `t`.

    Returns:
        An alias of the updated `t`.

    Raises:
        ProgramError: At compile, if `X` and `t` differ in size or dtype.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     t = xljax.variable([1, 2, 3])
        ...     _ = ops.var_updates.copy_var_update_(t, t[::-1])
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(t).tolist()
        [3, 2, 1]
    """
    return CopyVarUpdate(in_place=True)(t, X)
