"""Variables that live in remote buffers, whole or as one shard on each replica."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable

from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context, get_ir, in_transaction
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.host.data import HostTensor
from xljax.ir.spec import as_integer, as_meta_shape, declared_spec
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.variables import RemoteSlot, RetrievalMode, Variable, held_by_group, variable


def remote_variable(
    data: HostTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    split_axis: int | None = None,
) -> Variable:
    """Add a variable that lives in one entry of a remote buffer.

    Args:
        data: The initial value, as for `variable`. A replica's part must fit an entry.
        remote_buffer: The buffer that holds the variable.
        offset: The index of its entry. Two variables in one entry give a ProgramWarning.
        dtype: The type to convert the data to.
        name: The tensor's name.
        downcast: Whether int64, uint64 and float64 data becomes 32-bit when no `dtype` is given.
        replica_grouping: With several groups, row `i` of the data initialises group `i`.
        retrieval_mode: `"all_replicas"` reads back every replica's value, not one for each group.
        log2_scale: Data that is converted to float8 is first multiplied by `2**log2_scale`.
        nan_on_overflow: Whether overflow in float8 gives NaN, the default, or the largest value.
        split_axis: The axis along which each group holds one block of the data. See `variable`.

    Returns:
        A handle for a Session's methods. Graphs reach the value only with `ops.remote_load` and
        `ops.remote_store`.

    Raises:
        TypeError: `remote_buffer` is not a RemoteBuffer. The errors of `variable` apply too. A
            shape, dtype or offset that does not fit the buffer raises ProgramError when compiled.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     buffer = xljax.remote_buffer((2,), xljax.float32)
        ...     w = xljax.remote_variable([1.0, 2.0], buffer)
        ...     ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) * 2.0)
        >>> with xljax.Session(ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(w).tolist()
        [2.0, 4.0]
    """
    _check_buffer(remote_buffer)
    dtype = _dtype_for(data, remote_buffer) if dtype is None else dtype
    options = replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    t = variable(data, dtype, name, downcast, *options, split_axis=split_axis)
    _move_in(t, RemoteSlot(remote_buffer, offset, sharded=False))
    return t


@in_transaction
def remote_replica_sharded_variable(
    data: HostTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    split_axis: int | None = None,
) -> Variable:
    """Add a variable of which each replica holds one flat shard, in an entry of a remote buffer.

    Args:
        data: The whole initial value, as for `variable`.
        remote_buffer: A buffer from `replica_sharded_buffer`, for data of this shape.
        offset: The index of the variable's entry.
        dtype: The type to convert the data to.
        name: The tensor's name.
        downcast: Whether int64, uint64 and float64 data becomes 32-bit when no `dtype` is given.
        replica_grouping: The groups whose members share out one value. With several, row `i` of the
            data initialises group `i`.
        retrieval_mode: `"all_replicas"` reads back a value for every replica, not for each group.
        log2_scale: Data that is converted to float8 is first multiplied by `2**log2_scale`.
        nan_on_overflow: Whether overflow in float8 gives NaN, the default, or the largest value.
        split_axis: The axis along which each group holds one block of the data. See `variable`.

    Returns:
        A handle with which a Session reads and writes the whole value. In a graph,
        `ops.remote_load` gives a replica its shard.

    Raises:
        TypeError: `remote_buffer` is not a RemoteBuffer. The errors of `variable` apply too.
        ValueError: There is only one replica, or the buffer has another meta shape.
    """
    _check_buffer(remote_buffer)
    where = f"({get_current_context().source()})"
    if get_ir().replication_factor <= 1:
        raise ValueError(f"A variable can be sharded {where} only if there are several replicas.")
    dtype = _dtype_for(data, remote_buffer) if dtype is None else dtype
    options = replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    t = variable(data, dtype, name, downcast, *options, split_axis=split_axis)
    if remote_buffer.meta_shape and remote_buffer.meta_shape != t.shape:
        raise ValueError(
            f"{t.describe()} does not have the meta shape of the {remote_buffer.describe()}."
        )
    remote_buffer.meta_shape = as_meta_shape(t.shape)
    _move_in(t, RemoteSlot(remote_buffer, offset, sharded=True))
    return t


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
    *,
    split_axis: int | None = None,
) -> RemoteBuffer:
    """Return a buffer whose entries hold, on each replica, one flat shard of a tensor.

    Args:
        shape: The whole tensor's shape on the host, with the axis of groups if there are several.
        dtype: The type of the elements.
        replica_grouping: The groups of replicas that share a value. By default there is one.
        shard_over: The number of shards, which must divide the group size and defaults to it.
        entries: The number of slots.
        split_axis: The axis along which a variable is split. `shape` then has no axis of groups.

    Raises:
        ValueError: `shard_over` does not divide the group size, or the shape cannot be split.
        ProgramError: There are several groups, and the shape's first axis is not their number.

    Examples:
        >>> with xljax.Ir(replication=4).main_graph:
        ...     buffer = xljax.replica_sharded_buffer((2, 5), xljax.float32)
        >>> buffer.tensor_shape, buffer.meta_shape  # the last shard is padded with zeros
        ((3,), (2, 5))
    """
    if not isinstance(replica_grouping, ReplicaGrouping | None):
        raise TypeError(
            f"`replica_grouping` ({get_current_context().source()}) must be a ReplicaGrouping, "
            f"but got {replica_grouping!r}."
        )
    grouping = replica_grouping or get_ir().replica_grouping()
    size = grouping.const_rg.group_size
    count = size if shard_over is None else shard_over
    if count < 1 or size % count:
        raise ValueError(
            f"`shard_over` ({get_current_context().source()}) must divide the group size {size}, "
            f"but is {count}."
        )
    count = as_integer("shard_over", count)
    whole, _ = held_by_group(declared_spec(shape, dtype).shape, replica_grouping, split_axis)
    buffer = RemoteBuffer((shard_size(math.prod(whole), count),), dtype, entries)
    buffer.meta_shape, buffer.shard_count = as_meta_shape(whole), count
    return buffer


def _dtype_for(data: HostTensor, buffer: RemoteBuffer) -> dtypes.dtype | None:
    """Return float32 for bfloat16 data in a float32 buffer. Otherwise None: keep its dtype."""
    is_bfloat16 = str(getattr(data, "dtype", "")).endswith("bfloat16")
    return dtypes.float32 if is_bfloat16 and buffer.tensor_dtype is dtypes.float32 else None


def _move_in(t: Variable, slot: RemoteSlot) -> None:
    t.remote_slot = slot
    if isinstance(slot.offset, numbers.Integral):  # compiling reports any other
        if (resident := slot.buffer._residents.get(slot.offset)) is None:
            t.ir._journal.put(slot.buffer._residents, slot.offset, t)
        else:
            t.ir._warn(
                f"{t.describe()} shares entry {slot.offset} of the {slot.buffer.describe()} with "
                f"{resident.describe()}, so one value will be lost. Give each its own `offset`."
            )


def _check_buffer(buffer: RemoteBuffer) -> None:
    where = f"`remote_buffer` ({get_current_context().source()})"
    if not isinstance(buffer, RemoteBuffer):
        raise TypeError(f"{where} must be a RemoteBuffer, but got {buffer!r}.")


def shard_size(elements: int, count: int) -> int:
    """Return the length of each of `count` shards. The last ones are padded with zeros."""
    return -(-elements // count)
