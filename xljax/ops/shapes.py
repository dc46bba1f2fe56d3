"""Ops that arrange a tensor's elements in another shape. The forms that end in `_` return views."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.operator import Operator, Saves, View
from xljax.ir.spec import Shape, TensorSpec, as_shape
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_integers, require
from xljax.ops.bases import check_broadcasts_to

__all__ = [
    "broadcast_to",
    "flatten",
    "flatten_",
    "reshape",
    "reshape_",
    "squeeze",
    "transpose",
    "transpose_",
    "unsqueeze",
]


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, t: TensorSpec) -> TensorSpec:
        known = abs(math.prod(self.shape))
        shape = [t.nelms // max(known, 1) if size == -1 else size for size in self.shape]
        if math.prod(shape) != t.nelms or (-1 in self.shape and not known):
            raise ProgramError(
                f"{t.nelms} elements cannot take the shape {self.shape}, "
                f"which has {math.prod(shape)}."
            )
        return TensorSpec(shape, t.dtype)

    def select(self, x: Any) -> Any:
        return x.reshape(self.shape)

    def write_back(self, new: Array, x: Array) -> list[Array]:
        return [new.reshape(x.shape)]

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_reshaped"


def _reshape(t: Tensor, shape: Iterable[int], in_place: bool) -> Tensor:
    require(t=t)
    sizes = as_shape(shape)
    if any(size < -1 or (size == 0 and t.nelms) for size in sizes):
        problem = "Invalid shape value in reshape"
    elif sizes.count(-1) > 1:
        problem = "Reshape shape can contain at most one '-1' value"
    else:
        return Reshape(sizes, in_place=in_place)(t)
    raise ValueError(f"{problem}: {shape}, for {t.describe()} ({get_current_context().source()}).")


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Return a copy of another shape, in row-major order. One size may be -1."""
    return _reshape(t, shape, in_place=False)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Return a view of another shape."""
    return _reshape(t, shape, in_place=True)


def flatten(t: Tensor) -> Tensor:
    """Return a copy with one axis."""
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    """Return a view with one axis."""
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """Return a copy without the given axes of size 1, by default all of them."""
    require(t=t)
    units = [axis for axis, size in enumerate(t.shape) if size == 1]
    dropped = units if axes is None else [a + t.rank if a < 0 else a for a in as_integers(axes)]
    if len(set(dropped)) < len(dropped) or not set(dropped) <= set(units):
        raise ValueError(
            f"Cannot squeeze the axes {axes} of {t.describe()} ({get_current_context().source()}). "
            "They must be distinct, within its rank and of size 1."
        )
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in dropped])


def unsqueeze(t: Tensor, axes: int | Iterable[int]) -> Tensor:
    """Return a copy with new axes of size 1, at these positions of the result."""
    require(t=t)
    given = as_integers(axes)
    rank = t.rank + len(given)
    new = {axis % rank for axis in given if -rank <= axis < rank}
    if len(new) < len(given):
        raise ValueError(
            f"Cannot add the axes {given} to {t.describe()} ({get_current_context().source()}). "
            f"They must be distinct and within the result's rank, {rank}."
        )
    sizes = iter(t.shape)
    return reshape(t, [1 if axis in new else next(sizes) for axis in range(rank)])


@dataclass(frozen=True)
class Transpose(View):
    permutation: Shape | None

    def axes(self, rank: int) -> Shape:
        """Return the permutation in full, counted from the front."""
        if self.permutation is None:
            return tuple(reversed(range(rank)))
        if beyond := tuple(axis for axis in self.permutation if not -rank <= axis < rank):
            raise ValueError(
                f"Values in permutation must be less than the tensor's rank {rank}: {beyond}."
            )
        axes = tuple(axis % rank for axis in self.permutation)
        if sorted(axes) != list(range(rank)):
            raise ProgramError(f"{self.permutation} does not name each of {rank} axes once.")
        return axes

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec([t.shape[axis] for axis in self.axes(t.rank)], t.dtype)

    def select(self, x: Any) -> Any:
        return x.transpose(self.axes(x.ndim))

    def write_back(self, new: Array, x: Array) -> list[Array]:
        return [new.transpose(np.argsort(self.axes(x.ndim)).tolist())]

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_T"


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Return a copy with the axes permuted, by default reversed."""
    return Transpose(None if permutation is None else as_shape(permutation))(t)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Return a view with the axes permuted, by default reversed."""
    return Transpose(None if permutation is None else as_shape(permutation), in_place=True)(t)


@dataclass(frozen=True)
class BroadcastTo(Operator):
    shape: Shape
    saves = Saves.NOTHING

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_broadcasts_to(t.shape, self.shape)
        return TensorSpec(self.shape, t.dtype)

    def apply(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.shape)

    def grad(self, dy: Array) -> Array:
        return dy


def broadcast_to(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Return a copy that is repeated to fill a shape, by NumPy's rules."""
    return BroadcastTo(as_shape(shape))(t)
