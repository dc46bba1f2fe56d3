"""Activation functions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from xljax.ir.operator import Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Unary, resolve_axis, widened

__all__ = ["gelu", "gelu_", "relu", "relu_", "softmax", "tanh"]


class Relu(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.maximum(x, 0)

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
        return jax.nn.gelu(widened(x), approximate=True)


def gelu(t: Tensor) -> Tensor:
    """Return the Gaussian error linear unit, in its approximation by `tanh`."""
    return Gelu()(t)


def gelu_(t: Tensor) -> Tensor:
    """Apply `gelu` in place."""
    return Gelu(in_place=True)(t)


class Tanh(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.tanh(x)

    def grad(self, dy: Array, y: Array) -> Array:
        return dy * (1 - jnp.square(widened(y)))


def tanh(t: Tensor) -> Tensor:
    """Return the hyperbolic tangent."""
    return Tanh()(t)


@dataclass(frozen=True)
class Softmax(Unary):
    axis: int
    saves = Saves.RESULT

    def infer(self, t: TensorSpec, *others: TensorSpec | None) -> TensorSpec:
        resolve_axis(self.axis, t.rank)
        return t

    def apply(self, x: Array) -> Array:
        return jax.nn.softmax(self._rows(x)).reshape(x.shape)

    def grad(self, dy: Array, y: Array) -> Array:
        dy_rows, y_rows = self._rows(dy), self._rows(y)
        return (y_rows * (dy_rows - (dy_rows * y_rows).sum(-1, keepdims=True))).reshape(y.shape)

    def _rows(self, x: Array) -> Array:
        return widened(x).reshape(*x.shape[: self.axis], math.prod(x.shape[self.axis :]))


def softmax(t: Tensor, axis: int) -> Tensor:
    """Return the softmax over `axis` and all later axes, taken together."""
    return Softmax(axis)(t)
