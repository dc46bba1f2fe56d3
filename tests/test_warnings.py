"""A mistake that PopXL accepts in silence gets one warning, which names its line."""

import warnings

import numpy as np
import pytest

import xljax
from helpers import run, store
from xljax import TensorByRef, ops, transforms, trees
from xljax.errors import ProgramWarning


def bump(w):
    w += 1.0


def bump_by_reference(w: TensorByRef):
    w += 1.0


def graph_of(function, w):
    return xljax.gir().create_graph(function, w)


def subtract(w):
    w -= 1.0


def forget_to_pass_on(w):
    ops.call(graph_of(bump_by_reference, w), w)


def in_a_branch(w):
    graph = graph_of(bump, w)
    ops.conditional(xljax.constant(True), graph, graph, [w], [w])


def through_a_view(w):
    ops.relu_(ops.slice_(w, 0, 1))


def square(w):
    w **= 2.0


def subtract_from_input(w):
    w -= 1.0


def assign_to_leaf(tree):
    tree["w"] = tree["w"] * 2.0


def assign_and_use(tree):
    tree["n"] = tree["n"] + 1.0
    return -tree["n"]


def follow(tree):
    tree["target"] = tree["online"]


def subtract_from_leaf(tree):
    tree["v"] -= 1.0


def bump_first(a: TensorByRef, b: TensorByRef):
    a += 1.0


def count(n: TensorByRef):
    n += 1


def forget_to_pass_on_a_count(n):
    ops.call(graph_of(count, n), n)


def read_a_constant_again(w):
    store(ops.add_(c := xljax.constant([1.0, 1.0]), w) * c)


def forget_to_store(w):
    bump(ops.remote_load(xljax.remote_buffer((2,), xljax.float32), 0))


def overlapping_references(w):
    ops.call(xljax.gir().create_graph(bump_first, w, w), w, ops.slice_(w, 0, 2))


def in_a_pipeline(w):
    transforms.pipeline([transforms.Stage(graph_of(bump, w), w)], 2)


def forget_inside(w):
    ops.call(graph_of(bump, w), w)


def as_int(w):
    return ops.cast(w, xljax.int8)


MISTAKES = {
    r"`\*\*=` makes a new tensor": (square, square),
    "`-=` .* leaves `w`": (
        lambda w: ops.call(graph_of(subtract_from_input, w), w),
        subtract_from_input,
    ),
    "assigns to `tree.w`": (lambda w: trees.create_graph(assign_to_leaf, {"w": w}), None),
    "to `tree.n`": (lambda w: trees.create_graph(assign_and_use, {"n": w}), None),
    "to `tree.target`": (lambda w: trees.create_graph(follow, {"target": w, "online": w}), None),
    "to `tree.v`": (lambda w: ops.call(trees.create_graph(subtract_from_leaf, {"v": w}), w), None),
    "updates the constant": (lambda w: bump(xljax.constant(1.0)), bump),
    "`add_` .* never changes": (read_a_constant_again, read_a_constant_again),
    "`call` .* the constant": (lambda w: ops.call(graph_of(bump_by_reference, w), [[0, 0]]), None),
    "a copy, made by `slice`": (lambda w: bump(w[:1]), bump),
    "a copy, made by `ipu_copy`": (lambda w: ops.relu_(ops.ipu_copy(w, 0, 0)), None),
    "a copy, made by `remote_load`": (forget_to_store, bump),
    "they share elements": (overlapping_references, overlapping_references),
    "stage0` takes that input by value": (in_a_pipeline, bump),
    "`call` .* updates `n`": (
        lambda w: ops.call(graph_of(forget_to_pass_on_a_count, as_int(w)), as_int(w)),
        forget_to_pass_on_a_count,
    ),
    "changes `tree.w`": (lambda w: xljax.custom_op(assign_to_leaf)({"w": w}), None),
    "`add_` .* by value": (lambda w: xljax.to_jax(graph_of(forget_inside, w)), bump),
    "`modulus` is 2.5": (lambda w: ops.increment_mod(as_int(w), 1, 2.5), None),
    "two values": (lambda w: trees.assign_([w, w], [w + 1.0, w + 2.0]), None),
    "`value` is 300.0": (lambda w: ops.pad(as_int(w), 1, value=300), None),
    "`min` is 0.5": (lambda w: ops.clip(as_int(w), 0.5, 1000), None),
    "`ignore_index` is": (lambda w: ops.nll_loss(w, xljax.constant(0), 2**32), None),
    "0.25 loses its fraction": (lambda w: ops.pow(as_int(w), 0.25), None),
    "only that it has a length": (lambda w: bool(w), None),
    "never equals a number": (lambda w: w == 0, None),
    "0.5 loses its fraction": (lambda w: ops.cast(w, xljax.int32) * 0.5, None),
    "`-=` makes a new tensor": (subtract, subtract),
    "`add_` .* updates `w` .* annotate": (lambda w: ops.call(graph_of(bump, w), w), bump),
    "`add_` .* to no effect": (lambda w: ops.repeat(graph_of(bump, w), 2, w), bump),
    "`relu_` .* by value": (lambda w: ops.call(graph_of(through_a_view, w), w), through_a_view),
    "`call` .* by value": (
        lambda w: ops.call(graph_of(forget_to_pass_on, w), w),
        forget_to_pass_on,
    ),
    "`add_` .* the caller's tensor": (in_a_branch, bump),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_silent_mistake_warns_once(ir, message):
    mistake, culprit = MISTAKES[message]
    with pytest.warns(ProgramWarning, match=message) as caught, xljax.in_sequence():
        for _ in range(2):
            mistake(xljax.variable(np.ones(2), name="w"))
            ir.to_jaxpr()
    line = culprit.__code__.co_firstlineno + 1 if culprit else mistake.__code__.co_firstlineno
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)]


def test_updates_that_have_an_effect_do_not_warn():
    def scratch(x):
        x += 1.0
        x *= 2.0
        return x

    def reads_by_reference(x: TensorByRef):
        return -x

    def build(x):
        (y,) = ops.call(graph_of(scratch, x), x)
        ops.call(graph_of(bump_by_reference, y), y)
        ops.repeat_with_info(graph_of(bump, y), 2, y).set_parent_input_modified(y)
        (z,) = ops.call(graph_of(lambda y: ops.call(graph_of(reads_by_reference, y), y), y), y)
        return ops.cast(z, xljax.int32) * 2.0

    with warnings.catch_warnings(action="error"):
        assert run(build, np.float32(1)) == -14


def test_a_constant_or_a_copy_may_be_the_start_of_a_result():
    def step(total, state: TensorByRef):
        state += 1.0
        return total + state

    def build(x):
        (total,) = ops.repeat(xljax.gir().create_graph(step, x, x), 2, x, 0.0)
        copy = x.reshape(())
        copy += ops.add_(xljax.constant(10.0), total)
        return copy

    with warnings.catch_warnings(action="error"):
        assert run(build, np.float32(1)) == 1 + 10 + (1 + 1 + 2)


def test_an_input_that_a_graph_updates_and_then_uses_may_be_scratch():
    def step(w: TensorByRef, gradient: TensorByRef):
        ops.var_updates.accumulator_scale_(gradient, 0.5)
        ops.scaled_add_(w, gradient, b=-1.0)

    def rectify(x: TensorByRef):
        return ops.relu_(x)

    def build(x):
        w = x * 3.0
        ops.call(xljax.gir().create_graph(step, w, x), w, x.reshape(()))
        return ops.call(graph_of(rectify, w), w.reshape(()))[0]

    with warnings.catch_warnings(action="error"):
        assert run(build, np.float32(2)) == 6 - 1


def test_a_function_may_prepare_its_own_copy_of_a_pytree(ir):
    def scaled(tree):
        tree["x"] = tree["x"] / 255.0
        tree["w"] = ops.cast(tree["w"], xljax.float16)
        return tree["x"] * ops.cast(tree["w"], xljax.float32)

    w = xljax.variable(1.0)
    with warnings.catch_warnings(action="error"):
        assert len(trees.create_graph(scaled, {"w": w, "x": -w}).outputs) == 1


def test_a_counter_that_a_loop_advances_by_reference_does_not_warn():
    def step(total, counter: TensorByRef):
        counter += 1
        return total + counter

    def count_from(start):
        return ops.repeat(xljax.gir().create_graph(step, start, start), 3, start * 0, start)

    with warnings.catch_warnings(action="error"):
        assert run(lambda x: ops.call(graph_of(count_from, x), x)[0], np.int32(1)) == 2 + 3 + 4


def test_what_warns_still_does_what_it_does_in_popxl(ir):
    w = xljax.variable([3.0])
    with pytest.warns(ProgramWarning):
        assert (bool(w), bool(w[:0]), w == 3.0, w != 3.0) == (True, False, False, True)
        lowered = w
        lowered -= 1.0
    result = store(lowered)
    with xljax.Session(ir) as session:
        assert (session.run()[result], session.get_tensor_data(w)) == (2, 3)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_second_variable_in_one_entry_of_a_buffer_warns(ir, sharded):
    ir.replication_factor = 2
    make = xljax.remote_replica_sharded_variable if sharded else xljax.remote_variable
    buffer = xljax.remote_buffer((2 if sharded else 4,), xljax.float32, 2)
    make(np.ones(4), buffer, 0, name="a")
    make(np.ones(4), buffer, 1, name="b")
    with pytest.warns(ProgramWarning, match="`c` .* shares entry 1 .* with `b`") as caught:
        make(np.ones(4), buffer, np.int32(1), name="c")
    assert [w.filename for w in caught] == [__file__]


def test_entering_a_session_that_predates_an_op_warns(ir):
    w = xljax.variable(1.0)
    store(w)
    session = xljax.Session(ir)
    ops.relu(w)
    with pytest.warns(ProgramWarning, match="will not run `relu`"), session:
        pass
