"""Exact gradients of collectives, against JAX's for one function of all replicas' values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import floats, run
from xljax import TensorSpec, ops, transforms, trees
from xljax.errors import ProgramError, ProgramWarning
from xljax.ops import collectives as cc
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import TiledReduceScatter
from xljax.ops.collectives.transport import Groups
from xljax.testing import check_gradients
from xljax.transforms import Stage

MATRIX = TensorSpec((2, 3), xljax.float32)
REDUCTIONS = {
    "add": lambda ms: ms.sum(0),
    "mean": lambda ms: ms.mean(0),
    "mul": lambda ms: ms.prod(0),
    "min": lambda ms: ms.min(0),
    "max": lambda ms: ms.max(0),
    "square_add": lambda ms: (ms * ms).sum(0),
    "or": lambda ms: ms.any(0) * 1.0,
}
f, g = cc.replicated_all_reduce_identical_inputs, cc.replicated_all_reduce_identical_grad_inputs


def gradient(function, *xs, transform=lambda info: info, **options):
    """Add the gradient of a scalar function by its first argument, by default the exact one."""
    graph = xljax.gir().create_graph(function, *xs)
    options = {"collectives": "exact"} | options
    info = transform(transforms.autodiff(graph, grads_required=graph.inputs[:1], **options))
    site = ops.call_with_info(graph, *xs)
    return ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))[0]


def piece(x, k):
    return jnp.pad(x.ravel(), (0, -x.size % 3)).reshape(3, -1)[k]


def with_models(x, group):
    """Yield collectives over groups of 3, each with a function of all values and a rank."""
    for op, model in REDUCTIONS.items():
        yield cc.replicated_all_reduce(x, op, group), lambda ms, k, m=model: m(ms)
    for op in "add", "mean", "max":  # four elements, so the last piece is padding
        scattered = cc.replicated_reduce_scatter(x[:, :2], op, group)
        yield scattered, lambda ms, k, op=op: piece(REDUCTIONS[op](ms[..., :2]), k)
    yield TiledReduceScatter(Groups(6, 2, 3), 1)(x), lambda ms, k: ms.sum(0)[:, k]
    for axis in 0, 1:
        yield cc.replicated_all_gather(x, axis, group), lambda ms, k, a=axis: jnp.concat(ms, axis=a)
    yield cc.replicated_all_gather(x, 0, group, "meta_shape"), lambda ms, k: ms
    yield cc.replicated_slice(x, 1, group), lambda ms, k: ms[k][:, k]
    yield cc.replicated_slice(x.T, 0, group), lambda ms, k: ms[k][:, k]
    yield (shard := cc.replica_sharded_slice(x[:, :2], group)), lambda ms, k: piece(ms[k, :, :2], k)
    whole = cc.replicated_all_gather(shard, group=group)
    yield whole, lambda ms, k: jnp.concat([piece(ms[j, :, :2], j) for j in (0, 1)])
    yield cc.replicated_all_to_all(x, 1, 0, group), lambda ms, k: ms[:, :, k]
    yield cc.replicated_permute(x, [(0, 1), (1, 2)], group), lambda ms, k: ms[k - 1] * (k > 0)


def test_each_collective_has_exact_gradients_of_the_first_and_second_order():
    xs, ws, vs = floats(3, 6, 2, 3)
    xs[2, 0, 0], xs[2, 1, 1], xs[4, 1, 1] = 0, 3, 3  # a zero factor, and a tie
    ws, models = floats(6, 1), []

    def loss(x, w):
        ys, models[:] = zip(*with_models(x, xljax.gir().replica_grouping(2, 3)))
        y = ops.concat([y.flatten() for y in ys])
        return ops.sum(ops.sin(y * w + np.arange(y.nelms, dtype=np.float32)))

    def first_and_second(x, w, v):
        second = gradient(lambda x, w, v: ops.sum(gradient(loss, x, w) * v), x, w, v)
        return gradient(loss, x, w), second

    def total(xs):
        def of_member(ms, k, w):
            y = jnp.concat([model(ms, k).ravel() for model in models])
            return jnp.sin(y * w + jnp.arange(y.size)).sum()

        members = xs.reshape(3, 2, 2, 3).swapaxes(0, 1)[np.arange(6) % 2]
        return jax.vmap(of_member)(members, jnp.arange(6) // 2, ws).sum()

    actual = run(first_and_second, xs, ws, vs, replicas=6)
    expected = jax.jit(lambda: jax.jvp(jax.grad(total), [xs], [vs]))()
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


def mixed(x):
    return ops.tanh(cc.replicated_all_reduce(x * x, "mean") + cc.replicated_all_gather(x)[1:3])


def mixed_model(xs):
    return jnp.tanh((xs * xs).mean(0) + xs.reshape(4, 3)[1:3])[None].repeat(2, 0)


def test_the_mode_reaches_through_calls_loops_branches_and_recomputation():
    xs, ws = floats(2, 2, 2, 3)

    def build(x, w):
        ir = xljax.gir()
        inner, keep = ir.create_graph(mixed, x), ir.create_graph(ops.identity, x)
        branch = ir.create_graph(lambda t: ops.call(inner, t)[0], x)
        with pytest.warns(ProgramWarning, match='No gradient flows.*"exact"'):
            transforms.autodiff(inner)  # an earlier gradient in the other mode is not reused

        def loss(x, w):
            (x,) = ops.repeat(ir.create_graph(lambda t: ops.call(inner, t)[0], x), 2, x)
            return ops.sum(ops.conditional(xljax.constant(True), branch, keep, [x], [x])[0] * w)

        supplied = {inner: transforms.recompute(transforms.autodiff(inner, collectives="exact"))}
        return [
            gradient(loss, x, w),
            gradient(loss, x, w, transform=transforms.recompute),
            gradient(loss, x, w, called_graphs_grad_info=supplied, collectives="popxl"),
            trees.value_and_grad(loss, collectives="exact")(x, w)[1],
        ]

    expected = jax.jit(jax.grad(lambda xs: (mixed_model(mixed_model(mixed_model(xs))) * ws).sum()))
    np.testing.assert_allclose(run(build, xs, ws, replicas=2), [expected(xs)] * 4, atol=1e-5)


def test_a_pipeline_takes_the_mode():
    xs, ws = floats(2, 2, 2, 2, 3)  # by replica and micro-batch
    ws = ws[:, 0]

    def build(x, w):
        layer = xljax.gir().create_graph(lambda x, w: mixed(x * w), MATRIX, w)
        stages = [Stage(layer, x, w), Stage(layer, w, recompute=True)]
        return transforms.pipeline(stages, 2, grads_required=[w], collectives="exact").grads[w]

    def total(ws):
        return sum(mixed_model(mixed_model(xs[:, m] * ws) * ws).sum() for m in range(2)) / 2

    actual = run(build, xs, ws, replicas=2)
    np.testing.assert_allclose(actual, jax.jit(jax.grad(total))(ws), atol=1e-5)


def test_mixing_in_different_stages_of_a_pipeline_warns():
    with xljax.Ir(2).main_graph as graph:
        w = xljax.variable(floats(2, 3))
        first, second = (
            graph.ir.create_graph(lambda x, c=c: c(x), w) for c in (g, cc.replicated_all_reduce)
        )
        with pytest.warns(ProgramWarning, match="2 times too large"):
            transforms.pipeline(
                [Stage(first, w), Stage(second)], 2, grads_required=[w], collectives="exact"
            )


def test_an_operator_can_keep_its_exact_gradient_in_both_modes():
    def loss(x):
        return ops.sum(ReplicatedAllReduce(None, "add", exact=True)(x) * x)

    xs = floats(2, 3)
    actual = run(lambda x: gradient(loss, x, collectives="popxl"), xs, replicas=2)
    np.testing.assert_allclose(actual, [2 * xs.sum(0)] * 2, 1e-5)


def test_reductions_across_ipus_have_exact_gradients():
    def reduced(x, y):
        ts = [x, y.copy_to_ipu(1, 0)]
        return [t for op in REDUCTIONS for t in cc.all_reduce(ts, [0, 1], op)]

    check_gradients(xljax.Ir().create_graph(reduced, MATRIX, MATRIX), collectives="exact")


def test_the_identical_all_reduces_count_a_loss_once_in_both_modes():
    def loss(x, w):
        return ops.sum(g(f(x) * w))

    ws = floats(2, 3)
    actual = run(functools.partial(gradient, loss), np.ones_like(ws), ws, replicas=2)
    np.testing.assert_allclose(actual, [ws.sum(0)] * 2, 1e-5)


@pytest.mark.parametrize("summing", [cc.replicated_all_reduce, cc.replicated_all_gather])
@pytest.mark.parametrize("identical", [f, g])
def test_mixing_them_with_an_exact_sum_over_the_same_group_warns(summing, identical):
    ir = xljax.Ir(4)
    pairs = ir.replica_grouping(group_size=2)
    callee = ir.create_graph(lambda x: identical(x, group=pairs), MATRIX)

    def differentiate(function):
        graph = ir.create_graph(lambda x: function(*ops.call(callee, x)), MATRIX)
        transforms.autodiff(graph, collectives="exact")

    differentiate(lambda x: summing(x, group=pairs.transpose()))
    differentiate(lambda x: (x, summing(x.detach(), group=pairs)))
    differentiate(lambda x: cc.replicated_all_to_all(x, 0, 1, pairs))
    message = rf"{summing.__name__}\b.*{identical.__name__}.*2 times too large"
    with pytest.warns(ProgramWarning, match=message) as caught:
        differentiate(lambda x: summing(x, group=pairs))
    assert [warning.filename for warning in caught] == [__file__]


def test_an_unknown_mode_is_refused():
    graph = xljax.Ir().create_graph(ops.sin, MATRIX)
    for function in transforms.autodiff, trees.value_and_grad, check_gradients:
        with pytest.raises(ValueError, match=r"collectives.*exact.*test_exact_gradients"):
            function(graph, collectives="jax")


def test_popxls_mode_points_to_the_exact_one():
    with pytest.raises(ProgramError, match='collectives="exact"'):
        transforms.autodiff(xljax.Ir(2).create_graph(cc.replicated_reduce_scatter, MATRIX))
