"""The constructors that look something up in the program: a group, a stream or a buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import xljax
from popart._internal.ir.grouping import ReplicaGrouping
from xljax.errors import ProgramError
from xljax.ir.operator import Operator
from xljax.ir.source import user_source
from xljax.ir.storage.streams import Stream
from xljax.ops import exchange
from xljax.ops.collectives import gathering, reducing, scattering
from xljax.ops.collectives.combining import CollectiveOps
from xljax.ops.collectives.transport import Groups

FLAT = (-1,)
"""Stands for the result's shape in an all-gather whose input is not connected yet."""


class Site(NamedTuple):
    """The Ir and the IPU in which an op is being made."""

    ir: xljax.Ir
    ipu: int | None

    def groups(self, stride: int, size: int) -> Groups:
        grouping = self.ir.replica_grouping(stride, size)
        return Groups(grouping.num_replicas, grouping.stride, grouping.group_size)

    def groups_of(self, group: ReplicaGrouping | None) -> Groups:
        if group is None:
            return Groups.whole(self.ir.replication_factor)
        grouping = ReplicaGrouping.unwrap(group)
        if grouping.ir is not self.ir:
            raise ValueError(f"`group` ({user_source()}) belongs to another Ir.")
        return self.groups(grouping.stride, grouping.group_size)


def _all_reduce(site: Site, op: CollectiveOps, group: ReplicaGrouping) -> Operator:
    return reducing.ReplicatedAllReduce(site.groups_of(group), op, ipu=site.ipu)


def _all_gather(site: Site, group: ReplicaGrouping) -> Operator:
    return gathering.ReplicatedAllGather(site.groups_of(group), FLAT, ipu=site.ipu)


def _reduce_scatter(
    site: Site,
    op: CollectiveOps,
    group: ReplicaGrouping,
    configureOutputForReplicatedTensorSharding: bool = False,
) -> Operator:
    groups, sharded = site.groups_of(group), bool(configureOutputForReplicatedTensorSharding)
    return scattering.ReplicatedReduceScatter(groups, sharded, op=op, ipu=site.ipu)


def _host(kind: type[exchange.HostExchange], direction: type[Stream]) -> Callable[..., Operator]:
    def make(site: Site, sid: str) -> Operator:
        stream = site.ir._streams.get(site.ir.main_graph.get_tensor(sid))
        if not isinstance(stream, direction):
            raise ProgramError(f"`{sid}` ({user_source()}) is no {direction.__name__}.")
        return kind(stream)

    return make


def _remote(kind: type[exchange.RemoteExchange]) -> Callable[..., Operator]:
    def make(site: Site, rbid: int) -> Operator:
        if rbid not in site.ir._buffers:
            raise ProgramError(f"There is no remote buffer with the id {rbid!r} ({user_source()}).")
        return kind(site.ir._buffers[rbid])

    return make


SITED: dict[str, Callable[..., Operator]] = {
    "host_load": _host(exchange.HostLoad, xljax.HostToDeviceStream),
    "host_store": _host(exchange.HostStore, xljax.DeviceToHostStream),
    "remote_load": _remote(exchange.RemoteLoad),
    "remote_store": _remote(exchange.RemoteStore),
    "replicated_all_gather": _all_gather,
    "replicated_all_reduce": _all_reduce,
    "replicated_reduce_scatter": _reduce_scatter,
}
"""The constructors by operator name. Each takes a `Site`, and then PopART's arguments."""
