"""PopART's low-level IR, as live views of xljax's own."""

from popart._internal.ir import op
from popart._internal.ir.graph import Graph, GraphId
from popart._internal.ir.op_base import Op
from popart._internal.ir.options import SessionOptions
from popart._internal.ir.program import Ir
from popart._internal.ir.tensor import DataType, Tensor, TensorInfo, TensorType
from xljax import ExecutionContext, TileSet

__all__ = [
    "DataType",
    "ExecutionContext",
    "Graph",
    "GraphId",
    "Ir",
    "Op",
    "SessionOptions",
    "Tensor",
    "TensorInfo",
    "TensorType",
    "TileSet",
    "op",
]
