"""Checks and conversions that op functions apply to their arguments before adding an op."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from xljax.ir import dtypes
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context, get_current_graph, get_ir
from xljax.ir.host.data import convert
from xljax.ir.placement import placement_of
from xljax.ir.spec import Shape, as_shape
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor


def require(**operands: Any) -> None:
    """Raise unless each operand is a tensor of the current graph. Call it before reading them."""
    graph = get_current_graph()
    for parameter, value in operands.items():
        check_operand(graph, parameter, value)


@contextlib.contextmanager
def as_operand(value: Any, dtype: dtypes.dtype, name: str | None = None) -> Iterator[Tensor]:
    """Yield a tensor unchanged, or host data as a constant that is removed if the block raises."""
    with get_ir().transaction():
        yield value if isinstance(value, Tensor) else constant(value, dtype, name)


def warn_unless_fit(dtype: dtypes.dtype, **numbers: float) -> None:
    """Warn about each of the named numbers that `dtype` cannot hold."""
    for parameter, number in numbers.items():
        try:
            convert(number, dtype)
        except ValueError:
            get_ir()._warn(f"`{parameter}` is {number}, which does not fit in {dtype.name}.")


def known_ipu(t: Tensor, parameter: str) -> int:
    """Return the IPU of `t`. If that is unknown, raise an error that asks for `parameter`."""
    if (placement := placement_of(t)) is None or placement.ipu is None:
        raise ValueError(
            f"Could not infer the ipu of {t.describe()}, as no op places it yet. "
            f"Please specify `{parameter}` ({get_current_context().source()})."
        )
    return placement.ipu


def is_several(value: Any) -> bool:
    """Return whether a value is iterable. Strings, tensors and arrays of rank 0 do not count."""
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | Tensor)
    return is_iterable and getattr(value, "ndim", 1) > 0


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of an argument that is given as one value or as several."""
    return tuple(value) if is_several(value) else (value,)


def as_integers(value: Any) -> Shape:
    """Return an argument that is one integer or several, of any type, as a tuple of ints."""
    items = as_tuple(value)
    try:
        return as_shape(items)
    except TypeError:
        source = get_current_context().source()
        raise TypeError(f"Expected an integer or several ({source}), not {value!r}.") from None


def check_choice(parameter: str, value: Any, choices: Any) -> None:
    """Raise ValueError unless the `Literal` type `choices` allows a value. Use it in `infer`."""
    if value not in get_args(choices):
        raise ValueError(f"`{parameter}` must be one of {get_args(choices)}, not {value!r}.")


def require_choice(
    parameter: str, value: Any, choices: Any, error: type[Exception] = ValueError
) -> None:
    """Call `check_choice` outside `infer`, where nothing else adds the user's line to an error."""
    try:
        check_choice(parameter, value, choices)
    except ValueError as problem:
        raise error(f"{problem} In the call at {get_current_context().source()}.") from None
