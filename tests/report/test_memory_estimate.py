"""Live memory, against sums worked out by hand. `K` is the size of `vector()`."""

import numpy as np
import pytest

import xljax
from xljax import ops, transforms
from xljax.device import Target
from xljax.errors import ProgramError
from xljax.report import estimate

K = 1024


def vector(name="w"):
    return xljax.variable(np.zeros(256, np.float32), name=name)


def live(ir, ipu=0):
    return [size / K for size in estimate(ir).ipus[ipu].live_bytes]


def test_a_tensor_lives_from_its_producer_to_its_last_use(ir):
    a = ops.exp(vector())
    b = ops.sin(a)
    c = ops.cos(b)
    ops.relu(a + c)
    assert live(ir) == [2, 3, 4, 4, 3]
    (usage,) = estimate(ir).ipus
    assert (usage.variable_bytes, usage.peak_bytes) == (K, 4 * K)
    assert usage.peak_op == f"cos ({c.source})"


def test_views_and_in_place_ops_add_nothing_but_keep_their_storage_alive(ir):
    w = vector()
    half = ops.slice_(ops.relu_(ops.exp(w).reshape_((2, 128))), 0, 1, axis=0)
    ops.sin(w)
    ops.cos(half)
    assert live(ir) == [2, 2, 2, 2, 3, 2.5]


def test_each_ipu_holds_its_own_variables_constants_and_copies(ir):
    x = ops.exp(vector())
    with xljax.ipu(2):
        x.copy_to_ipu(2) * vector("v") + xljax.constant(np.zeros(256, np.float32))
    first, idle, last = estimate(ir).ipus
    assert (first.variable_bytes, first.constant_bytes, first.peak_bytes) == (K, 0, 2 * K)
    assert (last.variable_bytes, last.constant_bytes, last.peak_bytes) == (K, K, 4 * K)
    assert (idle.ipu, idle.peak_bytes, idle.peak_op) == (1, 0, None)
    assert live(ir, 0) == [2, 2, 1, 1]


def test_a_load_takes_its_size_once_even_when_merged(ir):
    stream = xljax.h2d_stream((512,), xljax.float16)
    buffer = xljax.remote_buffer((256,), xljax.int32)
    offset = xljax.variable(np.zeros((), np.uint32))
    with transforms.merge_exchange():
        ops.host_load(stream), ops.remote_load(buffer, offset)
    assert estimate(ir).ipus[0].peak_bytes == 2 * K + 4


def test_sharded_variables_count_their_shard_and_remote_ones_nothing():
    ir = xljax.Ir(replication=4)
    with ir.main_graph:
        _, shard = xljax.replica_sharded_variable(np.zeros((2, 511), np.float32), name="s")
        ops.collectives.replicated_all_gather(ops.relu_(shard))
        buffer = xljax.remote_buffer((256,), xljax.float32, entries=3)
        xljax.remote_variable(np.zeros(256, np.float32), buffer, 1, name="r")
    report = estimate(ir)
    assert report.ipus[0].variable_bytes == K
    assert report.ipus[0].peak_bytes == K + 8 + 2 * 511 * 4  # with the constant offsets
    assert [(r.bytes, r.variables) for r in report.remote] == [(K, ("s",)), (3 * K, ("r",))]
    assert report.remote_bytes == 4 * K


def test_a_call_adds_its_temporaries_to_what_the_caller_holds(ir):
    w = vector()
    graph = ir.create_graph(lambda x: ops.sum(ops.sin(ops.exp(x))), w)
    held = ops.cos(w)
    ops.call(graph, w)
    ops.relu_(held)
    assert live(ir) == [2, 3, 4, 3 + 4 / K, 2 + 4 / K, 2]
    assert estimate(ir).ipus[0].peak_op.startswith("sin")


def test_an_overwritten_argument_is_copied_unless_it_is_passed_by_reference():
    def by_value(x):
        ops.relu_(x)

    def by_ref(x: xljax.TensorByRef):
        ops.relu_(x)

    def through_a_call(x):
        ops.call(x.ir.create_graph(by_ref, x), x)

    for function, peak in [(by_value, 2 * K), (by_ref, K), (through_a_call, 2 * K)]:
        with (ir := xljax.Ir()).main_graph:
            ops.call(ir.create_graph(function, w := vector()), w)
        assert estimate(ir).ipus[0].peak_bytes == peak


@pytest.mark.parametrize(("count", "peak"), [(0, 2), (1, 4), (1000, 4)])
def test_a_loop_holds_what_it_carries_and_one_iteration(ir, count, peak):
    w = vector()
    ops.repeat(ir.create_graph(lambda x: ops.sin(ops.exp(x)), w), count, w)
    assert estimate(ir).ipus[0].peak_bytes == peak * K


def test_a_conditional_peaks_in_its_larger_branch(ir):
    w = vector()
    small = ir.create_graph(ops.exp, w)
    large = ir.create_graph(lambda x: ops.exp(x) + ops.sin(x), w)
    ops.conditional(xljax.variable(True), small, large, [w], [w])
    assert estimate(ir).ipus[0].peak_bytes == 4 * K + 1


def test_calls_nested_to_an_astronomical_length_are_counted_exactly(ir):
    def twice(x, inner):
        return ops.call(inner, *ops.call(inner, x))

    w = vector()
    graph = ir.create_graph(ops.exp, w)
    for _ in range(80):
        graph = ir.create_graph(twice, w, graph)
    ops.call(graph, w)
    report = estimate(ir)
    assert report.flops == 256 * 2**80
    assert report.steps[-1] == 3 * 2**80 - 1
    assert len(report.steps) <= 1000
    # Each level holds its first result during its second call.
    assert report.ipus[0].peak_bytes == max(report.ipus[0].live_bytes) == 82 * K
    assert "3.1e+26 FLOPs" in report._repr_html_()


def test_a_program_too_large_to_run_is_held_against_its_target(ir):
    x = ops.init((2**20, 2**20), xljax.float16)
    ops.softmax(x @ x, axis=1)
    (usage,) = estimate(ir).ipus
    assert (usage.peak_bytes, usage.capacity_bytes, usage.fits) == (2**42, 1472 * 624 * K, False)
    assert "too large" in str(estimate(ir))
    assert estimate(ir, "ipu1").ipus[0].capacity_bytes == 304 * K * K
    assert estimate(ir, Target(tiles_per_ipu=4)).ipus[0].capacity_bytes == 4 * 624 * K


def test_mistakes_are_named(ir):
    with pytest.raises(TypeError, match="takes an Ir"):
        estimate(ir.main_graph)
    with pytest.raises(TypeError, match="must be a Target"):
        estimate(ir, 2)
    with pytest.raises(ProgramError, match="not the name of a system"):
        estimate(ir, "gpu")
    with xljax.ipu(-1):
        ops.exp(vector())
    with pytest.raises(ProgramError, match=r"`exp` \(test_memory_estimate.py:\d+\) must be on"):
        estimate(ir)
