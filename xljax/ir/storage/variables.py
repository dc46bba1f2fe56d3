"""Tensors that hold data: variables, which persist from run to run, and constants."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context, get_ir
from xljax.ir.building.promotion import note_data
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.host.data import Cast, HostTensor, cast
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.storage.location import ReplicatedTensorSharding, TensorLocation, TensorStorage
from xljax.ir.storage.splits import Split, split_along
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.storage.remote import RemoteBuffer

RetrievalMode: TypeAlias = Literal["one_per_group", "all_replicas"]


class RemoteSlot(NamedTuple):
    """The entry of a remote buffer in which a variable lives."""

    buffer: RemoteBuffer
    offset: int
    sharded: bool


class Placeholder(np.ndarray):
    """Read-only zeros that take no memory, for a program that is only to be estimated."""

    @classmethod
    def like(cls, array: Any) -> Placeholder:
        """Return a placeholder with the shape and dtype of `array`."""
        return np.broadcast_to(np.zeros((), array.dtype), array.shape).view(cls)


class DataTensor(Tensor):
    """A tensor with data on the host."""

    host_data: np.ndarray
    """The host's copy. To read a variable's current value, use `Session.get_tensor_data`."""

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """Return a copy on IPU `dst`. No op produces this tensor, so `src` must be given."""
        return super().copy_to_ipu(dst, src)


class Constant(DataTensor):
    """A tensor whose value is compiled into the program. Writes to it are lost. See `constant`."""


class Variable(DataTensor):
    """A tensor of the main graph that keeps its contents from run to run. See `variable`."""

    retrieval_mode: RetrievalMode = "one_per_group"
    """Whether `Session.get_tensor_data` gives each group's first member, or every replica."""
    remote_slot: RemoteSlot | None = None
    """For a remote variable, its buffer and offset."""
    replica_data: np.ndarray | None = None
    """For `"all_replicas"`, each replica's value as it was last read back, if that is current."""
    _grouping: ReplicaGrouping | None = None
    _split: Split | None = None
    _shard: Tensor | None = None
    """For a variable from `replica_sharded_variable`, the tensor that holds a replica's shard."""
    _keeps_writes = True

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas that start with the same value. By default there is one."""
        return self._grouping or self.ir.replica_grouping()

    @property
    def split_axis(self) -> int | None:
        """The axis along which the groups split the value, or None if there are none or several."""
        axes = {cut.axis for cut in self._split.cuts} if self._split else set()
        return axes.pop() if len(axes) == 1 else None

    @property
    def _values_on_host(self) -> int:
        """How many separate values the host's copy holds. The blocks of a split make one."""
        return 1 if self._split else self.replica_grouping.num_groups

    def _by_group(self, data: np.ndarray) -> np.ndarray:
        """Rearrange data of the shape `shape_on_host` so that it has one row for each group."""
        if self._split:
            return self._split.divide(data)
        return data.reshape(self.replica_grouping.num_groups, *self.shape)

    def _from_groups(self, rows: np.ndarray) -> np.ndarray:
        """Undo `_by_group`."""
        if self._split:
            return self._split.join(rows.reshape(len(rows), *self.shape))
        return rows.reshape(self.shape_on_host)

    @property
    def _home(self) -> Variable | RemoteBuffer:
        """The state on the device that holds the variable: itself, or its remote buffer."""
        return self if self.remote_slot is None else self.remote_slot.buffer

    @property
    def shape_on_replica(self) -> Shape:
        """The same as `shape`."""
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        """The shape of the data that was given: whole if split, and with any axis for groups."""
        return self.host_data.shape

    @property
    def location_info(self) -> TensorLocation:
        """The memory that holds the variable, and whether it is sharded."""
        if self.remote_slot is None:
            return TensorLocation()
        sharding = ReplicatedTensorSharding(int(self.remote_slot.sharded))
        return TensorLocation(TensorStorage.OffChip, sharding)

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host's copy is current."""
        return self.ir._host_copies.in_sync


def variable(
    data: HostTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    split_axis: int | None = None,
) -> Variable:
    """Add a tensor to the main graph that keeps its contents from one run to the next.

    In-place ops change it, and a Session reads, writes and saves it.

    Args:
        data: The initial value: a number, a nested sequence, or a NumPy, JAX or PyTorch array. It
            is copied, unless it is an `np.memmap`, which then receives the weights read back.
        dtype: The type to convert the data to. A value that does not fit gives a ProgramWarning.
        name: The tensor's name.
        downcast: Whether int64, uint64 and float64 data becomes 32-bit when no `dtype` is given.
        replica_grouping: With several groups, row `i` of the data initialises group `i`.
        retrieval_mode: `"all_replicas"` reads back every replica's value, not one for each group.
        log2_scale: Data that is converted to float8 is first multiplied by `2**log2_scale`.
        nan_on_overflow: Whether overflow in float8 gives NaN, the default, or the largest value.
        split_axis: The data is then one whole array, and group `i` holds block `i` along this
            axis. The variable has the shape of a block, but is read, written and saved whole.
            With several replicas, this needs a `replica_grouping`.

    Raises:
        ValueError: The current graph is not the main one, an integer does not fit in 32 bits when
            it is downcast, or the data cannot be split evenly. A memmap must be C-contiguous, and
            need no conversion or downcast.
        TypeError: The data does not consist of numbers, or is of integers for a float8 `dtype`.
        ProgramError: There are several groups, and the data does not have a row for each.
        RuntimeError: `log2_scale` or `nan_on_overflow` is given without a float8 `dtype`.

    Examples:
        >>> ir = xljax.Ir(replication=2)
        >>> data, each = np.zeros((2, 6)), ir.replica_grouping(group_size=1)
        >>> with ir.main_graph:
        ...     shared = xljax.variable(data)
        ...     rows = xljax.variable(data, replica_grouping=each)
        ...     blocks = xljax.variable(data, replica_grouping=each, split_axis=1)
        >>> print(shared.spec, rows.spec, blocks.spec)
        float32[2, 6] float32[6] float32[2, 3]
    """
    with _naming("variable", name):
        if not get_current_context().graph.is_main:
            raise ValueError(
                "Variables belong in the main graph. Make it there and pass it in as an input."
            )
        if retrieval_mode not in (None, "one_per_group", "all_replicas"):
            raise ValueError(
                f'`retrieval_mode` is "one_per_group" or "all_replicas", not {retrieval_mode!r}.'
            )
        if not isinstance(replica_grouping, ReplicaGrouping | None):
            raise TypeError(f"Expected a ReplicaGrouping, but got {replica_grouping!r}.")
        mapped = isinstance(data, np.memmap)
        if mapped and replica_grouping is not None and not replica_grouping.is_const:
            logging.getLogger("xljax").warning(
                "A memmap with an irregular replica grouping is copied: its file will not change."
            )
            mapped = False
        array: np.ndarray
        if isinstance(data, Placeholder):
            array = data
        else:
            converted = cast(data, dtype, downcast, not mapped, log2_scale, nan_on_overflow)
            array = warned(converted, f"It is in the variable `{name or 't'}`.")
        shape, split = held_by_group(array.shape, replica_grouping, split_axis)
        if split and retrieval_mode == "all_replicas":
            raise ValueError('A split variable is read whole, so not with "all_replicas".')
    tensor = _add(Variable, name, shape, array)
    note_data(tensor, dtype)
    tensor._split = split
    tensor._grouping, tensor.retrieval_mode = replica_grouping, retrieval_mode or "one_per_group"
    return tensor


def constant(
    data: HostTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """Add a tensor to the current graph whose value is compiled into the program.

    Args:
        data: A number, a nested sequence, or a NumPy, JAX or PyTorch array. It is copied.
        dtype: The type to convert the data to. A value that does not fit gives a ProgramWarning.
        name: The tensor's name.
        downcast: Whether int64, uint64 and float64 data becomes 32-bit when no `dtype` is given.
        log2_scale: Data that is converted to float8 is first multiplied by `2**log2_scale`.
        nan_on_overflow: Whether overflow in float8 gives NaN, the default, or the largest value.

    Raises:
        TypeError: The data does not consist of numbers, or is packed float8 without a `dtype`.
        ValueError: An integer does not fit in 32 bits when it is downcast.
        RuntimeError: `log2_scale` or `nan_on_overflow` is given without a float8 `dtype`.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     print(xljax.constant([1, 2, 3]).spec, xljax.constant(0.5, xljax.float16).spec)
        int32[3] float16[]
    """
    with _naming("constant", name):
        if dtype is None and isinstance(data, np.ndarray | np.void) and data.dtype.names:
            raise TypeError("A float8 constant needs its `dtype` to be given.")
        converted = cast(data, dtype, downcast, True, log2_scale, nan_on_overflow)
        array = warned(converted, f"It is in the constant `{name or 't'}`.")
    tensor = _add(Constant, name, array.shape, array)
    note_data(tensor, dtype)
    return tensor


def warned(converted: Cast, explanation: str) -> np.ndarray:
    """Return converted data, after a warning about the user's line if a value did not fit."""
    if converted.misfit:
        get_ir()._warn(f"{converted.misfit} {explanation}")
    return converted.array


def held_by_group(
    shape: Shape, grouping: ReplicaGrouping | None, split_axis: int | None
) -> tuple[Shape, Split | None]:
    """Return the shape of one group's part of a host array, and its split if it has one."""
    if split_axis is not None:
        if grouping is None and get_ir().replication_factor > 1:
            raise ValueError(
                "A split needs the `replica_grouping` whose groups hold the blocks. For a block "
                "on each replica, give `ir.replica_grouping(group_size=1)`."
            )
        split = split_along(split_axis, shape, grouping or get_ir().replica_grouping())
        return split.local(shape), split
    if grouping is None or grouping.num_groups == 1:
        return shape, None
    if shape[:1] != (grouping.num_groups,):
        raise ProgramError(
            f"The first axis of the shape {shape} must be the number of replica groups, "
            f"{grouping.num_groups}."
        )
    return shape[1:], None


_Data = TypeVar("_Data", bound=DataTensor)


def _add(kind: type[_Data], name: str | None, shape: Shape, array: np.ndarray) -> _Data:
    context = get_current_context()
    tensor_id = context.graph.fresh_tensor_id(name, context.scope)
    spec = TensorSpec(shape, dtypes.dtype.as_dtype(array))
    tensor = context.graph.add_tensor(kind, tensor_id, spec, context.source())
    tensor.host_data = array
    return tensor


@contextlib.contextmanager
def _naming(kind: str, name: Any) -> Iterator[None]:
    """Add the tensor's name and line to an error about its data."""
    try:
        yield
    except (ProgramError, ValueError, TypeError) as error:
        where = f"In the {kind} `{name or 't'}` ({get_current_context().source()})."
        raise type(error)(f"{error} {where}") from None
