"""What adds up over a run: arithmetic and transfers. Each graph is counted once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.operators import Repeat
from xljax.ops.copies import IpuCopy
from xljax.ops.exchange import HostExchange, RemoteExchange, transfers_of
from xljax.report.figures import Traffic, TrafficKind
from xljax.report.flops import FlopCounter
from xljax.report.text import buffer_name

Schedules: TypeAlias = Mapping[Graph, Sequence[Op]]
"""Each graph's ops in order. Callees come first, and so the main graph last."""


def in_a_run(ops: Iterable[Op]) -> list[Op]:
    """Leave out the ops that run only when weights are written or read."""
    return [op for op in ops if op.phase is ExecutionContext.Normal or not op.graph.is_main]


def callees_run(op: Op) -> list[Graph]:
    """Return the graphs that an op may run."""
    return [callee.graph for callee in op.operator.callees] if _repeats(op) else []


def _repeats(op: Op) -> int:
    return op.operator.count if isinstance(op.operator, Repeat) else 1


class _Channel(NamedTuple):
    kind: TrafficKind
    name: str
    route: str


class Totals:
    """The sums over one run. Each takes the branch of a conditional that is dearer for it."""

    def __init__(self, schedules: Schedules) -> None:
        self._flops = FlopCounter()
        self._of: dict[Graph, Counter[tuple[str, Any]]] = {}
        for graph, ops in schedules.items():
            self._main = self._of[graph] = self._count(in_a_run(ops))

    def flops(self, ipu: int | None = None) -> int:
        """Return the arithmetic of one IPU, or of all."""
        return self._main["flops", ipu]

    def traffic(self) -> list[Traffic]:
        """Return the transfers, kind by kind."""
        rows = [
            Traffic(key.kind, key.name, key.route, count, self._main["bytes", key])
            for (figure, key), count in self._main.items()
            if figure == "transfers"
        ]
        return sorted(rows, key=lambda row: get_args(TrafficKind).index(row.kind))

    def _count(self, ops: Iterable[Op]) -> Counter[tuple[str, Any]]:
        totals: Counter[tuple[str, Any]] = Counter()
        calls: Counter[tuple[Graph, ...]] = Counter()
        for op in ops:
            if op.operator.callees:
                calls[*callees_run(op)] += _repeats(op)
                continue
            flops = self._flops.count(op)
            totals.update({("flops", op.placement.ipu): flops, ("flops", None): flops})
            for channel, size in _transfers(op):
                totals.update({("transfers", channel): 1, ("bytes", channel): size})
        for alternatives, times in calls.items():
            dearest: Counter[tuple[str, Any]] = Counter()
            for graph in alternatives:
                dearest |= self._of[graph]
            totals.update({key: times * amount for key, amount in dearest.items()})
        return totals


def _transfers(op: Op) -> Iterator[tuple[_Channel, int]]:
    for transfer in transfers_of(op):
        member, ipu = transfer.operator, f"IPU {transfer.placement.ipu}"
        if isinstance(member, HostExchange):
            route = f"host to {ipu}" if member.loads else f"{ipu} to host"
            yield _Channel("stream", member.stream.tensor_id, route), member.stream.spec.nbytes
        elif isinstance(member, RemoteExchange):
            route = f"buffer to {ipu}" if member.loads else f"{ipu} to buffer"
            yield _Channel("remote", buffer_name(member.buffer), route), member.buffer.spec.nbytes

    match operator := op.operator:
        case IpuCopy(source=source, destination=destination):
            route = f"IPU {source.ipu} to IPU {destination.ipu}"
            yield _Channel("copy", operator.name, route), op.operand(0).spec.nbytes
        case AllReduce(ipus=ipus, identical_inputs=False) if len(set(ipus)) > 1:
            route = f"IPUs {', '.join(map(str, ipus))}"
            yield _Channel("collective", operator.name, route), op.operand(0).spec.nbytes
        case ReplicaCollective(communicates=True):
            _, stride, size = operator.groups_among(op.graph.ir.replication_factor)
            if size > 1:
                route = f"{size} replicas{f' {stride} apart' * (stride > 1)}, IPU {operator.ipu}"
                whole = max(t.spec.nbytes for t in (*op.operands, *op.results))
                yield _Channel("collective", operator.name, route), whole
