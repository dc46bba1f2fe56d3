"""The insides of custom ops as graphs of another Ir, so that a picture leaves the user's alone."""

from __future__ import annotations

from collections.abc import Hashable

from xljax.dataflow import opening
from xljax.dataflow.building import Reader
from xljax.dataflow.parts import Part
from xljax.dataflow.writing import ProgramWriter
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ops.custom import Custom


class OpenedOps:
    """Makes a graph for each custom op, with an op for each of the user's lines."""

    def __init__(self, replicas: int) -> None:
        self._reader, self._writer = Reader(replicas), ProgramWriter(Ir(replication=replicas))
        self._graphs: dict[Hashable, Graph | None] = {}

    def graph_of(self, op: Op) -> Graph | None:
        """Return the graph of a custom op, or None for another op or one with just one step."""
        custom = op.operator
        if not isinstance(custom, Custom) or isinstance(custom, Part) or not custom.can_be_opened:
            return None
        if (key := (id(custom.jaxpr), op.placement)) not in self._graphs:
            settings = op.settings._replace(scope=(), phase=ExecutionContext.Normal)
            block = opening.block_of(custom, settings, self._reader)
            is_plain = len({node.origin for node in block.nodes}) < 2 and not any(
                node.blocks for node in block.nodes
            )
            self._graphs[key] = None if is_plain else self._writer.graph_of(block, settings)
        return self._graphs[key]
