"""Cloning ops, and threading tensors through the calls and loops that already exist."""

import numpy as np
import pytest
from hypothesis import given, settings
from popxl.context import _execution_context, get_current_context

import popart
import popart._internal.ir as _ir
import popxl
from helpers import floats, on_purpose, run, store
from op_table import ROWS
from popxl import ops
from random_programs.build import check_against_numpy
from random_programs.generate import stateful_programs
from surgery import Pipeline, clone, erase, move_into_loop, public, route, whole
from test_table import Call

STEPS, UPDATES = 5, 2
XS, W0, W1 = floats(UPDATES * STEPS, 2, 3), floats(3, 3, seed=1), floats(3, 1, seed=2)


def train_in_numpy():
    w0, w1, losses = W0, W1, []
    for batches in XS.reshape(UPDATES, STEPS, 2, 3):
        dw0 = dw1 = 0
        for x in batches:
            h = np.tanh(x @ w0)
            y = h @ w1
            losses.append((y**2).sum())
            dw1 = dw1 + h.T @ (2 * y)
            dw0 = dw0 + x.T @ (2 * y @ w1.T * (1 - h**2))
        w0, w1 = w0 - 0.01 * dw0, w1 - 0.01 * dw1
    return w0, w1, losses


class Stash:
    """A ring of earlier values, with a counter for each end."""

    def __init__(self, like, size):
        self.size = size
        self.ring = popxl.variable(np.zeros((size, *like.shape), np.float32))
        self.write_at, self.read_at = (popxl.variable([0], popxl.uint32) for _ in range(2))

    def push(self, t):
        def push(t, ring: popxl.TensorByRef, at: popxl.TensorByRef):
            ops.dynamic_update_(ring, at, t.reshape_((1, *t.shape)), [0], [1], True)
            ops.increment_mod_(at, 1, self.size)

        arguments = t, self.ring, self.write_at
        ops.call(popxl.gir().create_graph(push, *arguments), *arguments)

    def pop(self):
        row = ops.dynamic_slice(self.ring, self.read_at, [0], [1], True)
        ops.increment_mod_(self.read_at, 1, self.size)
        return row.reshape_(row.shape[1:])


def test_a_training_pipeline_inside_a_loop_matches_numpy():
    ir = popxl.Ir()
    ir.num_host_transfers = UPDATES * STEPS
    with ir.main_graph, popxl.in_sequence():
        inputs = popxl.h2d_stream((2, 3), popxl.float32)
        w0, w1, dw0, dw1 = map(popxl.variable, (W0, W1, 0 * W0, 0 * W1))
        first = ir.create_graph(lambda x, w: ops.tanh(x @ w), inputs.spec, w0)
        first_grad = popxl.transforms.autodiff(first, grads_required=first.inputs[1:])

        pipeline = Pipeline()
        with pipeline.stage(0), popxl.ipu(0):
            site = ops.call_with_info(first, ops.host_load(inputs), w0)
            saved = first_grad.inputs_dict(site)
            stashes = {parameter: Stash(t, 3) for parameter, t in saved.items()}
            for parameter, t in saved.items():
                stashes[parameter].push(t)
            h = site.outputs[0].copy_to_ipu(1)
        with pipeline.stage(1), popxl.ipu(1):
            y = h @ w1
            losses = store(ops.sum(y * y))
            ops.var_updates.accumulate_(dw1, h.T @ (2 * y))
            dh = (2 * y @ w1.T).copy_to_ipu(0)
        with pipeline.stage(2), popxl.ipu(0):
            restored = {parameter: stash.pop() for parameter, stash in stashes.items()}
            ops.var_updates.accumulate_(dw0, *ops.call(first_grad.graph, dh, inputs_dict=restored))
        pipeline.run(STEPS)

        for ipu, (w, dw) in enumerate([(w0, dw0), (w1, dw1)]):
            with popxl.ipu(ipu):
                ops.scaled_add_(w, dw, b=-0.01)
                ops.var_updates.accumulator_zero_(dw)
    move_into_loop(ir.main_graph, UPDATES)
    ir._pb_ir.setPatterns(_ir.patterns.Patterns(_ir.patterns.PatternsLevel.Default))
    for graph in ir._pb_ir.getAllGraphs():
        ir._pb_ir.applyPreAliasPatterns(graph)

    assert [op.opType() for op in ir.main_graph._pb_graph.getOps()] == ["Loop"]
    with popxl.Session(ir, "ipu_hw") as session:
        results = session.run({inputs: XS})
    actual = session.get_tensor_data(w0), session.get_tensor_data(w1), results[losses]
    for values, expected in zip(actual, train_in_numpy()):
        np.testing.assert_allclose(values, expected, rtol=1e-4)


@pytest.mark.parametrize("in_creation_order", [False, True])
def test_a_main_graph_with_phases_views_and_merged_transfers_moves_into_a_loop(in_creation_order):
    ir = popxl.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph:
        buffer = popxl.remote_buffer((), popxl.int32)
        counter = popxl.remote_variable(10, buffer)
        with _execution_context(_ir.ExecutionContext.WeightsFromHostFragment):
            loaded = ops.remote_load(buffer, 0)
        with _execution_context(_ir.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 0, loaded)
        w, inputs = popxl.variable([1, 2, 3]), popxl.h2d_stream((), popxl.int32)
        with popxl.in_sequence():
            with popxl.transforms.io_tile_exchange():
                x, also = ops.host_load(inputs), ops.remote_load(buffer, 0)
            loaded += 1
            ops.add_(ops.slice_(w, 0, 2), ops.io_tile_copy(x))
            outputs = store(w), store(also)
    move_into_loop(ir.main_graph, 3, in_creation_order)

    with popxl.Session(ir, "ipu_hw") as session:
        results = session.run({inputs: np.array([1, 10, 100], np.int32)})
    assert results[outputs[0]].tolist() == [[2, 3, 3], [12, 13, 3], [112, 113, 3]]
    assert session.get_tensor_data(w).tolist() == [112, 113, 3]
    assert session.get_tensor_data(counter) == 13


@settings(max_examples=settings().max_examples // 10)
@given(stateful_programs)
@on_purpose
def test_a_random_program_computes_the_same_inside_a_loop(program):
    check_against_numpy(program, lambda ir: move_into_loop(ir.main_graph, 1))


def test_the_clone_of_each_op_and_of_its_gradient_is_set_up_like_the_original(ir):
    rng, copy = np.random.default_rng(0), ir.create_empty_graph()
    for row in ROWS:
        for case in row.cases:
            call = Call(row, case, row.dtypes[0], rng)
            inputs = [popxl.TensorSpec(array.shape, array.dtype) for array in call.arrays]
            graph = ir.create_graph(lambda *ts, call=call: call.build(call.row.op, ts), *inputs)
            if call.varied:
                popxl.transforms.autodiff(graph, None, [graph.inputs[i] for i in call.varied])
    for op in [op for graph in ir.graphs for op in graph.ops]:
        with copy:
            new = clone(op, copy, {t: popxl.graph_input(**t.spec) for t in op.operands})
        assert new.operator == op.operator
        assert [t.spec for t in new.outputs] == [t.spec for t in op.outputs]


def test_a_new_loop_input_shifts_later_inputs_and_their_marks():
    def body(carried, total: popxl.TensorByRef):
        total += carried
        return carried + 1

    def build(carried, total, extra):
        info = ops.repeat_with_info(
            popxl.gir().create_graph(body, carried, total), 3, carried, total
        )
        loop, wrapper = info._op, info.called_graph
        assert (loop.getNumExplicitInputs(), loop.getTripCountValue()) == (3, 3)
        loop.addLoopInput(3, extra.id, wrapper._create_tensor_id("extra"), False)
        assert loop.getInputIndexMap() == {
            2: carried._pb_tensor,
            3: extra._pb_tensor,
            4: total._pb_tensor,
        }
        assert [loop.modifiesIndex(index) for index in (2, 3, 4)] == [False, False, True]
        return *info.outputs, total, extra

    assert run(build, *np.int32([1, 100, 7])) == [4, 106, 7]


@pytest.mark.parametrize("way", ["insert", "append", "mark", "replace", "connect"])
def test_a_loop_gains_a_carried_value(way):
    def build(a, b):
        graph = popxl.gcg()
        body = graph.ir.create_graph(lambda a: a + 1, a)
        info = ops.repeat_with_info(body, 3, a)
        loop, wrapper = info._op, info.called_graph
        (call,) = wrapper._pb_graph.getOps()
        k = 0 if way == "insert" else 1
        loop.addLoopInput(k + 2, b.id, wrapper._create_tensor_id("b"), False)
        inner = route(wrapper.inputs[k + 2], body, [])
        with body:
            body._pb_graph.markAsOutput((inner * 2).id)
        call.setup()
        call.createAndConnectOutTensor(len(call.getOutputIndexMap()), "doubled")
        call.setup()

        result = graph._create_tensor_id("result")
        if way in ("mark", "replace"):
            wrapper._pb_graph.markAsOutput(call.outId(1 if way == "mark" else 0))
            assert loop.getNumExplicitInputs() == 4
        if way == "connect":
            with wrapper:
                popxl.graph_output(public(call.outTensor(1)))
            loop.createAndConnectOutTensor(k, result)
        elif way != "mark":
            loop.addLoopOutput(k, result, call.outId(1), way != "insert")
        loop.setup()
        assert loop.getNumExplicitInputs() == 4
        return info.outputs[1 - k], info.outputs[k]

    assert run(build, *np.int32([1, 5])) == [4, 40]


def test_a_call_need_not_take_an_output_that_its_graph_gained():
    def build(x):
        graph = popxl.gir().create_graph(lambda t: -t, x)
        site = ops.call_with_info(graph, x)
        graph._pb_graph.markAsOutput(graph.inputs[0].id)
        return *site.outputs, *ops.call(graph, x + 1)

    assert run(build, np.int32(1)) == [-1, -2, 2]


def test_a_constant_and_a_shard_pass_by_reference_into_a_graph_that_is_already_called():
    def build(x):
        graph, constant = popxl.gir().create_empty_graph(), popxl.constant([10.0, 20.0])
        shard = ops.collectives.replica_sharded_slice(x)
        ops.repeat(graph, 2)
        target, term = (route(t, graph, whole(t)) for t in (shard, constant))
        assert target.meta_shape == (2, 2)
        with graph:
            ops.add_(target, term)
        return ops.collectives.replicated_all_gather(shard)

    x = np.float32([[[1, 2], [3, 4]]] * 2)
    assert run(build, x, replicas=2)[1].tolist() == [[21, 42], [23, 44]]


def test_writes_through_views_and_calls_modify_a_tensor(ir):
    def bump(t: popxl.TensorByRef):
        t += 1

    a, b, c = (popxl.variable([1.0, 2.0]) for _ in range(3))
    ops.relu_(ops.slice_(a, 0, 1))
    ops.call(ir.create_graph(bump, b), b)
    ops.relu_(c + a)
    everything = ir.main_graph._pb_graph.getOps()
    regions = [t._pb_tensor.modifiedRegionsByOps(everything) for t in (a, b, c)]
    assert [[r.getUpper() for r in own] for own in regions] == [[[2]], [[2]], []]
    assert a._pb_tensor.modifiedRegionsByOps([op.id for op in everything[2:]]) == []
    assert not _ir.view.Region.getFull([]).isEmpty()
    assert _ir.view.Region.getEmpty(0).isEmpty()


def test_erasing_ops_keeps_the_rest_of_their_sequence_in_order():
    def build(x):
        graph, erased = popxl.gcg(), []
        for _ in range(2):
            x += 1
            erased.append(popxl.constant(1).__neg__()._pb_tensor.getProducer())
        erase(graph, erased)
        return x

    assert run(build, np.int32(1)) == 3


def test_clones_that_write_in_place_run_in_the_order_of_cloning():
    def build(x):
        before = x * 10
        x += 1
        after = x * 10
        graph = popxl.gcg()
        originals, inner = graph._pb_graph.getOps()[-3:], {t: t for t in graph.tensors}
        for op in originals:
            clone(op, graph, inner)
        erase(graph, originals)
        return inner[before], inner[after]

    assert run(build, np.int32(1)) == [10, 20]


def test_order_is_added_by_hand_and_passes_to_the_loop_that_replaces_an_op(ir):
    x = popxl.variable(1.0)
    first, moved, last = (ops.relu(x)._pb_tensor.getProducer() for _ in range(3))
    body = ir.create_empty_graph()
    loop, order = ops.repeat_with_info(body, 2)._op, ir.main_graph._pb_graph.topoCons()
    order.insert(first, moved)
    order.insert(moved, last)
    order.transferToSubgraph(loop, {moved: [moved.cloneIntoGraph(body._pb_graph)]}, True)
    assert (order.getBefores(loop), order.getAfters(loop)) == ([first], [last])
    erase(ir.main_graph, [moved])
    assert ir.main_graph._pb_graph.getOpSchedule() == [first, loop, last]
    assert (loop.opOutToSubgraphOutIndex(0), loop.subgraphOutToOpOutIndex(1)) == (1, 0)


def test_a_clone_keeps_its_attributes_and_placement_and_reaches_hooks_only_once_asked(ir):
    x = popxl.variable(floats(2, 2))
    with popxl.ipu(3):
        op = ops.matmul(x, x, available_memory_proportion=0.25)._pb_tensor.getProducer()
    seen = []
    ir.main_graph.register_op_created_hook(seen.append)
    new = op.cloneIntoGraph(ir.main_graph._pb_graph)
    assert (new.id > op.id, new.getInputIndexMap(), new.getOutputIndexMap()) == (True, {}, {})
    assert (new.getVirtualGraphId(), new.getAvailableMemoryProportion(), seen) == (3, 0.25, [])
    for each in (new, new, op):
        get_current_context()._op_created(each)
    assert seen == [new]


def test_an_input_that_a_call_lacks_is_reported_only_by_a_session(ir):
    graph = ir.create_empty_graph()
    site = ops.call_with_info(graph)
    with graph:
        popxl.graph_input((), popxl.float32, "late")
    site._op.setup()
    with pytest.raises(popart.popart_exception, match="`late`.* is given nothing"):
        popxl.Session(ir)


def test_an_edit_that_cannot_be_made_changes_nothing(ir):
    x = popxl.variable(1.0, name="x")
    info = ops.repeat_with_info(ir.create_graph(lambda t: -t, x), 2, x)
    loop, wrapper = info._op, info.called_graph
    inner, before = wrapper.outputs[1].id, (str(ir), ir.main_graph.tensors, wrapper.tensors)
    for message, mistake in {
        "from 2 to 3, not 1": lambda: loop.addLoopInput(1, "x", "new", False),
        "has a value already": lambda: loop.addLoopInput(3, "x", inner, False),
        "from 0 to 1, not 2": lambda: loop.addLoopOutput(2, "new", inner, True),
        "holds data": lambda: loop.addLoopOutput(0, "x", inner, True),
        "already has a producer": lambda: loop.addLoopOutput(1, loop.outId(0), inner, True),
        "is no input": lambda: loop.inIndex(loop.outTensor(0)),
        "No op produces `x`": x._pb_tensor.getProducer,
        "There is no op 7": lambda: wrapper._pb_graph.eraseOp(7),
        "another Ir": lambda: clone(loop, popxl.Ir().main_graph, {}),
    }.items():
        with pytest.raises(popart.popart_exception, match=message):
            mistake()
    assert (str(ir), ir.main_graph.tensors, wrapper.tensors) == before
