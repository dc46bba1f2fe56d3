from concurrent.futures import ThreadPoolExecutor

import pytest

import xljax
from helpers import store
from xljax import ExecutionContext, ops
from xljax.errors import ProgramError, UndefinedValue
from xljax.ir.building.context import debug_context_frame_offset, op_debug_context


def new_op():
    return ops.init((), xljax.float32).producer


@pytest.mark.parametrize(
    "action", [xljax.gcg, xljax.gmg, xljax.gir, new_op, lambda: xljax.constant(1)]
)
def test_building_needs_an_entered_graph(action):
    with pytest.raises(RuntimeError, match="No graph is entered"):
        action()


def test_only_graphs_of_one_ir_can_be_entered_together():
    ir = xljax.Ir()
    with ir.create_empty_graph() as graph:
        assert (xljax.gcg(), xljax.gmg(), xljax.gir()) == (graph, ir.main_graph, ir)
        with pytest.raises(RuntimeError), xljax.Ir().main_graph:
            pass
        assert xljax.gcg() is graph


def test_a_failed_block_leaves_no_context_behind():
    with (
        pytest.raises(ZeroDivisionError),
        xljax.Ir().main_graph,
        xljax.ipu(3),
        xljax.in_sequence(),
        xljax.name_scope("old"),
        xljax.execution_context(ExecutionContext.WeightsToHostFragment),
        xljax.transforms.io_tile_exchange(),
    ):
        xljax.gir().create_graph(lambda: 1 / 0)
    with xljax.Ir().main_graph:
        first, second = new_op(), new_op()
    assert (first.placement, first.scope, first.phase) == (
        (0, "compute"),
        (),
        ExecutionContext.Normal,
    )
    assert not second.after


def test_settings_reach_into_new_graphs_and_work_as_decorators(ir):
    @xljax.ipu(2)
    @xljax.io_tiles()
    def function():
        return ops.init((), xljax.float32)

    with xljax.name_scope("outer"):
        (t,) = ir.create_graph(function).outputs
    assert (t.ipu, t.tile_set, t.name) == (2, "io", "outer/t")


def test_another_thread_has_contexts_of_its_own(ir):
    def build():
        with xljax.Ir().main_graph:
            return new_op().placement.ipu

    with xljax.ipu(5), ThreadPoolExecutor() as pool:
        assert pool.submit(build).result() == 0


def test_in_sequence_chains_ops_and_treats_an_unordered_block_as_one_step(ir):
    outside = new_op()
    with xljax.in_sequence():
        a = new_op()
        with xljax.in_sequence(False):
            b, c = new_op(), new_op()
        with xljax.in_sequence("pass"):
            free = new_op()
        d = new_op()
    with xljax.in_sequence(False):
        e = new_op()
        with xljax.in_sequence(True):
            f = new_op()
        g = new_op()
    expected = {outside: [], a: [], b: [a], c: [a], free: [], d: [a, b, c], e: [], f: [e], g: [f]}
    assert {op: list(op.after) for op in expected} == expected


def test_each_graph_has_a_chain_of_its_own(ir):
    with xljax.in_sequence():
        a = new_op()
        with ir.create_empty_graph():
            b = new_op()
        c = new_op()
    assert (list(b.after), list(c.after)) == ([], [a])


def test_in_sequence_refuses_other_modes(ir):
    with pytest.raises(TypeError, match="`None` cannot be passed to"), xljax.in_sequence(None):
        pass
    with xljax.in_sequence("yes"), pytest.raises(ValueError, match="'yes'"):
        new_op()


def test_a_tensor_of_the_upload_phase_lasts_until_the_download_phase(ir):
    start, end = xljax.variable([1, 2]), xljax.variable([0, 0])
    with xljax.in_sequence():
        with xljax.execution_context(ExecutionContext.WeightsFromHostFragment):
            kept = start * 10
            view = ops.slice_(kept, 1, 2)
        view += 1
        doubled = kept * 2
        stream = store(kept)
        with xljax.execution_context(ExecutionContext.WeightsToHostFragment):
            ops.var_updates.copy_var_update_(end, kept + doubled)
    session = xljax.Session(ir)
    for _ in range(2):
        with session:
            assert [session.run()[stream].tolist() for _ in range(2)] == [[10, 21], [10, 22]]
        assert session.get_tensor_data(end).tolist() == [30, 66]


def test_a_phase_cannot_use_what_a_later_one_makes(ir):
    late = xljax.variable(1) + 1
    with xljax.execution_context(ExecutionContext.WeightsFromHostFragment):
        ops.relu(late)
    with pytest.raises(ProgramError, match="later phase"):
        xljax.Session(ir)


def test_a_helper_can_attribute_its_ops_to_its_caller(ir):
    def helper():
        return new_op()

    @op_debug_context("named")
    def decorated():
        return helper()

    offset = debug_context_frame_offset(2)(helper)  # past `new_op` and `helper`
    assert helper().source != xljax.constant(1).source
    assert offset().source == xljax.constant(1).source
    assert decorated().source == xljax.constant(1).source


class TestPlacement:
    def test_a_variable_is_where_its_lowest_consumer_is(self, ir):
        w = xljax.variable(1.0)
        for attribute in ("ipu", "tile_set"):
            with pytest.raises(UndefinedValue):
                getattr(w, attribute)
        with xljax.ipu(3):
            ops.relu(w)
        assert w.ipu == 3
        copy = w.copy_to_ipu(5, 2)
        assert (w.ipu, copy.ipu, copy.name) == (2, 5, "t_c5")

    def test_a_variable_forgets_a_consumer_that_is_erased(self, ir):
        w = xljax.variable(1.0)
        low = ops.relu(w).producer
        assert w.ipu == 0
        ir.main_graph.erase(low)
        with xljax.ipu(2):
            ops.relu(w)
        assert w.ipu == 2

    def test_placement_is_seen_through_calls_in_both_directions(self, ir):
        def function(x, w, unused):
            with xljax.ipu(2):
                return ops.relu(w), x

        with xljax.ipu(1):
            x = ops.init((), xljax.float32)
        w = xljax.variable(1.0)
        graph = ir.create_graph(function, x, w, x)
        y, same = ops.call(graph, x, w, x)
        assert (y.ipu, same.ipu, w.ipu, graph.inputs[2].ipu) == (2, 1, 2, 1)

    def test_operands_must_share_an_ipu_and_a_tile_set(self, ir):
        a = ops.init((), xljax.float32, "a")
        with xljax.ipu(1):
            b = ops.init((), xljax.float32, "b")
        with pytest.raises(ValueError, match="different IPUs: lhs `a`.* IPU 0 and rhs `b`.* IPU 1"):
            a + b
        moved = ops.io_tile_copy(a)
        assert (moved.ipu, moved.tile_set, ops.io_tile_copy(moved).tile_set) == (0, "io", "compute")
        with pytest.raises(ValueError, match="different tile sets"):
            a + moved
        assert (a + b.copy_to_ipu(0) + xljax.variable(1.0)).ipu == 0

    def test_a_copy_needs_a_source(self, ir):
        with pytest.raises(ValueError, match="Could not infer the ipu.*Please specify `source`"):
            ops.ipu_copy(xljax.variable(1.0), 1)

    def test_an_op_without_an_ipu_does_not_compile(self, ir):
        with xljax.ipu(None):
            new_op()
        with pytest.raises(ProgramError, match="must be on an IPU"):
            xljax.Session(ir)

    def test_an_ipu_that_only_a_copy_names_is_counted(self, ir):
        ops.relu(xljax.variable(1.0)).copy_to_ipu(2)
        assert xljax.Session(ir, "ipu_model").device.target.num_ipus == 4


def test_an_edge_to_an_earlier_phase_hides_no_op_from_the_analyses(each_layout):
    ir = xljax.Ir(replication=2)
    with ir.main_graph:
        total = xljax.variable(0.0, retrieval_mode="all_replicas")
        stream = xljax.h2d_stream((), xljax.float32)
        added = ops.add_(total, ops.host_load(stream))
        with xljax.execution_context(ExecutionContext.WeightsFromHostFragment):
            early = new_op()
        new_op()
    ir.main_graph.order(added.producer, early)
    with xljax.Session(ir, "ipu_model") as session:
        session.run({stream: [1.0, 2.0]})
    assert session.get_tensor_data(total).tolist() == [1, 2]


def test_a_phase_can_be_given_by_its_number(ir):
    ops.add_(xljax.variable(1.0), xljax.variable(2.0))
    assert [equation.primitive.name for equation in ir.to_jaxpr(1).eqns] == ["add"]


def test_an_ipu_is_a_whole_number(ir):
    with xljax.ipu(4 / 2):
        assert repr(new_op().placement.ipu) == "2"
    for index in (3 / 2, "1"):
        with pytest.raises(TypeError, match="`ipu` .test_contexts.py"), xljax.ipu(index):
            pass


def test_names_and_scopes_are_strings(ir):
    with pytest.raises(TypeError, match="must be a string, not 0"), xljax.name_scope(0):
        pass
    with pytest.raises(TypeError, match="must be a string, not 3"):
        xljax.variable(1.0, name=3)
