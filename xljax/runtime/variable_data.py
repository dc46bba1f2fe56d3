"""The arrays that a user gets for a variable, and the checks of those that a user gives."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from xljax.ir.host.copies import HostValue
from xljax.ir.host.data import HostTensor, as_array, convert, stands_for, to_device_type
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.ir.storage.variables import DataTensor, Variable
from xljax.ir.tensor import Tensor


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


def read(tensor: DataTensor, value: HostValue | None = None) -> np.ndarray:
    """Return the array for `get_tensor_data`, which is a view of the host's copy if possible.

    If a `value` is given, it is used instead of the host's copy.
    """
    data, each = value or HostValue.of(tensor)
    if isinstance(tensor, Variable):
        grouping = tensor.replica_grouping
        if _is_expanded(tensor):
            if each is not None:
                return each.copy()
            return np.asarray(data).reshape(grouping.num_groups, *tensor.shape)[grouping.assignment]
        if not grouping.is_const:
            return data.copy()
    return data if isinstance(data, np.memmap) else data.view()


def checked_value(variable: Variable, data: HostTensor) -> np.ndarray:
    """Return data as an array that can replace the variable's host copy."""
    where, dtype = _data_for(variable), variable.dtype
    # A bare number or a list has no type of its own to disagree with the variable's.
    is_untyped = isinstance(data, numbers.Number | np.bool_ | list | tuple)
    try:
        array = as_array(data, dtype)
        if not (stands_for(array.dtype, dtype) or (is_untyped and not dtype.is_float8)):
            raise TypeError(f"It must be of dtype {dtype.name}, but is {array.dtype}.")
        array = np.array(convert(array, dtype))  # copy, as it may alias another host copy
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{where} cannot be written. {error}") from None
    if _is_expanded(variable) and array.shape != variable.shape_on_host:
        array = _one_per_group(variable, array)
    elif array.shape != variable.shape_on_host:
        raise ValueError(f"{where} must be of shape {variable.shape_on_host}, not {array.shape}.")
    elif _is_expanded(variable):
        raise NotImplementedError(
            f'{where} must have a row for each replica, as its retrieval mode is "all_replicas".'
        )
    check_writable(variable, array)
    return array


def _one_per_group(variable: Variable, array: np.ndarray) -> np.ndarray:
    """Turn an array with a row for each replica into a host copy, with a row for each group."""
    where, grouping = _data_for(variable), variable.replica_grouping
    if array.shape != (shape := (grouping.num_replicas, *variable.shape)):
        raise ValueError(f"{where} must be of shape {shape}, not {array.shape}.")
    firsts = array[[group[0] for group in grouping.groups]]
    if firsts[grouping.assignment].tobytes() != array.tobytes():
        raise ValueError(
            f"{where} differs between replicas of one group, which start with the same value. "
            "Give the variable a `replica_grouping` with `group_size=1`."
        )
    return firsts.reshape(variable.shape_on_host)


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
