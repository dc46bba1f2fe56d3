"""The base operators and the shape rules that the op families share."""

from __future__ import annotations

import math
from operator import index

from xljax.errors import ProgramError
from xljax.ir.operator import Operator
from xljax.ir.spec import Shape, TensorSpec


class Elementwise(Operator):
    """An operator that leaves each element in its place, so that it works on shards too."""

    @property
    def aligned(self) -> tuple[str, ...]:
        """The operands whose element `i` goes into element `i` of output 0, by default all."""
        return self.operands


class Unary(Elementwise):
    """An elementwise operator whose output has the spec of its first input."""

    def infer(self, t: TensorSpec, *others: TensorSpec | None) -> TensorSpec:
        return t


class Binary(Elementwise):
    """An elementwise operator that broadcasts two inputs of one dtype."""

    operands = ("lhs", "rhs")

    def infer(self, lhs: TensorSpec, rhs: TensorSpec) -> TensorSpec:
        check_same_dtype(lhs, rhs)
        if self.in_place:
            check_broadcasts_to(rhs.shape, lhs.shape)
        return broadcast(lhs, rhs)


def check_same_dtype(first: TensorSpec, *others: TensorSpec) -> None:
    """Raise unless the operands of an elementwise op have one dtype."""
    for other in others:
        if other.dtype is not first.dtype:
            raise ProgramError(
                f"Broadcasting failed: the dtypes {first.dtype.name} and {other.dtype.name} differ "
                "and are never promoted. Convert one with `ops.cast`."
            )


def check_broadcasts_to(shape: Shape, target: Shape) -> None:
    """Raise unless `shape` broadcasts to `target`."""
    if broadcast_shapes(target, shape) != target or min(target, default=0) < 0:
        raise ProgramError(f"Broadcasting failed: {shape} does not fit into {target}.")


def broadcast(first: TensorSpec, *others: TensorSpec) -> TensorSpec:
    """Return the broadcast spec. It has the dtype of `first`, and the meta shape of any shard."""
    specs = (first, *others)
    if all(other == first and not other.meta_shape for other in others):
        return first
    shape = broadcast_shapes(*(spec.shape for spec in specs))
    wholes = {spec.meta_shape for spec in specs if spec.meta_shape and spec.shape == shape}
    # All tensors of one element are sharded alike, so a scalar's meta shape fits the others'.
    if len(wholes) > 1 and math.prod(max(wholes)) == 1:
        wholes.discard(())
    if len(wholes) > 1:
        raise ProgramError(f"The operands are shards of different meta shapes: {sorted(wholes)}.")
    return TensorSpec(shape, first.dtype, wholes.pop() if wholes else ())


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to under NumPy's rules, or raise ProgramError."""
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes))]
    if any(len(sizes) > 1 for sizes in columns):
        raise ProgramError(f"Broadcasting failed for the shapes {' and '.join(map(str, shapes))}.")
    return tuple(max(sizes, default=1) for sizes in columns)


def resolve_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index, or raise if it is out of range for `rank`."""
    if not hasattr(axis, "__index__"):
        raise TypeError(f"An axis must be an integer, not {axis!r}.")
    if not -rank <= axis < rank:
        valid = f"the valid range is [{-rank}, {rank - 1}]" if rank else "a scalar has no axes"
        raise ProgramError(f"Axis {axis} is out of range for rank {rank}: {valid}.")
    return index(axis) % rank


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return `shape` with `sizes` in place of the non-negative `axis`. No sizes remove it."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
