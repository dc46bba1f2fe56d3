"""Graphs that are built through `popart._internal.ir`."""

import contextlib
import copy

import numpy as np
import pytest
from popxl.context import get_current_context
from popxl.ops.collectives.collectives import to_collective_op

import popart
import popart._internal.ir as _ir
import popxl
from helpers import floats, run
from popart._internal.ir.constructors import constructors
from popxl import ops
from xljax.transforms import Stage, pipeline

X, Y = floats(2, 3), floats(2, 3, seed=1)
INFO = _ir.TensorInfo(_ir.DataType.FLOAT, [2, 3])
OPID = _ir.OperatorIdentifier("ai.onnx", "Mine", 1)


def raw(class_name, inputs, *args, outputs=1, **kwargs):
    """Add an op as PopXL's own op functions do."""
    graph = popxl.gcg()
    op = getattr(graph._pb_graph, f"createConnectedOp_{class_name}")(
        {index: t.id for index, t in enumerate(inputs) if t is not None},
        {index: graph._create_tensor_id("out" * (index + 1)) for index in range(outputs)},
        OPID,
        *args,
        **kwargs,
        settings=get_current_context()._get_op_settings("raw"),
    )
    assert op.opType() == "Mine"
    return popxl.Tensor._from_pb_tensor(op.outTensor(0)) if outputs else None


@pytest.fixture
def graph():
    graph = _ir.Ir().getMainGraph()
    graph.addVarInit("x", INFO, X)
    graph.addConstInit("row", _ir.TensorInfo(_ir.DataType.FLOAT, [3]), Y[0], "context")
    graph.addConstInit("int", _ir.TensorInfo(_ir.DataType.INT32, []), 1)
    assert graph.addActGrad("y") is None
    return graph


def test_raw_ops_compute_what_their_classes_say():
    def build(x, y):
        two, labels = popxl.constant(2.0), popxl.constant([2, 0])
        start = popxl.constant([1], popxl.uint32)
        window = [1], [0, 0], [2], 1, _ir.AutoPad.NOTSET, _ir.op.MultiConvOptions()
        callee = popxl.gir().create_graph(lambda t: -t, x)
        cases[:] = [
            (raw("SubtractOp", [x, y]), X - Y),
            (raw("GreaterOp", [x, y]), X > Y),
            (raw("SumOp", [x, y, y]), X + Y + Y),
            (raw("MaxOp", [x, y]), np.maximum(X, Y)),
            (raw("ScaledAddOp", [x, y], 3, 4), 3 * X + 4 * Y),
            (raw("ScaledAddOp", [x, y, None, two], scale_0_=3, scale_1_=1), 3 * X + 2 * Y),
            (raw("CastOp", [x], _to=_ir.DataType.INT32), X.astype(int)),
            (raw("ClipOp", [x], min_=0, max_=0.5), X.clip(0, 0.5)),
            (raw("ReshapeOp", [x], [3, -1]), X.reshape(3, 2)),
            (raw("TransposeInplaceOp", [x], [1, 0]), X.T),
            (raw("SliceOp", [x], [1], [3], [1], [1]), X[:, 1:]),
            (raw("SplitOp", [x], 1, [1, 2]), X[:, :1]),
            (raw("SubsampleOp", [x], [1, 2]), X[:, ::2]),
            (raw("ConcatOp", [x, y], axis_=1), np.hstack([X, Y])),
            (raw("ReduceSumOp", [x], [1], 1), X.sum(1, keepdims=True)),
            (raw("ReduceMinOp", [x], axes=None, keepdims=0), X.min()),
            (raw("ArgMaxOp", [x], 1, 0), X.argmax(1)),
            (raw("ArgMinOp", [x], 0, 0), X.argmin(0)),
            (raw("SoftmaxOp", [x], 1), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
            (raw("MatMulOp", [x, y.T]), X @ Y.T),
            (raw("GatherOp", [x, labels], 1), X[:, [2, 0]]),
            (raw("IncrementModOp", [labels], 1, 3), [0, 1]),
            (raw("NllOp", [x, labels], None, _ir.ReductionType.Sum, True), -X[0, 2] - X[1, 0]),
            (raw("InitOp", [], INFO, _ir.TensorType.ActGrad, _ir.InitType.Zero), 0 * X),
            (raw("MinOp", [x, y]), np.minimum(X, Y)),
            (raw("DynamicSliceOp", [x, start], [1], [2], True), X[:, 1:]),
            (
                raw("DynamicUpdateOp", [x, start, y[:, 1:]], axes_=[1], sizes_=[2], noOverlap_=1),
                np.hstack([X[:, :1], Y[:, 1:]]),
            ),
            (raw("DropoutOp", [x, popxl.constant(popxl.create_seeds(0))], ratio_=0), X),
            (
                raw("GroupNormOp", [x, y[0], y[1]], num_groups_=1, epsilon_=0),
                (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True) * Y[0] + Y[1],
            ),
            (raw("TiedGatherOp", [x.T, labels], 0), X.T[[2, 0]]),
            (raw("HistogramOp", [x], [0], False), [(X < 0).sum(), (X >= 0).sum()]),
            (raw("AllReduceOp", [x], op_="add", ipus_=[0]), X),
            (
                raw("ConvOp", [x.reshape((2, 1, 3)), y[0, :2].reshape((1, 1, 2))], *window),
                (X[:, :1] * Y[0, 0] + X[:, 2:] * Y[0, 1])[:, None],
            ),
            (raw("IpuCopyOp", [x], 0, 1), X),
            (raw("CallOp", [x], callee._pb_graph), -X),
            (raw("CopyVarUpdateOp", [x, y]), Y),
            (raw("AddLhsInplaceOp", [y, x]), 2 * Y),
            (y, 2 * Y),
        ]
        return [t for t, _ in cases]

    cases = []
    results = run(build, X, Y)
    expected = [value for _, value in cases]
    expected[9] = Y.T  # a view of x, which is overwritten afterwards
    for result, value in zip(results, expected, strict=True):
        assert result.shape == np.shape(value)
        np.testing.assert_allclose(result, value, rtol=1e-5, atol=1e-6)


def test_an_op_without_attributes_is_an_instance_of_the_class_that_it_was_created_as(graph):
    made = {}
    for name in constructors():
        with contextlib.suppress(TypeError):  # it has attributes
            made[name] = getattr(graph, f"createOp_{name}")(OPID, _ir.Settings(graph, name))
    assert len(made) > 30
    assert {"AddLhsInplaceOp", "ReluInplaceOp", "DetachInplaceOp"} <= made.keys()
    for name, op in made.items():
        assert isinstance(op, getattr(_ir.op, name))


def test_raw_transfers_collectives_and_loops_take_their_resources_by_id_or_view():
    ir = popxl.Ir(4)
    pairs = ir.replica_grouping(stride=2, group_size=2)._pb_replica_grouping
    with ir.main_graph, popxl.in_sequence():
        source, zero = popxl.h2d_stream((2,), popxl.float32), popxl.constant(0)
        _, buffer = (popxl.remote_buffer((size,), popxl.float32) for size in (5, 2))
        x = raw("HostLoadOp", [ops.init((2,), popxl.float32)], source.tensor_id)
        raw("RemoteStoreOp", [x, zero], rbid_=buffer.remote_buffer_id, outputs=0)
        y = ops.init((2,), popxl.float32)
        raw("RemoteLoadInplaceOp", [y, zero], buffer.remote_buffer_id)
        raw("ReplicatedAllReduceInplaceOp", [y], to_collective_op("add"), pairs)
        shard = raw("ReplicatedReduceScatterOp", [x], to_collective_op("mean"), pairs, True)
        assert shard.meta_shape == (2,)

        specs = popxl.TensorSpec((), popxl.int32), popxl.TensorSpec((), popxl.bool), x
        body = ir.create_graph(lambda i, go_on, t: (go_on, t * 2.0), *specs)
        doubled = raw("LoopOp", [None, None, x], callee_=body._pb_graph)
        doubled._pb_tensor.getProducer().setTripCountValue(3)

        results = y, raw("ReplicatedAllGatherOp", [shard], pairs), doubled
        sinks = [popxl.d2h_stream(t.shape, t.dtype) for t in results]
        for t, sink in zip(results, sinks):
            raw("HostStoreOp", [t], sid_=sink.tensor_id, outputs=0)
        for name, resource in (("HostLoadOp", sinks[0].tensor_id), ("RemoteLoadOp", 3)):
            with pytest.raises(popart.popart_exception, match="is no "):
                raw(name, [y, zero], resource)

    data = floats(4, 2)
    with popxl.Session(ir, "ipu_hw") as session:
        outputs = session.run({source: data})
    sums = data + np.roll(data, 2, axis=0)
    np.testing.assert_allclose([outputs[s] for s in sinks], [sums, sums / 2, 8 * data], rtol=1e-6)


def test_raw_distributions_take_their_bounds_in_poparts_order(ir):
    seed = popxl.constant(popxl.create_seeds(0))
    drawn = [
        raw("RandomUniformOp", [seed], [5], None, 3, 2),
        raw("RandomNormalOp", [seed], [5], _ir.DataType.FLOAT16, 3, 2),
        raw("ShapedDropoutOp", [popxl.constant(X), seed], 0.25, [3]),
    ]
    usual = [
        ops.random_uniform(seed, (5,), low=2, high=3),
        ops.random_normal(seed, (5,), mean=3, std=2, dtype=popxl.float16),
        ops.shaped_dropout(popxl.constant(X), seed, (3,), ratio=0.25),
    ]
    assert [t.producer.operator for t in drawn] == [t.producer.operator for t in usual]


def test_an_op_can_be_copied(graph):
    op = graph.createConnectedOp_ReluOp({0: "x"}, {0: "y"}, OPID, _ir.Settings(graph, "relu"))
    assert copy.copy(op).inId(0) == "x"


def test_setup_overwrites_the_info_of_an_output(graph):
    assert graph.getTensor("y").info.dataType() is _ir.DataType.UNDEFINED
    op = graph.createOp_AddOp(opid=OPID, settings=_ir.Settings(graph, "add"))
    op.connectInTensor(1, "x")
    op.connectOutTensor(0, "y")
    with pytest.raises(popart.popart_exception, match="Input 0 .* is not connected"):
        op.setup()
    op.connectInTensor(0, "row")
    op.setup()
    info = graph.getTensor("y").info
    assert info == INFO
    assert (info.shape(), info.metaShape(), info.rank(), info.nbytes()) == ([2, 3], [], 2, 24)


def test_a_used_index_a_second_producer_and_a_duplicate_id_are_internal_errors(graph):
    settings = _ir.Settings(graph, "relu")
    first = graph.createConnectedOp_ReluOp({0: "x"}, {0: "y"}, OPID, settings)
    second = graph.createOp_ReluOp(OPID, settings)
    for mistake in (
        lambda: first.connectInTensor(0, "row"),
        lambda: second.connectInTensor(-1, "row"),
        lambda: second.connectOutTensor(0, "y"),
        lambda: second.connectOutTensor(0, "x"),
        lambda: graph.addActGrad("x"),
    ):
        with pytest.raises(popart.popart_internal_exception):
            mistake()


@pytest.mark.parametrize(
    ("ins", "outs", "message"),
    [
        ({0: "x", 1: "int"}, {0: "z"}, "Broadcasting failed"),
        ({0: "x", 1: "y"}, {0: "z"}, "has no info yet"),
        ({0: "x", 1: "nothing"}, {0: "z"}, "There is no tensor"),
        ({0: "x"}, {0: "z"}, "do not fit"),
        ({0: "x", 1: "x"}, {1: "z"}, "has no output 1"),
    ],
)
def test_an_op_that_does_not_fit_leaves_nothing_behind(graph, ins, outs, message):
    with pytest.raises(popart.popart_exception, match=message):
        graph.createConnectedOp_AddOp(ins, outs, OPID, _ir.Settings(graph, "add"))
    assert graph.getOps() == []
    assert "z" not in graph


def test_data_is_copied_and_must_fit_its_info(graph):
    data = X.copy()
    graph.addConstInit("c", INFO, data)
    data[:] = 0
    np.testing.assert_array_equal(popxl.Tensor._from_pb_tensor(graph.getTensor("c")).host_data, X)
    kinds = [graph.getTensor(name).tensorType().name for name in "cxy"]
    assert kinds == ["Const", "Variable", "ActGrad"]
    with pytest.raises(popart.popart_exception, match="do not fit"):
        graph.addVarInit("v", INFO, Y[0])
    with pytest.raises(popart.popart_exception, match="that of its data"):
        graph.getTensor("row").info = INFO


def test_a_graph_id_is_taken_only_once():
    ir = _ir.Ir()
    assert ir.createGraph("g") is ir.getGraph(_ir.GraphId("g"))
    assert (ir.hasGraph("g"), ir.hasGraph("h")) == (True, False)
    with pytest.raises(popart.popart_exception, match="already a graph"):
        ir.createGraph(_ir.GraphId("g"))


def test_what_is_not_offered_is_refused(graph):
    settings = _ir.Settings(graph, "name")
    for use in (
        lambda: graph.createOp_LSTMOp,
        lambda: graph.removeIsolatedTensors,
        lambda: graph.createOp_ReluOp(OPID, settings).setPipelineStage,
        lambda: setattr(settings, "vgraphId", 1),
    ):
        with pytest.raises(AttributeError):
            use()
    with pytest.raises(TypeError):
        graph.createOp_ReluOp(OPID, settings, slope=0.1)


def test_a_raw_op_takes_the_contexts_and_reaches_the_hooks(ir):
    seen = []
    ir.main_graph.register_op_created_hook(seen.append)
    with popxl.ipu(2), popxl.name_scope("layer"):
        y = raw("ReluOp", [popxl.constant(X)])
    assert (y.ipu, y.name, seen) == (2, "layer/out", [y.producer])


def test_a_pipeline_is_made_of_poparts_calls_and_loops():
    with popxl.Ir().main_graph as main:
        negate = main.ir.create_graph(ops.negate, x := popxl.variable(X))
        pipeline([Stage(negate, x), Stage(negate)], 4)
    sites = [op for graph in main.ir.graphs for op in graph.ops if op.getCalledGraphs()]
    assert {op.opType() for op in sites} == {"Call", "Loop"}
    assert all(isinstance(op, _ir.op.CallOp | _ir.op.LoopOp) for op in sites)


def test_axes_may_be_arrays():
    def build(x):
        first, both = np.array([0]), np.array([0, 1])
        return raw("ReduceSumOp", [x], first, False), raw("SliceOp", [x], both, both + 1, both)

    total, corner = run(build, X)
    np.testing.assert_allclose(total, X.sum(0), rtol=1e-6)
    np.testing.assert_array_equal(corner, X[0:1, 1:2])


def test_a_call_that_does_not_fit_leaves_its_output_without_info(graph):
    ir = popxl.Graph._from_pb(graph).ir
    callee = ir.create_graph(ops.relu, popxl.TensorSpec((5,), popxl.float32))._pb_graph
    with pytest.raises(popart.popart_exception, match="must match exactly"):
        graph.createConnectedOp_CallOp({0: "x"}, {0: "y"}, _ir.Settings(graph, "call"), callee)
    assert not graph.getTensor("y").info.isSet()
