"""Normalisation layers. Their inputs have the shape `(N, C, ...)`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import widened

__all__ = ["batch_norm_inference", "group_norm", "layer_norm"]

# Group norm works on a view with the axes (sample, group, channel of the group, position).
_WITHIN_GROUP = (2, 3)
_WITHIN_CHANNEL = (0, 3)


@dataclass(frozen=True)
class GroupNorm(Operator):
    """Its outputs are the result, and each group's mean and inverse standard deviation."""

    num_groups: int
    eps: float
    operands = ("t", "weight", "bias")
    saves = Saves.INPUTS | Saves.RESULT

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
        groups = self._grouped(x)
        mean, inv_std = self._statistics(groups)
        y = (groups - mean) * inv_std * self._by_channel(weight) + self._by_channel(bias)
        return y.reshape(x.shape), mean.ravel(), inv_std.ravel()

    def grad(self, dy: Array, *others: Array) -> tuple[Array, Array, Array]:
        _, _, x, weight, _, _, mean, inv_std = others
        groups, dy = self._grouped(x), self._grouped(dy)
        if x.dtype == jnp.float16:  # the saved statistics are too coarse, or even infinite
            mean, inv_std = self._statistics(groups)
        mean, inv_std = (saved.reshape(*groups.shape[:2], 1, 1) for saved in (mean, inv_std))
        normal, dnormal = (groups - mean) * inv_std, dy * self._by_channel(weight)
        dx = inv_std * (dnormal - _group_mean(dnormal) - normal * _group_mean(dnormal * normal))
        dweight, dbias = (dy * normal).sum(_WITHIN_CHANNEL), dy.sum(_WITHIN_CHANNEL)
        return dx.reshape(x.shape), dweight.ravel(), dbias.ravel()

    def _grouped(self, x: Array) -> Array:
        samples, channels, *positions = x.shape
        shape = (samples, self.num_groups, channels // self.num_groups, math.prod(positions))
        return widened(x).reshape(shape)

    def _by_channel(self, parameter: Array) -> Array:
        return widened(parameter).reshape(self.num_groups, -1, 1)

    def _statistics(self, groups: Array) -> tuple[Array, Array]:
        mean = _group_mean(groups)
        return mean, lax.rsqrt(_group_mean(jnp.square(groups - mean)) + self.eps)


def _group_mean(groups: Array) -> Array:
    return groups.mean(_WITHIN_GROUP, keepdims=True)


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
    """Normalise each sample over each of `num_groups` blocks of channels, then scale and shift.

    `weight` and `bias` have an element for each channel, along axis 1.
    """
    return GroupNorm(num_groups, float(eps))(t, weight, bias)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Return `group_norm` with one group: over all axes but the first, scaled along axis 1.

    To normalise only the last axis, reshape `t` to rank 2 first.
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
        positions = range(1, x.ndim - 1)
        scale, bias, mean, var = (lax.expand_dims(widened(p), positions) for p in parameters)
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

    No statistics are updated, so `momentum` has no effect.
    """
    return BatchNormInference(float(epsilon), momentum)(t, scale, bias, mean, var)
