"""The low-level Ir."""

from __future__ import annotations

import logging

import xljax
from popart._internal.ir.graph import Graph
from popart._internal.ir.options import SessionOptions
from popart._internal.ir.views import View


class Ir(View[xljax.Ir]):
    def __new__(cls) -> Ir:
        return cls.of(xljax.Ir())

    def getMainGraph(self) -> Graph:
        return Graph.of(self.target.main_graph)

    def getAllGraphs(self) -> list[Graph]:
        return [Graph.of(graph) for graph in sorted(self.target.graphs, key=lambda g: g.id)]

    def getSessionOptions(self) -> SessionOptions:
        return SessionOptions.of(self.target.options)

    def logIr(self) -> None:
        logging.getLogger("xljax").info("%s", self.target)
