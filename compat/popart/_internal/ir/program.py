"""The low-level Ir."""

from __future__ import annotations

import copy
import logging

import xljax
from popart._data_flow import DataFlow
from popart._internal.ir.graph import Graph
from popart._internal.ir.options import SessionOptions
from popart._internal.ir.patterns import Patterns
from popart._internal.ir.view_base import View
from xljax import transforms
from xljax.errors import ProgramError
from xljax.ir.source import user_source


class Ir(View[xljax.Ir]):
    def __new__(cls) -> Ir:
        return cls.of(xljax.Ir())

    def getMainGraph(self) -> Graph:
        return Graph.of(self.target.main_graph)

    def getAllGraphs(self) -> list[Graph]:
        return [Graph.of(graph) for graph in sorted(self.target.graphs, key=lambda g: g.id)]

    def createGraph(self, graphId: str) -> Graph:
        return Graph.of(self.target.add_graph(str(graphId)))

    def hasGraph(self, graphId: str) -> bool:
        return any(graph.id == graphId for graph in self.target.graphs)

    def getGraph(self, graphId: str) -> Graph:
        for graph in self.target.graphs:
            if graph.id == graphId:
                return Graph.of(graph)
        raise ProgramError(f"There is no graph with the id {graphId!r}.")

    def setPatterns(self, p: Patterns) -> None:
        """Choose the patterns for `applyPreAliasPatterns` and `applyInplacePattern` only."""
        if not isinstance(p, Patterns):
            raise TypeError(f"Expected Patterns, but got {p!r}.")
        self.target.options.hints["patterns"] = copy.copy(p)

    def getPatterns(self) -> Patterns:
        return copy.copy(self.target.options.hints.get("patterns", Patterns()))

    def applyPreAliasPatterns(self, graph: Graph) -> None:
        transforms.apply_patterns(self._own(graph), self.getPatterns().rewrites())

    def applyInplacePattern(self, graph: Graph) -> None:
        """Make ops in-place where that is safe. Unlike in PopART, this needs the flag `InPlace`."""
        target = self._own(graph)
        if self.getPatterns().isPatternEnabled("InPlace"):
            transforms.apply_in_place(target)

    def _own(self, graph: Graph) -> xljax.Graph:
        if Graph.unwrap(graph).ir is not self.target:
            raise ProgramError(f"The graph {graph.target.describe()} belongs to another Ir.")
        return graph.target

    def setDataFlow(self, df: DataFlow) -> None:
        """Set the number of host transfers, and the anchors of later low-level sessions."""
        if not isinstance(df, DataFlow):
            raise TypeError(f"Expected a DataFlow ({user_source()}), but got {df!r}.")
        self.target.num_host_transfers = df.batchesPerStep()
        self.target.options.hints["anchors"] = df.anchors()

    def updateVertices(self) -> None:
        """Do nothing: each edit of a graph keeps it up to date."""

    def getSessionOptions(self) -> SessionOptions:
        return SessionOptions.of(self.target.options)

    def logIr(self) -> None:
        logging.getLogger("xljax").info("%s", self.target)
