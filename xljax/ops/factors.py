"""Scale factors, which are numbers or scalar tensors.

For each factor, an operator has a field for a number and an input for a tensor. The one that is not
used is None.
"""

from __future__ import annotations

from typing import Any, SupportsFloat, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import is_several
from xljax.ops.precision import as_float, is_inexact, is_integer

Factor: TypeAlias = float | Tensor
"""A scale: a number, which is compiled in, or a scalar tensor."""


def is_number(factor: Any) -> bool:
    """Return whether a factor is a number on the host, which an array of rank 0 is too."""
    return isinstance(factor, SupportsFloat) and not (
        isinstance(factor, Tensor) or is_several(factor)
    )


def split_factor(factor: Any) -> tuple[float | None, Tensor | None]:
    """Return `(number, None)` for a factor that is a number, and otherwise `(None, factor)`."""
    return (float(factor), None) if is_number(factor) else (None, factor)


def check_given(parameter: str, number: float | None, tensor: TensorSpec | None) -> None:
    """Raise TypeError if a required factor was given as None."""
    if number is None and tensor is None:
        raise TypeError(f"`{parameter}` must be a number or a Tensor, but is None.")


def join_factor(number: float | None, value: Array | None, like: Array) -> Array:
    """Return a factor, given as a number or a traced value, as a scalar of the dtype of `like`."""
    if number is not None and is_integer(like):
        # Wrap around explicitly: converting an out-of-range float depends on the processor.
        return jnp.asarray(np.uint32(int(number) % 2**32).astype(like.dtype))
    return jnp.asarray(number if value is None else value.reshape(())).astype(like.dtype)


def ready_to_scale(x: Array, *parts: float | Array | None) -> Array:
    """Return `x` in the dtype in which to combine it with `parts`, its factors and addends.

    Integers stay integers, and so exact, if all parts are whole. Otherwise `x` becomes a float.
    """
    is_whole = all(
        part % 1 == 0 if isinstance(part, int | float) else not is_inexact(part)
        for part in parts
        if part is not None
    )
    return x if is_whole and is_integer(x) else as_float(x)
