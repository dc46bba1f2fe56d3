"""Normalisation layers. Their inputs have the shape `(N, C, ...)`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, SavesOnly
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.precision import is_narrow_float, widened

__all__ = ["batch_norm_inference", "group_norm", "layer_norm"]


@dataclass(frozen=True)
class GroupNorm(Operator):
    """Outputs the normalised tensor, then each group's mean and inverse standard deviation."""

    num_groups: int
    eps: float
    operands = ("t", "weight", "bias")
    saves = SavesOnly(inputs=(0, 1), outputs=(1, 2))

    def infer(self, t: TensorSpec, weight: TensorSpec, bias: TensorSpec) -> list[TensorSpec]:
        if not t.rank:
            raise ProgramError("A scalar cannot be normalised.")
        if self.num_groups < 1:
            raise ProgramError(f"`num_groups` must be positive, but is {self.num_groups}.")
        statistic = TensorSpec((t.shape[0] * self.num_groups,), t.dtype)
        return [t, statistic, statistic]

    def validate(self, op: Op) -> None:
        t, weight, bias = (t.spec for t in op.operands)
        _check_channels(t, least_rank=2, weight=weight, bias=bias)
        if t.shape[1] % self.num_groups:
            raise ProgramError(f"{t.shape[1]} channels do not make {self.num_groups} equal groups.")

    def apply(self, x: Array, weight: Array, bias: Array) -> tuple[Array, Array, Array]:
        rows = self._rows(x)
        mean, inv_std = self._statistics(rows)
        normal = ((rows - mean) * inv_std).reshape(x.shape)
        return normal * _on_axis_1(weight, x) + _on_axis_1(bias, x), mean.ravel(), inv_std.ravel()

    def grad(self, dy: Array, *others: Array) -> tuple[Array, Array, Array]:
        _, _, x, weight, mean, inv_std = others
        rows, dy, mean, inv_std = self._rows(x), widened(dy), mean[:, None], inv_std[:, None]
        if is_narrow_float(x):  # the saved statistics are too coarse, or even infinite
            mean, inv_std = self._statistics(rows)
        normal, dnormal = (rows - mean) * inv_std, self._rows(dy * _on_axis_1(weight, x))
        dx = inv_std * (dnormal - _row_mean(dnormal) - normal * _row_mean(dnormal * normal))
        axes = (0, *range(2, x.ndim))
        return dx.reshape(x.shape), (dy * normal.reshape(x.shape)).sum(axes), dy.sum(axes)

    def _rows(self, x: Array) -> Array:
        """Return a row for each sample and group. XLA reduces that far faster than more axes."""
        length = math.prod(x.shape[1:]) // self.num_groups
        return widened(x).reshape(len(x) * self.num_groups, length)

    def _statistics(self, rows: Array) -> tuple[Array, Array]:
        mean = _row_mean(rows)
        return mean, lax.rsqrt(_row_mean(jnp.square(rows - mean)) + self.eps)


def _row_mean(rows: Array) -> Array:
    return rows.mean(axis=1, keepdims=True)


def _on_axis_1(parameter: Array, x: Array) -> Array:
    return lax.expand_dims(widened(parameter), (0, *range(2, x.ndim)))


def _check_channels(t: TensorSpec, least_rank: int, **parameters: TensorSpec) -> None:
    if t.rank < least_rank:
        raise ProgramError(f"`t` must have a rank of at least {least_rank}, but has {t.rank}.")
    for name, parameter in parameters.items():
        if parameter.shape != t.shape[1:2]:
            raise ProgramError(
                f"`{name}` must have the shape {t.shape[1:2]}, to match axis 1 of `t`, "
                f"but has {parameter.shape}."
            )


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample, then scale and shift each channel.

    A group becomes `(x - mean) / sqrt(variance + eps)`, with the mean and the biased variance of
    all its elements.

    Args:
        t: A tensor of shape `(N, C, ...)`.
        weight: The scale of each channel, of shape `(C,)`.
        bias: The shift of each channel, of shape `(C,)`.
        num_groups: The number of groups of consecutive channels. It must divide `C`.
        eps: What is added to the variance, to avoid a division by zero.

    Returns:
        A tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: If `t` is a scalar or `num_groups` is not positive. At compile, if the shapes
            do not fit or `num_groups` does not divide `C`.
    """
    return GroupNorm(num_groups, float(eps))(t, weight, bias)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalise each sample over all axes but the first, then scale and shift along axis 1.

    This is `group_norm` with one group. To normalise only the last axis, as a transformer does,
    reshape `t` to rank 2 first.

    Args:
        t: A tensor of shape `(N, C, ...)`.
        weight: The scale of each channel, of shape `(C,)`.
        bias: The shift of each channel, of shape `(C,)`.
        eps: What is added to the variance, to avoid a division by zero.

    Returns:
        A tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: If `t` is a scalar or, at compile, if the shapes do not fit.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     weight, bias = xljax.variable([1.0, 1.0]), xljax.variable([0.0, 10.0])
        ...     y = ops.layer_norm(xljax.variable([[1.0, 5.0]]), weight, bias)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].round(3).tolist()
        [[-1.0, 11.0]]
    """
    return group_norm(t, weight, bias, 1, eps)


@dataclass(frozen=True)
class BatchNormInference(Operator):
    epsilon: float
    momentum: float
    operands = ("t", "scale", "bias", "mean", "var")

    def infer(self, t: TensorSpec, *parameters: TensorSpec) -> TensorSpec:
        _check_channels(t, least_rank=3, **dict(zip(self.operands[1:], parameters)))
        return t

    def apply(self, x: Array, *parameters: Array) -> Array:
        scale, bias, mean, var = (_on_axis_1(parameter, x) for parameter in parameters)
        return (widened(x) - mean) * (scale * lax.rsqrt(var + self.epsilon)) + bias


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """Return `scale * (t - mean) / sqrt(var + epsilon) + bias`, with the parameters along axis 1.

    Args:
        t: A tensor of shape `(N, C, ...)`, with a rank of at least 3.
        scale: The scale of each channel. Like the next three, it has the shape `(C,)`.
        bias: The shift of each channel.
        mean: The running mean of each channel.
        var: The running variance of each channel.
        epsilon: What is added to the variance, to avoid a division by zero.
        momentum: It has no effect, because the statistics are not updated.

    Returns:
        A tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: If the rank of `t` is below 3, or a parameter has another shape.
    """
    return BatchNormInference(float(epsilon), momentum)(t, scale, bias, mean, var)
