"""Variables of which each replica keeps one shard on its IPUs."""

from __future__ import annotations

from xljax.ir import dtypes
from xljax.ir.building.context import execution_context, in_sequence, in_transaction
from xljax.ir.building.promotion import note_data
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.host.data import HostTensor, to_numpy
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.remote_variables import (
    remote_replica_sharded_variable,
    replica_sharded_buffer,
)
from xljax.ir.storage.variables import RetrievalMode, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.exchange import remote_load, remote_store


@in_transaction
def replica_sharded_variable(
    data: HostTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    split_axis: int | None = None,
) -> tuple[Variable, Tensor]:
    """Add a variable of which each replica keeps only one flat shard on the device.

    Args:
        data: The initial value of the whole variable.
        dtype: The type to convert the data to.
        name: The variable's name.
        downcast: Whether 64-bit data becomes 32-bit when no `dtype` is given.
        replica_grouping: With several groups, row `i` of the data initialises group `i`.
        shard_over: The number of shards, which must divide the group size and defaults to it.
        retrieval_mode: `"all_replicas"` reads back every replica's value, not one for each group.
        log2_scale: For a float8 `dtype`, the power of two to multiply the data by.
        nan_on_overflow: For a float8 `dtype`, whether overflow gives NaN or the largest value.
        split_axis: The data is then one whole array, and group `i` holds block `i` along this axis.

    Returns:
        The whole variable, to pass to a Session's methods, and this replica's shard, to use in ops.
        The shard keeps in-place changes from run to run, and
        `ops.collectives.replicated_all_gather` joins the shards again.

    Raises:
        ValueError: If there is only one replica, `shard_over` does not divide the group size, or
            the current graph is not the main graph.

    Examples:
        >>> with xljax.Ir(replication=4).main_graph:
        ...     whole, shard = xljax.replica_sharded_variable(np.zeros((2, 6)))
        >>> whole.shape, shard.shape, shard.meta_shape
        ((2, 6), (3,), (2, 6))
    """
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    own = dtypes.dtype.as_dtype(array)
    buffer = replica_sharded_buffer(
        array.shape, own, replica_grouping, shard_over, split_axis=split_axis
    )
    whole = remote_replica_sharded_variable(
        array,
        buffer,
        0,
        own,
        name,
        downcast,
        replica_grouping,
        retrieval_mode,
        split_axis=split_axis,
    )
    note_data(whole, dtype)
    with in_sequence("pass"):
        with execution_context(ExecutionContext.WeightsFromHostFragment):
            shard = remote_load(buffer, 0, f"{name or 't'}_shard")
        with execution_context(ExecutionContext.WeightsToHostFragment):
            remote_store(buffer, 0, shard)
    whole._shard = shard
    return whole, shard
