"""PopART's low-level IR, as live views of xljax's own."""

from popart._internal.ir import op, patterns
from popart._internal.ir.constructors import InitType, ReductionType
from popart._internal.ir.graph import Graph, GraphId
from popart._internal.ir.op_base import Op
from popart._internal.ir.options import SessionOptions
from popart._internal.ir.program import Ir
from popart._internal.ir.raw_ops import NumInputs, OperatorIdentifier, Settings
from popart._internal.ir.sharding import ReplicatedTensorShardingTracer
from popart._internal.ir.tensor import DataType, Tensor, TensorInfo, TensorType
from xljax import ExecutionContext, TileSet

__all__ = [
    "DataType",
    "ExecutionContext",
    "Graph",
    "GraphId",
    "InitType",
    "Ir",
    "NumInputs",
    "Op",
    "OperatorIdentifier",
    "ReductionType",
    "ReplicatedTensorShardingTracer",
    "SessionOptions",
    "Settings",
    "Tensor",
    "TensorInfo",
    "TensorType",
    "TileSet",
    "op",
    "patterns",
]
