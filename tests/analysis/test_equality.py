"""Which replicas certainly agree, against worked examples and the values of random programs."""

import contextlib

import jax.experimental
import numpy as np
import pytest
from hypothesis import given, settings

import xljax
from helpers import on_purpose, store
from random_programs.build import Builder
from random_programs.evaluate import ramp
from random_programs.generate import collective_programs
from xljax import ops
from xljax.analysis.checks.validation import validate
from xljax.analysis.equality import Equality
from xljax.analysis.variable_layout import lay_out
from xljax.errors import RunError
from xljax.ops import collectives as cc
from xljax.ops.var_updates import accumulator_zero_, copy_var_update_

ALL, NONE, PAIRS, STRIDED = (0, 0, 0, 0), (0, 1, 2, 3), (0, 0, 2, 2), (0, 1, 0, 1)


@pytest.fixture
def ir():
    program = xljax.Ir(replication=4)
    with program.main_graph, xljax.in_sequence():
        yield program


def analyse(ir, may_fail=False):
    return Equality(validate(ir), lay_out(ir), may_fail)


def loaded(*shape):
    return ops.host_load(xljax.h2d_stream(shape, xljax.float32))


def test_collectives_make_and_remove_differences(ir):
    pairs, strided = ir.replica_grouping(group_size=2), ir.replica_grouping(stride=2)
    x, w = loaded(4), xljax.variable(np.ones(4))
    in_pairs = cc.replicated_all_reduce(x, group=pairs)
    piece = cc.replica_sharded_slice(w, pairs)
    expected = {
        x: NONE,
        w * 2: ALL,
        in_pairs * w: PAIRS,
        cc.replicated_all_reduce(in_pairs, group=strided): ALL,
        cc.replicated_all_reduce_identical_inputs(in_pairs): PAIRS,
        cc.replicated_reduce_scatter(in_pairs, group=strided): PAIRS,
        piece: STRIDED,
        cc.replicated_all_gather(piece, group=pairs): ALL,
        cc.replicated_all_gather(piece, group=strided): STRIDED,
        cc.replicated_all_gather(x, group=strided) + cc.replicated_all_gather(x, group=pairs): NONE,
    }
    equality = analyse(ir)
    assert [equality.of_result(t).labels for t in expected] == list(expected.values())


def test_the_cause_is_where_the_difference_starts_at_each_call(ir):
    split = xljax.variable([1.0, 2.0], replica_grouping=ir.replica_grouping(group_size=2))
    x, piece = loaded(), cc.replica_sharded_slice(xljax.variable(1.0))
    double = ir.create_graph(lambda t: t * 2, x)
    results = [ops.call(double, t)[0] for t in (x, split, piece.reshape(()), xljax.constant(1.0))]
    equality = analyse(ir)
    assert [equality.of_result(t).cause for t in results] == [
        x.producer,
        split,
        piece.producer,
        None,
    ]


def test_state_is_followed_through_views_branches_and_runs(ir):
    names = "late", "partly", "restored", "zeroed", "chosen", "untouched"
    state = late, partly, restored, zeroed, chosen, untouched = [
        xljax.variable(np.zeros(2), name=name) for name in names
    ]
    x = loaded(2)
    late += ops.slice_(partly, 1, 2)
    ops.add_(ops.slice_(partly, 0, 1), ops.sum(x))
    restored += x
    cc.replicated_all_reduce_(restored, "mean")
    zeroed += x
    accumulator_zero_(zeroed)
    keep, negate = (ir.create_graph(f, untouched) for f in (ops.identity, ops.negate))
    condition = ops.cast(ops.sum(x), xljax.bool)
    copy_var_update_(chosen, *ops.conditional(condition, keep, negate, [untouched], [untouched]))
    equality = analyse(ir)
    equal = [v.name for v in state if equality.between_runs(v).everywhere]
    assert equal == ["restored", "zeroed", "untouched"]


def test_entries_of_one_buffer_are_told_apart_until_an_offset_is_unknown(ir):
    buffers = [xljax.remote_buffer((), xljax.float32, 2) for _ in range(2)]
    entries = [[xljax.remote_variable(0.0, buffer, i) for i in range(2)] for buffer in buffers]
    ops.remote_store(buffers[0], 0, x := loaded())
    ops.remote_store(buffers[1], ops.cast(x, xljax.int32), xljax.constant(1.0))
    equality = analyse(ir)
    found = [[equality.between_runs(v).labels for v in pair] for pair in entries]
    assert found == [[NONE, ALL], [NONE, NONE]]


def test_shards_start_alike_where_they_repeat(ir):
    whole, shard = xljax.replica_sharded_variable(np.ones(4), shard_over=2)
    equality = analyse(ir)
    assert equality.between_runs(whole).labels == equality.between_runs(shard).labels == STRIDED


def test_each_result_of_a_custom_op_follows_its_own_operands(ir):
    @xljax.custom_op
    def function(x, w):
        return x * w, w + 1, jax.experimental.io_callback(lambda w: w, w, w)

    results = function(loaded(), xljax.variable(1.0))
    assert [analyse(ir).of_result(t).labels for t in results] == [NONE, ALL, NONE]


@pytest.mark.parametrize("length", [10, 200])
def test_a_difference_that_needs_many_runs_to_arrive_is_found(ir, length):
    queue = [*(xljax.variable(0.0) for _ in range(length)), loaded()]
    for target, source in zip(queue, queue[1:]):  # noqa: RUF007
        copy_var_update_(target, source)
    assert analyse(ir).between_runs(queue[0]).labels == NONE


def test_packed_replicas_keep_their_own_entries_after_a_failed_run():
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        scratch, other = (xljax.remote_buffer((), xljax.int32) for _ in range(2))
        before = store(ops.remote_load(scratch, 0))
        ops.remote_load(other, ops.host_load(offsets := xljax.h2d_stream((), xljax.int32)))
        ops.remote_store(scratch, 0, xljax.constant(7))
    with xljax.Session(ir, "ipu_model") as session:
        with pytest.raises(RunError):
            session.run({offsets: [0, 9]})
        assert session.run({offsets: [0, 0]})[before].tolist() == [7, 0]


def test_a_replica_that_fails_before_a_store_does_not_leave_the_others_in_a_collective():
    ir = xljax.Ir(replication=2)
    ir.options.replica_layout = "spread"
    with ir.main_graph, xljax.in_sequence():
        flag, other = (xljax.remote_buffer((), xljax.int32) for _ in range(2))
        x = ops.remote_load(other, ops.host_load(offsets := xljax.h2d_stream((), xljax.int32))) + 1
        ops.remote_store(flag, 0, xljax.constant(1))
        branches = (ir.create_graph(f, x) for f in (cc.replicated_all_reduce, ops.identity))
        (y,) = ops.conditional(condition := ops.remote_load(flag, 0), *branches, [x], [x])
        result = store(y)
    equality = analyse(ir, may_fail=True)
    assert equality.of_result(condition).everywhere
    assert not equality.of_input(y.producer, 0).everywhere  # or the run below would hang
    with xljax.Session(ir, "ipu_model") as session:
        with pytest.raises(RunError, match="offset 9"):
            session.run({offsets: [0, 9]})
        assert session.run({offsets: [0, 0]})[result].tolist() == [2, 2]


class WithCollectives(Builder):
    def statement(self, statement, ts, values):
        kind, _, grouping = statement.kind.partition(":")
        if not grouping:
            return super().statement(statement, ts, values)
        group = self.ir.replica_grouping(*map(int, grouping.split(",")))
        if kind == "piece":
            return ts[0] + ops.sum(cc.replica_sharded_slice(ts[0], group))
        return getattr(cc, kind)(ts[0], group=group)


def assert_holds(fact, rows):
    for replica, label in enumerate(fact.labels):
        np.testing.assert_array_equal(rows[replica], rows[label])


@on_purpose
@settings(max_examples=settings().max_examples // 4)
@given(collective_programs)
def test_what_is_said_to_be_equal_is_equal_in_real_runs(program):
    ir, rng = xljax.Ir(replication=4), np.random.default_rng(0)
    ir.num_host_transfers, ir.options.replica_layout = 40, "spread"
    builder = WithCollectives(ir, xljax.int32)
    with ir.main_graph, xljax.in_sequence():
        variables = [
            xljax.variable(ramp(shape, index), retrieval_mode="all_replicas")
            for index, shape in enumerate(program.parameters)
        ]
        values = builder.function(program, variables)
        streams = {t: store(t) for t in map(ops.identity, values)}
    equality = analyse(ir, may_fail=True)
    with xljax.Session(ir, "ipu_model") as session:
        for _ in range(4):
            feed = {s: rng.integers(-9, 9, (40, 4, *s.shape)) for s in session.expected_inputs()}
            with contextlib.suppress(RunError):  # as when replicas disagree on a branch
                results = session.run(feed)
                for t, stream in streams.items():
                    assert_holds(equality.of_result(t), results[stream][0])
            for variable in variables:
                assert_holds(equality.between_runs(variable), session.get_tensor_data(variable))
