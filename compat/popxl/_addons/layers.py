"""The custom operators that are parts of transformer layers."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from popxl._addons.bases import check_floats
from popxl._addons.collectives import AcrossGroup
from xljax.errors import ProgramError
from xljax.ir.operator import Operator, Saves, SavesOnly
from xljax.ir.spec import TensorSpec
from xljax.ops.bases import check_broadcasts_to
from xljax.ops.precision import widened


@dataclass(frozen=True)
class RotaryPosEmbed(Operator):
    """Rotates pairs of neighbours among the first `rotary_dim` features."""

    rotary_dim: int
    operands = ("t", "sin", "cos")
    differentiable = (0,)
    saves = Saves.CONTROLS

    def infer(self, t: TensorSpec, sin: TensorSpec, cos: TensorSpec) -> TensorSpec:
        check_floats(t, sin, cos)
        if t.rank != 4:
            raise ProgramError("The input must have the axes (batch, sequence, heads, features).")
        if self.rotary_dim % 2 or not 0 <= self.rotary_dim <= t.shape[3]:
            raise ProgramError(
                f"`rotary_dim` must be even and at most {t.shape[3]}, but is {self.rotary_dim}."
            )
        angles = (*t.shape[:2], self.rotary_dim // 2)
        for table in (sin, cos):
            if table.shape[-2:] != angles[1:]:
                raise ProgramError(f"`sin` and `cos` must end in the axes {angles[1:]}.")
            check_broadcasts_to(table.shape, angles)
        return t

    def apply(self, x: Array, sin: Array, cos: Array) -> Array:
        x, sin, cos = widened(x), widened(sin)[..., None, :], widened(cos)[..., None, :]
        a, b = self.pairs(x[..., : self.rotary_dim])
        rotated = self.joined(a * cos - b * sin, b * cos + a * sin)
        return jnp.concatenate([rotated, x[..., self.rotary_dim :]], axis=-1)

    def grad(self, dy: Array, sin: Array, cos: Array) -> Array:
        return self.apply(dy, -sin, cos)

    def pairs(self, x: Array) -> list[Array]:
        return [x[..., 0::2], x[..., 1::2]]

    def joined(self, a: Array, b: Array) -> Array:
        return jnp.stack([a, b], axis=-1).reshape(*a.shape[:-1], self.rotary_dim)


class RotaryPosEmbedHalves(RotaryPosEmbed):
    """Rotates feature `j` with feature `j + rotary_dim // 2`, in place of its neighbour."""

    def pairs(self, x: Array) -> list[Array]:
        return jnp.split(x, 2, axis=-1)

    def joined(self, a: Array, b: Array) -> Array:
        return jnp.concatenate([a, b], axis=-1)


@dataclass(frozen=True)
class LayerNormDistributed(AcrossGroup):
    """Normalises rows over all members' features. It also gives their means and inverse stds."""

    epsilon: float
    operands = ("t", "weight", "bias")
    saves = SavesOnly(inputs=(0, 1), outputs=(1, 2))
    gradient_communicates = True

    def infer(self, t: TensorSpec, weight: TensorSpec, bias: TensorSpec) -> list[TensorSpec]:
        check_floats(t, weight, bias)
        if t.rank != 2 or not weight.shape == bias.shape == t.shape[1:]:
            raise ProgramError("The input must be a matrix, with a weight and bias per column.")
        statistic = TensorSpec(t.shape[:1], t.dtype)
        return [t, statistic, statistic]

    def apply(self, x: Array, weight: Array, bias: Array) -> list[Array]:
        mean = self._mean(widened(x))
        centred = x - mean
        inverse_std = lax.rsqrt(self._mean(centred * centred) + self.epsilon)
        return [centred * inverse_std * weight + bias, mean[:, 0], inverse_std[:, 0]]

    def grad(self, dy: Array, _dmean: Array, _dstd: Array, *saved: Array) -> list[Array]:
        dy, x, weight, mean, inverse_std = map(widened, (dy, *saved))
        normalised = (x - mean[:, None]) * inverse_std[:, None]
        scaled = dy * weight
        offset, slope = self._mean(jnp.stack([scaled, scaled * normalised]))
        dx = inverse_std[:, None] * (scaled - offset - normalised * slope)
        return [dx, (dy * normalised).sum(0), dy.sum(0)]

    def _mean(self, x: Array) -> Array:
        return self.reduced(x.mean(-1, keepdims=True), "mean")
