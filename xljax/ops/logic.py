"""Comparisons, boolean operations and selection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.builder import check_together
from xljax.ir.building.context import get_current_context, in_transaction
from xljax.ir.building.inference import infer_outputs
from xljax.ir.building.promotion import fitted_operands
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.bases import Elementwise, broadcast, check_same_dtype
from xljax.ops.casts import cast_if_needed
from xljax.ops.copies import identity
from xljax.ops.precision import widened

__all__ = [
    "equal",
    "greater",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "logical_and",
    "logical_not",
    "logical_or",
    "where",
]


class Predicate(Elementwise):
    """An elementwise operator that broadcasts its inputs and gives booleans."""

    differentiable = ()

    def infer(self, *ts: TensorSpec) -> TensorSpec:
        result = broadcast(*ts)
        return TensorSpec(result.shape, dtypes.bool, result.meta_shape)


class Comparison(Predicate):
    """A predicate on two inputs, whose dtypes may differ."""

    operands = ("input", "other")

    def validate(self, op: Op) -> None:
        types = {t.dtype.as_jax() for t in op.operands}
        if np.dtype(np.uint32) in types and any(dtype.kind == "i" for dtype in types):
            raise ProgramError("No type on the device holds both operands. Cast one of them.")


class Equal(Comparison):
    operands = ("lhs", "rhs")

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return widened(lhs) == widened(rhs)


def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs == rhs` as booleans. The shapes broadcast, and the dtypes may differ.

    Raises:
        ProgramError: If the shapes do not broadcast. At compile time, if one operand is a signed
            integer and the other is uint32 or uint64.
    """
    return Equal()(lhs, rhs)


class Greater(Comparison):
    def apply(self, lhs: Array, rhs: Array) -> Array:
        return widened(lhs) > widened(rhs)


def greater(input: Tensor, other: Tensor) -> Tensor:
    """Return `input > other` as booleans. The shapes broadcast, and the dtypes may differ.

    Raises:
        ProgramError: If the shapes do not broadcast. At compile time, if one operand is a signed
            integer and the other is uint32 or uint64.
    """
    return Greater()(input, other)


class Less(Comparison):
    def apply(self, lhs: Array, rhs: Array) -> Array:
        return widened(lhs) < widened(rhs)


def less(input: Tensor, other: Tensor) -> Tensor:
    """Return `input < other` as booleans. The shapes broadcast, and the dtypes may differ.

    Raises:
        ProgramError: If the shapes do not broadcast. At compile time, if one operand is a signed
            integer and the other is uint32 or uint64.
    """
    return Less()(input, other)


class Isnan(Predicate):
    def apply(self, x: Array) -> Array:
        return jnp.isnan(x)


def isnan(t: Tensor) -> Tensor:
    """Return a boolean tensor that says whether each element of `t` is NaN."""
    return Isnan()(t)


class Isinf(Predicate):
    def apply(self, x: Array) -> Array:
        return jnp.isinf(widened(x))


def isinf(t: Tensor) -> Tensor:
    """Return a boolean tensor that says whether each element of `t` is infinite, of either sign."""
    return Isinf()(t)


def isfinite(t: Tensor) -> Tensor:
    """Return a boolean tensor that says whether each element of `t` is neither NaN nor infinite."""
    return identity(logical_not(logical_or(isnan(t), isinf(t))), "isfinite_out")


def _on_booleans(operator: Operator, *conditions: Tensor, data: Sequence[Any] = ()) -> Tensor:
    """Add an op, after a cast for each condition that needs one. If it raises, add nothing."""
    inputs = (*conditions, *data)
    named = dict(zip(operator.operands, inputs))
    require(**named)
    check_together(named.items(), f" of `{operator.name}`")
    infer_outputs(operator, inputs, get_current_context().source())
    return operator(*(cast_if_needed(t, dtypes.bool) for t in conditions), *data)


class LogicalAnd(Predicate):
    operands = ("lhs", "rhs")

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs & rhs


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return a boolean tensor that is true where both `lhs` and `rhs` are non-zero.

    The operands may have any dtypes. Their shapes must broadcast, or ProgramError is raised.
    """
    return _on_booleans(LogicalAnd(), lhs, rhs)


class LogicalOr(Predicate):
    operands = ("lhs", "rhs")

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs | rhs


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return a boolean tensor that is true where `lhs`, `rhs` or both are non-zero.

    The operands may have any dtypes. Their shapes must broadcast, or ProgramError is raised.
    """
    return _on_booleans(LogicalOr(), lhs, rhs)


class LogicalNot(Predicate):
    def apply(self, x: Array) -> Array:
        return ~x


def logical_not(t: Tensor) -> Tensor:
    """Return a boolean tensor that is true where `t`, which may have any dtype, is zero."""
    return _on_booleans(LogicalNot(), t)


class Where(Elementwise):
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


@in_transaction
def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """Choose each element from one of two tensors, as `np.where` does.

    Args:
        condition: A tensor of any dtype, in which anything non-zero counts as true.
        lhs: The values to take where `condition` is true.
        rhs: The values to take elsewhere, with the dtype of `lhs`.

    Returns:
        A tensor with the dtype of `lhs`, and the shape that all three operands broadcast to.

    Raises:
        ProgramError: If the dtypes of `lhs` and `rhs` differ, or the shapes do not broadcast.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     keep, scores = xljax.constant([True, False, True]), xljax.constant([1.0, 2.0, 3.0])
        ...     masked = ops.where(keep, scores, xljax.constant(-np.inf))
        >>> with xljax.Session(ir, watch=[masked]) as session:
        ...     _ = session.run()
        >>> session.watched[masked].tolist()
        [1.0, -inf, 3.0]
    """
    require(condition=condition, lhs=lhs, rhs=rhs)
    data = fitted_operands(Where(), (lhs, rhs))
    return _on_booleans(Where(), condition, data=data)
