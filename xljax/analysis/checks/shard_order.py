"""Refusing a gather that would put the shards of a scatter together in the wrong order.

A `ShardGroup` is too coarse for this, as one graph or buffer can serve shards of several groupings
in turn. So this analysis follows values forwards, and reports only the mistakes that are certain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from xljax.analysis.interpreter import Analysis
from xljax.analysis.shard_groups import elementwise_operands
from xljax.errors import ProgramError
from xljax.ir.aliasing import targets_of
from xljax.ir.op import Op
from xljax.ir.schedule import Schedules
from xljax.ir.storage.remote_variables import shard_size
from xljax.ops.collectives.base import Scattering
from xljax.ops.collectives.gathering import ReplicatedAllGather
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.transport import Groups
from xljax.ops.var_updates.copy import CopyVarUpdate

Cuts: TypeAlias = tuple[tuple[Groups, Op], ...]
"""The scatters whose shards a value is certainly computed from, one for each grouping."""


def check_shard_order(schedules: Schedules) -> None:
    """Raise ProgramError if a shard is gathered over groups that do not hold it in order."""
    operators = (op.operator for ops in schedules.values() for op in ops)
    if any(isinstance(operator, Scattering) and operator.sharded for operator in operators):
        analysis = _Scatters(schedules)
        analysis.follow(schedules[analysis.main], analysis.start())


class _Scatters(Analysis[Cuts]):
    fixed = unknown = ()

    def join(self, first: Cuts, second: Cuts) -> Cuts:
        return tuple((groups, op) for groups, op in first if groups in dict(second))

    def rearranged(self, fact: Cuts) -> Cuts:
        return ()

    def chosen(self, fact: Cuts, by: Cuts) -> Cuts:
        return fact

    def compute(self, op: Op, inputs: Sequence[Cuts]) -> list[Cuts]:
        return [self._first_result(op, inputs), *[()] * (len(targets_of(op)) - 1)]

    def _first_result(self, op: Op, inputs: Sequence[Cuts]) -> Cuts:
        match op.operator:
            case Scattering(sharded=True, group=group):
                return ((group, op),)
            case ReplicatedAllGather() as gather if op.operand(0).meta_shape:
                for groups, scatter in inputs[0]:
                    _check(op, gather, groups, scatter)
            case CopyVarUpdate():
                return inputs[1]
            case ReplicatedAllReduce() as reduction:
                # The result is still a shard only if all members of a group hold the same piece.
                members = reduction.groups_among(op.graph.ir.replication_factor).members()
                return tuple(c for c in inputs[0] if not np.ptp(c[0].rank_of(members), 1).any())
        aligned = (inputs[op.indices_of(t)[0]] for t in elementwise_operands(op))
        return tuple(dict(cut for cuts in aligned for cut in cuts).items())


def _check(op: Op, gather: ReplicatedAllGather, scattered: Groups, scatter: Op) -> None:
    """Raise unless each gathering group holds pieces 0, 1, 2... in order. Padding is ignored."""
    needed = shard_size(math.prod(gather.shape), op.operand(0).nelms or 1)
    pieces = scattered.rank_of(gather.group.members()[:, :needed])
    if needed > gather.group.size or (pieces != np.arange(needed)).any():
        raise ProgramError(
            f"{op.describe()} gathers {op.operand(0).describe()} over {_describe(gather.group)}, "
            f"but {scatter.describe()} cut it into shards over {_describe(scattered)}. "
            "Give both the same `group`."
        )


def _describe(groups: Groups) -> str:
    return f"groups of {groups.size} with stride {groups.stride}"
