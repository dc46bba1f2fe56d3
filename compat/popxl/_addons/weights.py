"""The custom operators that measure, unpack or hold weights. None has a gradient."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from popxl._addons.bases import WithoutGradient, check_floats
from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.host.fp8_utils import LOG2_SCALES, squared_errors
from xljax.ir.source import user_source
from xljax.ir.spec import TensorSpec
from xljax.ops.bases import Unary
from xljax.ops.precision import widened


class GradReduceSquareAdd(WithoutGradient):
    """The sum of squares in float32, times a scale."""

    operands = ("t", "scale")

    def infer(self, t: TensorSpec, scale: TensorSpec) -> TensorSpec:
        if scale.nelms != 1:
            raise ProgramError("The scale must be one number.")
        return TensorSpec((), dtypes.float32)

    def apply(self, x: Array, scale: Array) -> Array:
        return scale.reshape(()).astype(jnp.float32) * jnp.square(x.astype(jnp.float32)).sum()


class GroupQuantizeDecompress(WithoutGradient):
    """Unpacks four values from each word, the highest first, and scales them group by group."""

    operands = ("t", "scale", "bias")

    def infer(self, t: TensorSpec, scale: TensorSpec, bias: TensorSpec) -> TensorSpec:
        check_floats(scale, bias)
        if t.dtype is not dtypes.uint16 or t.rank != 3:
            raise ProgramError("The input must be uint16, with the axes (rows, groups, words).")
        rows, groups, words = t.shape
        if not scale.shape == bias.shape == (rows, groups, 1):
            raise ProgramError(f"The scale and the bias must have the shape {(rows, groups, 1)}.")
        return TensorSpec((rows, groups * words * 4), scale.dtype)

    def apply(self, x: Array, scale: Array, bias: Array) -> Array:
        rows, groups, words = x.shape
        values = x[..., None] >> np.array([12, 8, 4, 0], np.uint16) & 15
        scaled = values * widened(scale)[..., None] + widened(bias)[..., None]
        return scaled.reshape(rows, groups * words * 4)


class LinearLayout(WithoutGradient, Unary):
    def apply(self, x: Array) -> Array:
        return x


class SparseMatrix:
    """A constant matrix as compressed sparse rows."""

    def __init__(
        self, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, output_cols: int
    ) -> None:
        self.data, self.indices = np.array(data, float), np.array(indices, int)
        self.indptr, self.output_cols = np.array(indptr, int), int(output_cols)
        if not (
            self.indptr.ndim == 1
            and self.indptr[:1].tolist() == [0]
            and self.data.shape == self.indices.shape == (self.indptr[-1],)
            and (np.diff(self.indptr) >= 0).all()
            and ((self.indices >= 0) & (self.indices < self.output_cols)).all()
        ):
            raise ValueError(
                f"`data`, `indices` and `indptr` ({user_source()}) are not the compressed sparse "
                f"rows of a matrix with {output_cols} columns."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.output_cols

    def __repr__(self) -> str:
        return f"SparseMatrix[{len(self.data)} of {self.shape}]"


@dataclass(frozen=True)
class DenseSparseMatmul(WithoutGradient):
    matrix: SparseMatrix

    def infer(self, t: TensorSpec) -> TensorSpec:
        check_floats(t)
        rows, columns = self.matrix.shape
        if t.shape[-1:] != (rows,):
            raise ProgramError(f"The last axis must match the sparse matrix's {rows} rows.")
        return TensorSpec((*t.shape[:-1], columns), t.dtype)

    def apply(self, x: Array) -> Array:
        # XLA's dense product is faster than a scatter at all but extreme sparsities.
        matrix, x = self.matrix, widened(x)
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        dense = np.zeros(matrix.shape, x.dtype)
        np.add.at(dense, (rows, matrix.indices), matrix.data)
        return x @ dense


@dataclass(frozen=True)
class Fp8FindBestScale(WithoutGradient):
    """The scale that `host_fp8_mse_scale` chooses."""

    target: dtypes.dtype
    needs_float64 = True  # the squared errors span more than float32's range

    def infer(self, t: TensorSpec) -> TensorSpec:
        if t.dtype not in (dtypes.bfloat16, dtypes.float16, dtypes.float32):
            raise ProgramError("The input must be bfloat16, float16 or float32.")
        return TensorSpec((), dtypes.int32)

    def apply(self, x: Array) -> Array:
        source, x = dtypes.dtype.as_dtype(x.dtype), widened(x).ravel()
        limits = np.finfo(np.float32)
        powers = np.arange(limits.minexp, limits.maxexp)
        counted = (jnp.isfinite(x) & (x != 0)).astype(jnp.int32)
        counts = jnp.bincount(jnp.frexp(x)[1] - 1 - powers[0], counted, length=len(powers))
        costs = (squared_errors(powers, source, self.target) * counts).sum(axis=1)
        is_best = costs == costs.min()
        middle = jnp.argmax(jnp.cumsum(is_best) > is_best.sum() // 2)
        return jnp.asarray(LOG2_SCALES)[middle]
