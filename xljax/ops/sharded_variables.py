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
    """Return a variable for a Session's methods, and this replica's shard of it for the graph.

    The shard keeps in-place changes from run to run. See `variable` and `replica_sharded_buffer`
    for the arguments.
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
