"""Tensors with a row for each micro-batch. One with fewer rows is a ring."""

from __future__ import annotations

from dataclasses import dataclass

from jax import Array, lax

from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec


@dataclass(frozen=True)
class RowAccess(Operator):
    """An operator on the row of micro-batch `cycle - lag`. That is in range, so none is checked."""

    lag: int
    operands = ("rows", "cycle", "t")

    def row(self, rows: Array, cycle: Array) -> Array:
        """Return the row's index."""
        return lax.rem(cycle - self.lag, len(rows))


@dataclass(frozen=True)
class ReadRow(RowAccess):
    spec: TensorSpec

    def infer(self, rows: TensorSpec, cycle: TensorSpec) -> TensorSpec:
        return self.spec

    def apply(self, rows: Array, cycle: Array) -> Array:
        return lax.dynamic_index_in_dim(rows, self.row(rows, cycle), keepdims=False)


class WriteRow(RowAccess):
    def infer(self, rows: TensorSpec, cycle: TensorSpec, t: TensorSpec) -> TensorSpec:
        return rows

    def apply(self, rows: Array, cycle: Array, x: Array) -> Array:
        return lax.dynamic_update_index_in_dim(rows, x, self.row(rows, cycle), 0)
