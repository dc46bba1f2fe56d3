"""What matrix products and convolutions share: accumulation, gradients and float8 forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ir.operator import Check, Operator, Saves
from xljax.ir.spec import Shape, TensorSpec
from xljax.ops.float8 import check_log2_scale, log2_scale_checks, pow2
from xljax.ops.precision import widened


class Product(Operator):
    """An operator that sums products of the elements of two inputs.

    It is linear in each, so JAX derives each gradient from the other input alone.
    """

    saves = (Saves.SIBLINGS, Saves.SIBLINGS)
    takes_widest_float = True

    def result_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        """Return the output's shape, or raise for shapes that do not fit."""
        raise NotImplementedError

    def result_dtype(self, lhs: dtypes.dtype) -> dtypes.dtype:
        """Return the output's dtype."""
        return lhs

    def multiply(self, lhs: Array, rhs: Array) -> Array:
        """Compute the output. Both inputs have already been cast to the accumulator's dtype."""
        raise NotImplementedError

    def infer(self, *specs: TensorSpec) -> TensorSpec:
        lhs, rhs = specs
        if lhs.dtype.is_float8 or rhs.dtype.is_float8:
            raise ProgramError(f"float8 operands need a scale: use `{self.name}_pow2scaled`.")
        return TensorSpec(self.result_shape(lhs.shape, rhs.shape), self.result_dtype(lhs.dtype))

    def apply(self, *values: Array) -> Array:
        result = self.result_dtype(dtypes.dtype.as_dtype(values[0].dtype)).as_jax()
        lhs, rhs = map(widened, values)
        partials = jnp.result_type(lhs, rhs, result)
        partials = jnp.dtype(jnp.float32) if partials in (jnp.float16, jnp.bfloat16) else partials
        return self.multiply(lhs.astype(partials), rhs.astype(partials)).astype(result)


class Pow2Scaled(Product):
    """A mixin that makes a product take float8 inputs and a scale. List it first among bases."""

    unplaced = ("log2_scale",)

    def infer(self, *specs: TensorSpec) -> TensorSpec:
        lhs, rhs, log2_scale = specs
        check_log2_scale(log2_scale)
        if not (lhs.dtype.is_float8 and rhs.dtype.is_float8):
            raise TypeError("Both operands must be of type float8_143 or float8_152.")
        return TensorSpec(self.result_shape(lhs.shape, rhs.shape), dtypes.float16)

    def apply(self, *values: Array) -> Array:
        lhs, rhs, log2_scale = values
        return self.multiply(lhs.astype(jnp.float32), rhs.astype(jnp.float32)) * pow2(log2_scale)

    def checks(self, op: Op, lhs: Array, rhs: Array, log2_scale: Array) -> Sequence[Check]:
        return log2_scale_checks(op, log2_scale)

    def adjoint(self, op: Op) -> NoReturn:
        raise ProgramError(f"{op.describe()} has no gradient: float8 ops cannot be differentiated.")
