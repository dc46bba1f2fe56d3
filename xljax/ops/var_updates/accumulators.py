"""Running sums and averages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax.numpy as jnp
from jax import Array

from xljax.ir import dtypes
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_operand
from xljax.ops.factors import (
    Factor,
    check_given,
    is_number,
    join_factor,
    ready_to_scale,
    split_factor,
)
from xljax.ops.precision import as_float, matched
from xljax.ops.var_updates.base import Update

Rule: TypeAlias = Literal["sum", "mean", "moving_average"]


@dataclass(frozen=True)
class Accumulate(Update):
    rule: Rule
    f: float | None
    square: bool = False
    operands = ("t", "X", "f")
    optional = ("f",)

    def operand_name(self, index: int) -> str:
        return "step" if (self.rule, index) == ("mean", 2) else super().operand_name(index)

    def infer(self, t: TensorSpec, *others: TensorSpec | None) -> TensorSpec:
        check_given(self.operand_name(2), self.f, others[1])
        return t

    def apply(self, t: Array, x: Array, f: Array | None) -> Array:
        t = ready_to_scale(t, self.f, f) if self.rule == "sum" else as_float(t)
        x, f = matched(x, t), join_factor(self.f, f, t)
        if self.square:
            x = x * x
        match self.rule:
            case "sum":
                return t + f * x
            case "mean":
                # Unlike `t + (x - t) / (f + 1)`, this leaves no trace of the old mean at step 0.
                return f / (f + 1) * t + x / (f + 1)
            case "moving_average":
                return f * t + (1 - f) * x

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        rule = {"sum": "", "mean": "_mean", "moving_average": "_moving_avg"}[self.rule]
        return f"accumulate{rule}{'_square' * self.square}__{inputs[0].name}"


def _accumulate(rule: Rule, t: Tensor, X: Tensor, f: Factor, square: bool = False) -> Tensor:
    number, tensor = split_factor(f)
    return Accumulate(rule, number, square, in_place=True)(t, X, tensor)


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """Add `f * X` to `t` in place. The op has no gradient.

    Args:
        t: The tensor to update.
        X: A tensor of the same shape, which may have another dtype. It is not broadcast.
        f: A number or a scalar tensor, by default 1.

    Returns:
        An alias of the updated `t`.

    Raises:
        ProgramError: At compile, if `X` and `t` differ in size, or a factor is not a scalar.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     w, gradient = xljax.variable([1.0, 2.0]), xljax.constant([2.0, -2.0])
        ...     _ = ops.var_updates.accumulate_(w, gradient, f=-0.25)  # a step of SGD
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(w).tolist()
        [0.5, 2.5]
    """
    return _accumulate("sum", t, X, 1 if f is None else f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor | None = 1.0) -> Tensor:
    """Add `f * X**2` to `t` in place. The op has no gradient.

    Args:
        t: The tensor to update.
        X: A tensor of the same shape, which may have another dtype. It is not broadcast.
        f: A number or a scalar tensor. None stands for 1.

    Returns:
        An alias of the updated `t`.

    Raises:
        ProgramError: At compile, if `X` and `t` differ in size, or a factor is not a scalar.
    """
    return _accumulate("sum", t, X, 1 if f is None else f, square=True)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """Update a running mean in place, to `(step * t + X) / (step + 1)`. The op has no gradient.

    Args:
        t: The mean of the values so far.
        X: The next value, of the same shape. It may have another dtype.
        step: How many values `t` is the mean of, as a number or a scalar tensor. The op does not
            increment it.

    Returns:
        An alias of the updated `t`.

    Raises:
        TypeError: If `step` is None.
        ProgramError: At compile, if `X` and `t` differ in size, or `step` is not a scalar.
    """
    if not is_number(step):
        return _accumulate("mean", t, X, step)
    with as_operand(step, dtypes.float32) as count:
        return _accumulate("mean", t, X, count)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """Overwrite `t` with `f * t + (1 - f) * X`, as Adam updates its first moment.

    Args:
        t: The moving average.
        X: The next value, of the same shape. It may have another dtype, and gets no gradient.
        f: The weight of the old average, as a number or a scalar tensor.

    Returns:
        An alias of the updated `t`.

    Raises:
        TypeError: If `f` is None.
        ProgramError: At compile, if `X` and `t` differ in size, or `f` is not a scalar.
    """
    return _accumulate("moving_average", t, X, f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """Overwrite `t` with `f * t + (1 - f) * X**2`, as Adam updates its second moment.

    Args:
        t: The moving average of the squares.
        X: The next value, of the same shape. It may have another dtype, and gets no gradient.
        f: The weight of the old average, as a number or a scalar tensor.

    Returns:
        An alias of the updated `t`.

    Raises:
        TypeError: If `f` is None.
        ProgramError: At compile, if `X` and `t` differ in size, or `f` is not a scalar.
    """
    return _accumulate("moving_average", t, X, f, square=True)


@dataclass(frozen=True)
class AccumulatorScale(Update):
    f: float | None
    operands = ("t", "f")
    optional = ("f",)

    def infer(self, t: TensorSpec, *others: TensorSpec | None) -> TensorSpec:
        check_given("f", self.f, others[0])
        return t

    @property
    def sources(self) -> list[list[int]] | None:
        return [[]] if self.f == 0 else None

    def apply(self, t: Array, f: Array | None) -> Array:
        if self.f == 0:
            return jnp.zeros_like(t)
        t = ready_to_scale(t, self.f, f)
        return join_factor(self.f, f, t) * t

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"accumulator_scale__{inputs[0].name}"


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """Multiply `t` by `f` in place. The op has no gradient.

    Args:
        t: The tensor to update.
        f: A number or a scalar tensor. The number 0 also clears NaN and infinity, which a tensor
            that holds 0 does not.

    Returns:
        An alias of the updated `t`.

    Raises:
        TypeError: If `f` is None.
        ProgramError: At compile, if `f` is not a scalar.
    """
    number, tensor = split_factor(f)
    return AccumulatorScale(number, in_place=True)(t, tensor)


def accumulator_zero_(t: Tensor) -> Tensor:
    """Overwrite `t` with zeros, even where it holds NaN or infinity, and return an alias of it."""
    return accumulator_scale_(t, 0)
