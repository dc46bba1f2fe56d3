"""Assignment."""

from jax import Array

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Unary


class CopyVarUpdate(Unary):
    operands = ("t", "X")
    only_target_is_ordered = True
    differentiable = ()

    def validate(self, op: Op) -> None:
        t, x = op.operands
        if (t.nelms, t.dtype) != (x.nelms, x.dtype):
            raise ProgramError("X must have the shape and dtype of t.")

    def apply(self, t: Array, x: Array) -> Array:
        return x.reshape(t.shape)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """Overwrite `t` with `X`."""
    return CopyVarUpdate(in_place=True)(t, X)
