"""PopART's low-level IR, as live views of xljax's own."""

from popart._internal.ir import op, patterns, view
from popart._internal.ir.constructors import AutoPad, InitType, ReductionType
from popart._internal.ir.gradients import BwdGraphInfo, ExpectedConnection, ExpectedConnectionType
from popart._internal.ir.graph import Graph, GraphId
from popart._internal.ir.grouping import ReplicaGrouping
from popart._internal.ir.op_base import Op
from popart._internal.ir.options import SessionOptions
from popart._internal.ir.ordering import TopoCons
from popart._internal.ir.program import Ir
from popart._internal.ir.raw_ops import NumInputs, OperatorIdentifier, Settings
from popart._internal.ir.sharding import ReplicatedTensorShardingTracer
from popart._internal.ir.tensor import DataType, Tensor, TensorInfo, TensorType
from xljax import ExecutionContext, TileSet

__all__ = [
    "AutoPad",
    "BwdGraphInfo",
    "DataType",
    "ExecutionContext",
    "ExpectedConnection",
    "ExpectedConnectionType",
    "Graph",
    "GraphId",
    "InitType",
    "Ir",
    "NumInputs",
    "Op",
    "OperatorIdentifier",
    "ReductionType",
    "ReplicaGrouping",
    "ReplicatedTensorShardingTracer",
    "SessionOptions",
    "Settings",
    "Tensor",
    "TensorInfo",
    "TensorType",
    "TileSet",
    "TopoCons",
    "op",
    "patterns",
    "view",
]
