"""Slices whose bounds are known while the program is built."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.operator import Operator, Saves, View
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_integers, as_tuple, require
from xljax.ops.bases import resolve_axis

__all__ = ["slice", "slice_", "subsample"]

Bounds: TypeAlias = int | Sequence[int | None] | None


class Cut(NamedTuple):
    """A Python slice on one axis."""

    axis: int
    start: int | None
    stop: int | None
    step: int | None

    @classmethod
    def of(cls, *values: Any) -> Cut:
        """Make a cut from a user's axis, start, stop and step, which may be any kind of integer."""
        fields: list[Any] = [*map(_optional_index, values)]
        return cls(*fields)


def _optional_index(value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(
            f"A slice ({get_current_context().source()}) takes integers or None, not {value!r}. "
            "For a start that is known only at run time, use `ops.dynamic_slice`."
        ) from None


@dataclass(frozen=True)
class Slice(View):
    cuts: tuple[Cut, ...]

    def key(self, rank: int) -> tuple[builtins.slice, ...]:
        """Return the slice of each axis."""
        slices = {resolve_axis(cut.axis, rank): builtins.slice(*cut[1:]) for cut in self.cuts}
        if len(slices) < len(self.cuts):
            raise ProgramError("An axis can be sliced only once.")
        if any(cut.step == 0 for cut in self.cuts):
            raise ValueError("The step of a slice cannot be zero.")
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
    columns = (given.get(name, (None,) * count) for name in Cut._fields)
    return Slice(tuple(map(Cut.of, *columns)), in_place=in_place)(t)


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Return a copy of `t[start:stop:step]` on one or more axes, by Python's rules for slices.

    Each argument after `t` is an int, or a list with an entry for each axis that is sliced. For
    bounds that are known only at run time, use `dynamic_slice`.

    Args:
        t: The tensor to slice. Without any bounds, the result is `t` itself and not a copy.
        start: The first index to take.
        stop: The index to stop before.
        step: The distance between indices. A negative step goes backwards.
        axis: The axes to slice, by default the leading ones.

    Raises:
        TypeError: If a bound is neither an integer nor None.
        ValueError: If the lists differ in length, or a step is 0.
        ProgramError: If an axis is out of range or repeated.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     y = ops.slice(xljax.variable([[0, 1, 2, 3], [4, 5, 6, 7]]), start=1, step=2, axis=1)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[1, 3], [5, 7]]
    """
    return _slice(t, {"start": start, "stop": stop, "step": step, "axis": axis}, in_place=False)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Return what `slice` does, but as a view: an in-place write to it changes `t` too.

    Examples:
        >>> with xljax.Ir().main_graph as main, xljax.in_sequence():
        ...     t = xljax.variable([1, 2, 3])
        ...     tail = ops.slice_(t, start=1)
        ...     tail += 10
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(t).tolist()
        [1, 12, 13]
    """
    return _slice(t, {"start": start, "stop": stop, "step": step, "axis": axis}, in_place=True)


@dataclass(frozen=True)
class Subsample(Operator):
    strides: Shape
    saves = Saves.NOTHING

    def all_strides(self, rank: int) -> Shape:
        """Return a stride for each axis."""
        return self.strides + (1,) * (rank - len(self.strides))

    def infer(self, t: TensorSpec) -> TensorSpec:
        if len(self.strides) > t.rank:
            raise ValueError(f"There are {len(self.strides)} strides for only {t.rank} axes.")
        if any(stride < 1 for stride in self.strides):
            raise ProgramError(f"Strides must be positive, but are {self.strides}.")
        return TensorSpec([-(-n // s) for n, s in zip(t.shape, self.all_strides(t.rank))], t.dtype)

    def apply(self, x: Array) -> Array:
        return lax.slice(x, (0,) * x.ndim, x.shape, self.all_strides(x.ndim))


def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    """Return a copy of `t[::strides[0], ::strides[1], ...]`.

    Args:
        t: The tensor to take elements from.
        strides: A stride for each leading axis. A single int applies to the first axis only.

    Raises:
        ValueError: If there are more strides than axes.
        ProgramError: If a stride is not positive.
    """
    return Subsample(as_integers(strides))(t)
