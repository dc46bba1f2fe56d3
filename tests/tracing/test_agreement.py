"""Collectives inside conditionals. A mistake here hangs or aborts, so a child process runs them."""

import functools
import inspect
import itertools
import traceback

import numpy as np
import pytest

import xljax
from helpers import compile_program, equations
from programs import run_python
from quick_compiles import QUICK_FLAGS
from xljax import ops
from xljax.errors import RunError
from xljax.ops import collectives as cc

RISKY_TESTS = []


@functools.cache
def child():
    """Run this file as a script, once for all of its risky tests."""
    code = """
        import faulthandler, runpy
        faulthandler.dump_traceback_later(300, exit=True)
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    return run_python(code, __file__, check=False, XLA_FLAGS=QUICK_FLAGS)


def in_child_process(test):
    RISKY_TESTS.append(test)

    @pytest.mark.xdist_group("agreement")  # so that the process runs once
    @functools.wraps(test)
    def check():
        assert f"passed {test.__name__}\n" in child().stdout, child().stderr
        assert child().returncode == 0, child().stderr

    return check


def choose(cond, if_true, if_false, *ts):
    first, second = (xljax.gir().create_graph(branch, *ts) for branch in (if_true, if_false))
    return ops.conditional(cond, first, second, ts, ts)[0]


def reduce(x, op, stride, size):
    return cc.replicated_all_reduce(x, op, xljax.gir().replica_grouping(stride, size))


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"test_agreement.py:{start + next(i for i, s in enumerate(lines) if text in s)}"


def groups(replicas, stride, size):
    """Return each replica's group, as a list of replicas."""
    firsts = [r - r // stride % size * stride for r in range(replicas)]
    return np.array([[first + k * stride for k in range(size)] for first in firsts])


def agree(conds, members):
    return (conds[members] == conds[:, None]).all(axis=1)


def sweep(build, model, replicas, conditions=1):
    """Run every combination of conditions, in each layout. `model` gives None for an error."""
    for layout in ("spread", "packed"):

        def laid_out(*tensors, layout=layout):
            xljax.gir().options.replica_layout = layout
            return build(*tensors)

        sweep_one_session(laid_out, model, replicas, conditions)


def sweep_one_session(build, model, replicas, conditions):
    x = np.arange(1, replicas + 1, dtype=np.float32) ** 2
    flags = [np.zeros(replicas, bool)] * conditions
    session, feed, output = compile_program(build, x, *flags, replicas=replicas)
    outcomes = set()
    with session:
        for bits in itertools.product([False, True], repeat=replicas * conditions):
            conds = np.reshape(bits, (conditions, replicas))
            inputs, expected = dict(zip(feed, [x, *conds])), model(x, *conds)
            outcomes.add(expected is None)
            if expected is None:
                with pytest.raises(RunError, match="Replicas disagree"):
                    session.run(inputs)
            else:
                np.testing.assert_array_equal(session.run(inputs)[output], expected, str(conds))
    assert outcomes == {False, True}


@in_child_process
def test_a_split_group_raises_with_both_lines_and_the_session_goes_on():
    def deep(x):
        def body(x):
            return ops.call(xljax.gir().create_graph(lambda y: reduce(y, "add", 1, 2), x), x)

        return ops.repeat(xljax.gir().create_graph(body, x), 2, x)

    variables = []

    def build(x, cond):
        variables.append(total := xljax.variable(np.float32(0)))
        total += cc.replicated_all_reduce(choose(cond, ops.negate, deep, x))
        return total

    x = np.float32([1, 2, 3, 4])
    session, feed, output = compile_program(build, x, np.zeros(4, bool), replicas=4)
    with session:
        with pytest.raises(RunError, match="group of replica 2 ") as caught:
            session.run(dict(zip(feed, [x, np.bool_([1, 1, 0, 1])])))
        assert f"`conditional` ({line_of(choose, 'ops.conditional')})" in str(caught.value)
        assert f"`replicated_all_reduce` ({line_of(reduce, 'cc.')})" in str(caught.value)
        assert session.get_tensor_data(variables[0]) == 0
        results = session.run(dict(zip(feed, [x, np.bool_([1, 1, 0, 0])])))
        np.testing.assert_array_equal(results[output], [-1 - 2 + 2 * 2 * (3 + 4)] * 4)


@in_child_process
def test_branches_are_never_paired_and_only_whole_groups_diverge():
    for replicas, first, second in [(4, (2, 2), (2, 2)), (8, (1, 2), (2, 2)), (6, (1, 2), (3, 2))]:
        a, b = groups(replicas, *first), groups(replicas, *second)

        def build(x, cond, first=first, second=second):
            y = choose(
                cond, lambda t: reduce(t, "add", *first), lambda t: reduce(t, "max", *second), x
            )
            return y + cc.replicated_all_reduce(y)

        def model(x, cond, a=a, b=b):
            y = np.where(cond, x[a].sum(1), x[b].max(1))
            return y + y.sum() if agree(cond, a).all() and agree(cond, b).all() else None

        sweep(build, model, replicas)


@in_child_process
def test_branches_that_store_to_remote_buffers_are_guarded_alike():
    a, b = groups(8, 1, 2), groups(8, 2, 2)

    def build(x, cond):
        buffer = xljax.remote_buffer((), xljax.float32)

        def keep(t):
            ops.remote_store(buffer, 0, t)
            return t

        y = choose(
            cond, lambda t: keep(reduce(t, "add", 1, 2)), lambda t: keep(reduce(t, "max", 2, 2)), x
        )
        return ops.remote_load(buffer, 0) + cc.replicated_all_reduce(y)

    def model(x, cond):
        y = np.where(cond, x[a].sum(1), x[b].max(1))
        return y + y.sum() if agree(cond, a).all() and agree(cond, b).all() else None

    sweep(build, model, 8)


@in_child_process
def test_groupings_may_connect_sets_of_replicas_of_unequal_size():
    a, b = groups(20, 2, 2), groups(20, 5, 2)
    x, cond = np.arange(20, dtype=np.float32), np.arange(20) == 0
    for _ in range(20):
        cond = cond[a].any(1) | cond[b].any(1)
    assert cond.sum() not in (10, 20)

    def build(x, cond):
        return choose(cond, lambda t: reduce(t, "add", 2, 2), lambda t: reduce(t, "max", 5, 2), x)

    session, feed, output = compile_program(build, x, cond, replicas=20)
    with session:
        with pytest.raises(RunError, match="Replicas disagree"):
            session.run(dict(zip(feed, [x, x < 8])))
        expected = np.where(cond, x[a].sum(1), x[b].max(1))
        np.testing.assert_array_equal(session.run(feed)[output], expected)


@in_child_process
def test_nested_conditionals_in_a_loop_compare_only_among_the_replicas_that_reach_them():
    pairs = groups(4, 1, 2)

    def step(x, outer, inner):
        def nested(x, inner):
            return choose(inner, lambda t: reduce(t, "add", 1, 2), ops.negate, x)

        return choose(outer, nested, lambda x, _: x + 1, x, inner)

    def build(*ts):
        return ops.repeat(xljax.gir().create_graph(step, *ts), 3, *ts)[0]

    def model(x, outer, inner):
        for _ in range(3):
            x = np.where(outer, np.where(inner, x[pairs].sum(1), -x), x + 1)
        return x if agree(outer, pairs).all() and agree(inner, pairs)[outer].all() else None

    sweep(build, model, 4, conditions=2)


@in_child_process
def test_gathers_scatters_and_gradients_are_guarded_too():
    everyone = groups(2, 1, 2)

    def gradient(x, cond):
        def forward(t, cond):
            return choose(cond, cc.replicated_slice, lambda u: -u[0], t)

        t = ops.concat([x.reshape((1,))] * 2)
        graph = xljax.gir().create_graph(forward, t, cond)
        info = xljax.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, t, cond)
        return ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))[0][1]

    def of(collective):
        return lambda x, cond: choose(cond, lambda t: collective(t)[-1], lambda t: t * 0, x)

    for build, value in [
        (of(cc.replicated_all_gather), lambda x: [x[1], x[1]]),
        (of(cc.replicated_reduce_scatter), lambda x: [x.sum(), 0]),
        (gradient, lambda x: [x[1], x[1]]),
    ]:

        def model(x, cond, value=value):
            return np.where(cond, value(x), 0) if agree(cond, everyone).all() else None

        sweep(build, model, 2)


def test_branches_that_wait_for_nobody_are_not_guarded():
    def alone(x):
        never = xljax.gir().create_graph(cc.replicated_all_reduce, x)
        return cc.replicated_slice(reduce(ops.repeat(never, 0, x)[0], "add", 1, 1))

    def build(x, cond):
        return choose(cond, alone, lambda t: -t[0], x)

    x = np.float32([[1, 2], [3, 4]])
    session, feed, output = compile_program(build, x, [False, True], replicas=2)
    assert "replicated_poll" not in {e.primitive.name for e in equations(session.ir.to_jaxpr())}
    with session:
        np.testing.assert_array_equal(session.run(feed)[output], [-1, 4])


if __name__ == "__main__":
    for risky_test in RISKY_TESTS:
        try:
            risky_test()
            print("passed", risky_test.__name__, flush=True)
        except BaseException:  # which includes pytest's failures
            traceback.print_exc()
