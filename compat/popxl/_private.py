"""The private attributes of PopXL's classes that existing programs use."""

from __future__ import annotations

from typing import Any

import numpy as np

import popart._internal.ir as _ir
import xljax
from popart._internal.ir import gradients
from popart._internal.ir.grouping import VariableSettings
from xljax.ir.building.context import Context, get_current_context
from xljax.ir.storage.streams import Stream
from xljax.transforms.gradients.info import ExpectedConnection, GradGraphInfo


def _target(view: Any) -> Any:
    return view.target


def _memmap_of(variable: xljax.Variable) -> np.memmap | None:
    return variable.host_data if isinstance(variable.host_data, np.memmap) else None


_ATTRIBUTES: dict[type, dict[str, Any]] = {
    xljax.Ir: {"_pb_ir": property(_ir.Ir.of), "_from_pb": staticmethod(_target)},
    xljax.Graph: {
        "_pb_graph": property(_ir.Graph.of),
        "_from_pb": staticmethod(_target),
        "_ir": property(lambda graph: graph.ir),
        "_create_tensor_id": lambda graph, name=None: graph.fresh_tensor_id(
            name, get_current_context().scope
        ),
    },
    xljax.Tensor: {
        "_pb_tensor": property(_ir.Tensor.of),
        "_from_pb_tensor": staticmethod(_target),
        "_ensure_tensor": lambda tensor, value: xljax.ops.utils.ensure_tensor(value, like=tensor),
    },
    xljax.Variable: {"_memmap_arr": property(_memmap_of)},
    Stream: {"_stream_tensor": property(lambda stream: stream.tensor)},
    xljax.dtype: {"_pb_dtype": property(_ir.DataType)},
    Context: {
        "_get_op_settings": lambda context, name: context.settings(),
        "_op_created": Context.announce,
        "_add_in_sequence_topocons": Context.sequence,
        "_reset": Context.__init__,
    },
    xljax.ReplicaGrouping: {
        "_pb_replica_grouping": property(_ir.ReplicaGrouping.of),
        "_to_variable_settings": lambda grouping, retrieval_mode=None: VariableSettings(
            grouping, retrieval_mode
        ),
    },
    ExpectedConnection: {
        "_pb_ec": property(gradients.low_level_connection),
        "_from_pb": staticmethod(gradients.connection_from),
    },
    GradGraphInfo: {
        "_pb_bwd_info": property(gradients.low_level_info),
        "_from_pb": staticmethod(gradients.info_from),
    },
}


def install() -> None:
    for owner, attributes in _ATTRIBUTES.items():
        for name, value in attributes.items():
            setattr(owner, name, value)
