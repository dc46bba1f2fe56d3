"""The ways in which a collective combines values, across replicas or across IPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ops.extrema import larger, smaller
from xljax.ops.precision import as_number

CollectiveOps: TypeAlias = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
"""How a reduction combines values. `"and"` and `"or"` are logical; `"square_add"` sums squares."""
Fold: TypeAlias = Callable[[Array, Array], Array]
"""A binary function, such as `jnp.add`, that combines the values of two members."""

FOLDS: dict[str, Fold] = {"add": jnp.add, "mul": jnp.multiply, "min": smaller, "max": larger}


def check_op(op: str) -> None:
    """Raise ValueError unless `op` names a reduction."""
    if op not in get_args(CollectiveOps):
        raise ValueError(f"Not a valid op: {op!r}. Use one of {get_args(CollectiveOps)}.")


def check_differentiable(reduction: CollectiveOps, op: Op) -> None:
    """Raise unless an op's reduction has a gradient."""
    if reduction != "add":
        raise ProgramError(f'{op.describe()} has a gradient only for "add", not {reduction!r}.')


def check_reducible(op: CollectiveOps, dtype: dtypes.dtype) -> None:
    """Raise ProgramError if `op` is not defined for a dtype."""
    if dtype.is_float8:
        raise ProgramError("float8 can be gathered and sliced, but not reduced. Cast it first.")
    if dtype.is_complex and op in ("min", "max"):
        raise ProgramError(f"Complex numbers have no order, so they have no {op!r}.")


def combine(op: CollectiveOps, x: Array, size: int, over: Callable[[Fold, Array], Array]) -> Array:
    """Reduce `x` over `size` members. `over(fold, terms)` must combine their terms with `fold`.

    Narrow types accumulate in 32 bits, and are rounded or wrapped once.
    """
    terms = as_number(x != 0 if op in ("and", "or") else x)
    total = over(FOLDS.get(op, jnp.add), terms * terms if op == "square_add" else terms)
    if op == "mean":
        total = lax.div(total, jnp.asarray(size, total.dtype))
    elif op in ("and", "or"):
        total = total >= (size if op == "and" else 1)
    return total.astype(x.dtype)


def fold_rows(fold: Fold, rows: Array) -> Array:
    """Reduce the leading axis of `rows`, which has one row for each member, with `fold`.

    It is a tree reduction, because XLA's own over a leading axis is slow and can skip a NaN.
    """
    while (half := len(rows) // 2) > 0:
        rows = jnp.concatenate([fold(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]
