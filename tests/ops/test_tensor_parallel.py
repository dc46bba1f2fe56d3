"""The two all-reduces that go around a computation which is split over replicas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import equations, floats, gradients, run, store
from xljax import ops
from xljax.errors import ProgramError
from xljax.ops.collectives import replicated_all_reduce_identical_grad_inputs as leave
from xljax.ops.collectives import replicated_all_reduce_identical_inputs as enter


@pytest.mark.parametrize(("stride", "size"), [(None, 4), (1, 2), (2, 2)])
def test_a_split_mlp_has_the_values_and_gradients_of_the_whole(each_layout, stride, size):
    replica = np.arange(4)
    rank = replica // (stride or 1) % size
    group = replica % 2 if stride == 2 else replica // size
    xs, ups, downs = floats(2, 3, 5), floats(size, 5, 2, seed=1), floats(size, 2, 5, seed=2)

    def split(x, up, down):
        members = stride and xljax.gir().replica_grouping(stride, size)
        return ops.tanh(x + leave(ops.tanh(enter(x, group=members) @ up) @ down, group=members))

    def whole(x, ups, downs):
        return jnp.tanh(x + jnp.tanh(x @ jnp.hstack(ups)) @ jnp.vstack(downs))

    actual = run(
        lambda *ts: sum(gradients(split, ts), ()), xs[group], ups[rank], downs[rank], replicas=4
    )
    for r in replica:
        y, pullback = jax.vjp(whole, xs[group[r]], ups, downs)
        dx, dups, ddowns = pullback(jnp.ones_like(y))
        for got, expected in zip(actual, (y, dx, dups[rank[r]], ddowns[rank[r]]), strict=True):
            np.testing.assert_allclose(got[r], expected, rtol=1e-4, atol=1e-5)


def test_the_pair_communicates_once_in_each_direction():
    ir = xljax.Ir(replication=2)
    with ir.main_graph:
        (y,), (dx,) = gradients(lambda x: leave(ops.tanh(enter(x))), [xljax.variable(1.0)])
        store(y + dx)
    assert sum("all_reduce" in e.primitive.name for e in equations(ir.to_jaxpr())) == 2


@pytest.mark.parametrize("function", [enter, leave])
def test_only_the_sum_has_a_gradient(ir, function):
    with pytest.raises(ProgramError, match=rf'{function.__name__}.* only for "add"'):
        gradients(lambda x: function(x, "max"), [xljax.variable(1.0)])
