"""Custom ops that call the host: whatever the host does, no state is lost."""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

import xljax
from helpers import run, store
from xljax import ops
from xljax.errors import RunError
from xljax.ops.collectives import replicated_all_reduce


def refuse_negatives(x):
    if x < 0:
        raise KeyError("a negative number")
    return x


def until_done(x):
    def is_done(x):
        return np.asarray(refuse_negatives(x) >= 0)

    def body(_):
        return jax.pure_callback(is_done, jax.ShapeDtypeStruct((), bool), x)

    return x * lax.while_loop(lambda done: ~done, body, False)


def fill(context, out, x):
    np.asarray(out)[...] = refuse_negatives(np.asarray(x))


FAILING = {
    "buffer": lambda x: buffer_callback(fill, jax.ShapeDtypeStruct((), x.dtype))(x),
    "pure": lambda x: jax.pure_callback(refuse_negatives, x, x),
    "io": lambda x: io_callback(refuse_negatives, x, x),
    "debug": lambda x: (jax.debug.callback(refuse_negatives, x), x)[1],
    "shape": lambda x: jax.pure_callback(lambda x: np.ones(2, "f") if x < 0 else x, x, x),
    "equinox": lambda x: eqx.error_if(x, x < 0, "a negative number"),
    "while": until_done,
}


@pytest.mark.usefixtures("each_layout")
@pytest.mark.parametrize("kind", FAILING)
def test_a_run_whose_callback_fails_on_one_replica_is_undone(kind):
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        w, (whole, shard) = xljax.variable(0.0), xljax.replica_sharded_variable(np.zeros(2))
        buffer, xs = xljax.remote_buffer((), xljax.float32), xljax.h2d_stream((), xljax.float32)
        ops.remote_store(buffer, 0, count := ops.remote_load(buffer, 0) + 1)
        total = replicated_all_reduce(xljax.custom_op(FAILING[kind])(ops.host_load(xs)))
        ops.add_(w, total), ops.add_(shard, total)
        counts = store(count)
    with xljax.Session(ir, "ipu_model") as session:
        session.run({xs: [1.0, 2.0]})
        with pytest.raises(RunError, match=r"(?s)(negative number|declared).*test_callbacks.py"):
            session.run({xs: [1.0, -1.0]})
        assert session.run({xs: [10.0, 20.0]})[counts].tolist() == [2, 2]
    assert session.get_tensor_data(w) == 33
    assert session.get_tensor_data(whole).tolist() == [33, 33]


@pytest.mark.usefixtures("each_layout")
def test_ordered_callbacks_keep_each_replicas_order():
    calls = []

    @xljax.custom_op
    def tell(x, number):
        jax.debug.callback(lambda x: calls.append((int(x) % 10, number)), x, ordered=True)

    def build(x):
        tell(x + 10 * replicated_all_reduce(x), 0)  # which is ready later than the next
        tell(x, 1)
        ops.repeat(x.ir.create_graph(lambda x: tell(x, 2), x), 2, x)
        return x

    run(build, np.int32([1, 2]), replicas=2)
    assert sorted(calls, key=lambda call: call[0]) == [*itertools.product([1, 2], [0, 1, 2, 2])]


def test_an_ordered_io_callback_beside_remote_memory_is_spread_or_refused_by_name():
    def build(x, layout):
        x.ir.options.replica_layout = layout
        ops.remote_store(buffer := xljax.remote_buffer((), x.dtype, 10**5), 0, x)
        double = xljax.custom_op(lambda x: io_callback(lambda x: 2 * x, x, x, ordered=True))
        return double(ops.remote_load(buffer, 0))

    assert run(lambda x: build(x, "auto"), np.int32([1, 2]), replicas=2).tolist() == [2, 4]
    with pytest.raises(xljax.errors.ProgramError, match="test_callbacks.py.* has an ordered"):
        run(lambda x: build(x, "packed"), np.int32([1, 2]), replicas=2)
