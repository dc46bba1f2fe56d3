import numpy as np
import pytest

import xljax
from helpers import floats, store
from programs import accumulator, assert_same
from xljax import ops, transforms
from xljax.errors import ProgramError, RunError


def watch(ir, items, feed=None):
    with xljax.Session(ir, "ipu_model", watch=items) as session:
        session.run(feed)
    return session.watched


def test_a_tensor_is_seen_as_its_op_left_it_and_a_variable_as_the_run_did(each_layout):
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream((3,), xljax.float32)
        w, idle = xljax.variable(np.ones(3), name="w"), xljax.variable(7, xljax.int64)
        x, two = ops.host_load(stream), xljax.constant(2.0)
        view = ops.slice_(x, 1, 3)
        doubled = ops.mul_(x, two)
        ops.add_(w, doubled)
        _, shard = xljax.replica_sharded_variable(np.float32([1, 2]))
        ops.mul_(shard, two)
        with xljax.execution_context(xljax.ExecutionContext.WeightsFromHostFragment):
            early = -w
    data = floats(2, 3)
    seen = watch(ir, [x, view, doubled, "w", w, idle, two, shard, early], {stream: data})
    assert_same(seen[shard], np.float32([[2], [4]]))
    assert_same(seen[early], -np.ones((2, 3), np.float32))
    assert_same(seen[x], data)
    assert_same(seen[view], data[:, 1:])
    assert_same(seen[doubled], 2 * data)
    assert_same(seen["w"], 1 + 2 * data)
    assert_same(seen[w], 1 + 2 * data)
    assert_same(seen[idle], np.int64([7, 7]))
    assert_same(seen[two], np.float32([2, 2]))


def test_each_execution_in_calls_and_loops_has_a_row(each_layout):
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream((), xljax.int32)
        x = ops.host_load(stream)
        double = ir.create_graph(lambda h: h * 2, x)
        twice = ir.create_graph(lambda x: ops.repeat(double, 2, x)[0] + 1, x)
        never = ir.create_graph(lambda x: -x, x)
        ops.repeat(never, 0, x)
        ops.call(double, ops.repeat(twice, 2, x)[0])
    seen = watch(ir, ["h", double.outputs[0], never.outputs[0]], {stream: [1, 10]})
    expected = np.int32([[1, 2, 5, 10, 21], [10, 20, 41, 82, 165]]).T
    assert_same(seen["h"], expected)
    assert_same(seen[double.outputs[0]], 2 * expected)
    assert seen[never.outputs[0]].shape == (0, 2)


def test_rows_that_a_conditional_skips_are_masked(each_layout):
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream((), xljax.int32)
        n = ops.host_load(stream)
        halve, grow = ir.create_graph(lambda n: n / 2, n), ir.create_graph(lambda n: 3 * n + 1, n)

        def collatz(n):
            odd = ops.cast(n % 2, xljax.bool)
            return ops.conditional(odd, grow, halve, [n], [n])

        ops.repeat(ir.create_graph(collatz, n), 3, n)
    seen = watch(ir, grow.outputs[0], {stream: [3, 8]})[grow.outputs[0]]
    assert seen.T.tolist() == [[10, 16, None], [None, None, None]]


def test_gradients_float8_and_empty_tensors_can_be_watched(ir):
    x = xljax.variable([1.0, 2.0])
    square = ir.create_graph(lambda x: x * x, x)
    grad = transforms.autodiff(square)
    site = ops.call_with_info(square, x)
    ops.call(grad.graph, np.ones(2, np.float32), inputs_dict=grad.inputs_dict(site))
    tiny = ops.pow2scale_cast_to_fp8(x, xljax.constant(0), xljax.float8_143)
    empty = -x[:0]
    seen = watch(ir, [grad.graph.outputs[0], tiny, empty])
    assert_same(seen[grad.graph.outputs[0]], np.float32([2, 4]))
    assert_same(seen[tiny].view(np.uint8), np.uint8([0x40, 0x48]))
    assert_same(seen[empty], np.zeros(0, np.float32))


def test_the_values_are_those_of_the_last_run_and_earlier_ones_stay():
    ir, w, x, _ = accumulator()
    session = xljax.Session(ir, watch=[w])
    with pytest.raises(RunError, match="only after a run"):
        session.watched  # noqa: B018
    history = []
    with session:
        for _ in range(2):
            session.run({x: [1.0, 1.0]})
            history.append(session.watched[w])
    assert np.stack(history).tolist() == [[2, 3], [3, 4]]


def test_watching_and_debugging_leave_the_program_and_its_results_alone():
    ir, w, x, y = accumulator()
    before = str(ir), str(ir.to_jaxpr())
    with xljax.Session(ir, watch=[w], debug_nans=True) as session:
        assert {s: a.tolist() for s, a in session.run({x: [1.0, 1.0]}).items()} == {y: [2, 3]}
    assert (str(ir), str(ir.to_jaxpr())) == before
    plain = xljax.device.compile(ir).phases[xljax.ExecutionContext.Normal].program
    assert (str(plain.jaxpr), plain.results) == (before[1], (w, y))


def test_what_cannot_be_watched_is_refused(ir):
    x = xljax.variable(1.0)
    first, second, uncalled = (ir.create_graph(lambda h: -h, x) for _ in range(3))
    store(ops.call(second, *ops.call(first, x))[0])
    remote = xljax.remote_variable(1.0, xljax.remote_buffer((), xljax.float32))
    with xljax.execution_context(xljax.ExecutionContext.WeightsToHostFragment):
        late = -x
    for item, error, message in [
        ("loss", ValueError, "no tensor named 'loss'"),
        ("neg", ValueError, "but there is 'negate_out'"),
        ("h", ValueError, "give the tensor or its id"),
        (3, TypeError, "takes tensors or their names"),
        (uncalled.outputs[0], ProgramError, "never calls.* the id of one: .*negate_out"),
        (remote, ProgramError, "lives in a remote buffer"),
        (late, ProgramError, "not in a run"),
    ]:
        with pytest.raises(error, match=message):
            xljax.Session(ir, watch=[item])


def test_a_tensor_of_another_ir_and_a_recording_too_large_are_refused():
    ir = xljax.Ir()
    with ir.main_graph:
        x = xljax.variable(np.zeros(10**5))
        body = ir.create_graph(lambda h: -h, x)
        ops.repeat(body, 10**9, x)
    with pytest.raises(ProgramError, match="1,000,000,000 values of the watched `h`"):
        xljax.Session(ir, watch=["h"])
    with pytest.raises(ProgramError, match="another Ir"):
        xljax.Session(accumulator().ir, watch=[x])
