"""What a report holds. All figures are for one replica and one run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from xljax.device.targets import Target
from xljax.ir.spec import Shape

TrafficKind: TypeAlias = Literal["stream", "remote", "copy", "collective"]


@dataclass(frozen=True)
class IpuUsage:
    """The estimated memory and arithmetic of one IPU, for one run.

    Attributes:
        ipu: The IPU's number within a replica.
        variable_bytes: The size of the variables. A sharded variable counts its shard, and a
            remote one counts nothing.
        constant_bytes: The size of the constants, and of the arrays that custom ops hold.
        peak_bytes: The most memory that is live at once, variables and constants included.
        peak_op: The name and source line of the first op at the peak, or None if no op needs any
            memory. For a custom op, it starts with the function and the line inside the op.
        capacity_bytes: The memory that an IPU of the target has.
        flops: The arithmetic operations. A multiply-add counts as two.
        live_bytes: The most memory that is live in each stretch of `Report.steps`.
    """

    ipu: int
    variable_bytes: int
    constant_bytes: int
    peak_bytes: int
    peak_op: str | None
    capacity_bytes: int
    flops: int
    live_bytes: tuple[int, ...] = field(repr=False)

    @property
    def fits(self) -> bool:
        """Whether the peak is within the capacity. Real IPUs need room for code as well."""
        return self.peak_bytes <= self.capacity_bytes


@dataclass(frozen=True)
class RemoteUsage:
    """One remote buffer, which takes no memory on an IPU.

    Attributes:
        name: The name in a printed program, which is `buffer_` and the buffer's id.
        entries: The number of entries.
        bytes: The size of all entries on one replica.
        variables: The names of the variables that live in it.
    """

    name: str
    entries: int
    bytes: int
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Traffic:
    """The transfers of one stream, remote buffer or kind of op along one route, in one run.

    Attributes:
        kind: `"stream"`, `"remote"`, `"copy"` (between IPUs) or `"collective"`.
        name: The name of the stream, the remote buffer or the op.
        route: Where the data goes, such as `"host to IPU 0"` or `"4 replicas, IPU 1"`.
        count: The number of transfers.
        bytes: The size of all transfers together. A collective counts its whole tensor once.
        reason: Why a transform added these collectives, if one did. Each reason has its own row.
    """

    kind: TrafficKind
    name: str
    route: str
    count: int
    bytes: int
    reason = ""  # It is not a field, so that `dataclasses.astuple` keeps its five items.

    def _because(self, reason: str) -> Traffic:
        object.__setattr__(self, "reason", reason)
        return self


@dataclass(frozen=True)
class ShardingGroup:
    """Connected shards, which must all divide their elements among the replicas in the same way.

    Attributes:
        shape: The shape of each shard.
        meta_shape: The shape of the whole tensors that the shards are parts of.
        shards: The ids of the shards.
        variables: The names of the variables that the shards are loaded from or stored to.
        collectives: The names of the ops that scatter, reduce or gather the shards.
    """

    shape: Shape
    meta_shape: Shape
    shards: tuple[str, ...]
    variables: tuple[str, ...]
    collectives: tuple[str, ...]


@dataclass(frozen=True)
class Estimate:
    """The fields of a `Report`. Its docstring describes them."""

    target: Target
    replicas: int
    ipus: tuple[IpuUsage, ...]
    flops: int
    remote: tuple[RemoteUsage, ...]
    traffic: tuple[Traffic, ...]
    sharding: tuple[ShardingGroup, ...]
    steps: tuple[int, ...] = field(repr=False)

    @property
    def remote_bytes(self) -> int:
        """The size of all remote buffers."""
        return sum(buffer.bytes for buffer in self.remote)
