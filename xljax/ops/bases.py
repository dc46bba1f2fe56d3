"""What the op families share: base operators, shape rules and small numerical helpers."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.builder import check_operand
from xljax.ir.context import get_current_graph
from xljax.ir.operator import Operator
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor

Factor: TypeAlias = float | Tensor
"""A scale: a Python number, which is compiled in, or a scalar tensor."""


class Unary(Operator):
    """An operator whose output has the spec of its first input."""

    def infer(self, t: TensorSpec, *others: TensorSpec | None) -> TensorSpec:
        return t


class Binary(Operator):
    """An elementwise operator that broadcasts two inputs of one dtype."""

    operands = ("lhs", "rhs")

    def infer(self, lhs: TensorSpec, rhs: TensorSpec) -> TensorSpec:
        check_same_dtype(lhs, rhs)
        result = broadcast(lhs, rhs)
        if self.in_place and result.shape != lhs.shape:
            raise ProgramError(f"Broadcasting failed: {rhs.shape} does not fit into {lhs.shape}.")
        return result


def check_same_dtype(first: TensorSpec, *others: TensorSpec) -> None:
    """Raise unless the operands of an elementwise op have one dtype."""
    for other in others:
        if other.dtype is not first.dtype:
            raise ProgramError(
                f"Broadcasting failed: the dtypes {first.dtype.name} and {other.dtype.name} differ "
                "and are never promoted. Convert one with `ops.cast`."
            )


def broadcast(first: TensorSpec, *others: TensorSpec) -> TensorSpec:
    """Return the spec of an elementwise result: the first dtype, and any shard's meta shape."""
    specs = (first, *others)
    if all(other == first for other in others):
        return first
    shape = broadcast_shapes(*(spec.shape for spec in specs))
    wholes = {spec.meta_shape for spec in specs if spec.meta_shape and spec.shape == shape}
    if len(wholes) > 1:
        raise ProgramError(f"The operands are shards of different meta shapes: {sorted(wholes)}.")
    return TensorSpec(shape, first.dtype, wholes.pop() if wholes else ())


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that NumPy's rules give."""
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes))]
    if any(len(sizes) > 1 for sizes in columns):
        raise ProgramError(f"Broadcasting failed for the shapes {' and '.join(map(str, shapes))}.")
    return tuple(max(sizes, default=1) for sizes in columns)


def resolve_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front."""
    if not -rank <= axis < rank:
        valid = f"the valid range is [{-rank}, {rank - 1}]" if rank else "a scalar has no axes"
        raise ProgramError(f"Axis {axis} is out of range for rank {rank}: {valid}.")
    return axis % rank


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return a shape with one axis, counted from the front, replaced by any number of axes."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def require(**operands: Any) -> None:
    """Check operands early, for an op function that looks at them before it adds its op."""
    graph = get_current_graph()
    for parameter, value in operands.items():
        check_operand(graph, parameter, value)


def split_factor(factor: Any) -> tuple[float | None, Tensor | None]:
    """Return a factor as `(attribute, input)`, one of which is None."""
    return (float(factor), None) if isinstance(factor, numbers.Real) else (None, factor)


def join_factor(attribute: float | None, value: Array | None, like: Array) -> Array:
    """Undo `split_factor` while tracing: return a scalar with the dtype of `like`."""
    return jnp.asarray(attribute if value is None else value.reshape(())).astype(like.dtype)


def widened(x: Array) -> Array:
    """Return float16 as float32, and others as they are. Outputs are rounded back, once."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of an attribute that is given as one value or as several."""
    several = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return tuple(value) if several else (value,)
