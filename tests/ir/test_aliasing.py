from contextlib import nullcontext

import numpy as np
import pytest

import xljax
from helpers import on_purpose, run, store
from xljax import TensorByRef, ops
from xljax.analysis.checks.validation import validate
from xljax.errors import ProgramError
from xljax.ops.var_updates import copy_var_update_

FOUR = np.float32([1, 2, 3, 4])


def lists(arrays):
    return [array.tolist() for array in arrays]


def test_a_write_shows_through_every_view_but_not_in_copies():
    def build(x):
        view, copy = ops.slice_(x, 1, 3), x[1:3]
        earlier = ops.add_(view, xljax.constant(20.0))
        x += 100
        return x, view, earlier, copy, x.reshape_((2, 2)).T_

    assert lists(run(build, FOUR)) == [
        [101, 122, 123, 104],
        [122, 123],
        [122, 123],
        [2, 3],
        [[101, 123], [122, 104]],
    ]


def test_a_concatenated_view_spans_all_its_inputs():
    def build(a, b):
        middle = ops.slice_(ops.concat_([a, b.detach_()]), 5, 2, -2)
        middle += [10, 20]
        return a, b

    assert lists(run(build, FOUR, FOUR)) == [[1, 2, 3, 24], [1, 12, 3, 4]]


def test_a_write_to_one_half_of_a_tensor_joined_to_itself_is_not_undone_by_the_other():
    def build(x):
        twice = ops.concat_([x, x])
        ops.add_(ops.slice_(twice, 0, 2), xljax.constant(10.0))
        return twice

    assert run(build, FOUR).tolist() == [11, 12, 3, 4] * 2


@on_purpose
def test_a_constant_never_changes():
    def build(x):
        c = xljax.constant(FOUR)
        results = [ops.add_(c, x), ops.add_(ops.slice_(c, 0, 1), x[:1])]
        c += 1
        return *results, c

    assert lists(run(build, FOUR)) == [[2, 4, 6, 8], [2], [1, 2, 3, 4]]


def test_variables_keep_writes_from_run_to_run_and_other_tensors_do_not(ir):
    with xljax.in_sequence():
        w, fresh = xljax.variable([0, 0]), ops.init((), xljax.int32)
        ops.add_(ops.slice_(w, 1), xljax.constant(1))
        fresh += 1
        streams = store(w), store(fresh)
    with xljax.Session(ir) as session:
        session.run()
        outputs = session.run()
    assert lists(outputs[stream] for stream in streams) == [[0, 2], 1]


def increment(x: TensorByRef):
    x += 1


def _two_blocks(x):
    with xljax.in_sequence():
        x += 1
    with xljax.in_sequence():
        store(x)


def _ordered(x):
    with xljax.in_sequence():
        store(x)
        x += 1
        store(x.T_)


def _one(t):
    return ops.add_(t, xljax.constant(1.0))


AMBIGUOUS = {
    "a write and a read": lambda x: (_one(x), store(x)),
    "a read whose result is unused": lambda x: (ops.tanh(x), _one(x)),
    "two writes": lambda x: (ops.relu_(x), ops.relu_(x)),
    "overlapping views": lambda x: (_one(ops.slice_(x, 0, 3)), store(ops.slice_(x, 2, 4))),
    "a concatenation": lambda x: (_one(ops.concat_([xljax.variable(FOUR), x])), store(x)),
    "an earlier result": lambda x: (_one(y := _one(x)), store(y)),
    "two blocks": _two_blocks,
    "inside a callee": lambda x: ops.call(xljax.gir().create_graph(lambda t: (_one(t), -t), x), x),
}

UNAMBIGUOUS = {
    "a chain": lambda x: store(_one(_one(x))),
    "a read that the write needs": lambda x: ops.add_(x, x * 2),
    "in sequence": _ordered,
    "disjoint views": lambda x: (_one(ops.slice_(x, 0, 4, 2)), store(ops.slice_(x, 1, 4, 2))),
    "making a view": lambda x: (_one(x), x.reshape_((2, 2))),
    "a call by reference": lambda x: (
        ops.call(xljax.gir().create_graph(increment, x), x),
        store(x),
    ),
    "the source of an update": lambda x: (_one(x), copy_var_update_(xljax.variable(FOUR), x)),
    "a constant": lambda x: (ops.add_(c := xljax.constant(FOUR), x), store(c)),
    "an unreachable graph": lambda x: (-x, xljax.gir().create_graph(lambda t: (_one(t), -t), x)),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_unordered_use_of_what_is_written_is_refused_unless_the_check_is_off(ir, name):
    AMBIGUOUS[name](xljax.variable(FOUR))
    with pytest.raises(ProgramError, match=r"^Inplacing ambiguity detected\."):
        xljax.Session(ir)
    ir.options.check_inplace_ambiguity = False
    assert ir.to_jaxpr().eqns


@on_purpose
@pytest.mark.parametrize("name", UNAMBIGUOUS)
def test_ordered_or_disjoint_use_is_accepted(ir, name):
    UNAMBIGUOUS[name](xljax.variable(FOUR))
    assert ir.to_jaxpr().eqns


def test_the_message_gives_both_lines_and_the_cure(ir):
    w = xljax.variable(FOUR, name="w")
    read = ops.tanh(w)
    write = ops.relu_(w)
    with pytest.raises(ProgramError) as error:
        xljax.Session(ir)
    for part in (f"`tanh` ({read.source})", f"`relu_` ({write.source})", "`w`", "in_sequence"):
        assert part in str(error.value)


@on_purpose
def test_a_write_to_a_view_that_is_partly_constant_changes_the_rest_and_has_no_result():
    def build(x, read_result):
        c = xljax.constant(FOUR, name="fixed")
        result = ops.add_(ops.concat_([c, x]), xljax.constant(1.0))
        return [result] if read_result else [c, x]

    x = np.array([5], np.float32)
    c, changed = run(lambda x: build(x, False), x)
    assert (c.tolist(), changed.tolist()) == (list(FOUR), [6])
    with pytest.raises(ProgramError, match="the constant `fixed`"):
        run(lambda x: build(x, True), x)


@pytest.mark.parametrize("most_in_pairs", [0, 100])
def test_unordered_writes_are_ambiguous_just_where_numpys_views_overlap(monkeypatch, most_in_pairs):
    monkeypatch.setattr("xljax.analysis.checks.ambiguity._MOST_IN_PAIRS", most_in_pairs)
    generator, outcomes = np.random.default_rng(0), set()
    for _ in range(200):
        ir, writes = xljax.Ir(), np.zeros((2, 12), int)
        with ir.main_graph:
            rows = [xljax.variable(np.ones((1, 12))) for _ in writes]
            joined = ops.concat_(rows).reshape_((4, 6))
            for _ in range(3):
                if generator.random() < 0.15:
                    view, counts = rows[1], writes[1]
                else:
                    starts, steps = generator.integers(1, 5, (2, 2)).tolist()
                    view = ops.slice_(joined, starts, step=steps).T_
                    counts = writes.reshape(4, 6)[starts[0] :: steps[0], starts[1] :: steps[1]]
                ops.relu_(view)
                counts += 1
        outcomes.add(is_ambiguous := writes.max() > 1)
        with pytest.raises(ProgramError, match="ambiguity") if is_ambiguous else nullcontext():
            validate(ir)
    assert outcomes == {False, True}
