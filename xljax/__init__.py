"""The PopXL programming model on JAX."""

from xljax import device, errors, ops, parallel, report, testing, transforms, trees
from xljax.dataflow.custom_ops import custom_op
from xljax.ir import dtypes
from xljax.ir.building.context import (
    execution_context,
    get_current_graph,
    get_ir,
    get_main_graph,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)
from xljax.ir.building.from_functions import graph_input, graph_output
from xljax.ir.building.module import Module
from xljax.ir.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from xljax.ir.graph import Graph
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.host import fp8_utils
from xljax.ir.host.seeds import create_seeds
from xljax.ir.ir import Ir
from xljax.ir.settings import ExecutionContext, TileSet
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.location import ReplicatedTensorSharding, TensorLocation, TensorStorage
from xljax.ir.storage.remote import RemoteBuffer, remote_buffer
from xljax.ir.storage.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
)
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from xljax.ir.storage.variables import Constant, Variable, constant, variable
from xljax.ir.tensor import Tensor, TensorByRef
from xljax.ops.sharded_variables import replica_sharded_variable
from xljax.runtime.checkpoints import LoadResult
from xljax.runtime.session import Session
from xljax.tracing.to_jax import to_jax

__version__ = "0.1.0"

gcg, gmg, gir = get_current_graph, get_main_graph, get_ir

__all__ = [
    "Constant",
    "DeviceToHostStream",
    "ExecutionContext",
    "Graph",
    "HostToDeviceStream",
    "Ir",
    "LoadResult",
    "Module",
    "RemoteBuffer",
    "ReplicaGrouping",
    "ReplicatedTensorSharding",
    "Session",
    "Tensor",
    "TensorByRef",
    "TensorLocation",
    "TensorSpec",
    "TensorStorage",
    "TileSet",
    "Variable",
    "bfloat16",
    "bool",
    "complex64",
    "complex128",
    "constant",
    "create_seeds",
    "custom_op",
    "d2h_stream",
    "device",
    "double",
    "dtype",
    "dtypes",
    "errors",
    "execution_context",
    "float",
    "float8_143",
    "float8_152",
    "float16",
    "float32",
    "float64",
    "fp8_utils",
    "gcg",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "graph_input",
    "graph_output",
    "h2d_stream",
    "half",
    "in_sequence",
    "int8",
    "int16",
    "int32",
    "int64",
    "io_tiles",
    "ipu",
    "name_scope",
    "ops",
    "parallel",
    "remote_buffer",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "report",
    "testing",
    "to_jax",
    "transforms",
    "trees",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variable",
]
