"""The constraints on the order of a graph's ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import xljax
from popart._internal.ir import moving
from xljax.errors import ProgramError
from xljax.ir.op import Op


class TopoCons:
    def __init__(self, graph: xljax.Graph) -> None:
        self._graph = graph

    def insert(self, before: Op, after: Op, tied: bool = False) -> None:
        """Require that `before` runs before `after`. `tied` is a hint without effect."""
        for op in (before, after):
            if not self._graph.has_op(op):
                raise ProgramError(f"{op.describe()} is not in {self._graph.describe()}.")
        self._graph.order(before, after)

    def getBefores(self, op: Op) -> list[Op]:
        return list(op.after)

    def getAfters(self, op: Op) -> list[Op]:
        return list(op.before)

    def transferToSubgraph(
        self, replacementOp: Op, opRemaps: Mapping[Op, Sequence[Op]], removeOld: bool = True
    ) -> None:
        moving.copy_order(opRemaps, replacementOp)
        for op in opRemaps if removeOld else ():
            moving.forget_order(op)
