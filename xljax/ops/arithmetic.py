"""Elementwise arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ir.operator import Saves, SavesRule
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_operand, require, warn_unless_fit
from xljax.ops.bases import Binary, Unary
from xljax.ops.factors import Factor, check_given, join_factor, ready_to_scale, split_factor
from xljax.ops.precision import as_number, is_inexact, matched

__all__ = [
    "add",
    "add_",
    "div",
    "fmod",
    "increment_mod",
    "increment_mod_",
    "mul",
    "mul_",
    "negate",
    "pow",
    "scaled_add",
    "scaled_add_",
    "sub",
    "sub_",
]

# This saves more than the gradients need. PopXL saves the same values, and programs rely on the
# number of outputs that `autodiff` adds to the forward graph.
_EVERYTHING = Saves.INPUTS | Saves.RESULT


class Add(Binary):
    saves = (Saves.NOTHING, Saves.NOTHING)

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs + rhs

    def grad(self, dy: Array, *, wrt: int) -> Array:
        return dy


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs + rhs`, element by element. The shapes broadcast as in NumPy.

    Both operands must be tensors. To add a number or an array, use the operator: `t + 1`.

    Raises:
        ProgramError: If the dtypes differ or the shapes do not broadcast.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     x = xljax.constant([[1, 2], [3, 4]])
        ...     y = ops.add(x, xljax.constant([10, 20]))
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[11, 22], [13, 24]]
    """
    return Add()(lhs, rhs)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Overwrite `lhs` with `add(lhs, rhs)`, and return an alias of `lhs`.

    Raises:
        ProgramError: If the dtypes differ or `rhs` does not broadcast to the shape of `lhs`.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     total = xljax.variable(0)
        ...     _ = ops.add_(total, xljax.constant(5))
        >>> with xljax.Session(ir) as session:
        ...     _ = session.run()
        ...     _ = session.run()
        >>> session.get_tensor_data(total).item()
        10
    """
    return Add(in_place=True)(lhs, rhs)


class Sub(Binary):
    saves = (Saves.NOTHING, _EVERYTHING)

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs ^ rhs if lhs.dtype == bool else lhs - rhs

    def grad(self, dy: Array, *unused: Array, wrt: int) -> Array:
        return -dy if wrt else dy


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs - rhs`, element by element. The shapes broadcast as in NumPy.

    Raises:
        ProgramError: If the dtypes differ or the shapes do not broadcast.
    """
    return Sub()(lhs, rhs)


def sub_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Overwrite `lhs` with `sub(lhs, rhs)`, and return an alias of `lhs`.

    Raises:
        ProgramError: If the dtypes differ or `rhs` does not broadcast to the shape of `lhs`.
    """
    return Sub(in_place=True)(lhs, rhs)


class Mul(Binary):
    saves = (_EVERYTHING, _EVERYTHING)

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return lhs * rhs

    def grad(self, dy: Array, lhs: Array, rhs: Array, y: Array, *, wrt: int) -> Array:
        return as_number(dy) * as_number(lhs if wrt else rhs)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs * rhs`, element by element. The shapes broadcast as in NumPy.

    Raises:
        ProgramError: If the dtypes differ or the shapes do not broadcast.
    """
    return Mul()(lhs, rhs)


def mul_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Overwrite `lhs` with `mul(lhs, rhs)`, and return an alias of `lhs`.

    Raises:
        ProgramError: If the dtypes differ or `rhs` does not broadcast to the shape of `lhs`.
    """
    return Mul(in_place=True)(lhs, rhs)


class Div(Binary):
    saves = (_EVERYTHING, _EVERYTHING)

    def apply(self, lhs: Array, rhs: Array) -> Array:
        # Widen first: XLA divides by a constant through its reciprocal, which may overflow float16.
        return lax.div(*jnp.broadcast_arrays(as_number(lhs), as_number(rhs)))

    def grad(self, dy: Array, lhs: Array, rhs: Array, y: Array, *, wrt: int) -> Array:
        dy, lhs, rhs = map(as_number, (dy, lhs, rhs))
        return -self.apply(self.apply(dy * lhs, rhs), rhs) if wrt else self.apply(dy, rhs)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs / rhs`, element by element. The shapes broadcast as in NumPy.

    The quotient of integers is an integer, truncated towards zero. An integer divided by zero gives
    an unspecified value, and no error.

    Raises:
        ProgramError: If the dtypes differ or the shapes do not broadcast.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     y = ops.div(xljax.constant([7, -7]), xljax.constant(2))
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [3, -3]
    """
    return Div()(lhs, rhs)


class Fmod(Binary):
    differentiable = (0,)
    saves = (Saves.NOTHING,)

    def apply(self, lhs: Array, rhs: Array) -> Array:
        return jnp.fmod(as_number(lhs), as_number(rhs))

    def grad(self, dy: Array, *, wrt: int) -> Array:
        return dy


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return the remainder of `lhs / rhs`, which has the sign of `lhs`, as in `np.fmod`.

    The shapes broadcast as in NumPy. Only `lhs` gets a gradient.

    Raises:
        ProgramError: If the dtypes differ or the shapes do not broadcast.
    """
    return Fmod()(lhs, rhs)


class Pow(Binary):
    operands = ("t", "e")
    saves = (_EVERYTHING, _EVERYTHING)

    def apply(self, x: Array, e: Array) -> Array:
        x, e = as_number(x), as_number(e)
        if is_inexact(x):
            return jnp.power(x, e)
        # A negative power truncates to 0, except for the bases 1 and -1.
        return jnp.where(e < 0, (jnp.abs(x) == 1) * jnp.power(x, e & 1), jnp.power(x, e))

    def grad(self, dy: Array, x: Array, e: Array, y: Array, *, wrt: int) -> Array:
        dy, x, e = map(as_number, (dy, x, e))
        if wrt:
            return jnp.where((x == 0) & (e >= 0), 0, dy * self.apply(x, e) * jnp.log(x))
        return jnp.where(e == 0, 0, dy * e * self.apply(x, e - 1))


def pow(t: Tensor, e: Any) -> Tensor:
    """Return `t ** e`, element by element. The shapes broadcast as in NumPy.

    Args:
        t: The base. A negative power of an integer is truncated to 0, unless the base is 1 or -1.
        e: The exponent: a tensor, or a number or array, which is converted to the dtype of `t`.

    Returns:
        A tensor with the broadcast shape and the dtype of `t`.

    Raises:
        ProgramError: If the dtypes differ or the shapes do not broadcast.
    """
    require(t=t)
    with as_operand(e, t.dtype) as exponent:
        return Pow()(t, exponent)


class Negate(Unary):
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        return -x

    def grad(self, dy: Array) -> Array:
        return -dy


def negate(t: Tensor) -> Tensor:
    """Return `-t`, element by element."""
    return Negate()(t)


@dataclass(frozen=True)
class IncrementMod(Unary):
    increment: float
    modulus: float
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        x = as_number(x)
        numbers = np.array([self.increment, self.modulus], None if is_inexact(x) else np.int64)
        increment, modulus = numbers.astype(x.dtype)
        return jnp.fmod(x + increment, modulus)

    def grad(self, dy: Array) -> Array:
        return dy


def _incremented(t: Tensor, increment: float, modulus: float, in_place: bool) -> Tensor:
    require(t=t)
    if t.dtype.is_int:  # narrow integers are widened, and a negative step may wrap around
        wide = dtypes.int32 if t.dtype.is_signed or increment < 0 else dtypes.uint32
        warn_unless_fit(wide, increment=increment, modulus=modulus)
    return IncrementMod(increment, modulus, in_place=in_place)(t)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """Return `fmod(t + increment, modulus)`, the next value of a counter that wraps around.

    Args:
        t: The counter, of any shape.
        increment: The number to add. It is truncated if `t` holds integers.
        modulus: The number to divide by. It is truncated if `t` holds integers.

    Returns:
        A tensor with the shape and dtype of `t`. Its sign is that of `t + increment`.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     y = ops.increment_mod(xljax.constant([0, 1, 2]), increment=1, modulus=3)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [1, 2, 0]
    """
    return _incremented(t, float(increment), float(modulus), in_place=False)


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    """Overwrite `t` with `increment_mod(t, increment, modulus)`, and return an alias of `t`."""
    return _incremented(t, float(increment), float(modulus), in_place=True)


@dataclass(frozen=True)
class ScaledAdd(Unary):
    a: float | None
    b: float | None
    operands = ("X", "Y", "a", "b")
    optional = ("a", "b")
    aligned = ("X", "Y")

    @property
    def saves(self) -> SavesRule:
        return (Saves.SIBLINGS if None in (self.a, self.b) else Saves.NOTHING,) * 4

    def infer(self, t: TensorSpec, *others: TensorSpec | None) -> TensorSpec:
        _, a, b = others
        check_given("a", self.a, a)
        check_given("b", self.b, b)
        return t

    def validate(self, op: Op) -> None:
        if op.operand(0).nelms != op.operand(1).nelms:
            raise ProgramError("`X` and `Y` must have the same shape: they are not broadcast.")
        for name, factor in zip(("a", "b"), op.inputs[2:]):
            if factor is not None and factor.nelms != 1:
                raise ProgramError(f"`{name}` must be a scalar. Use `ops.mul` for other factors.")

    def apply(self, x: Array, y: Array, a: Array | None, b: Array | None) -> Array:
        x = ready_to_scale(x, y, self.a, a, self.b, b)
        return join_factor(self.a, a, x) * x + join_factor(self.b, b, x) * matched(y, x)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"scaled_add__{inputs[0].name}" if self.in_place else "scaled_add_out"


def _scaled_add(X: Tensor, Y: Tensor, a: Factor, b: Factor, in_place: bool) -> Tensor:
    (a_number, a_tensor), (b_number, b_tensor) = split_factor(a), split_factor(b)
    return ScaledAdd(a_number, b_number, in_place=in_place)(X, Y, a_tensor, b_tensor)


def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    """Return `a * X + b * Y`. Nothing is broadcast.

    Args:
        X: The first tensor.
        Y: The second tensor, with as many elements as `X`. Its dtype may differ.
        a: The factor of `X`: a number or a scalar tensor.
        b: The factor of `Y`: a number or a scalar tensor.

    Returns:
        A tensor with the shape and dtype of `X`.

    Raises:
        TypeError: If a factor is neither a number nor a tensor.
        ProgramError: At compile time, if `X` and `Y` have different numbers of elements, or a
            factor is not a scalar.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     weights, gradient = xljax.constant([1.0, 2.0]), xljax.constant([4.0, -4.0])
        ...     stepped = ops.scaled_add(weights, gradient, b=-0.25)
        >>> with xljax.Session(ir, watch=[stepped]) as session:
        ...     _ = session.run()
        >>> session.watched[stepped].tolist()
        [0.0, 3.0]
    """
    return _scaled_add(X, Y, a, b, in_place=False)


def scaled_add_(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    """Overwrite `X` with `a * X + b * Y`, and return an alias of `X`. See `scaled_add`."""
    return _scaled_add(X, Y, a, b, in_place=True)
