"""`check_replicas`, and the warning about variables whose members differ."""

import contextlib
import re
import sys

import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_array_equal

import xljax
from helpers import store
from xljax import ops, parallel, tracing, trees
from xljax.errors import ProgramWarning, RunError
from xljax.ops import collectives
from xljax.tracing.state import Signal
from xljax.transforms import Stage, pipeline


@contextlib.contextmanager
def program(replicas):
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph, xljax.in_sequence():
        yield ir


def load(name, shape=(), dtype=xljax.float32):
    stream = xljax.h2d_stream(shape, dtype, name)
    return stream, ops.host_load(stream)


def checked(ir, which=True, **options):
    return xljax.Session(ir, "ipu_model", check_replicas=which, **options)


def failure(session, inputs=None):
    with pytest.raises(RunError) as caught:
        session.run(inputs)
    return str(caught.value)


def here():
    return f"test_check_replicas.py:{sys._getframe(1).f_lineno}"


def assert_in_order(message, *parts):
    assert re.search(".*".join(map(re.escape, parts)), message, re.S), message


def test_values_of_each_dtype_are_compared_bit_for_bit(each_layout):
    nan, above_one = np.float32("nan"), np.nextafter(np.float32(1), np.float32(2))
    other_nan = (nan.view(np.uint32) + 1).view(np.float32)
    cases = [
        (xljax.float32, 1, above_one, "by up to 1.192e-07"),
        (xljax.float32, 0.0, -0.0, "by the sign of a zero"),
        (xljax.float32, nan, other_nan, "because of a NaN"),
        (xljax.float16, np.inf, 1, "by up to inf"),
        (xljax.bfloat16, 1, 3, "by up to 2"),
        (xljax.int8, -100, 100, "by up to 200"),
        (xljax.uint32, 2**32 - 1, 2**32 - 2, "by up to 1"),
        (xljax.bool, True, False, "by up to 1"),
        (xljax.float64, 1, 1 + 2.0**-50, "by up to 8.882e-16"),
        (xljax.complex64, 1j, 3j, "by up to 2"),
    ]
    with program(3) as ir:
        operands, written = [], []
        for dtype, *_ in cases:
            operands.append(pair := load("operand", (2,), dtype))
            collectives.replicated_all_reduce_identical_inputs(pair[1])
            written.append(pair := load("written", (2,), dtype))
            w = xljax.variable(np.zeros(2, dtype.as_numpy()), dtype)
            ops.var_updates.copy_var_update_(w, pair[1])
    good = {
        stream: np.full((3, 2), value, dtype.as_numpy())
        for pairs in (operands, written)
        for (stream, _), (dtype, value, *_) in zip(pairs, cases)
    }
    with checked(ir) as session:
        for pairs in operands, written:
            for (stream, _), (_, _, odd, extent) in zip(pairs, cases):
                (bad := good[stream].copy())[2, 1] = odd
                message = failure(session, good | {stream: bad})
                assert_in_order(
                    message, "replicas 0 and 2 differ", extent, f"`{stream.tensor.name}`"
                )
        session.run(good)


def test_each_kind_of_variable_is_compared_within_its_groups_and_put_back(each_layout):
    with program(4) as ir:
        groupings = {
            "all": ir.replica_grouping(),
            "neighbours": ir.replica_grouping(group_size=2),
            "alternate": ir.replica_grouping(stride=2),
            "mirrored": ir.replica_grouping_from_assignments([0, 1, 1, 0]),
        }
        streams, variables = {}, {}
        for name, grouping in groupings.items():
            zeros = np.zeros((grouping.num_groups, 5000), np.float32).squeeze()
            variables[name] = xljax.variable(zeros, name=name, replica_grouping=grouping)
            streams[name], x = load(f"for_{name}")
            ops.add_(variables[name], x)
        buffer = xljax.remote_buffer((2,), xljax.bfloat16, 3)
        variables["remote"] = xljax.remote_variable([0, 0], buffer, 1, xljax.bfloat16, "remote")
        streams["remote"], x = load("for_remote")
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + ops.cast(x, xljax.bfloat16))
        variables["sharded"], shard = xljax.replica_sharded_variable(
            np.zeros(4, np.float32), name="sharded", shard_over=2
        )
        streams["sharded"], x = load("for_sharded")
        ops.add_(shard, x)
    steps = {name: np.float32(grouping.assignment) + 1 for name, grouping in groupings.items()}
    steps |= {"remote": np.float32([1, 1, 1, 1]), "sharded": np.float32([1, 2, 1, 2])}
    good = {streams[name]: step for name, step in steps.items()}
    partners = {"all": 0, "neighbours": 2, "alternate": 1, "mirrored": 0, "remote": 0, "sharded": 1}
    with checked(ir) as session:
        session.run(good)
        for name, partner in partners.items():
            message = failure(
                session, good | {streams[name]: steps[name] + np.float32([0, 0, 0, 4])}
            )
            assert_in_order(message, f"`{name}`", f"replicas {partner} and 3", "by up to 4")
            assert re.findall(r"stream `(\w+)`", message) == [f"for_{name}"]
        session.run(good)
    values = {name: session.get_tensor_data(v) for name, v in variables.items()}
    assert values["mirrored"][:, 0].tolist() == values["alternate"][:, 0].tolist() == [2, 4]
    assert (values["remote"].tolist(), values["sharded"].tolist()) == ([2, 2], [2, 2, 4, 4])


def test_operands_and_gradients_are_checked_whatever_the_list(each_layout):
    users = {
        "replicated_all_reduce_identical_inputs": (),
        "replicated_slice": (1,),
        "replica_sharded_slice": (),
        "replicated_all_reduce_identical_grad_inputs": (),
        "replicated_all_gather": (1,),
    }
    with program(4) as ir:
        group, streams = ir.replica_grouping(stride=2), {}
        for name, arguments in users.items():
            streams[name], x = load("x", (2, 4))

            def apply(t, name=name, arguments=arguments):
                return getattr(collectives, name)(t, *arguments, group=group)

            if "grad" in name or "gather" in name:
                w = xljax.variable(np.ones((2, 2 if "gather" in name else 4), np.float32))
                trees.value_and_grad(lambda w, x, apply=apply: ops.sum(apply(w) * x))(w, x)
            else:
                apply(x)
        ops.add_(xljax.variable(0), collectives.replica_index())  # which is not on the list
    rows = np.arange(16, dtype=np.float32).reshape(2, 2, 4)[[0, 1, 0, 1]]
    good = dict.fromkeys(streams.values(), rows)
    (bad := rows.copy())[3, 0, 2] += 0.25
    with checked(ir, []) as session:
        for name, stream in streams.items():
            message = failure(session, good | {stream: bad})
            kind = "The gradient" if "grad" in name or "gather" in name else "The operand"
            assert_in_order(message, kind, f"`{name}`", "replicas 1 and 3 differ by up to 0.25")
        session.run(good)


def test_one_iteration_is_checked_unless_its_members_take_different_branches(each_layout):
    with program(4) as ir:
        ir.num_host_transfers, pairs = 3, ir.replica_grouping(group_size=2)
        xs, flags = (
            xljax.h2d_stream((), xljax.float32, "x"),
            xljax.h2d_stream((), xljax.bool, "flag"),
        )
        spec = xljax.TensorSpec((), xljax.float32)
        copy = ir.create_graph(
            lambda x: collectives.replicated_all_reduce_identical_inputs(x, group=pairs), spec
        )
        keep = ir.create_graph(lambda x: -x, spec)

        def choose(x):
            return ops.conditional(ops.host_load(flags), copy, keep, [x], [x])

        inner = ir.create_graph(choose, spec)

        def step():
            x = ops.host_load(xs)
            (y,) = ops.conditional(ops.less(x, xljax.constant(100.0)), inner, keep, [x], [x])
            outputs.append(store(y))

        outputs = []
        ops.repeat(ir.create_graph(step), 3)
    x, flag = np.ones((3, 4), np.float32), np.ones((3, 4), bool)
    with checked(ir) as session:
        x[1, 3] = 4
        assert_in_order(
            failure(session, {xs: x, flags: flag}),
            "replicas 2 and 3 differ by up to 3",
            "stream `x`",
            "`conditional` passes it",
        )
        flag[1, 2] = False
        assert_array_equal(session.run({xs: x, flags: flag})[outputs[0]], np.where(flag, x, -x))
        x[2, 0] = 200
        assert session.run({xs: x, flags: flag})[outputs[0]][2, 0] == -200
        x[0, 1] = 3
        assert "replicas 0 and 1 differ by up to 2" in failure(session, {xs: x, flags: flag})


def test_a_pipeline_is_checked_and_explained():
    with program(2) as ir:
        xs, x = load("x", (3, 2))
        with xljax.ipu(1):
            targets, target = load("target", (3, 2))
        w, v = (xljax.variable(np.float32([1, 2]), name=name) for name in "wv")
        spec = xljax.TensorSpec((2,), xljax.float32)
        first = ir.create_graph(
            lambda x, w: collectives.replicated_all_reduce_identical_inputs(x) * w, spec, w
        )
        last, inside = ir.create_graph(lambda h, v, t: ops.sum(h * v * t), spec, v, spec), here()
        stages = [Stage(first, x, w), Stage(last, v, target)]
        (_, grads), piped = pipeline(stages, 3, grads_required=[v]), here()
        with xljax.ipu(1):
            _, updated = ops.scaled_add_(v, grads[v], b=-1.0), here()
    ones = np.ones((2, 3, 2), np.float32)
    (odd := ones.copy())[1, 1, 0] = 3
    with checked(ir) as session:
        assert_in_order(failure(session, {xs: odd, targets: ones}), "operand", "by up to 2", "`x`")
        message = failure(session, {xs: ones, targets: odd})
        assert_in_order(message, "`v`", "stream `target`", piped, inside, "mul_grad", updated)
        assert f"reduce` over all replicas to `{grads[v].name}`, after `call` ({piped})" in message
        session.run({xs: ones, targets: ones})


def test_the_way_leads_through_loops_buffers_and_branches_and_past_harmless_differences():
    with program(4) as ir:
        w, never = xljax.variable(0.0, name="w"), xljax.variable(0.0, name="never")
        (reduced, a), (equal, b), (guilty, c) = (load(n) for n in ("reduced", "equal", "guilty"))
        flags, flag = load("flag", (), xljax.bool)
        pairs = ir.replica_grouping(group_size=2)
        partial, summed = collectives.replicated_all_reduce(c, group=pairs), here()
        body, doubled = ir.create_graph(lambda h, extra: h * 2 + extra, b, partial), here()
        (h,), looped = ops.repeat(body, 100, b * 0, partial * 2.0**-100), here()
        buffer = xljax.remote_buffer((), xljax.float32, 2)
        _, stored = ops.remote_store(buffer, 1, h), here()
        step = ops.remote_load(buffer, 1) + collectives.replicated_all_reduce(a)
        _, written = ops.add_(w, step), here()
        one, two = (ir.create_graph(lambda k=k: xljax.constant(k)) for k in (1.0, 2.0))
        _, branched = ops.add_(never, *ops.conditional(flag, one, two)), here()
    inputs = {reduced: [1.0, 2, 3, 4], equal: [1.0] * 4, guilty: [1.0, 0, 0, 0], flags: [True] * 4}
    with checked(ir) as session:
        message = failure(session, inputs)
        assert_in_order(
            message,
            "replicas 0 and 2",
            "stream `guilty`",
            summed,
            "in different groups",
        )
        assert_in_order(message, summed, looped, doubled, looped, stored, written, "writes `w`")
        assert "stride=2, group_size=2" in message
        assert not re.search("`(reduced|equal|flag|never)`", message)
        message = failure(session, inputs | {guilty: [0.0] * 4, flags: [True, True, True, False]})
        assert_in_order(message, "`never`", "`flag`", branched, "takes different branches")


def test_the_op_that_wrote_is_named_if_only_a_condition_or_an_offset_differs():
    lines = []

    def update(w: xljax.TensorByRef):
        lines.append((ops.add_(w, xljax.constant(1.0)), here())[1])

    with program(2) as ir:
        (flags, flag), (offsets, offset) = load("flag", (), xljax.bool), load("at", (), xljax.int32)
        w = xljax.variable(0.0, name="w")
        inner = ir.create_graph(update, w)

        def outer(w: xljax.TensorByRef):
            ops.call(inner, w)

        ops.conditional(flag, ir.create_graph(outer, w), ir.create_graph(lambda: None), [w])
        buffer = xljax.remote_buffer((), xljax.float32, 2)
        xljax.remote_variable(0.0, buffer, 1, name="remote")
        _, stored = ops.remote_store(buffer, offset, xljax.constant(1.0)), here()
    with checked(ir) as session:
        message = failure(session, {flags: [True, False], offsets: [0, 0]})
        assert_in_order(message, "`flag`", "different branches", lines[0], "`add_` writes")
        message = failure(session, {flags: [True, True], offsets: [0, 1]})
        assert_in_order(message, "`remote`", "stream `at`", stored, "`remote_store`")


def test_a_rank_a_shard_and_an_earlier_run_are_named_as_origins():
    with program(2) as ir:
        ranked, whole, late, total = (
            xljax.variable(np.float32([0, 0]), name=n) for n in ("ranked", "whole", "late", "total")
        )
        ops.add_(ranked, ops.cast(collectives.replica_index(), xljax.float32))
        _, shard = xljax.replica_sharded_variable(np.float32([1, 2, 3, 4]), name="parts")
        ops.add_(whole, shard)
        ops.add_(late, total)
        xs, x = load("x")
        ops.add_(total, x)
    inputs = {xs: [1.0, 2]}
    with checked(ir, [ranked, whole]) as session:
        assert_in_order(failure(session, inputs), "also differ in `whole`", "`replica_index`")
    with checked(ir, whole) as session:
        assert_in_order(failure(session, inputs), "`parts`", "shard", "`replicated_all_gather`")
    with checked(ir, [late]) as session:
        session.run(inputs)
        assert_in_order(failure(session, inputs), "stream `x`", "an earlier run", "writes `late`")
        assert "`total` already differed" in failure(session, {xs: [1.0, 1]})


def test_a_missing_sum_of_a_shared_operands_gradient_is_pointed_out():
    def loss(gain, up):
        return ops.sum(collectives.replicated_all_reduce_identical_grad_inputs((gain * 2) @ up))

    with program(2) as ir:
        each = ir.replica_grouping(group_size=1)
        up = xljax.variable([[1.0, 2.0]], name="up", replica_grouping=each, split_axis=1)
        gain = xljax.variable([[1.0]], name="gain")
        ops.add_(gain, trees.value_and_grad(loss)(gain, up)[1])
    with checked(ir) as session:
        assert_in_order(failure(session), "`up` is split", "_identical_inputs` first")


def test_a_partial_sum_is_pointed_out():
    with program(2) as ir:
        each = ir.replica_grouping(group_size=1)
        down = xljax.variable([[1.0], [2.0]], name="down", replica_grouping=each, split_axis=0)
        y, multiplied = xljax.constant([[1.0]]) @ down, here()
        ops.add_(xljax.variable(0.0), ops.sum(ops.tanh(y)))
    with checked(ir) as session:
        assert f"`down` at {multiplied} is only a partial sum" in failure(session)


def test_all_gradients_are_to_be_reduced_before_an_optimizer_that_mixes_them():
    with program(2) as ir:
        model = trees.variables({"bias": np.ones((), "f"), "w": np.ones(2, "f")}, "model")
        xs, x = load("x", (2,))
        gradient = trees.value_and_grad(lambda m, x: ops.sumsquare(m["w"] * x + m["bias"]))
        (_, grads), differentiated = gradient(model, x), here()
        clipped = xljax.custom_op(lambda a, b: (a / (a + b.sum()), b / (a + b.sum())))
        for w, step in zip(model.values(), clipped(*grads.values())):
            ops.add_(w, step)
    with checked(ir) as session:
        message = failure(session, {xs: [[1.0, 2.0], [3.0, 5.0]]})
    assert f"and to each other result, after `call` ({differentiated})" in message


def test_another_fault_is_reported_before_the_difference_that_it_causes():
    with program(2) as ir:
        xs, x = load("x")
        ops.add_(
            xljax.variable(0.0), collectives.replicated_all_reduce_identical_inputs(ops.sqrt(x))
        )
    with checked(ir, debug_nans=True) as session, pytest.raises(FloatingPointError, match="sqrt"):
        session.run({xs: [-1.0, 1]})


def test_what_is_provably_equal_adds_nothing_to_the_program():
    with program(4) as ir:
        w = xljax.variable(np.ones(4, np.float32))
        own = xljax.variable(
            np.ones(4, np.float32), replica_grouping=ir.replica_grouping(group_size=1)
        )
        _, x = load("x")
        ops.add_(own, x)
        piece = collectives.replicated_slice(w) * x
        ops.add_(w, collectives.replicated_all_gather(piece))

    def compiled(check):
        (phase,) = checked(ir, check)._engine.executable.phases.values()
        return str(phase.program.jaxpr), phase.restored, phase.may_fault

    assert compiled(True) == compiled(False) == (str(ir.to_jaxpr()), (), False)


def test_nothing_is_compared_until_the_replicas_are_given_different_data(each_layout):
    with program(4) as ir:
        pairs = ir.replica_grouping(group_size=2)
        (xs, x), (rates, rate) = load("x"), load("rate")
        collectives.replicated_all_reduce_identical_inputs(x, group=pairs)
        w, last_rate = xljax.variable(0.0, name="w"), xljax.variable(1.0)
        ops.add_(w, collectives.replicated_all_reduce(x) * last_rate)
        ops.var_updates.copy_var_update_(last_rate, rate)
    good = {xs: [1.0, 1.0, 2.0, 2.0], rates: [1.0] * 4}

    def is_trusted():
        return session._engine._state.read(Signal.TRUSTED).all()

    with checked(ir, [w]) as session:
        session.run(good)
        assert is_trusted()
        session.run(good | {rates: [1.0, 1.0, 1.0, 2.0]})
        assert "replicas 0 and 3 differ by 6" in failure(session, good)
        assert not is_trusted()
    session.write_variable_data(w, 0.0)
    with pytest.warns(ProgramWarning):
        session.get_tensor_data(last_rate)
    with session:
        session.run(good)
        assert is_trusted()
        assert "replicas 2 and 3" in failure(session, good | {xs: [1.0, 1.0, 2.0, 3.0]})


def test_equal_data_proves_nothing_if_replicas_read_different_rows_or_the_ir_was_edited():
    with program(2) as ir:
        ir.num_host_transfers = 2
        xs = xljax.h2d_stream((), xljax.float32, "x")
        skip, stay = (
            ir.create_graph(lambda: ops.host_load(xs)),
            ir.create_graph(lambda: xljax.constant(0.0)),
        )
        ops.conditional(collectives.replica_index(), skip, stay)
        ops.add_(xljax.variable(0.0), ops.host_load(xs))
    with checked(ir) as session:
        assert_in_order(failure(session, {xs: [[1.0, 1.0], [4.0, 4.0]]}), "by 3", "stream `x`")

    with program(2) as ir:
        xs, x = load("x")
        added = ops.add_(w := xljax.variable(0.0), x).producer
    session = checked(ir)
    ir.main_graph.disconnect(added, 1)
    ir.main_graph.connect(added, 1, w)
    with session:
        assert "replicas 0 and 1 differ by 1" in failure(session, {xs: [1.0, 2.0]})


def test_the_cache_keeps_checked_programs_apart_and_explains_without_tracing(tmp_path, monkeypatch):
    def build():
        with program(2) as ir:
            ir.options.cache_executables, ir.options.cache_path = True, str(tmp_path)
            xs, x = load("x")
            collectives.replicated_all_reduce_identical_inputs(x)
        return ir, {xs: [1.0, 2]}

    messages = []
    for check in False, True, True, False:
        ir, inputs = build()
        with checked(ir, check) as session:
            messages += [failure(session, inputs)] if check else [session.run(inputs)]
        if check:
            monkeypatch.setattr(tracing, "trace_phases", None)
    assert messages[1] == messages[2]


def test_a_partitioned_program_takes_the_originals_variables_and_needs_no_comparison():
    with program(1) as ir:
        xs, x = load("x", (4,))
        ops.add_(w := xljax.variable(0.0), ops.sum(x))
    wide = parallel.partition(ir, {"data": 2}, {xs: PartitionSpec("data")})
    with checked(wide, [w]) as session:
        session.run({xs: [1.0, 2.0, 3.0, 4.0]})
        assert session.get_tensor_data(w) == 10
        assert not session._engine._main.may_fault


def test_only_variables_of_the_program_can_be_listed():
    with program(2):
        foreign = xljax.variable(1.0, name="foreign")
    with program(2) as ir:
        y = xljax.variable(1.0) + 1
    for wrong in [y], "w", 1, [None]:
        with pytest.raises(TypeError, match=r"`check_replicas` \(test_check.* list of variables"):
            checked(ir, wrong)
    with pytest.raises(ValueError, match=r"`foreign` .* another Ir"):
        checked(ir, [foreign])


def test_handing_out_one_of_several_different_values_warns_once(each_layout, tmp_path):
    with program(4) as ir:
        xs, x = load("x")
        drifting = [xljax.variable(0.0, name=name) for name in "ab"]
        every = xljax.variable(0.0, name="every", retrieval_mode="all_replicas")
        own = xljax.variable(
            np.zeros(4, np.float32), replica_grouping=ir.replica_grouping(group_size=1)
        )
        sharded, shard = xljax.replica_sharded_variable(np.zeros(2, np.float32), shard_over=2)
        for t in *drifting, every, own, shard:
            ops.add_(t, x)
        nan = xljax.variable(np.nan)
        ops.add_(nan, x * 0)
    with xljax.Session(ir, "ipu_model") as session:
        session.run({xs: [1.0, 1, 1, 1]})
        session.get_tensors_data(ir.main_graph.variables)
        session.run({xs: [1.0, 1, 1, 3]})
    session.get_tensors_data([every, own, nan])
    with pytest.warns(ProgramWarning) as caught:
        assert session.get_tensor_data(drifting[0]) == 2
        trees.read(session, drifting)
        session.get_tensor_data(sharded)
        session.save(tmp_path / "weights")
    one, both, pieces, saved = (str(warning.message) for warning in caught)
    assert_in_order(one, "`a`", "replicas 0 and 3 differ by 2: they hold 2.0 and 4.0")
    assert_in_order(both, "`a`", "`b`")
    assert "replicas 1 and 3" in pieces
    assert_in_order(saved, "`a`", "checkpoint", "`b`, `every`")
    assert {warning.filename for warning in caught} == {__file__}
    session.write_variable_data(drifting[0], 5.0)
    assert session.get_tensor_data(drifting[0]) == 5
    with session:  # which gives all members the first one's value
        assert session.get_tensor_data(drifting[1]) == 2
