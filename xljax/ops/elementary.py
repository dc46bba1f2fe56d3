"""Elementary functions of one tensor. Most convert integers to floats and truncate the result."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Saves
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops.arithmetic import div
from xljax.ops.bases import Unary
from xljax.ops.precision import as_float, as_number

__all__ = [
    "abs",
    "ceil",
    "cos",
    "exp",
    "exp_",
    "floor",
    "log",
    "log2",
    "rsqrt",
    "sign",
    "sin",
    "sqrt",
]


class Abs(Unary):
    def apply(self, x: Array) -> Array:
        return jnp.abs(x)

    def grad(self, dy: Array, x: Array) -> Array:
        return abs_grad(dy, x)


def abs_grad(dy: Array, x: Array) -> Array:
    """Return the gradient of `abs`. For complex numbers it follows JAX, as all other ops do."""
    return jnp.real(dy) * jnp.conj(jnp.sign(x))


def abs(t: Tensor) -> Tensor:
    """Return the absolute value of each element of `t`, in its dtype. The gradient at 0 is 0."""
    return Abs()(t)


class Stepwise(Unary):
    """An operator that is constant between its jumps, so that its gradient is zero."""

    saves = Saves.NOTHING

    def grad(self, dy: Array) -> Array:
        return jnp.zeros_like(dy)


class Sign(Stepwise):
    def apply(self, x: Array) -> Array:
        return jnp.sign(as_number(x))


def sign(t: Tensor) -> Tensor:
    """Return the sign of each element of `t` as -1, 0 or 1, in its dtype. The gradient is 0."""
    return Sign()(t)


class Ceil(Stepwise):
    def apply(self, x: Array) -> Array:
        return jnp.ceil(x)


def ceil(t: Tensor) -> Tensor:
    """Round each element of `t` up to a whole number, in its dtype. The gradient is 0."""
    return Ceil()(t)


class Floor(Stepwise):
    def apply(self, x: Array) -> Array:
        return jnp.floor(x)


def floor(t: Tensor) -> Tensor:
    """Round each element of `t` down to a whole number, in its dtype. The gradient is 0."""
    return Floor()(t)


class Sqrt(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.sqrt(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        return as_float(dy) / (2 * as_float(y))


def sqrt(t: Tensor) -> Tensor:
    """Return the square root of each element of `t`. For integers, the result is truncated."""
    return Sqrt()(t)


class Rsqrt(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return lax.rsqrt(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        return as_float(dy) * as_float(y) ** 3 / -2


def rsqrt(t: Tensor) -> Tensor:
    """Return `1 / sqrt(t)`, element by element. For integers, the result is truncated."""
    return Rsqrt()(t)


class Sin(Unary):
    def apply(self, x: Array) -> Array:
        return jnp.sin(as_float(x))


def sin(t: Tensor) -> Tensor:
    """Return the sine of each element of `t`, which holds angles in radians."""
    return Sin()(t)


class Cos(Unary):
    def apply(self, x: Array) -> Array:
        return jnp.cos(as_float(x))


def cos(t: Tensor) -> Tensor:
    """Return the cosine of each element of `t`, which holds angles in radians."""
    return Cos()(t)


class Exp(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.exp(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        return dy * y


def exp(t: Tensor) -> Tensor:
    """Return the exponential of each element of `t`. For integers, the result is truncated."""
    return Exp()(t)


def exp_(t: Tensor) -> Tensor:
    """Overwrite `t` with `exp(t)`, and return an alias of `t`."""
    return Exp(in_place=True)(t)


class Log(Unary):
    def apply(self, x: Array) -> Array:
        return jnp.log(as_float(x))


def log(t: Tensor) -> Tensor:
    """Return the natural logarithm of each element of `t`. For integers, it is truncated."""
    return Log()(t)


class LogOfBase(Log):
    """The `log(2)` that `log2` divides by. It refuses integers, which would truncate it to 0."""

    name = "log"

    def validate(self, op: Op) -> None:
        if not jnp.issubdtype(op.operand(0).dtype.as_jax(), jnp.inexact):
            raise ProgramError("`log2` needs a floating-point operand. Use `ops.cast` first.")


def log2(t: Tensor) -> Tensor:
    """Return the base-2 logarithm of each element of `t`, computed as `log(t) / log(2)`.

    Raises:
        ProgramError: At compile time, if `t` holds integers or booleans.
    """
    return div(log(t), LogOfBase()(constant(2.0, t.dtype)))
