"""What the updates share."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.spec import TensorSpec
from xljax.ops.bases import Unary, widened


class Update(Unary):
    """A step of an optimiser. Its output keeps the meta shape, so it works on shards too."""

    only_target_is_ordered = True
    differentiable = ()

    elementwise: ClassVar[tuple[str, ...]] = ("t", "X")
    """The operands that have as many elements as the output."""
    scalars: ClassVar[tuple[str, ...]] = ("f",)
    """The operands that have one element."""

    def validate(self, op: Op) -> None:
        shape, count = op.results[0].shape, op.results[0].nelms
        for index, (role, t) in enumerate(zip(self.operands, op.inputs)):
            name = self.operand_name(index)
            if t is not None and role in self.elementwise and t.nelms != count:
                raise ProgramError(f"{name} must have the shape {shape}: it is not broadcast.")
            if t is not None and role in self.scalars and t.nelms != 1:
                raise ProgramError(f"{name} must be a scalar.")


def check_given(name: str, number: float | None, tensor: TensorSpec | None) -> None:
    """Raise for a factor that was None, where that has no meaning."""
    if number is None and tensor is None:
        raise TypeError(f"`{name}` must be a number or a Tensor, but is None.")


def as_float(t: Array) -> Array:
    """Return values in a floating-point dtype of at least 32 bits."""
    return widened(t) if jnp.issubdtype(t.dtype, jnp.inexact) else t.astype(jnp.float32)


def ready_to_scale(t: Array, number: float | None, f: Array | None) -> Array:
    """Do as `as_float`, but keep integers exact if the factor is whole too."""
    is_whole = jnp.issubdtype(f.dtype, jnp.integer) if f is not None else (number or 0) % 1 == 0
    return t if is_whole and jnp.issubdtype(t.dtype, jnp.integer) else as_float(t)


def matched(x: Array, like: Array) -> Array:
    """Return an elementwise operand in the shape and dtype of another."""
    return x.reshape(like.shape).astype(like.dtype)
