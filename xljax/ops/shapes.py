"""Ops that pick and arrange elements. The forms that end in `_` return views."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.context import get_current_context
from xljax.ir.operator import View
from xljax.ir.spec import Shape, TensorSpec, as_shape
from xljax.ir.tensor import Tensor
from xljax.ops.bases import as_tuple, require, resized, resolve_axis

__all__ = [
    "concat",
    "concat_",
    "flatten",
    "flatten_",
    "reshape",
    "reshape_",
    "slice",
    "slice_",
    "squeeze",
    "transpose",
    "transpose_",
]

Bounds: TypeAlias = int | Sequence[int | None] | None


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
    dropped = units if axes is None else [a + t.rank if a < 0 else a for a in as_tuple(axes)]
    if len(set(dropped)) < len(dropped) or not set(dropped) <= set(units):
        raise ValueError(
            f"Cannot squeeze the axes {axes} of {t.describe()} ({get_current_context().source()}). "
            "They must be distinct, within its rank and of size 1."
        )
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in dropped])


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


class Cut(NamedTuple):
    """A Python slice on one axis."""

    axis: int
    start: int | None
    stop: int | None
    step: int | None


@dataclass(frozen=True)
class Slice(View):
    cuts: tuple[Cut, ...]

    def key(self, rank: int) -> tuple[builtins.slice, ...]:
        """Return the slice of each axis."""
        slices = {resolve_axis(cut.axis, rank): builtins.slice(*cut[1:]) for cut in self.cuts}
        if len(slices) < len(self.cuts):
            raise ProgramError("An axis can be sliced only once.")
        return tuple(slices.get(axis, builtins.slice(None)) for axis in range(rank))

    def ranges(self, shape: Shape) -> list[range]:
        """Return the indices taken on each axis."""
        return [range(size)[key] for size, key in zip(shape, self.key(len(shape)))]

    def infer(self, t: TensorSpec) -> TensorSpec:
        return TensorSpec(map(len, self.ranges(t.shape)), t.dtype)

    def select(self, x: Any) -> Any:
        return x[self.key(x.ndim)]

    def write_back(self, new: Array, x: Array) -> list[Array]:
        ranges = self.ranges(x.shape)
        if all(taken.step == 1 for taken in ranges):
            return [lax.dynamic_update_slice(x, new, [taken.start for taken in ranges])]
        return [x.at[self.key(x.ndim)].set(new)]


def _slice(t: Tensor, bounds: dict[str, Bounds], in_place: bool) -> Tensor:
    require(t=t)
    given = {name: as_tuple(value) for name, value in bounds.items() if value is not None}
    if given.keys() <= {"axis"}:
        return t
    if len(counts := set(map(len, given.values()))) > 1:
        raise ValueError(
            f"The bounds for slicing {t.describe()} ({get_current_context().source()}) must be of "
            f"the same length, but are {given}."
        )
    (count,) = counts
    given.setdefault("axis", tuple(range(count)))
    columns = (map(_optional_index, given.get(name, (None,) * count)) for name in Cut._fields)
    return Slice(tuple(itertools.starmap(Cut, zip(*columns))), in_place=in_place)(t)


def _optional_index(value: Any) -> int | None:
    return None if value is None else operator.index(value)


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Return a copy of `t[start:stop:step]` on each `axis`, by default the leading ones.

    Each argument is an int or a list. Without any bounds, the result is `t` itself.
    """
    return _slice(t, {"start": start, "stop": stop, "step": step, "axis": axis}, in_place=False)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Return a view of what `slice` copies."""
    return _slice(t, {"start": start, "stop": stop, "step": step, "axis": axis}, in_place=True)


@dataclass(frozen=True)
class Concat(View):
    axis: int
    operands = ("ts",)

    def infer(self, *ts: TensorSpec) -> TensorSpec:
        if not ts:
            raise ValueError("There is nothing to concatenate.")
        if len({t.dtype for t in ts}) > 1:
            raise TypeError("All tensors to concatenate must have the same dtype.")
        axis = resolve_axis(self.axis, ts[0].rank)
        if len({(t.rank, resized(t.shape, axis)) for t in ts}) > 1:
            raise ProgramError(f"The shapes must agree on all axes but {axis}.")
        return TensorSpec(resized(ts[0].shape, axis, sum(t.shape[axis] for t in ts)), ts[0].dtype)

    def select(self, *xs: Any) -> Any:
        return xs[0].__array_namespace__().concat(xs, axis=self.axis)

    def write_back(self, new: Array, *xs: Array) -> list[Array]:
        return jnp.split(new, np.cumsum([x.shape[self.axis] for x in xs])[:-1], self.axis)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Return a copy of the tensors, joined along an axis."""
    return Concat(axis)(*ts)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Return a view that spans all the tensors."""
    return Concat(axis, in_place=True)(*ts)
