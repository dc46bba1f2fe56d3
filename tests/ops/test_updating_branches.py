"""Conditionals whose branches take inputs by reference."""

import jax
import numpy as np
import optax
import pytest

import xljax
from helpers import floats, gradients, run, store
from xljax import TensorByRef, TensorSpec, ops, trees
from xljax.analysis.checks.validation import validate
from xljax.analysis.equality import Equality
from xljax.analysis.variable_layout import lay_out
from xljax.errors import ProgramError, ProgramWarning, RunError
from xljax.ops.collectives import replicated_all_reduce
from xljax.report import estimate


def graph_of(function, *arguments):
    return xljax.gir().create_graph(function, *arguments)


def nothing():
    return xljax.gir().create_empty_graph()


def double(x: TensorByRef):
    x += x


def bump(x: TensorByRef):
    x += 1


def bump_copy(x):
    x += 1
    return x


def choose(cond, then, first, other, second):
    ops.conditional(cond, graph_of(then, first), graph_of(other, second), first, second)


@pytest.mark.usefixtures("each_layout")
def test_only_the_branch_that_a_replica_takes_writes():
    def negate(flag: TensorByRef):
        ops.var_updates.copy_var_update_(flag, ops.logical_not(flag))

    def build(cond, x):
        same, first, second, views, marked, in_tree = (ops.identity(x) for _ in range(6))
        choose(cond, double, same, bump, same)
        choose(cond, double, first, bump, second)
        choose(cond, double, ops.slice_(views, 0, 2), bump, ops.slice_(views, 1, 3))
        branches = graph_of(bump_copy, x), graph_of(ops.negate, x)
        site = ops.conditional_with_info(cond, *branches, marked, marked)
        site.set_parent_input_modified(marked)
        tree = {"x": in_tree, "name": "static"}
        ops.conditional(cond, nothing(), trees.create_graph(lambda t: bump(t["x"]), tree), [], tree)
        ops.conditional(cond, graph_of(negate, cond), nothing(), cond)
        return same, first, second, views, marked, in_tree, cond

    results = run(build, [True, False], np.int32([[3, 5, 7]] * 2), replicas=2)
    assert [r.tolist() for r in results] == [
        [[6, 10, 14], [4, 6, 8]],
        [[6, 10, 14], [3, 5, 7]],
        [[3, 5, 7], [4, 6, 8]],
        [[6, 10, 7], [3, 6, 8]],
        [[4, 6, 8], [3, 5, 7]],
        [[3, 5, 7], [4, 6, 8]],
        [False, False],
    ]


def guarded_adam(weights, agree):
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        optimizer = trees.Optimizer(optax.adam(0.1), trees.variables({"w": weights}, "model"))
        stream = xljax.h2d_stream(weights.shape, xljax.float32)
        grads = {"w": ops.host_load(stream)}
        update = trees.create_graph(trees.Optimizer.update_, optimizer, grads)
        is_finite = agree(ops.isfinite(ops.sum(grads["w"])))
        ops.conditional(is_finite, update, nothing(), [optimizer, grads])
    return xljax.Session(ir, "ipu_model"), optimizer, stream


@pytest.mark.usefixtures("each_layout")
def test_a_step_that_overflows_on_one_replica_is_skipped_on_all():
    params, grads = {"w": floats(3)}, floats(3, 2, 3, seed=1)
    grads[1, 1, 0] = np.inf
    session, optimizer, stream = guarded_adam(
        params["w"], lambda cond: replicated_all_reduce(cond, "and")
    )
    with session:
        for each in grads:
            session.run({stream: each})

    adam = optax.adam(0.1)
    state = adam.init(params)
    for each in grads[::2]:
        updates, state = adam.update({"w": each.mean(0)}, state)
        params = optax.apply_updates(params, updates)
    actual = map(session.get_tensor_data, jax.tree.leaves(optimizer))
    for a, e in zip(actual, jax.tree.leaves((params, state)), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-5)


def test_replicas_that_disagree_on_an_update_fail_and_keep_their_weights():
    session, optimizer, stream = guarded_adam(np.ones(1, np.float32), lambda cond: cond)
    with session, pytest.raises(RunError, match="Replicas disagree"):
        session.run({stream: np.float32([[1], [np.nan]])})
    assert session.get_tensor_data(optimizer.params["w"]) == 1


def test_a_variable_stays_equal_only_if_the_condition_is():
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        own = ops.host_load(xljax.h2d_stream((), xljax.bool))
        agreed, drifting, by_value = (xljax.variable(1) for _ in range(3))
        choose(replicated_all_reduce(own, "or"), bump, agreed, double, agreed)
        ops.conditional(
            own, graph_of(lambda x: None, by_value), graph_of(bump, drifting), by_value, drifting
        )
    equality = Equality(validate(ir), lay_out(ir), False)
    facts = [equality.between_runs(t) for t in (agreed, drifting, by_value)]
    assert [fact.everywhere for fact in facts] == [True, False, True]
    assert facts[1].cause is own.producer


def test_an_offset_that_a_branch_may_advance_is_checked_in_the_run():
    def build(cond):
        offset = ops.init((), xljax.int32)
        ops.conditional(cond, nothing(), graph_of(bump, offset), [], offset)
        return ops.remote_load(xljax.remote_buffer((), xljax.int32, 1), offset)

    with pytest.raises(RunError, match="offset"):
        run(build, False)


def guarded_square(cond, x):
    def square(y: TensorByRef):
        ops.mul_(y, y)

    y = ops.sin(x)
    ops.conditional(cond, graph_of(square, y), nothing(), y)
    return y * 3


def test_autodiff_refuses_the_write(ir):
    with pytest.raises(ProgramError, match=r"`conditional` \(.*branches.py:\d+\) overwrites `sin"):
        gradients(guarded_square, [xljax.constant(True), xljax.variable(1.0)], required=[1])


def test_jax_differentiates_through_the_write():
    specs = TensorSpec((), xljax.bool), TensorSpec((), xljax.float32)
    function = xljax.to_jax(xljax.Ir().create_graph(guarded_square, *specs))
    both = jax.vmap(jax.value_and_grad(lambda x, cond: function(cond, x)[0]), (None, 0))
    expected = 3 * np.array([[np.sin(1) ** 2, np.sin(1)], [np.sin(2), np.cos(1)]])
    np.testing.assert_allclose(both(np.float32(1), np.array([True, False])), expected, rtol=1e-5)


def test_references_that_clash_within_one_branch_are_reported(ir):
    def both(a: TensorByRef, b: TensorByRef):
        a += b

    true, x = xljax.constant(True), xljax.variable([1, 2], name="x")
    with pytest.raises(ProgramError, match=r"`x` .* by reference twice"):
        ops.conditional(true, nothing(), graph_of(both, x, x), [], [x, x])
    ops.conditional(true, nothing(), graph_of(both, x, x), [], [x, x.reshape_((2,))])
    with pytest.warns(ProgramWarning, match="one is copied back over the other"):
        ir.to_jaxpr()


def test_an_update_of_a_constant_is_reported(ir):
    one = xljax.constant(1)
    ops.conditional(xljax.constant(True), graph_of(bump, one), nothing(), one)
    with pytest.warns(ProgramWarning, match="`conditional` .* updates the constant"):
        ir.to_jaxpr()


def test_reports_show_the_reference_and_count_a_copy_only_without_one():
    def program(*marked):
        with xljax.Ir().main_graph as main:
            cond = xljax.variable(True, name="cond")
            tensors = [xljax.variable(np.zeros(256, np.float32), name=name) for name in "ab"]
            branch = graph_of(lambda x: ops.sum(bump_copy(x)), tensors[0])
            site = ops.conditional_with_info(cond, branch, branch, *tensors)
            for index in marked:
                site.set_parent_input_modified(tensors[index])
            store(*site.outputs)
        return main.ir

    assert "cond, by_ref(a), b)" in str(program(0))
    peaks = [estimate(program(*marked)).ipus[0].peak_bytes for marked in [(0, 1), (0,), (1,)]]
    assert peaks[1:] == [peaks[0] + 1024] * 2
