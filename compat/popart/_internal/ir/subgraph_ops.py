"""The classes of the ops that call one graph, whose connections to it can be edited."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from popart._internal.ir import raw_ops
from popart._internal.ir.graph import Graph
from popart._internal.ir.op_base import Op
from popart._internal.ir.view import Region
from xljax.errors import ProgramError
from xljax.ir.source import user_source
from xljax.ops.control_flow import rewiring
from xljax.ops.control_flow.operators import LOOP_HEADER


class SubgraphOp(Op):
    def getCalledGraph(self) -> Graph:
        return Graph.of(self.operator.callees[0].graph)

    def opInToSubgraphInIndex(self, index: int) -> int:
        return index

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index

    def opOutToSubgraphOutIndex(self, index: int) -> int:
        return index + self.operator.callees[0].first_output

    def subgraphOutToOpOutIndex(self, index: int) -> int:
        return index - self.operator.callees[0].first_output

    def addModified(self, inIndex: int, regions: Iterable[Region]) -> None:
        """Copy the whole input back, unless all regions are empty."""
        if not all(region.isEmpty() for region in regions):
            rewiring.set_modified(self, inIndex)


class CallOp(SubgraphOp):
    pass


class LoopOp(SubgraphOp):
    def getTripCountValue(self: Any) -> int:
        return self.operator.count

    def setTripCountValue(self: Any, value: int) -> None:
        if value < 0:
            raise ProgramError(f"{self.describe()} cannot run {value} times ({user_source()}).")
        self.graph.amend(self, operator=dataclasses.replace(self.operator, count=value))

    def getNumExplicitInputs(self: Any) -> int:
        return LOOP_HEADER + self.operator.carried

    def addLoopInput(
        self, index: int, tensorId: str, subgraphTensorId: str, overwrite: bool
    ) -> None:
        outer, graph = self.graph.get_tensor(tensorId), self.operator.callees[0].graph
        with graph.ir.transaction():
            inner = raw_ops.found_or_added(graph, subgraphTensorId)
            if inner.producer is not None or (inner in graph.inputs and not overwrite):
                raise ProgramError(
                    f"{inner.describe()} has a value already, so it cannot be a new input of "
                    f"{graph.describe()} ({user_source()})."
                )
            rewiring.add_loop_input(self, index, outer, inner, bool(overwrite))
            inner.graph.amend(inner, spec=outer.spec)

    def addLoopOutput(
        self, index: int, tensorId: str, subgraphTensorId: str, overwrite: bool
    ) -> None:
        inner = self.operator.callees[0].graph.get_tensor(subgraphTensorId)
        with self.graph.ir.transaction():
            outer = raw_ops.found_or_added(self.graph, tensorId)
            raw_ops.check_producible(self, outer)
            rewiring.add_loop_output(self, index, outer, inner, bool(overwrite))
