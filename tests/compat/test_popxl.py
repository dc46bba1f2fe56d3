import importlib
import subprocess
import sys

import numpy as np
import popxl.ops as ops
import pytest

import popart
import popart._internal.ir as _ir
import popxl
import xljax


def kinds(graph):
    return [op.opType() for op in graph._pb_graph.getOps()]


def test_the_objects_are_xljaxs_own():
    assert (popxl.Tensor, ops.add, popxl.float32) == (xljax.Tensor, xljax.ops.add, xljax.float32)
    assert popxl.tensor.Variable is xljax.Variable
    assert popxl.errors.UndefinedValue is xljax.errors.UndefinedValue
    assert popart.popart_exception is xljax.errors.ProgramError
    assert issubclass(popart.popart_runtime_error, popart.popart_exception)
    assert not issubclass(popart.popart_exception, RuntimeError | ValueError)


@pytest.mark.parametrize(
    "path",
    ["remote_buffer", "transforms.autodiff", "ops.cast", "ops.collectives.all_reduce", "ops.call"],
)
def test_a_function_keeps_its_name_beside_the_module_that_holds_it(path):
    module = importlib.import_module(f"popxl.{path}")
    parent, _, name = module.__name__.rpartition(".")
    assert callable(function := getattr(sys.modules[parent], name))
    assert getattr(module, name) is function


def test_importing_starts_no_backend_and_does_not_import_torch():
    script = (
        "import sys, jax, popxl, popart\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "assert len(jax.devices('cpu')) == 3 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_views_lead_back_to_the_same_objects(ir):
    w = popxl.variable([[1.0, 2.0]], name="w")
    main = ir.main_graph
    assert popxl.Tensor._from_pb_tensor(main._pb_graph.getTensor("w")) is w
    assert popxl.Graph._from_pb(ir._pb_ir.getMainGraph()) is main
    assert popxl.Ir._from_pb(ir._pb_ir) is popxl.Ir._ir_cache[ir.id] is main._ir is ir
    assert w._pb_tensor is w._pb_tensor
    assert ("w" in main._pb_graph, "v" in main._pb_graph) == (True, False)
    assert (w._pb_tensor.info.shape(), w._pb_tensor.info.dataType()) == ([1, 2], _ir.DataType.FLOAT)


def test_a_tensor_view_is_live(ir):
    w, c = popxl.variable(1.0), popxl.constant(1.0)
    y = w + c
    assert not w._pb_tensor.isAliased()
    w.detach_()
    assert w._pb_tensor.isAliased()
    assert [(t._pb_tensor.tensorType().name, t._pb_tensor.hasTensorData()) for t in (w, c, y)] == [
        ("Variable", True),
        ("Const", True),
        ("ActGrad", False),
    ]


def test_ops_have_poparts_types_classes_and_only_their_own_methods(ir):
    seen = []
    ir.main_graph.register_op_created_hook(seen.append)
    x = popxl.variable(np.ones((2, 2), np.float32))
    with popxl.ipu(2), popxl.io_tiles():
        y = x - x
    ops.scaled_add_(y, y, b=popxl.constant(0.5))
    subtract, scaled = ir.main_graph._pb_graph.getOps()
    assert seen == [subtract, scaled]
    assert (subtract.id, kinds(ir.main_graph)) == (100, ["Sub", "ScaledAddLhsInplace"])
    assert isinstance(subtract, _ir.op.SubtractOp)
    assert isinstance(subtract, _ir.Op)
    assert isinstance(scaled, _ir.op.ScaledAddOp)
    assert not isinstance(subtract, _ir.op.AddOp)
    assert (subtract.getVirtualGraphId(), subtract.getSettings().tileSet) == (2, _ir.TileSet.IO)
    assert (subtract.inTensor(0).id, subtract.outTensor(0).id) == (x.id, y.id)
    assert [scaled.hasInput(index) for index in range(4)] == [True, True, False, True]
    assert not hasattr(subtract, "getCalledGraph")


def test_gradient_ops_are_named_after_their_forward_ops(ir):
    x = popxl.variable(np.ones((2, 2), np.float32))
    graph = ir.create_graph(lambda x, w: ops.relu(x * w - w), x, x)
    backward = popxl.transforms.autodiff(graph).graph
    classes = [
        "ReluGrad",
        "SubtractArg0Grad",
        "SubtractArg1Grad",
        "MulArg0Grad",
        "MulArg1Grad",
        "Sum",
        "Sum",
    ]
    for op, name in zip(backward._pb_graph.getOps(), classes, strict=True):
        assert isinstance(op, getattr(_ir.op, f"{name}Op"))
    assert kinds(backward)[3] == "MulArg0Grad"


def test_a_loop_reports_the_references_that_it_carries_or_writes(ir):
    def body(carried: popxl.TensorByRef, read: popxl.TensorByRef, written: popxl.TensorByRef, copy):
        written += read
        copy += 1
        return carried + 1

    arguments = [popxl.variable(1) for _ in range(4)]
    graph = ir.create_graph(body, *arguments)
    loop, call = (
        ops.repeat_with_info(graph, 2, arguments)._op,
        ops.call_with_info(graph, arguments)._op,
    )
    assert [loop.modifiesIndex(2 + index) for index in range(4)] == [True, False, True, False]
    assert [call.modifiesIndex(index) for index in range(4)] == [True, True, True, False]
    assert (kinds(ir.main_graph), loop.getTripCountValue()) == (["Loop", "Call"], 2)
    assert call.getCalledGraph() is graph._pb_graph


def test_hints_can_be_read_and_set_on_the_ops_that_have_them(ir):
    x = popxl.variable(np.ones((1, 1, 2, 2), np.float32))
    ir._pb_ir.getSessionOptions().partialsTypeMatMuls = "half"
    matmul, conv = ops.matmul(x, x, 0.3).producer, ops.conv(x, x).producer
    assert matmul.getAvailableMemoryProportion() == 0.3
    assert matmul.getPartialsType() is _ir.op.MatMulPartialsType.HALF
    matmul.setAvailableMemoryProportion(0.1)
    assert matmul.getAvailableMemoryProportion() == 0.1

    options = conv.getConvOptions()
    options.availableMemoryProportions.append(0.2)
    assert conv.getConvOptions().availableMemoryProportions == []
    conv.setConvOptions(options)
    assert conv.getConvOptions().availableMemoryProportions == [0.2]
    assert not hasattr(conv, "setAvailableMemoryProportion")


def test_updates_tell_their_factors(ir):
    x, updates = popxl.variable([1.0]), ops.var_updates
    scales = [updates.accumulator_scale_(x, f).producer for f in (0.5, popxl.constant(0.5))]
    assert [op.getFactor().val() for op in scales] == [0.5, 0.0]
    sparse = updates.sparse_accumulate_(x, x, popxl.constant([0]), axis=1, f=2.0).producer
    assert sparse.opType() == "PopartSparseAccumulate"
    assert (sparse.getAxis(), sparse.getFactor().val()) == (1, 2)
    assert updates.adam_updater(x, x).producer.isOptimizerOp()


def test_a_table_is_aligned():
    text = popxl.utils.table_to_string([["name", "n"], ["x", 100]])
    assert text.splitlines() == ["name | n  ", "----------", "x    | 100"]


def test_a_stream_has_a_tensor_and_a_mapped_variable_its_map(ir, tmp_path):
    stream = popxl.h2d_stream((2,), popxl.float32, "x")
    assert stream._stream_tensor is ir.main_graph.get_tensor("x")
    mapped = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(2,))
    assert popxl.variable(mapped)._memmap_arr is mapped
    assert popxl.variable(1.0)._memmap_arr is None


def test_resetting_the_context_leaves_all_graphs():
    popxl.Ir().main_graph.__enter__()
    popxl.context._CURRENT_CONTEXT._reset()
    with pytest.raises(RuntimeError, match="No graph is entered"):
        popxl.gcg()
