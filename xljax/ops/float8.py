"""Scaled conversions to and from float8, and the handling of `log2_scale` that other ops share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import DeviceError, ProgramError
from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ir.operator import Check, Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Elementwise
from xljax.ops.precision import as_float

__all__ = ["pow2scale_cast_from_fp8", "pow2scale_cast_to_fp8"]


def check_log2_scale(spec: TensorSpec) -> None:
    """Raise unless a scale is an int32 scalar."""
    if spec.rank:
        raise ValueError(f"`log2_scale` must be a scalar, but has the shape {spec.shape}.")
    if spec.dtype is not dtypes.int32:
        raise TypeError(f"`log2_scale` must be of type int32, but is {spec.dtype.name}.")


def log2_scale_checks(op: Op, log2_scale: Array) -> Sequence[Check]:
    """Return the check that a scale is in range, unless the program's options turn it off."""
    if not op.graph.ir.options.check_log2_scale:
        return ()
    message = (
        f"The `log2_scale` of {op.describe()} must be in the range [-32, 32), but is {{value}}."
    )
    return (Check((log2_scale >= -32) & (log2_scale < 32), log2_scale, message, DeviceError),)


@dataclass(frozen=True)
class CheckLog2Scale(Operator):
    """Checks the range of a float8 op's scale, after a transform has replaced that op by others."""

    title: str = field(repr=False)
    """The name of the op that was replaced."""
    has_effects = True

    @property
    def name(self) -> str:
        return f"check_{self.title}"

    def infer(self, log2_scale: TensorSpec) -> Sequence[TensorSpec]:
        return ()

    def apply(self, log2_scale: Array) -> Sequence[Array]:
        return ()

    def checks(self, op: Op, log2_scale: Array) -> Sequence[Check]:
        return log2_scale_checks(op, log2_scale)


def pow2(log2_scale: Array) -> Array:
    """Return `2 ** log2_scale` in float32. It is exact, which `jnp.exp2` is not."""
    biased_exponent = jnp.clip(log2_scale, -126, 127).astype(jnp.int32) + 127
    return lax.bitcast_convert_type(biased_exponent << 23, jnp.float32)


@dataclass(frozen=True)
class ScaledCast(Elementwise):
    """A conversion that multiplies by a power of two."""

    to: dtypes.dtype
    operands = ("t", "log2_scale")
    unplaced = ("log2_scale",)
    aligned = ("t",)
    saves = Saves.NOTHING

    def apply(self, x: Array, log2_scale: Array) -> Array:
        return as_float(x) * pow2(log2_scale)

    def checks(self, op: Op, x: Array, log2_scale: Array) -> Sequence[Check]:
        return log2_scale_checks(op, log2_scale)

    def adjoint(self, op: Op) -> NoReturn:
        raise ProgramError(f"{op.describe()} has no gradient: float8 ops cannot be differentiated.")

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_{self.to.name}"


class Pow2scaleCastToFp8(ScaledCast):
    def infer(self, t: TensorSpec, log2_scale: TensorSpec) -> TensorSpec:
        check_log2_scale(log2_scale)
        if not self.to.is_float8:
            raise TypeError(f"`data_type` must be float8_143 or float8_152, not {self.to.name}.")
        return TensorSpec(t.shape, self.to, t.meta_shape)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Return `t * 2**log2_scale`, rounded to a float8 type. Overflow gives NaN.

    The op cannot be differentiated.

    Args:
        t: The tensor to convert.
        log2_scale: The exponent of the scale: an int32 scalar tensor in the range [-32, 32).
        data_type: `xljax.float8_143` or `xljax.float8_152`.

    Returns:
        A tensor of `data_type`, with the shape of `t`.

    Raises:
        TypeError: If `data_type` is not a float8 type, or `log2_scale` is not int32.
        ValueError: If `log2_scale` is not a scalar.
        DeviceError: From `Session.run`, if `log2_scale` is out of range and
            `ir.options.check_log2_scale` is on.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     x, scale = xljax.constant([0.75, -1000.0]), xljax.constant(-3)
        ...     packed = ops.pow2scale_cast_to_fp8(x, scale, xljax.float8_143)
        ...     y = ops.pow2scale_cast_from_fp8(packed, -scale, xljax.float32)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [0.75, -1024.0]
    """
    return Pow2scaleCastToFp8(dtypes.dtype.as_dtype(data_type))(t, log2_scale)


class Pow2scaleCastFromFp8(ScaledCast):
    def infer(self, t: TensorSpec, log2_scale: TensorSpec) -> TensorSpec:
        check_log2_scale(log2_scale)
        if self.to not in (dtypes.bfloat16, dtypes.float16, dtypes.float32):
            raise TypeError(
                f"`data_type` must be bfloat16, float16 or float32, not {self.to.name}."
            )
        if not t.dtype.is_float8:
            raise ProgramError(f"The input must be of a float8 type, but is {t.dtype.name}.")
        return TensorSpec(t.shape, self.to, t.meta_shape)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Convert a float8 tensor to a wider float, and multiply it by `2**log2_scale`.

    `pow2scale_cast_to_fp8` multiplies too, so to undo it, pass the negative of its scale. The op
    cannot be differentiated.

    Args:
        t: The float8 tensor.
        log2_scale: The exponent of the scale: an int32 scalar tensor in the range [-32, 32).
        data_type: `xljax.bfloat16`, `xljax.float16` or `xljax.float32`.

    Returns:
        A tensor of `data_type`, with the shape of `t`.

    Raises:
        TypeError: If `data_type` is none of those, or `log2_scale` is not int32.
        ValueError: If `log2_scale` is not a scalar.
        ProgramError: If `t` is not float8.
        DeviceError: From `Session.run`, if `log2_scale` is out of range and
            `ir.options.check_log2_scale` is on.
    """
    return Pow2scaleCastFromFp8(dtypes.dtype.as_dtype(data_type))(t, log2_scale)
