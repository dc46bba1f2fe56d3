"""Conversions between dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from xljax.ir import dtypes
from xljax.ir.operator import Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.bases import Elementwise

__all__ = ["cast"]


@dataclass(frozen=True)
class Cast(Elementwise):
    to: dtypes.dtype
    saves = Saves.NOTHING

    def infer(self, t: TensorSpec) -> TensorSpec:
        if self.to.is_float8:
            raise TypeError("`cast` cannot make float8. Use `pow2scale_cast_to_fp8`.")
        return TensorSpec(t.shape, self.to, t.meta_shape)

    def apply(self, x: Array) -> Array:
        return x.astype(self.to.as_jax())

    def grad(self, dy: Array) -> Array:
        return dy

    def has_gradient(self, index: int, spec: TensorSpec) -> bool:
        return spec.dtype.is_floating_point and not spec.dtype.is_float8

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_{self.to.name}"


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Convert a tensor to another dtype.

    As in C, a float becomes an integer by truncation towards zero, and anything non-zero becomes
    true. A float that the integer type cannot hold, such as NaN, gives an unspecified value.

    Args:
        t: The tensor to convert. It gets a gradient only if it is a float of at least 16 bits.
        data_type: The dtype of the result, or anything that `dtype.as_dtype` takes.

    Returns:
        A new tensor with the shape of `t`, even if `t` already has that dtype.

    Raises:
        TypeError: If `data_type` is a float8 type. Use `pow2scale_cast_to_fp8` for those.
        ValueError: If `data_type` names no dtype.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     y = ops.cast(xljax.constant([1.9, -1.9]), xljax.int32)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [1, -1]
    """
    return Cast(dtypes.dtype.as_dtype(data_type))(t)


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Return `t` itself if its dtype is `data_type`, and otherwise `cast(t, data_type)`."""
    require(t=t)
    return t if t.dtype is data_type else cast(t, data_type)
