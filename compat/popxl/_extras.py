"""What PopXL's modules hold under names that xljax does not use."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import xljax
from popxl import _collectives
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.host import data as host_data
from xljax.ops.losses import LossReduction
from xljax.ops.windows import PadType


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    """Return rows as aligned text, with a rule under the first if it is a `header`."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*cells, fillvalue="")]
    lines = [delimiter.join(map(str.ljust, row, widths)) for row in cells]
    if header and lines:
        lines.insert(1, "-" * max(map(len, lines)))
    return "\n".join(lines)


def get_all_dtypes() -> list[dtypes.dtype]:
    """Return all dtypes but `bool`."""
    return [dtype for dtype in dtypes._BY_NAME.values() if dtype is not dtypes.bool]


def get_all_int_dtypes(
    include_signed: bool = True, include_unsigned: bool = True
) -> list[dtypes.dtype]:
    """Return the signed integer dtypes, the unsigned ones, or both."""
    integers = (dtype for dtype in get_all_dtypes() if dtype.is_int)
    return [t for t in integers if (include_signed if t.is_signed else include_unsigned)]


def _torch_dtypes() -> dict[Any, dtypes.dtype]:
    table = {}
    for dtype in dtypes._BY_NAME.values():
        with contextlib.suppress(TypeError, ModuleNotFoundError):
            table[dtype.as_torch()] = dtype
    return table


def _host_tensor_types() -> tuple[type, ...]:
    try:
        import torch
    except ModuleNotFoundError:
        return np.ndarray, Iterable
    return np.ndarray, Iterable, torch.Tensor


_COLLECTIVES = {name: getattr(_collectives, name) for name in _collectives.__all__}

NAMES: dict[str, dict[str, Any]] = {
    "context": {
        "_CURRENT_CONTEXT": get_current_context(),
        "_execution_context": xljax.execution_context,
        "gcg": xljax.gcg,
        "gmg": xljax.gmg,
        "gir": xljax.gir,
    },
    "dtypes": {"_NP_TO_POPXL": dtypes._BY_NUMPY},
    "ops.collectives": _COLLECTIVES,
    "ops.collectives.collectives": _COLLECTIVES,
    "ops.conv": {"PadType": PadType},
    "ops.pool": {"PadType": PadType},
    "ops.negative_log_likelihood": {"REDUCTION_TYPE": LossReduction},
    "ops.utils": {"convert_optional_float": lambda value: value},
    "session": {
        "d2hStreamBufferMaps": Mapping[xljax.DeviceToHostStream, np.ndarray],
        "h2dStreamBufferMaps": Mapping[xljax.HostToDeviceStream, np.ndarray],
    },
    "testing": {"get_all_dtypes": get_all_dtypes, "get_all_int_dtypes": get_all_int_dtypes},
    "utils": {"downcast_np_dtypes": host_data.DOWNCASTS, "table_to_string": table_to_string},
}

LAZY_NAMES: dict[str, Callable[[], Any]] = {
    "_PT_TO_POPXL": _torch_dtypes,
    "host_tensor_types": _host_tensor_types,
}
"""Names whose values are made on demand, so that `import popxl` does not import PyTorch."""
