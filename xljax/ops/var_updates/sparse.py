"""Accumulation into some slices of a tensor, such as the rows of an embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.bases import resized, resolve_axis
from xljax.ops.factors import Factor, join_factor, ready_to_scale, split_factor
from xljax.ops.indices import check_indices, take, unwrapped
from xljax.ops.var_updates.base import Update


@dataclass(frozen=True)
class SparseAccumulate(Update):
    axis: int
    f: float | None
    operands = ("t", "X", "f", "indices", "W")
    optional = ("f", "W")
    aligned = ("t",)

    def validate(self, op: Op) -> None:
        super().validate(op)
        t, x, indices = op.operand(0), op.operand(1), op.operand(3)
        check_indices(indices)
        shape = resized(t.shape, resolve_axis(self.axis, t.rank), *indices.shape)
        if x.nelms != math.prod(shape):
            raise ProgramError(
                f"`X` must have the shape {shape}, of the slices that `indices` picks."
            )

    def apply(self, t: Array, x: Array, f: Array | None, indices: Array, *hint: Any) -> Array:
        if not t.size or not x.size:
            return t
        axis, indices = self.axis % t.ndim, unwrapped(indices).ravel()
        x = x.reshape(resized(t.shape, axis, indices.size))
        x = x.astype(ready_to_scale(jnp.zeros((), t.dtype), self.f, f).dtype)
        x = join_factor(self.f, f, x) * x
        before = (slice(None),) * axis
        if x.dtype == t.dtype:
            return t.at[*before, indices].add(x, mode="drop")
        # Sum the values of equal indices first, to round only once without widening all of `t`.
        slots = jnp.searchsorted(jnp.sort(indices), indices)
        totals = take(jnp.zeros_like(x).at[*before, slots].add(x), slots, axis)
        new = take(t, indices, axis).astype(x.dtype) + totals
        return t.at[*before, indices].set(new.astype(t.dtype), mode="drop")

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"sparse_accumulate__{inputs[0].name}"


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Factor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Add `f * X` in place to some slices of `t`, such as the rows of an embedding's gradient.

    Args:
        t: The tensor to update.
        X: The values to add, in the shape of `ops.gather(t, indices, axis)`.
        indices: The integer index of each slice. The values for a repeated index add up, and those
            for a negative or too large one are dropped.
        axis: The axis of `t` that the indices refer to.
        f: A number or a scalar tensor, by default 1.
        W: The weight whose gradient `t` holds. It is a hint about layout, which has no effect.

    Returns:
        An alias of the updated `t`.

    Raises:
        ProgramError: At compile, if the indices are not integers, `axis` is out of range, `X` has
            another size or `f` is not a scalar.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     t, rows = xljax.variable([0, 0, 0]), xljax.constant([2, 0, 2])
        ...     _ = ops.var_updates.sparse_accumulate_(t, xljax.constant([1, 2, 4]), rows)
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(t).tolist()
        [2, 0, 5]
    """
    number, tensor = split_factor(1 if f is None else f)
    return SparseAccumulate(axis, number, in_place=True)(t, X, tensor, indices, W)
