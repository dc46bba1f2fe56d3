"""How the host's copy of a variable is spread over the replicas, and gathered again."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from xljax.analysis.shard_groups import ShardTracer
from xljax.errors import ProgramError
from xljax.ir.host.copies import HostValue
from xljax.ir.host.data import to_device_type, to_host_type
from xljax.ir.ir import Ir
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.remote_variables import shard_size
from xljax.ir.storage.variables import RemoteSlot, Variable
from xljax.ops.collectives.base import Scattering
from xljax.ops.collectives.gathering import ReplicatedAllGather


def lay_out(ir: Ir) -> dict[Variable, Layout]:
    """Return the layout of each variable of a program."""
    tracer = functools.cache(lambda: ShardTracer(ir))  # few programs need it

    @functools.cache
    def group_sizes(buffer: RemoteBuffer) -> set[int]:
        group = tracer().trace_buffer(buffer)
        operators = [op.operator for op in group.collectives] if group else []
        return {o.group.size for o in operators if isinstance(o, Scattering | ReplicatedAllGather)}

    return {variable: Layout(variable, group_sizes) for variable in ir.main_graph.variables}


class Layout:
    """One variable's place on the replicas. Making it checks that the variable fits there.

    A sharded value is flattened, padded with zeros and cut into equal pieces. The member of rank
    `k` in a group holds piece `k % shard_count`. If several shard counts fit a hand-made buffer,
    `group_sizes(buffer)` decides: the group sizes of the gathers and scatters of its shards.
    """

    def __init__(self, variable: Variable, group_sizes: Callable[[RemoteBuffer], set[int]]) -> None:
        self.variable = variable
        replicas = variable.ir.replication_factor
        self._grouping = variable.replica_grouping
        if self._grouping.num_replicas != replicas:
            raise ProgramError(
                f"{variable.describe()} has a grouping of {self._grouping.num_replicas} replicas, "
                f"but there are {replicas}. Set the replication factor before making groupings."
            )
        self.slot = variable.remote_slot
        self.shard_count = 1 if self.slot is None else self._fit(self.slot, group_sizes)
        self._shape = variable.shape if self.slot is None else self.slot.buffer.tensor_shape

    @property
    def pieces(self) -> np.ndarray:
        """For each replica, which piece of the host's copy it starts with."""
        held = np.remainder(self._grouping.const_rg.ranks(), self.shard_count)
        return np.multiply(self._grouping.assignment, self.shard_count) + held

    def spread(self, replicas: int, first: int = 0) -> np.ndarray:
        """Return the values of consecutive replicas, which may be a view of the host's copy."""
        variable, grouping = self.variable, self._grouping
        try:
            host = to_device_type(np.asarray(variable.host_data), variable.dtype)
        except ValueError as error:
            raise ValueError(f"The device cannot hold {variable.describe()}. {error}") from None
        flat = variable._by_group(host).reshape(grouping.num_groups, variable.nelms)
        if padding := -variable.nelms % self.shard_count:
            flat = np.concatenate([flat, np.zeros((len(flat), padding), flat.dtype)], axis=1)
        pieces = flat.reshape(len(flat) * self.shard_count, *self._shape)
        chosen = self.pieces[first:][:replicas]
        is_run = (np.diff(chosen) == 1).all()
        return pieces[chosen[0] : chosen[-1] + 1] if is_run else pieces[chosen]

    def gather(self, read: Callable[[Sequence[int]], np.ndarray]) -> HostValue:
        """Return the value for the host, given a way to read some replicas' values."""
        variable, grouping, each = self.variable, self._grouping, None
        holders = {group[0]: group[: self.shard_count] for group in grouping.const_rg.groups}
        values = read([replica for group in grouping.groups for replica in holders[group[0]]])
        flat = values.reshape(grouping.num_groups, values.size // grouping.num_groups)
        whole = variable._from_groups(flat[:, : variable.nelms])
        if variable.retrieval_mode == "all_replicas" and not (self.slot and self.slot.sharded):
            rows = read(range(grouping.num_replicas))
            each = to_host_type(rows.reshape(len(rows), *variable.shape), variable.dtype)
        return HostValue(to_host_type(whole, variable.dtype), each)

    def _fit(self, slot: RemoteSlot, group_sizes: Callable[[RemoteBuffer], set[int]]) -> int:
        """Return the number of shards in which the variable fits its buffer."""
        variable, buffer = self.variable, slot.buffer
        if buffer.ir is not variable.ir:
            raise ProgramError(f"The {buffer.describe()} of {variable.describe()} is another Ir's.")
        if not isinstance(slot.offset, numbers.Integral):
            raise ProgramError(
                f"The offset {slot.offset!r} of {variable.describe()} must be an integer."
            )
        if not 0 <= slot.offset < buffer.entries:
            raise ProgramError(
                f"The offset {slot.offset} of {variable.describe()} is out of range "
                f"for the {buffer.describe()}."
            )
        size = self._grouping.const_rg.group_size if slot.sharded else 1
        counts = [count for count in range(size, 0, -1) if size % count == 0]
        if buffer.shard_count in counts:
            counts = [buffer.shard_count]
        counts = [c for c in counts if shard_size(variable.nelms, c) == buffer.spec.nelms]
        if counts and buffer.tensor_dtype is variable.dtype:
            # The pieces repeat along a group, so the least count also suits larger collectives.
            used = group_sizes(buffer).intersection(counts) if len(counts) > 1 else set()
            return min(used, default=counts[0])
        what = "No sharding of" if slot.sharded else "The value of"
        verb = "fits" if slot.sharded else "does not fit"
        raise ProgramError(f"{what} {variable.describe()} {verb} the {buffer.describe()}.")
