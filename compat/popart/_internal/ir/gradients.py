"""Descriptions of gradient graphs that are built by hand."""

from __future__ import annotations

from dataclasses import dataclass

import xljax
from popart._internal.ir.graph import Graph, GraphId
from popart._internal.ir.program import Ir
from xljax.transforms.gradients import info
from xljax.transforms.gradients.info import ExpectedConnectionType

__all__ = ["BwdGraphInfo", "ExpectedConnection", "ExpectedConnectionType"]


@dataclass(unsafe_hash=True)
class ExpectedConnection:
    fwdId: str
    type: ExpectedConnectionType

    def __post_init__(self) -> None:
        if not isinstance(self.fwdId, str) or not isinstance(self.type, ExpectedConnectionType):
            raise TypeError(f"Expected a tensor's id and an ExpectedConnectionType, in {self}.")


@dataclass
class BwdGraphInfo:
    bwdGraphId: GraphId
    expectedInputs: list[ExpectedConnection]
    expectedOutputs: list[ExpectedConnection]


class _ConnectionById(info.ExpectedConnection):
    """A connection that looks its tensor up on each use, as the graph may not be complete yet."""

    def __init__(self, forward: Graph, low_level: ExpectedConnection) -> None:
        self._forward, self._id, self.connection_type = forward, low_level.fwdId, low_level.type

    @property
    def fwd_tensor(self) -> xljax.Tensor:  # type: ignore[override]
        return self._forward.target.get_tensor(self._id)


def connection_from(forward: Graph, low_level: ExpectedConnection) -> info.ExpectedConnection:
    return _ConnectionById(forward, low_level)


def low_level_connection(connection: info.ExpectedConnection) -> ExpectedConnection:
    tensor_id = vars(connection).get("_id") or connection.fwd_tensor.id
    return ExpectedConnection(tensor_id, connection.connection_type)


def info_from(ir: Ir, forward: Graph, low_level: BwdGraphInfo) -> info.GradGraphInfo:
    return info.GradGraphInfo._create(
        ir.getGraph(low_level.bwdGraphId).target,
        forward.target,
        [connection_from(forward, c) for c in low_level.expectedInputs],
        [connection_from(forward, c) for c in low_level.expectedOutputs],
    )


def low_level_info(gradient: info.GradGraphInfo) -> BwdGraphInfo:
    return BwdGraphInfo(
        GraphId(gradient.graph.id),
        [*map(low_level_connection, gradient.expected_inputs)],
        [*map(low_level_connection, gradient.expected_outputs)],
    )
