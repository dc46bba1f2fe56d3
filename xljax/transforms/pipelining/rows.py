"""Ops on tensors with a row for each micro-batch. A tensor with fewer rows is a ring buffer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jax import Array, lax

from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec


@dataclass(frozen=True)
class ReadRow(Operator):
    spec: TensorSpec
    operands = ("rows", "micro_batch")

    def infer(self, rows: TensorSpec, micro_batch: TensorSpec) -> TensorSpec:
        return self.spec

    def apply(self, rows: Array, micro_batch: Array) -> Array:
        row = _row(rows, micro_batch)
        return lax.dynamic_index_in_dim(rows, row, keepdims=False, allow_negative_indices=False)


class WriteRow(Operator):
    operands = ("rows", "micro_batch", "t")

    def infer(self, rows: TensorSpec, micro_batch: TensorSpec, t: TensorSpec) -> TensorSpec:
        return rows

    def apply(self, rows: Array, micro_batch: Array, x: Array) -> Array:
        row = _row(rows, micro_batch)
        return lax.dynamic_update_index_in_dim(rows, x, row, 0, allow_negative_indices=False)


def _row(rows: Array, micro_batch: Array) -> Array:
    # In a program with float64, a Python integer would count as an int64.
    return lax.rem(micro_batch, np.int32(len(rows)))
