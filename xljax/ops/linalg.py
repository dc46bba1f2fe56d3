"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import broadcast_shapes, widened

__all__ = ["matmul"]


@dataclass(frozen=True)
class Matmul(Operator):
    output_type: dtypes.dtype | None = None
    operands = ("lhs", "rhs")
    saves = (Saves.SIBLINGS, Saves.SIBLINGS)

    def infer(self, lhs: TensorSpec, rhs: TensorSpec) -> TensorSpec:
        if not lhs.rank or not rhs.rank:
            raise ProgramError("A matrix product does not take scalars.")
        if lhs.shape[-1] != (inner := rhs.shape[-min(2, rhs.rank)]):
            raise ProgramError(f"The contracting sizes {lhs.shape[-1]} and {inner} differ.")
        batch = broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
        columns = rhs.shape[-1:] if rhs.rank > 1 else ()
        return TensorSpec((*batch, *lhs.shape[-2:-1], *columns), self.output_type or lhs.dtype)

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return jnp.matmul(widened(lhs), widened(rhs))


def matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return the matrix product, as `np.matmul` does."""
    return Matmul()(lhs, rhs)
