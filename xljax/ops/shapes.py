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
    """Return a copy of a tensor in another shape, with its elements in row-major order.

    Args:
        t: The tensor to reshape.
        shape: The new shape. One size may be -1, and is then inferred from the others.

    Raises:
        ValueError: If more than one size is -1, one is below -1, or one is 0 and `t` is not empty.
        ProgramError: If the shape holds another number of elements than `t`.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     ops.reshape(xljax.variable(np.zeros((2, 6))), (3, -1)).shape
        (3, 4)
    """
    return _reshape(t, shape, in_place=False)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Return what `reshape` does, but as a view: an in-place write to it changes `t` too."""
    return _reshape(t, shape, in_place=True)


def flatten(t: Tensor) -> Tensor:
    """Return a copy of `t` with one axis, which holds the elements in row-major order."""
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    """Return what `flatten` does, but as a view: an in-place write to it changes `t` too."""
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """Return a copy of a tensor without some axes of size 1.

    Args:
        t: The tensor to squeeze.
        axes: The axes to remove. By default, all those of size 1 are removed.

    Raises:
        ValueError: If an axis is repeated, is out of range or has a size other than 1.
    """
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
    """Return a copy of a tensor with new axes of size 1.

    Args:
        t: The tensor to add axes to.
        axes: The position of each new axis in the result. Negative ones count from its end.

    Raises:
        ValueError: If a position is repeated or out of range.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     ops.unsqueeze(xljax.variable(np.zeros((2, 3))), (0, -1)).shape
        (1, 2, 3, 1)
    """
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
    """Return a copy of a tensor with its axes permuted.

    Args:
        t: The tensor to transpose.
        permutation: For each axis of the result, the axis of `t` that it comes from. By default,
            the axes are reversed.

    Raises:
        ValueError: If an axis is out of range.
        ProgramError: If `permutation` does not name each axis exactly once.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     ops.transpose(xljax.variable(np.zeros((2, 3, 4))), (2, 0, 1)).shape
        (4, 2, 3)
    """
    return Transpose(None if permutation is None else as_shape(permutation))(t)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Return what `transpose` does, but as a view: an in-place write to it changes `t` too."""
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
    """Return a copy of `t` that is repeated to fill `shape`, by NumPy's rules of broadcasting.

    Raises:
        ProgramError: If `t` does not broadcast to that shape.
    """
    return BroadcastTo(as_shape(shape))(t)
