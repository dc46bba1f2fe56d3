"""Groups of shards, and gathers that cannot undo their scatters."""

import inspect

import numpy as np
import pytest

import xljax
from helpers import floats, run, store
from popart._internal.ir.sharding import (
    ReplicatedTensorShardingOpInfo,
    ReplicatedTensorShardingTracer,
)
from xljax import TensorByRef, ops
from xljax.errors import InternalError, ProgramError
from xljax.ops import collectives as cc
from xljax.ops import var_updates
from xljax.transforms import Ports, ShardTracer, merge_exchange


@pytest.fixture
def ir():
    program = xljax.Ir(replication=4)
    with program.main_graph, xljax.in_sequence():
        yield program


def shard(whole=(2, 4)):
    return ops.init((2,), xljax.float32, meta_shape=whole)


def call(function, *ts):
    return ops.call(xljax.gir().create_graph(function, *ts), *ts)


def repeat(function, count, *ts):
    return ops.repeat(xljax.gir().create_graph(function, *ts), count, *ts)


def choose(cond, if_true, if_false, *ts):
    first, second = (xljax.gir().create_graph(branch, *ts) for branch in (if_true, if_false))
    return ops.conditional(xljax.constant(cond), first, second, ts, ts)[0]


def test_merged_loads_stay_apart_unless_they_share_a_buffer():
    shapes = [(5, 5, 3)] * 3 + [(10, 12, 4)]
    data = [floats(4, *shape, seed=i) for i, shape in enumerate(shapes)]
    ir = xljax.Ir(replication=4)
    with ir.main_graph:
        shared = xljax.replica_sharded_buffer(shapes[0], xljax.float32, entries=2)
        own = [xljax.replica_sharded_buffer(shapes[i], xljax.float32) for i in (1, 3)]
        slots = [(shared, 0), (own[0], 0), (shared, 1), (own[1], 0)]
        variables = [
            xljax.remote_replica_sharded_variable(d[0], *slot) for d, slot in zip(data, slots)
        ]
        with merge_exchange():
            loaded = [ops.remote_load(*slot) for slot in slots]
        scattered, updated, before, after = [], [], [], []
        with xljax.in_sequence():
            for t, d in zip(loaded, data):
                full = xljax.variable(d, replica_grouping=ir.replica_grouping(group_size=1))
                before.append(store(t))
                scattered.append(cc.replicated_reduce_scatter(full, "add", None, True))
                updated.append(var_updates.copy_var_update_(t, scattered[-1]))
                after.append(store(t))

    (merged,) = {t.producer for t in loaded}
    assert (merged.operator.name, len(merged.inputs), len(merged.outputs)) == (
        "multi_exchange",
        8,
        4,
    )
    tracer = ReplicatedTensorShardingTracer(ir)
    assert not tracer.hasGroup(updated[0].id)
    for t in updated:
        tracer.trace({t})
    for ts in (updated, loaded, scattered, variables, merged.inputs[::2]):
        assert [tracer.getGroup(t.id).id for t in ts] == [0, 1, 0, 2]

    first, last = tracer.getGroup(updated[0].id), tracer.getGroup(updated[3].id)
    assert (first.shape, first.metaShape, last.shape) == ([19], [5, 5, 3], [120])
    rows = (merged.inputs[::2], loaded, scattered, updated)
    assert first.shardedTensorIds == {ts[i].id for ts in rows for i in (0, 2)}
    assert first.remoteTensorIds == {variables[0].id, variables[2].id}
    assert first.collectiveLinkedTensorIds == set()
    assert first.collectiveOpIds.keys() == {scattered[i].producer.id for i in (0, 2)}
    assert first.exchangeOpIds[merged.id] == (merged.id, {0, 4}, {0, 2})
    assert tracer.getGroup(ReplicatedTensorShardingOpInfo(merged.id, {6}, {3})) is last
    assert not tracer.hasGroup(ReplicatedTensorShardingOpInfo(merged.id, {0, 2}, set()))
    with pytest.raises(InternalError, match="No group"):
        tracer.getGroup("unknown")

    with xljax.Session(ir, "ipu_model") as session:
        results = session.run()
    for d, old, new in zip(data, before, after):
        for stream, whole in ((old, d[0]), (new, d.sum(0))):
            padded = np.pad(whole.ravel(), (0, -whole.size % 4))
            np.testing.assert_allclose(results[stream].ravel(), padded, atol=1e-5)


def test_elementwise_ops_and_updates_connect_shards(ir):
    w, m, v, g = shard(), shard(), shard(), shard()
    plain, scale = ops.init((2,), xljax.float32), ops.init((1,), xljax.float32, meta_shape=(2,))
    members = [w, m, v, g, var_updates.accumulate_(m, g, scale)]
    members.append(var_updates.adam_updater(m, v, w, weight_decay=0.1))
    for step in (ops.relu, ops.detach, cc.replicated_all_reduce, lambda t: t * scale + plain):
        members.append(step(members[-1]))
    members.append(ops.cast(members[-1], xljax.float16))
    beyond_plain = shard() + plain
    group = ShardTracer(ir).trace(g)
    assert {*members, beyond_plain} <= set(group.shards)
    assert {plain, scale}.isdisjoint(group.shards)
    assert list(group.collectives.values()) == [Ports({0}, {0})]


def test_every_elementwise_function_connects_its_operand_and_its_result(ir):
    unary = """
        abs ceil clip cos exp floor gelu geluerf identity isfinite isinf isnan log logical_not
        negate print_tensor relu_ rsqrt sigmoid sign sin sqrt swish tanh
    """
    binary = "add_ div equal fmod greater less maximum minimum mul pow scaled_add sub"
    pairs = [(t := shard(), getattr(ops, name)(t)) for name in unary.split()]
    pairs += [(t := shard(), getattr(ops, name)(shard(), t)) for name in binary.split()]
    pairs.append((t := shard(), ops.where(ops.isnan(shard()), shard(), t)))
    tracer = ShardTracer(ir)
    assert [y.producer for x, y in pairs if y not in tracer.trace(x).shards] == []


def test_other_ops_end_a_group(ir):
    t = shard()
    whole = cc.replicated_all_gather(t)
    apart = [cc.replica_sharded_slice(whole), ops.softmax(t, 0), t.copy_to_ipu(1), shard()]
    tracer = ShardTracer(ir)
    assert tracer.trace(t).shards == [t]
    assert tracer.group_at(whole.producer, Ports(inputs=frozenset({0}))) is tracer.group_of(t)
    assert tracer.group_at(whole.producer, Ports(outputs=frozenset({0}))) is None
    assert tracer.trace(whole) is None
    assert [tracer.trace(u).id for u in (*apart, t)] == [1, 2, 3, 4, 0]


def test_calls_connect_all_their_sites_but_not_their_operands(ir):
    a, b, c, d = (shard() for _ in range(4))
    graph = ir.create_graph(lambda x, y: (-y, -x), a, b)
    (from_b, from_a), (from_d, from_c) = ops.call(graph, a, b), ops.call(graph, c, d)
    tracer = ShardTracer(ir)
    assert {a, c, from_a, from_c, graph.inputs[0], graph.outputs[1]} == set(tracer.trace(a).shards)
    assert {d, from_b, from_d} <= set(tracer.trace(b).shards)


def test_loops_connect_what_they_carry_and_conditionals_both_branches(ir):
    start, invariant, unused, left, right = (shard() for _ in range(5))
    (looped,) = repeat(lambda x, y, z: -y, 2, start, invariant, unused)
    chosen = choose(True, lambda x, y: -x, lambda x, y: -y, left, right)
    tracer = ShardTracer(ir)
    assert {invariant, looped} <= set(tracer.trace(start).shards)
    assert {right, chosen} <= set(tracer.trace(left).shards)
    assert tracer.group_of(unused) is None


def test_a_buffer_connects_matching_shards_in_any_graph_at_any_offset(ir):
    buffer = xljax.replica_sharded_buffer((2, 4), xljax.float32, entries=3)
    stored, other = shard(), shard((8,))
    ops.remote_store(buffer, 0, stored)
    ops.remote_store(buffer, 1, other)
    (loaded,) = call(lambda: ops.remote_load(buffer, 2))
    group = ShardTracer(ir).trace(stored)
    assert loaded in group.shards
    assert other not in group.shards


def test_a_wrong_meta_shape_on_the_way_is_only_logged(ir, caplog):
    t, other = shard(), shard((8,))
    var_updates.copy_var_update_(t, other)
    assert other not in ShardTracer(ir).trace(t).shards
    assert other.describe() in caplog.text


def test_start_tensors_must_belong_together(ir):
    a, b, c, odd = shard(), shard(), shard(), shard((8,))
    tracer = ShardTracer(ir)
    tracer.trace(a)
    tracer.trace(b)
    for starts, message in [((a, b), "several"), ((a, c), "partly"), ((c, odd), "shapes")]:
        with pytest.raises(InternalError, match=message):
            tracer.trace(*starts)
    assert len(tracer.groups) == 2


def test_a_long_chain_needs_no_recursion(ir):
    t = first = shard()
    for _ in range(3000):
        t = -t
    assert first in ShardTracer(ir).trace(t).shards


PAIRS, STRIDED, ALL = (1, 2), (2, 2), (1, 4)
X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def scatter(t, grouping):
    return cc.replicated_reduce_scatter(t, "mean", xljax.gir().replica_grouping(*grouping), True)


def gather(t, grouping):
    return cc.replicated_all_gather(t, group=xljax.gir().replica_grouping(*grouping))


def overwrite(t: TensorByRef, new):
    var_updates.copy_var_update_(t, new)


def through_a_reference(t):
    call(overwrite, target := ops.init(**t.spec), t)
    return target


def through_an_update(t):
    var_updates.accumulate_(target := ops.init(**t.spec), t)
    return target


def through_a_buffer(t):
    buffer = xljax.remote_buffer(t.shape, t.dtype, 2)
    buffer.meta_shape = t.meta_shape
    ops.remote_store(buffer, 1, t)
    return ops.remote_load(buffer, 1)


def run_on_x(build):
    return np.asarray(run(build, np.stack([X] * 4), replicas=4))


ROUTES = {
    "directly": lambda t, finish: finish(t),
    "elementwise": lambda t, finish: finish(ops.relu(t * 1 + 0)),
    "update": lambda t, finish: finish(through_an_update(t)),
    "reference": lambda t, finish: finish(through_a_reference(t)),
    "buffer": lambda t, finish: finish(through_a_buffer(t)),
    "call": lambda t, finish: finish(*call(ops.relu, t)),
    "in a call": lambda t, finish: call(lambda u: call(finish, u), t)[0],
    "loop": lambda t, finish: finish(*repeat(ops.relu, 1000, t)),
    "second iteration": lambda t, finish: repeat(
        lambda _, old, new: (finish(old), new), 2, xljax.constant(X), ops.init(**t.spec), t
    )[0],
    "branches": lambda t, finish: finish(choose(True, ops.relu, ops.negate, t)),
    "in a branch": lambda t, finish: choose(True, finish, finish, t),
    "all-reduce": lambda t, finish: finish(
        cc.replicated_all_reduce(t, "mean", xljax.gir().replica_grouping(*STRIDED))
    ),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_gather_over_another_grouping_is_reported_with_both_lines(route):
    with pytest.raises(ProgramError, match="stride 2, but .* stride 1") as caught:
        run_on_x(lambda x: route(scatter(x, PAIRS), lambda t: gather(t, STRIDED)))
    for function in (scatter, gather):
        assert f"test_sharding.py:{inspect.getsourcelines(function)[1] + 1})" in str(caught.value)


def test_a_gather_over_too_few_replicas_names_the_slice():
    with pytest.raises(ProgramError, match="groups of 2 .* `replica_sharded_slice` .* groups of 4"):
        run_on_x(lambda x: gather(cc.replica_sharded_slice(x), PAIRS))


def test_every_route_gives_the_whole_back_with_a_fitting_grouping():
    def build(x):
        return [
            route(scatter(x, PAIRS), lambda t, grouping=grouping: gather(t, grouping))
            for route in ROUTES.values()
            for grouping in (PAIRS, ALL)  # which starts with one pair
        ]

    np.testing.assert_array_equal(run_on_x(build), np.broadcast_to(X, (2 * len(ROUTES), 4, 2, 3)))


def test_what_may_be_right_is_not_refused():
    def build(x):
        def both():
            return scatter(x, PAIRS), scatter(x, STRIDED)

        a, b = both()
        shared = xljax.gir().create_graph(ops.relu, a)
        yield gather(*ops.call(shared, a), PAIRS)
        yield gather(*ops.call(shared, b), STRIDED)

        buffer = xljax.replica_sharded_buffer(x.shape, x.dtype, shard_over=2, entries=2)
        ops.remote_store(buffer, 0, a)
        ops.remote_store(buffer, 1, b)
        yield gather(ops.remote_load(buffer, 0), PAIRS)
        call(lambda t: ops.remote_store(buffer, 0, t), b)
        yield gather(ops.remote_load(buffer, 0), STRIDED)
        ops.remote_store(buffer, 1, a)
        ops.remote_store(buffer, xljax.variable(1), b)
        yield gather(ops.remote_load(buffer, 1), STRIDED)

        yield gather(choose(False, lambda p, q: p, lambda p, q: q, a, b), STRIDED)
        for count in (0, 1, 2, 7):
            first, _ = repeat(lambda p, q: (q, p), count, a, b)
            yield gather(first, STRIDED if count % 2 else PAIRS)

        for write in (
            overwrite,
            lambda p, q: call(overwrite, p, q),
            lambda p, q: repeat(overwrite, 2, p, q),
            lambda p, q: overwrite(ops.reshape_(p, (3, 1)), q.reshape((3, 1))),
        ):
            a, b = both()
            write(a, b)
            yield gather(a, STRIDED)

    results = run_on_x(lambda x: list(build(x)))
    np.testing.assert_array_equal(results, np.broadcast_to(X, (14, 4, 2, 3)))
