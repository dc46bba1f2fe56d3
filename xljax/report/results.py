"""What a report holds. All figures are for one replica and one run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from xljax.device.targets import Target
from xljax.ir.spec import Shape

TrafficKind: TypeAlias = Literal["stream", "remote", "copy", "collective"]


@dataclass(frozen=True)
class IpuUsage:
    """The memory and arithmetic of one IPU."""

    ipu: int
    variable_bytes: int
    """What stays from run to run. A sharded variable counts its shard, and a remote one nothing."""
    constant_bytes: int
    peak_bytes: int
    """The most that is live at once, variables and constants included."""
    peak_op: str | None
    """The name and source line of the first op at the peak, unless nothing is ever added.

    For a custom op, those of the line inside it come first.
    """
    capacity_bytes: int
    flops: int
    live_bytes: tuple[int, ...] = field(repr=False)
    """The most that is live in each stretch of the schedule. See `Report.steps`."""

    @property
    def fits(self) -> bool:
        """Whether the peak is within the capacity. Real IPUs need room for code as well."""
        return self.peak_bytes <= self.capacity_bytes


@dataclass(frozen=True)
class RemoteUsage:
    """One remote buffer, which takes no memory on an IPU."""

    name: str
    """As in a printed program: `buffer_` and the buffer's id."""
    entries: int
    bytes: int
    """The size of all entries."""
    variables: tuple[str, ...]
    """The names of the variables that live in it."""


@dataclass(frozen=True)
class Traffic:
    """The transfers of one stream, remote buffer or kind of op along one route."""

    kind: TrafficKind
    name: str
    """That of the stream, the remote buffer or the op."""
    route: str
    """Such as `"host to IPU 0"` or `"4 replicas, IPU 1"`."""
    count: int
    bytes: int
    """Of all transfers together. A collective counts its whole tensor once."""
    reason = ""  # As a field, it would lengthen the tuples that programs make of a row.
    """Why a transform added these collectives, if one did. Each reason has a row of its own."""

    def _because(self, reason: str) -> Traffic:
        object.__setattr__(self, "reason", reason)
        return self


@dataclass(frozen=True)
class ShardingGroup:
    """Connected shards, which must share one assignment of elements to replicas."""

    shape: Shape
    meta_shape: Shape
    """The shape of the whole."""
    shards: tuple[str, ...]
    """The tensors' ids."""
    variables: tuple[str, ...]
    """The names of the variables that the shards are loaded from or stored to."""
    collectives: tuple[str, ...]
    """The names of the ops that scatter, reduce or gather the shards."""


@dataclass(frozen=True)
class Estimate:
    """The contents of a Report."""

    target: Target
    replicas: int
    ipus: tuple[IpuUsage, ...]
    """Entry `i` is IPU `i` of a replica."""
    flops: int
    """On all IPUs of a replica."""
    remote: tuple[RemoteUsage, ...]
    traffic: tuple[Traffic, ...]
    sharding: tuple[ShardingGroup, ...]
    steps: tuple[int, ...] = field(repr=False)
    """How many ops have run at the end of each stretch of the schedule.

    A stretch is one op unless the program is long. Calls are written out, with a loop's body once
    and a conditional's branches one after the other.
    """

    @property
    def remote_bytes(self) -> int:
        """The size of all remote buffers."""
        return sum(buffer.bytes for buffer in self.remote)
