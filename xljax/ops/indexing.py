"""Reading and writing at indices that are known only at run time."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import resized, resolve_axis

__all__ = ["gather"]


@dataclass(frozen=True)
class Gather(Operator):
    axis: int
    operands = ("t", "indices")
    differentiable = (0,)
    saves = Saves.CONTROLS

    def infer(self, t: TensorSpec, indices: TensorSpec) -> TensorSpec:
        return TensorSpec(
            resized(t.shape, resolve_axis(self.axis, t.rank), *indices.shape), t.dtype
        )

    def apply(self, x: Array, indices: Array) -> Array:
        # As unsigned numbers, negative indices are out of range instead of wrapping.
        return jnp.take(x, indices.astype(jnp.uint32), self.axis, mode="fill", fill_value=0)


def gather(t: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Take slices along an axis, as `np.take` does. An index out of range gives zeros."""
    return Gather(axis)(t, indices)
