"""A scalar that is sharded is gathered into a scalar again, without the padding."""

import copy

import numpy as np
import pytest

import xljax
from helpers import gradients, run
from xljax import ops, transforms
from xljax.errors import ProgramError
from xljax.ops import collectives as cc
from xljax.ops import var_updates as vu

REPLICAS = 4
PLAIN = xljax.TensorSpec((1,), xljax.float32)


def shard_of(value):
    return xljax.replica_sharded_variable(np.float32(value))[1]


def remote(buffer, value):
    xljax.remote_replica_sharded_variable(np.float32(value), buffer)
    return buffer


def stored(shard):
    buffer = xljax.replica_sharded_buffer((), xljax.float32)
    ops.remote_store(buffer, 0, shard)
    return ops.remote_load_(buffer, 0, ops.init(**PLAIN))


def through_declared_input(shard):
    graph = xljax.gir().create_empty_graph()
    with graph:
        xljax.graph_output(
            -xljax.graph_input(shard.shape, shard.dtype, meta_shape=shard.meta_shape)
        )
    return ops.call(graph, shard)[0]


def doubled_twice(shard):
    return ops.repeat(xljax.gir().create_graph(lambda t: t + t, shard), 2, shard)[0]


def gradient_of_square(shard):
    return gradients(lambda t: cc.replicated_all_gather(t) ** 2, [shard])[1][0]


SIXES = [
    lambda: shard_of(6),
    lambda: ops.remote_load(remote(xljax.replica_sharded_buffer((), xljax.float32), 6), 0),
    lambda: ops.remote_load(remote(xljax.remote_buffer((1,), xljax.float32), 6), 0),
    lambda: cc.replicated_reduce_scatter(xljax.constant(1.5), "add", None, True),
    lambda: cc.replica_sharded_slice(xljax.constant(6.0)),
    lambda: stored(shard_of(6)),
    lambda: xljax.constant([2.0]) * shard_of(3),
    lambda: ops.where(ops.isfinite(shard_of(1)), *map(xljax.constant, ([6.0], [0.0]))),
    lambda: ops.cast(ops.cast(shard_of(6), xljax.float16), xljax.float32),
    lambda: vu.accumulate_(ops.init(**copy.copy(shard_of(0).spec)), shard_of(3), 2),
    lambda: through_declared_input(shard_of(-6)),
    lambda: doubled_twice(shard_of(1.5)),
    lambda: gradient_of_square(shard_of(3)),
]


def test_every_way_to_a_sharded_scalar_gathers_into_the_scalar(each_layout):
    def build():
        shards = [make() for make in SIXES]
        assert all(t.meta_shape and t.meta_shape == () and t.shape == (1,) for t in shards)
        return [cc.replicated_all_gather(t) for t in shards]

    assert [x.tolist() for x in run(build, replicas=REPLICAS)] == [[6] * REPLICAS] * len(SIXES)


def test_a_scalar_is_gathered_inside_a_graph_and_has_a_scalar_gradient():
    def build():
        def square(t):
            shard = cc.replica_sharded_slice(t)
            return cc.replicated_all_gather(shard * shard)

        (y,), (dx,) = gradients(square, [xljax.constant(3.0)])
        return y, dx

    assert [x.tolist() for x in run(build, replicas=REPLICAS)] == [[9] * REPLICAS, [6] * REPLICAS]


def test_the_gathers_of_a_scalar_decide_how_it_fills_a_hand_made_buffer():
    def build():
        shard = ops.remote_load(remote(xljax.remote_buffer((1,), xljax.float32), 6), 0)
        return cc.replicated_all_gather(shard, group=xljax.gir().replica_grouping(group_size=2))

    assert run(build, replicas=REPLICAS).tolist() == [6] * REPLICAS


def test_gathering_a_scalar_over_groups_that_lack_it_is_refused():
    def build():
        pairs = xljax.gir().replica_grouping(group_size=2)
        return cc.replicated_all_gather(cc.replica_sharded_slice(xljax.constant(6.0)), group=pairs)

    with pytest.raises(ProgramError, match="Give both the same `group`"):
        run(build, replicas=REPLICAS)


def test_a_scalar_is_told_from_other_tensors_and_shards_of_one_element():
    ir = xljax.Ir(replication=REPLICAS)
    with ir.main_graph:
        shard, plain = shard_of(1), ops.init((1,), xljax.float32, meta_shape=())
        assert cc.replicated_all_gather(plain).shape == (REPLICAS,)
        assert cc.replicated_all_gather(shard, output_shape="concat").shape == (REPLICAS,)
        assert (shard + shard_of([1])).meta_shape == (1,)
        with pytest.raises(ProgramError, match="different meta shapes"):
            shard + shard_of([1, 2, 3])
        with pytest.raises(ValueError, match="does not have the meta shape"):
            remote(xljax.replica_sharded_buffer((), xljax.float32), [1, 2, 3])
        total = plain + shard
    shards = transforms.ShardTracer(ir).trace(shard).shards
    assert total in shards
    assert plain not in shards
