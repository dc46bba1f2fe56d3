"""The ways in which a collective combines its members' values, wherever those are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ops.precision import as_number, is_inexact

CollectiveOps: TypeAlias = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
Fold: TypeAlias = Callable[..., Array]
"""One of `jnp.sum`, `jnp.prod`, `jnp.min` and `jnp.max`."""

_FOLDS: dict[str, Fold] = {"mul": jnp.prod, "min": jnp.min, "max": jnp.max}


def check_op(op: str) -> None:
    """Raise ValueError unless `op` names a reduction."""
    if op not in get_args(CollectiveOps):
        raise ValueError(f"Not a valid op: {op!r}. Use one of {get_args(CollectiveOps)}.")


def check_reducible(op: CollectiveOps, dtype: dtypes.dtype) -> None:
    """Raise ProgramError if `op` is not defined for a dtype."""
    if dtype.is_float8:
        raise ProgramError("float8 can be gathered and sliced, but not reduced. Cast it first.")
    if dtype.is_complex and op in ("min", "max"):
        raise ProgramError(f"Complex numbers have no order, so they have no {op!r}.")


def combine(op: CollectiveOps, x: Array, size: int, over: Callable[[Fold, Array], Array]) -> Array:
    """Reduce over `size` members, given a function that applies a fold across them.

    Narrow types accumulate in 32 bits, and are rounded or wrapped once.
    """
    terms = as_number(x != 0 if op in ("and", "or") else x)
    total = over(_FOLDS.get(op, jnp.sum), terms * terms if op == "square_add" else terms)
    if op == "mean":
        total = lax.div(total, jnp.asarray(size, total.dtype))
    elif op in ("and", "or"):
        total = total >= (size if op == "and" else 1)
    return total.astype(x.dtype)


def fold_rows(fold: Fold, rows: Array) -> Array:
    """Apply a fold across members whose values are the rows of one array."""
    folded = fold(rows, axis=0).astype(rows.dtype)
    if fold in (jnp.min, jnp.max) and is_inexact(rows):  # on large inputs XLA would skip a NaN
        return jnp.where(jnp.isnan(rows).any(axis=0), jnp.nan, folded)
    return folded
