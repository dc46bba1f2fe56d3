"""What adds up over a run: arithmetic and transfers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from xljax.analysis import Tally
from xljax.ir.op import Op
from xljax.ir.placement import placement_of
from xljax.ir.schedule import Schedules, in_a_run
from xljax.ir.settings import Placement
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.copies import IpuCopy
from xljax.ops.exchange import HostExchange, RemoteExchange, transfers_of
from xljax.report.flops import FlopCounter
from xljax.report.pairing import Pairing
from xljax.report.results import Traffic, TrafficKind
from xljax.report.text import buffer_name


class _Channel(NamedTuple):
    kind: TrafficKind
    name: str
    route: str
    reason: str = ""


class Totals:
    """The sums over one run. At a conditional, each sum counts the branch that adds more to it."""

    def __init__(self, schedules: Schedules, pairing: Pairing) -> None:
        self._flops = FlopCounter()
        self._merged: dict[Op, list[Op]] = defaultdict(list)
        """For each op, the gradient ops that it is or calls which reuse their forward op's work."""
        for pair in (pair for pairs in pairing.inside.values() for pair in pairs):
            assert pair.end is not None
            self._merged[pair.end.site].append(pair.gradient)
        self._placed: dict[Tensor, Placement] = {}
        runs = {graph: in_a_run(ops) for graph, ops in schedules.items()}
        *_, self._main = Tally(runs, self._count).of_graphs.values()

    def flops(self, ipu: int | None = None) -> int:
        """Return the arithmetic of one IPU, or of all."""
        return self._main["flops", ipu]

    def traffic(self) -> list[Traffic]:
        """Return the transfers, kind by kind."""
        rows = [
            Traffic(key.kind, key.name, key.route, count, self._main["bytes", key])._because(
                key.reason
            )
            for (figure, key), count in self._main.items()
            if figure == "transfers"
        ]
        return sorted(rows, key=lambda row: get_args(TrafficKind).index(row.kind))

    def _count(self, op: Op) -> Counter[tuple[str, Any]]:
        flops = 0 if op.operator.callees else self._flops.count(op)
        totals = Counter[tuple[str, Any]](
            {("flops", op.placement.ipu): flops, ("flops", None): flops}
        )
        for gradient in self._merged.get(op, ()):
            spared = self._flops.repeated(gradient)
            totals.subtract({("flops", gradient.placement.ipu): spared, ("flops", None): spared})
        for channel, size in (*_transfers(op), *_implied_copies(op, self._placed)):
            totals.update({("transfers", channel): 1, ("bytes", channel): size})
        return totals


def _implied_copies(op: Op, placed: dict[Tensor, Placement]) -> Iterator[tuple[_Channel, int]]:
    """Yield the copies that an op implies by using tensors that are on other IPUs."""
    if len(op.graph.ir._placements) == 1 or op.operator.callees:
        return
    ipus = {index: op.operator.input_placement(op, index).ipu for index in range(len(op.inputs))}
    written = {(op.inputs[index], ipus[index]) for index in op.operator.writes}
    for t, ipu in dict.fromkeys(zip(op.inputs, ipus.values())):
        if t is not None and (home := placement_of(t, placed)) is not None and home.ipu != ipu:
            name = f"operand of {op.operator.name}"
            yield _Channel("copy", name, f"IPU {home.ipu} to IPU {ipu}"), t.spec.nbytes
            if (t, ipu) in written:
                yield _Channel("copy", name, f"IPU {ipu} to IPU {home.ipu}"), t.spec.nbytes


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
            yield (
                _Channel("collective", operator.name, route, operator.reason),
                op.operand(0).spec.nbytes,
            )
        case ReplicaCollective(communicates=True):
            _, stride, size = operator.groups_among(op.graph.ir.replication_factor)
            if size > 1:
                route = f"{size} replicas{f' {stride} apart' * (stride > 1)}, IPU {operator.ipu}"
                whole = max(t.spec.nbytes for t in (*op.operands, *op.results))
                yield _Channel("collective", operator.name, route, operator.reason), whole
