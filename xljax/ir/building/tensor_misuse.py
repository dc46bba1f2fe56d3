"""The errors that a Tensor raises when it is used as if it were an array with a value."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from xljax.ir.building.context import get_current_context

if TYPE_CHECKING:
    from xljax.ir.tensor import Tensor

_NO_VALUE = (
    "has no value while the program is being built. Send it to the host with `ops.host_store`, "
    "`watch` it, or read a variable with `Session.get_tensor_data`."
)
_NO_BRANCH = (
    "To branch on its value in a run, use `ops.conditional` or `ops.where`. To see whether there "
    "is a tensor, write `is not None`."
)


def _refused(problem: str) -> Callable[..., NoReturn]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.describe()}, used at {get_current_context().source()}, {problem}")

    return method


class TensorMisuse:
    """The methods of Tensor that report misuse. Where PopXL accepts it, they only warn."""

    __array__ = __float__ = __int__ = _refused(_NO_VALUE)
    __lt__ = __le__ = __gt__ = __ge__ = _refused(
        "has no comparison operators. Use `ops.greater`, `ops.equal` and `~`."
    )
    __setitem__ = _refused(
        "cannot be assigned to by index. Use `ops.dynamic_update_` or `ops.scatter`, or "
        "`ops.var_updates.copy_var_update_` for the whole."
    )
    __hash__ = object.__hash__

    def __format__(self, format_spec: str) -> str:
        return _refused(_NO_VALUE)(self) if format_spec else str(self)

    def __bool__(self) -> bool:
        t, source = cast("Tensor", self), get_current_context().source()
        if not t.shape:
            raise ValueError(
                f"{t.describe()}, used at {source}, is not true or false. {_NO_BRANCH}"
            )
        t.ir._warn(
            f"The truth of {t.describe()} is only that it has a length. {_NO_BRANCH}", source
        )
        return len(t) > 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorMisuse) and isinstance(other, numbers.Number | np.ndarray):
            t = cast("Tensor", self)
            t.ir._warn(f"{t.describe()} never equals a number. To compare values, use `ops.equal`.")
        return NotImplemented
