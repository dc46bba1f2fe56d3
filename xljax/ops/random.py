"""Random numbers, as pure functions of a seed: a uint32 tensor of shape `(2,)`.

No op advances its seed. To draw new numbers, split the seed or load another.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import Shape, TensorSpec, as_shape
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops import random_bits
from xljax.ops.arguments import require, warn_unless_fit
from xljax.ops.bases import Elementwise, check_broadcasts_to
from xljax.ops.precision import widened

__all__ = [
    "create_random_seed",
    "dropout",
    "random_normal",
    "random_uniform",
    "shaped_dropout",
    "split_random_seed",
]

_SEED = "a uint32 tensor of shape (2,)"


class Seeded(Operator):
    """An operator that draws floating-point numbers from a seed, its last input."""

    def validate(self, op: Op) -> None:
        seed, dtype = op.operands[-1], op.results[0].dtype
        if seed.nelms != 2 or not seed.dtype.is_int:
            raise ProgramError(f"`seed_tensor` must be {_SEED}.")
        if not dtype.is_floating_point or dtype.is_float8:
            raise ProgramError(
                f"The dtype must be bfloat16, float16, float32 or float64, not {dtype.name}."
            )


@dataclass(frozen=True)
class Distribution(Seeded):
    """An operator that fills a new tensor with random numbers."""

    spec: TensorSpec
    operands = ("seed_tensor",)
    differentiable = ()

    def infer(self, seed: TensorSpec) -> TensorSpec:
        if min(self.spec.shape, default=0) < 0:
            raise ValueError(f"The shape {self.spec.shape} has a negative size.")
        return self.spec

    def fractions(self, seed: Array) -> Array:
        """Return a uniform number between 0 and 1 for each element."""
        return random_bits.fractions(seed, self.spec.shape, self.spec.dtype.as_jax())


@dataclass(frozen=True)
class RandomUniform(Distribution):
    low: float
    high: float

    def apply(self, seed: Array) -> Array:
        # Rounding could step over a bound, and `high - low` could overflow.
        u = self.fractions(seed)
        return jnp.clip((1 - u) * self.low + u * self.high, *sorted((self.low, self.high)))


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """Return numbers drawn from a uniform distribution. Rounding may give either bound.

    Args:
        seed_tensor: A uint32 tensor of shape `(2,)`. The same seed gives the same numbers, so use
            `split_random_seed` to get one for each op.
        shape: The shape of the result.
        low: The lower bound.
        high: The upper bound.
        dtype: The dtype of the result: bfloat16, float16, float32 or float64.

    Raises:
        ValueError: If `shape` has a negative size.
        ProgramError: At compile, if the seed is not two integers or `dtype` is none of those.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.random_uniform(xljax.variable([1, 2], xljax.uint32), (100,), low=2, high=3)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> bool(2 <= session.watched[y].min() < session.watched[y].max() <= 3)
        True
    """
    t = RandomUniform(TensorSpec(shape, dtype), float(low), float(high))(seed_tensor)
    warn_unless_fit(t.dtype, low=float(low), high=float(high))
    return t


@dataclass(frozen=True)
class RandomNormal(Distribution):
    mean: float
    std: float

    def apply(self, seed: Array) -> Array:
        return self.mean + self.std * math.sqrt(2) * lax.erf_inv(2 * self.fractions(seed) - 1)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """Return numbers drawn from a normal distribution.

    Args:
        seed_tensor: A uint32 tensor of shape `(2,)`. The same seed gives the same numbers, so use
            `split_random_seed` to get one for each op.
        shape: The shape of the result.
        mean: The mean of the distribution.
        std: Its standard deviation.
        dtype: The dtype of the result: bfloat16, float16, float32 or float64.

    Raises:
        ValueError: If `shape` has a negative size.
        ProgramError: At compile, if the seed is not two integers or `dtype` is none of those.
    """
    t = RandomNormal(TensorSpec(shape, dtype), float(mean), float(std))(seed_tensor)
    warn_unless_fit(t.dtype, mean=float(mean), std=float(std))
    return t


@dataclass(frozen=True)
class Dropout(Seeded, Elementwise):
    p: float
    operands = ("t", "seed_tensor")
    aligned = ("t",)
    differentiable = (0,)
    saves = Saves.CONTROLS

    def mask_shape(self, shape: Shape) -> Shape:
        """Return the shape of the mask for an input of this shape."""
        return shape

    def infer(self, t: TensorSpec, seed: TensorSpec) -> TensorSpec:
        check_broadcasts_to(self.mask_shape(t.shape), t.shape)
        return t

    def validate(self, op: Op) -> None:
        super().validate(op)
        if not 0 <= self.p <= 1:
            raise ProgramError(f"The probability must be from 0 to 1, but is {self.p}.")

    def apply(self, x: Array, seed: Array) -> Array:
        if self.p in (0, 1):
            return jnp.zeros_like(x) if self.p else x
        is_kept = random_bits.survivors(seed, self.mask_shape(x.shape), self.p)
        return jnp.where(is_kept, widened(x) * (1 / (1 - self.p)), 0)

    def grad(self, dy: Array, seed: Array) -> Array:
        return self.apply(dy, seed)


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and divide the others by `1 - p`.

    The op is always active, so leave it out for inference. The gradient draws the same mask again
    from the seed.

    Args:
        t: A bfloat16, float16, float32 or float64 tensor.
        seed_tensor: A uint32 tensor of shape `(2,)`. The same seed gives the same mask, so use
            `split_random_seed` to get one for each op and each step.
        p: The probability of dropping an element, from 0 to 1.

    Returns:
        A tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: At compile, if `p` is out of range, the seed is not two integers or `t` has
            another dtype.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     seed = xljax.variable([1, 2], xljax.uint32)
        ...     y = ops.dropout(xljax.variable(np.ones(100)), seed, p=0.75)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> np.unique(session.watched[y]).tolist()
        [0.0, 4.0]
    """
    return Dropout(float(p))(t, seed_tensor)


@dataclass(frozen=True)
class ShapedDropout(Dropout):
    shape: Shape

    def mask_shape(self, shape: Shape) -> Shape:
        return self.shape


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """Apply `dropout` with a mask that is broadcast, so that whole slices are dropped together.

    Args:
        t: A bfloat16, float16, float32 or float64 tensor.
        seed_tensor: A uint32 tensor of shape `(2,)`. The same seed gives the same mask.
        shape: The shape of the mask. For images, `(N, C, 1, 1)` drops whole channels.
        ratio: The probability of dropping. The elements that are kept are divided by `1 - ratio`.

    Returns:
        A tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: If `shape` does not broadcast to that of `t`. At compile, as for `dropout`.
    """
    return ShapedDropout(float(ratio), as_shape(shape))(t, seed_tensor)


class CreateRandomSeed(Operator):
    operands = ("seed", "modifier")
    differentiable = ()

    def infer(self, seed: TensorSpec, modifier: TensorSpec) -> TensorSpec:
        if (modifier.shape, modifier.dtype) != ((), dtypes.uint32):
            raise ProgramError("`modifier` must be a uint32 scalar.")
        return seed

    def apply(self, seed: Array, modifier: Array) -> Array:
        return random_bits.child_seed(seed, modifier)


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """Derive a new seed from a seed and a number, as `jax.random.fold_in` does for a key.

    Args:
        seed: A uint32 tensor of shape `(2,)`. It is not changed.
        modifier: A uint32 scalar tensor, such as a step count. Each value gives a different seed.

    Returns:
        A uint32 tensor of shape `(2,)`.

    Raises:
        ValueError: If `seed` has another shape or dtype.
        ProgramError: If `modifier` has another shape or dtype.
    """
    _require_seed(seed)
    return CreateRandomSeed()(seed, modifier)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """Derive several distinct seeds from one.

    Args:
        seed: A uint32 tensor of shape `(2,)`. It is not changed.
        n: The number of seeds to make.

    Returns:
        A tuple of `n` seeds. Seed `i` is that of `create_random_seed` with the modifier `i`.

    Raises:
        ValueError: If `seed` has another shape or dtype, or `n` is negative.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     seed = xljax.variable([1, 2], xljax.uint32)
        ...     seed, for_noise = ops.split_random_seed(seed)
        ...     ops.random_normal(for_noise, (2, 3)).shape
        (2, 3)
    """
    _require_seed(seed)
    if n < 0:
        raise ValueError(
            f"Cannot split {seed.describe()} into {n} seeds ({get_current_context().source()})."
        )
    return tuple(create_random_seed(seed, constant(i, dtypes.uint32)) for i in range(n))


def _require_seed(seed: Tensor) -> None:
    require(seed=seed)
    if (seed.shape, seed.dtype) != ((2,), dtypes.uint32):
        raise ValueError(
            f"`seed` {seed.describe()} must be {_SEED} ({get_current_context().source()})."
        )
