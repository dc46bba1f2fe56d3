"""Refusing a gather that would put the shards of a scatter together wrongly.

A group of shards says too little for this: one graph, or one buffer, can serve shards of several
groupings in turn. So values are followed forwards, and whatever is uncertain is forgotten.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, is_view
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.remote import RemoteBuffer
from xljax.ir.remote_variables import shard_size
from xljax.ir.tensor import Tensor
from xljax.ir.variables import Constant
from xljax.ops.collectives.lowering import Groups
from xljax.ops.collectives.operators import ReplicatedAllGather, ReplicatedAllReduce, Scattering
from xljax.ops.control_flow.operators import LOOP_HEADER, Calling, Repeat
from xljax.ops.exchange import Exchange, RemoteExchange, Transfer
from xljax.ops.var_updates.copy import CopyVarUpdate
from xljax.transforms.sharding import elementwise_operands

Origins: TypeAlias = Mapping[Groups | int, Op | None]
"""What a value is certainly made of: scatters by their groups, and graph inputs by index."""


def check_sharding(schedules: Mapping[Graph, Sequence[Op]]) -> None:
    """Raise ProgramError for such a gather, given a program's schedules, callees first."""
    operators = (op.operator for ops in schedules.values() for op in ops)
    if any(isinstance(operator, Scattering) and operator.sharded for operator in operators):
        aliases = Aliases()
        flows: dict[Graph, _Flow] = {}
        for graph, ops in schedules.items():
            flows[graph] = _Flow(graph, ops, aliases, flows)


class _Flow:
    """Where one graph's values come from, and how it gathers its inputs."""

    def __init__(
        self, graph: Graph, ops: Sequence[Op], aliases: Aliases, flows: Mapping[Graph, _Flow]
    ) -> None:
        self._aliases, self._flows = aliases, flows
        self._origins: dict[Tensor, Origins] = {t: {i: None} for i, t in enumerate(graph.inputs)}
        self._entries: dict[RemoteBuffer, dict[int, Origins]] = defaultdict(dict)
        self.gathers: dict[tuple[int, ReplicatedAllGather], Op] = {}
        for op in ops:
            self._follow(op)
        self.outputs = [*map(self._read, graph.outputs)]
        self.final_inputs = [*map(self._read, graph.inputs)]

    def _read(self, t: Tensor | None) -> Origins:
        return {} if t is None else self._origins.get(self._aliases.base(t), {})

    def _write(self, t: Tensor, origins: Origins) -> None:
        base = self._aliases.base(t)
        for root in self._aliases.roots(t):
            if not isinstance(root, Constant):
                self._origins[root] = origins if root is base else {}

    def _follow(self, op: Op) -> None:
        operator = op.operator
        if isinstance(operator, Exchange):
            for transfer in operator.transfers(op):
                self._transfer(op, transfer)
        elif isinstance(operator, Calling):
            self._entries.clear()
            outputs, final = self._call(op, operator)
            written = [(op.operand(index), final[index]) for index in operator.modified]
            for t, origins in [*zip(op.results, outputs), *written]:
                self._write(t, origins)
        elif not is_view(op):
            origins = self._compute(op)
            for index in operator.writes:
                self._write(op.operand(index), {})
            for t in op.results[:1]:
                self._write(t, origins)

    def _compute(self, op: Op) -> Origins:
        match op.operator:
            case Scattering(sharded=True, group=group):
                return {group: op}
            case ReplicatedAllGather() as gather if op.operand(0).meta_shape:
                self._gather(self._read(op.operand(0)), gather, op)
            case CopyVarUpdate():
                return self._read(op.operand(1))
            case ReplicatedAllReduce() as reduction:
                # Only among replicas that hold the same piece is the result that piece again.
                members = reduction.groups_among(op.graph.ir.replication_factor).members()
                return {
                    key: scatter
                    for key, scatter in self._read(op.operand(0)).items()
                    if isinstance(key, Groups) and not np.ptp(key.rank_of(members), axis=1).any()
                }
        return _union(map(self._read, elementwise_operands(op)))

    def _transfer(self, op: Op, transfer: Transfer) -> None:
        origins: Origins = {}
        if isinstance(transfer.operator, RemoteExchange):
            buffer, offset = transfer.operator.buffer, op.operand(transfer.first_input + 1)
            entries = self._entries[buffer]
            if not isinstance(offset, Constant):
                if not transfer.operator.loads:
                    entries.clear()
            elif transfer.operator.loads:
                origins = entries.get(offset.host_data.item(), {})
            else:
                entries[offset.host_data.item()] = self._read(op.operand(transfer.first_input))
        if (loaded := transfer.output(op)) is not None:
            self._write(loaded, origins)

    def _call(self, op: Op, operator: Calling) -> tuple[Sequence[Origins], Sequence[Origins]]:
        """Return the origins of the outputs, and those that the inputs have afterwards."""
        arguments = [*map(self._read, op.inputs)]
        if isinstance(operator, Repeat):
            return self._repeat(operator, arguments)
        (outputs, final), *others = (
            self._enter(callee.graph, arguments[callee.first_input :])
            for callee in operator.callees
        )
        for other, _ in others:  # only what both branches give is certain
            outputs = [{k: a[k] for k in a if k in b} for a, b in zip(outputs, other)]
        return outputs, final

    def _repeat(
        self, loop: Repeat, arguments: list[Origins]
    ) -> tuple[Sequence[Origins], Sequence[Origins]]:
        carried = slice(LOOP_HEADER, LOOP_HEADER + loop.carried)
        unknown: list[Origins] = [{}] * len(arguments)
        for iteration in range(loop.count):
            if iteration == _MOST_ITERATIONS:
                return unknown[carried], unknown
            outputs, final = self._enter(loop.graph, arguments)
            before, arguments = arguments, list(arguments)
            for index in loop.modified:
                arguments[index] = final[index]
            arguments[carried] = outputs[1 : 1 + loop.carried]
            if arguments == before:
                break
        # The caller's tensor behind an input that is both carried and written is not followed.
        return arguments[carried], [*unknown[: carried.stop], *arguments[carried.stop :]]

    def _enter(
        self, graph: Graph, arguments: Sequence[Origins]
    ) -> tuple[list[Origins], list[Origins]]:
        def outside(origins: Origins) -> Origins:
            return _union(arguments[k] if isinstance(k, int) else {k: origins[k]} for k in origins)

        flow = self._flows[graph]
        for (index, gather), op in flow.gathers.items():
            self._gather(arguments[index], gather, op)
        return [*map(outside, flow.outputs)], [*map(outside, flow.final_inputs)]

    def _gather(self, origins: Origins, gather: ReplicatedAllGather, op: Op) -> None:
        for key, scatter in origins.items():
            if isinstance(key, int):
                self.gathers.setdefault((key, gather), op)
            elif scatter is not None and not _in_order(key, gather, op.operand(0).nelms):
                raise ProgramError(
                    f"{op.describe()} gathers {op.operand(0).describe()} over "
                    f"{_describe(gather.group)}, but {scatter.describe()} cut it into shards over "
                    f"{_describe(key)}. Give both the same `group`."
                )


_MOST_ITERATIONS = 4
"""How far a loop is followed while its values keep changing their origins."""


def _union(each: Iterable[Origins]) -> Origins:
    parts = [origins for origins in each if origins]
    return parts[0] if len(parts) == 1 else {k: v for part in parts for k, v in part.items()}


def _in_order(scattered: Groups, gather: ReplicatedAllGather, length: int) -> bool:
    """Return whether each gathering group starts with the pieces that are more than padding."""
    needed = shard_size(math.prod(gather.shape), length or 1)
    pieces = scattered.rank_of(gather.group.members()[:, :needed])
    return needed <= gather.group.size and bool((pieces == np.arange(needed)).all())


def _describe(groups: Groups) -> str:
    return f"groups of {groups.size} with stride {groups.stride}"
