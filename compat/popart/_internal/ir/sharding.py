"""PopART's tracer of replicated tensor sharding, over xljax's own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import xljax
from popart._internal.ir.program import Ir
from popart._internal.ir.tensor import Tensor
from popart._internal.ir.view_base import View
from xljax.analysis.shard_groups import Ports, ShardGroup, ShardTracer
from xljax.errors import InternalError
from xljax.ir.op import Op

__all__ = [
    "ReplicatedTensorShardingGroup",
    "ReplicatedTensorShardingOpInfo",
    "ReplicatedTensorShardingTracer",
]


class ReplicatedTensorShardingOpInfo(NamedTuple):
    id: int
    inIndices: Collection[int] = frozenset()
    outIndices: Collection[int] = frozenset()


class ReplicatedTensorShardingGroup(View[ShardGroup]):
    @property
    def id(self) -> int:
        return self.target.id

    @property
    def shape(self) -> list[int]:
        return list(self.target.shape)

    @property
    def metaShape(self) -> list[int]:
        return list(self.target.meta_shape)

    @property
    def shardedTensorIds(self) -> set[str]:
        return {t.id for t in self.target.shards}

    @property
    def remoteTensorIds(self) -> set[str]:
        return {t.id for t in self.target.remote_variables}

    @property
    def collectiveLinkedTensorIds(self) -> set[str]:
        """Always empty: no collective takes a link tensor."""
        return set()

    @property
    def collectiveOpIds(self) -> dict[int, ReplicatedTensorShardingOpInfo]:
        return _infos(self.target.collectives)

    @property
    def exchangeOpIds(self) -> dict[int, ReplicatedTensorShardingOpInfo]:
        return _infos(self.target.exchanges)


def _infos(ops: Mapping[Op, Ports]) -> dict[int, ReplicatedTensorShardingOpInfo]:
    return {op.id: ReplicatedTensorShardingOpInfo(op.id, *ports) for op, ports in ops.items()}


class ReplicatedTensorShardingTracer:
    def __init__(self, ir: Ir | xljax.Ir) -> None:
        program = ir.target if isinstance(ir, Ir) else ir
        self._tracer = ShardTracer(program)
        self._tensors = {t.id: t for graph in program.graphs for t in graph.tensors}
        self._ops = {op.id: op for graph in program.graphs for op in graph.ops}

    def trace(self, startTensors: Iterable[Tensor | xljax.Tensor]) -> None:
        self._tracer.trace(*(t.target if isinstance(t, Tensor) else t for t in startTensors))

    def hasGroup(self, key: str | ReplicatedTensorShardingOpInfo) -> bool:
        return self._find(key) is not None

    def getGroup(self, key: str | ReplicatedTensorShardingOpInfo) -> ReplicatedTensorShardingGroup:
        if (group := self._find(key)) is None:
            raise InternalError(f"No group that has been traced holds {key!r}.")
        return ReplicatedTensorShardingGroup.of(group)

    def _find(self, key: str | ReplicatedTensorShardingOpInfo) -> ShardGroup | None:
        if isinstance(key, str):
            return self._tracer.group_of(self._tensors[key]) if key in self._tensors else None
        op_id, inputs, outputs = key
        ports = Ports(frozenset(inputs), frozenset(outputs))
        return self._tracer.group_at(self._ops[op_id], ports) if op_id in self._ops else None
