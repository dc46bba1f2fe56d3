"""Reading and writing the host's copies of variables."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from xljax.ir.host_data import HostTensor, to_device_type, to_numpy
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.ir.tensor import Tensor
from xljax.ir.variables import DataTensor, Variable


def check_holder(ir: Ir, tensor: Any, kind: type[DataTensor]) -> None:
    """Raise unless `tensor` is of this kind and belongs to the Ir."""
    if not isinstance(tensor, kind):
        given = tensor.describe() if isinstance(tensor, Tensor) else repr(tensor)
        wanted = "a Variable" if kind is Variable else "a Variable or a Constant"
        raise TypeError(
            f"{given} is not {wanted} ({user_source()}). Other tensors have values only during a "
            "run, and reach the host through streams."
        )
    if tensor.ir is not ir:
        raise ValueError(f"{tensor.describe()} belongs to another Ir ({user_source()}).")


def read(tensor: DataTensor) -> np.ndarray:
    """Return a view of the host's copy or, where that is not what is asked for, a fresh array."""
    data = tensor.host_data
    if isinstance(tensor, Variable):
        grouping = tensor.replica_grouping
        if _is_expanded(tensor):
            if tensor.replica_data is not None:
                return tensor.replica_data.copy()
            return np.asarray(data).reshape(grouping.num_groups, *tensor.shape)[grouping.assignment]
        if not grouping.is_const:
            return data.copy()
    return data if isinstance(data, np.memmap) else data.view()


def write(variable: Variable, value: np.ndarray) -> None:
    """Overwrite the host's copy in place, so that earlier views and any file follow."""
    variable.host_data[...], variable.replica_data = value, None
    if isinstance(variable.host_data, np.memmap):
        variable.host_data.flush()


def checked_value(variable: Variable, data: HostTensor) -> np.ndarray:
    """Return data as an array that can replace the variable's host copy."""
    where = _data_for(variable)
    if isinstance(data, numbers.Number | np.bool_):
        if variable.dtype.is_float8:
            raise TypeError(f"{where} must be packed float8, not a number.")
        try:
            data = np.asarray(data, variable.dtype.as_numpy())
        except OverflowError as error:
            raise ValueError(f"{where} is out of range. {error}") from None
    array = to_numpy(np.asarray(data) if isinstance(data, np.memmap) else data, downcast=False)
    if array.dtype != variable.dtype.as_numpy():
        raise TypeError(f"{where} must be of dtype {variable.dtype.name}, but is {array.dtype}.")
    if array.shape != variable.shape_on_host:
        raise ValueError(f"{where} must be of shape {variable.shape_on_host}, not {array.shape}.")
    if _is_expanded(variable):
        raise NotImplementedError(
            f'{where} cannot be written: its retrieval mode is "all_replicas", and its groups have '
            "several members."
        )
    check_writable(variable, array)
    return array


def check_writable(variable: Variable, array: np.ndarray) -> None:
    """Raise unless the host and the device can both take an array of the right type."""
    where = _data_for(variable)
    if not variable.host_data.flags.writeable:
        raise ValueError(f"{where} cannot be written to its read-only memmap.")
    try:
        to_device_type(array, variable.dtype)
    except ValueError as error:
        raise ValueError(f"{where} is out of the device's range. {error}") from None


def _data_for(variable: Variable) -> str:
    return f"The data ({user_source()}) for {variable.describe()}"


def _is_expanded(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1
