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
        # `clamp` keeps a NaN too, and lets XLA cancel transposes between convolutions.
        return lax.clamp(jnp.zeros((), x.dtype), x, jnp.array(jnp.inf, x.dtype))

    def grad(self, dy: Array, y: Array) -> Array:
        return jnp.where(y > 0, dy, 0)


def relu(t: Tensor) -> Tensor:
    """Return `max(t, 0)`, element by element. A NaN stays NaN, and the gradient at 0 is 0.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     x = xljax.constant([-1.0, 0.0, 2.0])
        ...     y = ops.relu(x)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [0.0, 0.0, 2.0]
    """
    return Relu()(t)


def relu_(t: Tensor) -> Tensor:
    """Overwrite `t` with `relu(t)`, and return an alias of `t`."""
    return Relu(in_place=True)(t)


class Gelu(Unary):
    def apply(self, x: Array) -> Array:
        return jax.nn.gelu(as_float(x), approximate=True)


def gelu(t: Tensor) -> Tensor:
    """Return the Gaussian error linear unit of each element of `t`, approximated with `tanh`.

    The formula is `t / 2 * (1 + tanh(sqrt(2 / pi) * (t + 0.044715 * t**3)))`, as in `jax.nn.gelu`.
    For the exact function, which is PyTorch's default, use `geluerf`.
    """
    return Gelu()(t)


def gelu_(t: Tensor) -> Tensor:
    """Overwrite `t` with `gelu(t)`, and return an alias of `t`."""
    return Gelu(in_place=True)(t)


class Geluerf(Unary):
    def apply(self, x: Array) -> Array:
        return jax.nn.gelu(as_float(x), approximate=False)


def geluerf(t: Tensor) -> Tensor:
    """Return the exact Gaussian error linear unit, `t / 2 * (1 + erf(t / sqrt(2)))`."""
    return Geluerf()(t)


def geluerf_(t: Tensor) -> Tensor:
    """Overwrite `t` with `geluerf(t)`, and return an alias of `t`."""
    return Geluerf(in_place=True)(t)


class Swish(Unary):
    def apply(self, x: Array) -> Array:
        return jax.nn.swish(as_float(x))


def swish(t: Tensor) -> Tensor:
    """Return `t * sigmoid(t)`, element by element. This function is also known as SiLU."""
    return Swish()(t)


def swish_(t: Tensor) -> Tensor:
    """Overwrite `t` with `swish(t)`, and return an alias of `t`."""
    return Swish(in_place=True)(t)


class Sigmoid(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jax.nn.sigmoid(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        dy, y = as_float(dy), as_float(y)
        return dy * y * (1 - y)


def sigmoid(t: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-t))`, element by element."""
    return Sigmoid()(t)


class Tanh(Unary):
    saves = Saves.RESULT

    def apply(self, x: Array) -> Array:
        return jnp.tanh(as_float(x))

    def grad(self, dy: Array, y: Array) -> Array:
        return as_float(dy) * (1 - jnp.square(as_float(y)))


def tanh(t: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element of `t`."""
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
    """Return `exp(t)`, normalised to sum to 1 over `axis` and all later axes together.

    JAX and PyTorch normalise over one axis alone, so they agree with this for the last axis.

    Args:
        t: The logits.
        axis: The first of the axes to normalise over. A negative axis counts from the end.

    Returns:
        Probabilities, with the shape and dtype of `t`.

    Raises:
        ProgramError: If `axis` is out of range.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     logits = xljax.constant(np.zeros((2, 2)))
        ...     rows, whole = ops.softmax(logits, axis=-1), ops.softmax(logits, axis=0)
        >>> with xljax.Session(ir, watch=[rows, whole]) as session:
        ...     _ = session.run()
        >>> session.watched[rows].tolist()
        [[0.5, 0.5], [0.5, 0.5]]
        >>> session.watched[whole].tolist()
        [[0.25, 0.25], [0.25, 0.25]]
    """
    return Softmax(axis)(t)


class LogSoftmax(RowWise):
    def apply(self, x: Array) -> Array:
        return jax.nn.log_softmax(self.rows(x)).reshape(x.shape)

    def grad(self, dy: Array, y: Array) -> Array:
        dy_rows = self.rows(dy)
        return (dy_rows - jnp.exp(self.rows(y)) * dy_rows.sum(-1, keepdims=True)).reshape(y.shape)


def log_softmax(t: Tensor, axis: int) -> Tensor:
    """Return the logarithm of `softmax(t, axis)`, without underflow for small probabilities.

    Args:
        t: The logits.
        axis: The first of the axes to normalise over. All later axes are included.

    Returns:
        Log-probabilities, with the shape and dtype of `t`.

    Raises:
        ProgramError: If `axis` is out of range.
    """
    return LogSoftmax(axis)(t)
