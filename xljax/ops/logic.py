"""Comparisons, boolean operations and selection."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from xljax.ir import dtypes
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Binary, Unary, broadcast, check_same_dtype, require
from xljax.ops.casts import cast_if_needed

__all__ = ["logical_and", "logical_not", "logical_or", "where"]


def _as_bool(**operands: Tensor) -> list[Tensor]:
    require(**operands)
    return [cast_if_needed(t, dtypes.bool) for t in operands.values()]


class LogicalAnd(Binary):
    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs & rhs


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return whether both are non-zero."""
    return LogicalAnd()(*_as_bool(lhs=lhs, rhs=rhs))


class LogicalOr(Binary):
    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs | rhs


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return whether either is non-zero."""
    return LogicalOr()(*_as_bool(lhs=lhs, rhs=rhs))


class LogicalNot(Unary):
    def apply(self, x: Array) -> Array:
        return ~x


def logical_not(t: Tensor) -> Tensor:
    """Return whether `t` is zero."""
    return LogicalNot()(*_as_bool(t=t))


class Where(Operator):
    operands = ("condition", "lhs", "rhs")
    differentiable = (1, 2)
    saves = Saves.CONTROLS

    def infer(self, condition: TensorSpec, lhs: TensorSpec, rhs: TensorSpec) -> TensorSpec:
        check_same_dtype(lhs, rhs)
        return broadcast(lhs, rhs, condition)

    def apply(self, condition: Array, lhs: Array, rhs: Array) -> Array:
        return jnp.where(condition, lhs, rhs)

    def grad(self, dy: Array, condition: Array) -> tuple[Array, Array]:
        return jnp.where(condition, dy, 0), jnp.where(condition, 0, dy)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs` where `condition` is non-zero and `rhs` elsewhere."""
    require(lhs=lhs, rhs=rhs)
    return Where()(*_as_bool(condition=condition), lhs, rhs)
