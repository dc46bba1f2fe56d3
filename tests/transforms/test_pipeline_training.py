"""Pipelines that take pytrees and a loss scale."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import floats, run, store
from xljax import TensorByRef, TensorSpec, ops, trees
from xljax.errors import ProgramError
from xljax.transforms import Stage, pipeline

HALF = TensorSpec((2,), xljax.float16)


class Model(eqx.Module):
    first: dict
    second: list
    name: str


class Pair(NamedTuple):
    a: object
    b: object


def graph(fn, *specs):
    return xljax.gir().create_graph(fn, *specs)


def two_products(a, b):
    """Stages whose loss is `2**-26 * a * b`, so that float16 gradients vanish unless scaled."""
    small = 2.0**-13
    last = graph(lambda x, b: ops.cast(x * b, xljax.float32) * small, HALF, HALF)
    return [Stage(graph(lambda a: a * small, HALF), a), Stage(last, b)]


def halves():
    return [xljax.variable(values, xljax.float16) for values in ([1, 2], [1, -1])]


@pytest.mark.parametrize("loss_scale", [None, 1000])
def test_a_pytree_gets_jaxs_gradients_in_its_own_structure(loss_scale):
    xs, tied = floats(3, 2, 3), floats(3, 3, seed=1)
    first = {"w": tied, "unused": floats(2), "power": np.int32(2)}
    model = Model(first, [floats(3, seed=2), None, jnp.sin], "static")

    def embed(xp, x, first):
        return xp.tanh(x @ first["w"])

    def head(xp, x, second, w):
        return xp.sum(xp.sin((x + second[0]) @ w.T))

    def loss(model):
        return head(jnp, embed(jnp, xs, model.first), model.second, model.first["w"]) / len(xs)

    expected = eqx.filter_grad(loss)(model)

    def build(xs):
        own, x = trees.variables(model, "model"), TensorSpec((2, 3), xljax.float32)
        rest = own.second, own.first["w"]
        stages = [
            Stage(trees.create_graph(embed, ops, x, own.first), xs, own.first),
            Stage(trees.create_graph(head, ops, x, *rest), *rest, recompute=True),
        ]
        grads = pipeline(stages, 3, grads_required=own, loss_scale=loss_scale).grads
        assert jax.tree.structure(grads) == jax.tree.structure(expected)
        assert [t.ipu for t in jax.tree.leaves(grads)] == [0, 0, 1]
        return [t.copy_to_ipu(0) if t.ipu else t for t in jax.tree.leaves(grads)]

    for actual, wanted in zip(run(build, xs), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_flat_collections_give_a_dict_and_other_pytrees_their_structure(ir):
    a, b = halves()

    def grads_of(required):
        return pipeline(two_products(a, b), 2, grads_required=required).grads

    for flat in [(a, b, a), {a, b}, iter([a, b]), {a: 0, b: 0}, {0: a, 1: b}.values(), Pair(a, b)]:
        assert grads_of(flat).keys() == {a, b}
    for tree in [{"a": a, "b": b}, [[a], [b]], [a, None], Pair(a, [b]), None]:
        assert jax.tree.structure(grads_of(tree)) == jax.tree.structure(tree)
    twice = grads_of({"input": a, "output": a})
    assert twice["input"] is twice["output"]


def test_a_scale_that_changes_between_runs_saves_small_gradients_or_overflows(ir):
    a, b = halves()
    with xljax.ipu(2):
        scale = ops.host_load(scales := xljax.h2d_stream((1,), xljax.float32))
    (losses,), grads = pipeline(two_products(a, b), 3, grads_required=[a, b], loss_scale=scale)
    streams = [store(grads[a])]
    with xljax.ipu(1):
        streams += [store(grads[b]), store(losses)]
    with xljax.Session(ir, "ipu_model") as session:
        unscaled, scaled, overflowed = (
            [*map(session.run({scales: np.float32([s])}).get, streams)] for s in (1, 2**15, 2**30)
        )
    assert not np.any(unscaled[:2])
    np.testing.assert_allclose(scaled[:2], np.array([[1, -1], [1, 2]]) * 2.0**-26, rtol=1e-6)
    assert not np.isfinite(overflowed[:2]).any()
    for results in (unscaled, scaled, overflowed):
        np.testing.assert_array_equal(results[2], np.array([[1, -2]] * 3) * 2.0**-26)


def test_a_scale_that_the_loss_has_to_round_leaves_no_trace():
    def build(scale):
        w = xljax.variable([1, 2], xljax.bfloat16)
        stages = [Stage(graph(lambda w: w * 4, w), w)]
        options = {"grads_required": [w], "reduction": "sum"}
        return [pipeline(stages, 3, loss_scale=s, **options).grads[w] for s in (scale, 259)]

    np.testing.assert_allclose(run(build, np.int32(259)), np.full((2, 2), 12), rtol=1e-6)


def test_a_scale_without_an_ipu_stays_where_the_caller_is(ir):
    (a, b), scale = halves(), xljax.variable(8.0)
    with xljax.ipu(3):
        pipeline(two_products(a, b), 2, grads_required=[b], loss_scale=scale)
    assert scale.ipu == 3


def test_mistakes_are_named_and_leave_the_program_as_it_was(ir):
    (a, b), spare = halves(), xljax.variable([0, 0], xljax.float16, "spare")
    stages = [Stage(graph(lambda a, b: a, a, b), a, b)]
    for required, scale, error, message in [
        ({"a": np.ones(2)}, None, TypeError, "no floating-point tensor"),
        ([a, np.ones(2)], None, TypeError, "grads_required"),
        ({"a": a, "spare": spare}, None, ProgramError, "`spare`.* passed to no stage"),
        ({"b": b}, None, ProgramError, "No gradient reaches"),
        ([], 2, ValueError, "no effect without `grads_required`"),
        ([a], 0, ValueError, "must be positive and below"),
        ([a], np.array(np.nan), ValueError, "must be positive and below"),
        ([a], 2**127, ValueError, "must be positive and below"),
        ([a], 2**16, ValueError, "beyond the range of the loss .*float16"),
        ([a], "dynamic", TypeError, r"`loss_scale` \(test_pipeline_training.py:\d+\) takes a n"),
        ([a], spare, ProgramError, "one real number, unlike `spare`"),
        ([a], xljax.constant(True), ProgramError, "one real number"),
    ]:
        before = ir.graphs, ir.main_graph.tensors
        with pytest.raises(error, match=message):
            pipeline(stages, 2, grads_required=required, loss_scale=scale)
        assert (ir.graphs, ir.main_graph.tensors) == before


def test_a_stage_without_gradients_may_update_its_state_in_a_branch():
    def add(total: TensorByRef, x):
        total += x

    def add_positive(x, total: TensorByRef):
        cond, skip = ops.greater(x, xljax.constant(0.0)), xljax.gir().create_empty_graph()
        ops.conditional(cond, graph(add, total, x), skip, [total, x])
        return x * total

    def build(xs):
        total, w = xljax.variable(0.0), xljax.variable(2.0)
        first = graph(add_positive, total, total)
        with pytest.raises(ProgramError, match=r"stage 0.*`conditional` .* overwrites `total`"):
            pipeline([Stage(first, xs, total)], 3, grads_required=[xs])
        stages = [Stage(first, xs, total), Stage(graph(ops.mul, w, w), w, ipu=0)]
        return total, pipeline(stages, 3, grads_required=[w], reduction="sum").grads[w]

    assert run(build, np.float32([1, -2, 3])) == [4, 1 * 1 - 2 * 1 + 3 * 4]
