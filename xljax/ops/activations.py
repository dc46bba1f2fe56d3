"""Activation functions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Unary, resolve_axis
from xljax.ops.extrema import larger
from xljax.ops.precision import as_float

__all__ = [
    "gelu",
    "gelu_",
    "geluerf",
    "geluerf_",
    "log_softmax",
    "relu",
    "relu_",
    "sigmoid",
    "softmax",
    "swish",
    "swish_",
    "tanh",
]


class Relu(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize == 1:
            return larger(x, 0)
        # This keeps a NaN too, and lets XLA cancel the transposes around a convolution.
        return lax.clamp(jnp.zeros((), x.dtype), x, jnp.array(jnp.inf, x.dtype))

    def grad(self, dy: Array, y: Array) -> Array:
        return jnp.where(y > 0, dy, 0)


def relu(t: Tensor) -> Tensor:
    """Return `max(t, 0)`, element by element."""
    return Relu()(t)


def relu_(t: Tensor) -> Tensor:
    """Apply `relu` in place."""
    return Relu(in_place=True)(t)


class Gelu(Unary):
    def apply(self, x: Array) -> Array:
        return jax.nn.gelu(as_float(x), approximate=True)


def gelu(t: Tensor) -> Tensor:
    """Return the Gaussian error linear unit, in its approximation by `tanh`."""
    return Gelu()(t)


def gelu_(t: Tensor) -> Tensor:
    """Apply `gelu` in place."""
    return Gelu(in_place=True)(t)


class Geluerf(Unary):
    def apply(self, x: Array) -> Array:
        return jax.nn.gelu(as_float(x), approximate=False)


def geluerf(t: Tensor) -> Tensor:
    """Return the Gaussian error linear unit, in its exact form."""
    return Geluerf()(t)


def geluerf_(t: Tensor) -> Tensor:
    """Apply `geluerf` in place."""
    return Geluerf(in_place=True)(t)


class Swish(Unary):
    def apply(self, x: Array) -> Array:
        return jax.nn.swish(as_float(x))


def swish(t: Tensor) -> Tensor:
    """Return `t * sigmoid(t)`."""
    return Swish()(t)


def swish_(t: Tensor) -> Tensor:
    """Apply `swish` in place."""
    return Swish(in_place=True)(t)


class Sigmoid(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jax.nn.sigmoid(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        dy, y = as_float(dy), as_float(y)
        return dy * y * (1 - y)


def sigmoid(t: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-t))`."""
    return Sigmoid()(t)


class Tanh(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.tanh(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        return as_float(dy) * (1 - jnp.square(as_float(y)))


def tanh(t: Tensor) -> Tensor:
    """Return the hyperbolic tangent."""
    return Tanh()(t)


@dataclass(frozen=True)
class RowWise(Operator):
    """An operator on rows, each of which spans `axis` and all later axes."""

    axis: int
    saves = Saves.RESULT

    def infer(self, t: TensorSpec) -> TensorSpec:
        resolve_axis(self.axis, t.rank)
        return t

    def rows(self, x: Array) -> Array:
        """Return `x` with each row flattened into the last axis."""
        return as_float(x).reshape(*x.shape[: self.axis], math.prod(x.shape[self.axis :]))


class Softmax(RowWise):
    def apply(self, x: Array) -> Array:
        return jax.nn.softmax(self.rows(x)).reshape(x.shape)

    def grad(self, dy: Array, y: Array) -> Array:
        dy_rows, y_rows = self.rows(dy), self.rows(y)
        return (y_rows * (dy_rows - (dy_rows * y_rows).sum(-1, keepdims=True))).reshape(y.shape)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Return the softmax over `axis` and all later axes, taken together."""
    return Softmax(axis)(t)


class LogSoftmax(RowWise):
    def apply(self, x: Array) -> Array:
        return jax.nn.log_softmax(self.rows(x)).reshape(x.shape)

    def grad(self, dy: Array, y: Array) -> Array:
        dy_rows = self.rows(dy)
        return (dy_rows - jnp.exp(self.rows(y)) * dy_rows.sum(-1, keepdims=True)).reshape(y.shape)


def log_softmax(t: Tensor, axis: int) -> Tensor:
    """Return the logarithm of `softmax`, stably. It too spans `axis` and all later axes."""
    return LogSoftmax(axis)(t)
