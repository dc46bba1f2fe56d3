"""The names and private attributes that popxl-addons and its models read."""

import importlib
import weakref
from collections.abc import Iterable

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from helpers import floats, store, torch
from popxl import ops

NAMES = {
    "popart": "versionString popart_exception DeviceInfo PyWeightsIO",
    "popart._internal.ir": "Op Tensor Graph GraphId TopoCons op view patterns ExecutionContext",
    "popart._internal.ir.op": "CallOp LoopOp InitOp IpuCopyOp",
    "popart._internal.ir.op.exchange": "HostLoadOp HostStoreOp",
    "popart._internal.ir.view": "Region",
    "popxl": "gcg gmg gir TensorByRef uint16 float8_143 float8_152 streams dtypes utils transforms",
    "popxl.context": "op_debug_context _execution_context in_sequence debug_context_frame_offset",
    "popxl.ops.call": "CallSiteInfo",
    "popxl.ops.collectives.collectives": "CollectiveOps to_collective_op",
    "popxl.ops.conv": "PadType",
    "popxl.ops.negative_log_likelihood": "REDUCTION_TYPE",
    "popxl.ops.utils": "convert_optional_float check_in_graph check_tensor_ipu_and_tile_set",
    "popxl.session": "d2hStreamBufferMaps h2dStreamBufferMaps",
    "popxl.tensor": "HostTensor host_tensor_types Variable TensorSpec graph_input",
    "popxl.transforms.autodiff": "autodiff GradGraphInfo ExpectedConnection ExpectedConnectionType",
}


def test_the_imported_names_exist():
    for path, names in NAMES.items():
        module = importlib.import_module(path)
        assert [name for name in names.split() if not hasattr(module, name)] == []
    assert type(popxl.Module) is type
    optional = [torch.Tensor] if torch else []
    assert popxl.tensor.host_tensor_types == (np.ndarray, Iterable, *optional)


def test_objects_and_their_views_are_keys_by_identity(ir):
    a, b = popxl.variable(1.0, name="w"), popxl.variable(1.0, name="w")
    graph = ir.create_empty_graph()
    objects = [a, b, graph, ir, a.dtype, a._pb_tensor, b._pb_tensor, graph._pb_graph, ir._pb_ir]
    assert len({*objects, *objects, graph._pb_graph.id}) == len(objects) + 1
    assert ((a == b), a.id != b.id, weakref.ref(graph)()) == (False, True, graph)
    assert a._pb_tensor.getGraph() is ir.main_graph._pb_graph
    grouping = ir.replica_grouping()
    assert grouping and grouping.const_rg is grouping == ir.replica_grouping(1, 1)


def test_a_low_level_grouping_has_the_groupings_figures():
    low_level = popxl.Ir(replication=24).replica_grouping(2, 4)._pb_replica_grouping
    getters = ("getNumReplicas", "getStride", "getGroupSize", "getNumGroups")
    assert [getattr(low_level, name)() for name in getters] == [24, 2, 4, 6]


def test_a_graphs_inputs_and_outputs_are_found_by_index_and_id(ir):
    x = popxl.variable(1.0)
    graph = ir.create_graph(lambda a, b: (a + b, a - b, b), x, x)
    site, low_level = ops.call_with_info(graph, x, x), graph._pb_graph
    b, (total, difference, _) = graph.inputs[1], graph.outputs
    assert (low_level.getInputId(1), low_level.getInputIndex(b.id)) == (b.id, 1)
    assert (low_level.getOutputId(0), low_level.getOutputIndex(b.id)) == (total.id, 2)
    assert low_level.getInputTensor(1) is low_level.getOutputTensor(2) is b._pb_tensor
    assert b._pb_tensor.consumers.getOps() == low_level.getOps() == low_level.getOpSchedule(False)
    assert (b._pb_tensor.hasProducer(), total._pb_tensor.getProducer().opType()) == (False, "Add")

    low_level.removeOutput(0)
    low_level.removeOutput(2)
    assert (graph.outputs, len(site.outputs)) == ((difference,), 1)
    low_level.removeOutput(difference.id)
    for mistake in (
        lambda: low_level.removeOutput(0),
        lambda: low_level.getInputId(2),
        lambda: low_level.getInputIndex(total.id),
    ):
        with pytest.raises(popart.popart_exception, match="has no (input|output)"):
            mistake()


def test_ops_have_the_classes_types_and_methods_that_passes_look_for(ir):
    x, image = popxl.variable(floats(2, 2)), popxl.variable(floats(1, 1, 2, 2))
    graph, row = ir.create_graph(lambda t: t, x), popxl.variable(floats(2))
    hint, conv, callee = "setAvailableMemoryProportion", "getConvOptions", "getCalledGraph"
    for t, name, kind, methods in [
        (x + x, "Add", "Add", []),
        (x - x, "Subtract", "Sub", []),
        (x * x, "Mul", "Mul", []),
        (x / x, "Div", "Div", []),
        (x @ x, "MatMul", "MatMul", [hint]),
        (x[[0]], "Gather", "Gather", [hint]),
        (ops.conv(image, image), "Conv", "Conv", [conv]),
        (ops.gelu(x), "Gelu", "Gelu", []),
        (ops.layer_norm(x, row, row), "GroupNorm", "GroupNormalization", []),
        (x.reshape((4,)), "Reshape", "Reshape", []),
        (ops.split(x, 2)[0], "Split", "Split", []),
        (x.T, "Transpose", "Transpose", []),
        (ops.var_updates.accumulate_(x, x), "Accumulate", "Accumulate", []),
        (ops.call(graph, x)[0], "Call", "Call", [callee]),
        (ops.repeat(graph, 2, x)[0], "Loop", "Loop", [callee]),
        (ops.conditional(popxl.constant(True), graph, graph, [x], [x])[0], "If", "If", []),
    ]:
        op = t._pb_tensor.getProducer()
        assert (isinstance(op, getattr(_ir.op, f"{name}Op")), op.opType()) == (True, kind)
        assert [
            m for m in (hint, conv, callee, "useFullyConnectedPass") if hasattr(op, m)
        ] == methods
        if name == "GroupNorm":
            assert [t.info.shape() for t in op.getOutputTensors()] == [[2, 2], [2], [2]]


class Task(popxl.Session):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inputs = self.outputs = self.state = self.session_state = self.dataloader = None


def test_a_session_is_written_detached_by_hand_and_entered_again(tmp_path):
    mapped = np.memmap(tmp_path / "w", np.float32, "w+", shape=(2,))
    ir = popxl.Ir(replication=16)
    ir.num_host_transfers = 3
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(mapped, name="w")
        w += 1
        stream = store(w)
    session = Task(ir=ir, device_desc="ipu_hw", weights_to_host_on_exit=False)
    assert session._full_input_shape((5,)) == (3, 16, 5)
    assert isinstance(session._device, popart.DeviceInfo)

    session.__enter__()
    with pytest.raises(ValueError, match="must be of shape"):
        session._pb_session.writeWeights(popart.PyWeightsIO({"w": np.float32([10])}))
    session._pb_session.writeWeights(popart.PyWeightsIO({"w": np.float32([[10, 20]])}))
    session._pb_session.weightsFromHost()
    assert session.run()[stream][0, 15].tolist() == [11, 21]
    assert session.get_tensor_data(w) is w._memmap_arr
    assert session._was_attached_stack.pop() is False
    session._device.detach()
    session._pb_session.setEngineIsLoaded(False)
    with session:
        assert session.run()[stream][0, 0].tolist() == [12, 22]
    assert mapped.tolist() == [11, 21]
