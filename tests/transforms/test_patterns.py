"""Each pattern on an example: the ops that it leaves, and the values that they give."""

import numpy as np
import pytest

import xljax
from helpers import gradients, on_purpose, op_names, run, store
from xljax import ExecutionContext, ops, transforms
from xljax.errors import ProgramError, RunError

X, Y = np.float32([[[1, -2, 3], [-4, 5, 6]], [[0.5, 7, -8], [9, -1.5, 2]]])  # arithmetic is exact


def rewritten(function, patterns, *arrays):
    """Return the ops of `function`'s graph after a pass, and what a call of it then gives."""
    names = []

    def build(*tensors):
        graph = xljax.gir().create_graph(function, *tensors)
        if patterns == "in place":
            transforms.apply_in_place(graph)
        else:
            transforms.apply_patterns(graph, patterns)
        names.extend(op.operator.name for op in sorted(graph.ops, key=lambda op: op.position))
        return ops.call(graph, *tensors)

    results = run(build, *arrays)
    return " ".join(names), results


def check(function, patterns, expected_names, *expected):
    names, results = rewritten(function, patterns, X, Y)
    assert names == expected_names
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, value)


def rewritten_gradient(function, patterns, *arrays):
    """Return the ops of the gradient graph after patterns, and the gradients of the sum."""
    names = []

    def transform(info):
        transforms.apply_patterns(info.graph, patterns)
        names.extend(sorted(op_names(info.graph)))
        return info

    results = run(lambda *ts: gradients(function, ts, transform=transform)[1], *arrays)
    return " ".join(names), results


def test_the_minimal_level_is_a_part_of_the_default_one():
    assert transforms.pattern_names("minimal") == ["fold_constants", "all_reduce_to_identity"]
    assert set(transforms.pattern_names("minimal")) < set(transforms.pattern_names())


def test_bad_arguments_are_refused(ir):
    with pytest.raises(ValueError, match="Give pattern names in a list"):
        transforms.apply_patterns(ir.main_graph, "drop_copy")
    with pytest.raises(ValueError, match="Unknown patterns .'nothing'."):
        transforms.apply_patterns(ir.main_graph, ["nothing"])
    with pytest.raises(TypeError, match="apply to a Graph"):
        transforms.apply_in_place(ir)


def test_copies_are_dropped_unless_they_are_outputs():
    def function(x, y):
        return ops.identity(ops.pad(ops.identity(x), 0) + y)

    check(function, ["drop_copy"], "add identity", X + Y)


def test_a_producer_takes_over_a_copy_that_is_an_output_or_is_written():
    def function(x, y):
        return ops.identity(x + y), ops.add_(ops.identity(x * y), y * 0)

    check(function, ["drop_copy_into_producer"], "add mul mul add_", X + Y, X * Y)


@on_purpose
def test_a_copy_stays_if_either_side_is_written_later():
    def function(x, y):
        before, scratch = ops.identity(x), ops.identity(y)
        ops.relu_(ops.slice_(x, 0, 1))
        ops.relu_(ops.reshape_(scratch, [6]))
        return -before, -y

    check(
        function, "default", "identity identity slice_ relu_ reshape_ relu_ negate negate", -X, -Y
    )


def test_a_copy_goes_if_its_source_was_only_written_earlier():
    def function(x, y):
        x += y
        return -ops.identity(x)

    check(function, "default", "add_ negate", -(X + Y))


def test_ops_that_change_nothing_become_identities():
    def function(x, y):
        x = ops.cast(ops.reshape(ops.concat([x]), (2, 3)), xljax.float32)
        x = ops.subsample(ops.broadcast_to(ops.split(x, 1)[0], (2, 3)), 1)
        row = ops.sum(ops.transpose(x[0:2], (0, 1))[:1], 0, keepdims=True)
        return row, ops.reshape_(y, (2, 3))

    names = "identity " * 8 + "slice identity identity_"
    check(function, ["no_op_to_identity"], names, X[:1], Y)


def test_ops_that_keep_the_shape_but_move_elements_stay():
    def function(x, y):
        return x[::-1], x[:, :2].T, ops.detach(y) + y

    check(function, "default", "slice slice transpose detach add", X[::-1], X[:, :2].T, 2 * Y)


def test_transposes_that_cancel_become_an_identity_or_a_reshape():
    def function(x, y):
        deep = ops.reshape(y, (2, 1, 3))
        return x.T.T, ops.transpose(ops.transpose(deep, (2, 0, 1)), (2, 1, 0))

    check(function, ["transposes_to_reshape"], "reshape identity reshape", X, Y[None])


@on_purpose
def test_transposes_do_not_cancel_across_a_write():
    def function(x, y):
        first = x.T
        x += y
        return first.T

    check(function, "default", "transpose add_ transpose", X)


def test_views_that_cancel_still_pass_on_a_write():
    def function(x, y):
        ops.add_(ops.transpose_(ops.transpose_(x)), y)
        return x

    check(function, "default", "add_", X + Y)


def test_a_split_becomes_slices():
    check(lambda x, y: ops.split(x, [1, 2], -1), "default", "slice slice", X[:, :1], X[:, 1:])


def test_a_product_with_minus_one_becomes_a_negation():
    check(lambda x, y: (x * -1, -1 * y, x * -2), "default", "negate negate mul", -X, -Y, -2 * X)


def test_a_cast_moves_before_a_broadcast():
    def function(x, y):
        return ops.cast(ops.broadcast_to(x, (4, 2, 3)), xljax.float16)

    check(function, "default", "cast broadcast_to", np.stack([X.astype(np.float16)] * 4))


def test_a_sum_of_pads_becomes_a_concatenation_unless_they_overlap():
    def padded(border):
        return lambda x, y: ops.pad(x, [(border, 0), (0, 0)]) + ops.pad(y, [(0, border), (0, 0)])

    check(padded(3), "default", "init concat", np.concatenate([Y, np.zeros((1, 3)), X]))
    check(padded(1), "default", "pad pad add", [Y[0], Y[1] + X[0], X[1]])


def test_the_gradients_of_slices_are_concatenated():
    names, (dx,) = rewritten_gradient(lambda x: x[:, :1] - x[:, 2:], "default", X)
    assert names == "concat init sub_grad"
    np.testing.assert_array_equal(dx, [[1, 0, -1]] * 2)


def test_the_gradient_of_a_split_is_a_concatenation():
    def function(x):
        first, _, last = ops.split(x, 3, 1)
        return first - last

    names, (dx,) = rewritten_gradient(function, "default", X)
    assert names == "concat init sub_grad"
    np.testing.assert_array_equal(dx, [[1, 0, -1]] * 2)


def test_a_sum_of_two_gradients_becomes_an_addition():
    names, (dx,) = rewritten_gradient(lambda x: x * x, ["sum_to_add"], X)
    assert names == "add mul_grad mul_grad"
    np.testing.assert_array_equal(dx, 2 * X)


def reduce_identical(x, y):
    return ops.collectives.all_reduce_identical_inputs([x, y.copy_to_ipu(1, 0)], [0, 1])


def test_an_all_reduce_of_identical_inputs_becomes_a_copy_on_each_ipu():
    check(reduce_identical, "minimal", "ipu_copy identity identity", X, Y)


def test_those_copies_keep_their_ipus_and_refuse_to_give_a_wrong_gradient(ir):
    graph = ir.create_graph(reduce_identical, xljax.constant(X), xljax.constant(Y))
    transforms.apply_patterns(graph)
    assert [t.ipu for t in graph.outputs] == [0, 1]
    with pytest.raises(ProgramError, match="Call `autodiff` before"):
        transforms.autodiff(graph)


def test_a_copy_stays_between_ipus_and_where_it_drops_a_meta_shape(ir):
    shard = ops.init((4,), xljax.float32, meta_shape=(2, 4))
    store(ops.reshape(shard, (4,)))
    with xljax.ipu(1):
        store(ops.identity(ops.init((4,), xljax.float32).copy_to_ipu(0)))
    assert not transforms.apply_patterns(ir.main_graph)


def test_a_copy_that_outlives_its_phase_stays(ir):
    w, seen = xljax.variable(1), xljax.variable(0)
    kept = ops.identity(w)
    with xljax.execution_context(ExecutionContext.WeightsToHostFragment):
        ops.add_(seen, kept)
    with xljax.execution_context(ExecutionContext.WeightsFromHostFragment):
        initial = ops.identity(w) + 1
    stream = store(ops.relu(initial - 5) + 3)
    transforms.apply_patterns(ir.main_graph)
    transforms.apply_in_place(ir.main_graph)
    assert kept.producer.operator.name == "identity"
    with xljax.Session(ir) as session:
        assert [session.run()[stream] for _ in range(2)] == [3, 3]
    assert "sub" in op_names(ir.main_graph)


def test_an_open_sequence_goes_on_after_patterns(ir):
    with xljax.in_sequence():
        w = xljax.variable(1)
        stream = store(w)
        ops.reshape(w, ())
        transforms.apply_patterns(ir.main_graph)
        w += 1
    assert op_names(ir.main_graph) == ["host_store", "identity", "add_"]
    with xljax.Session(ir) as session:
        assert [session.run()[stream] for _ in range(2)] == [1, 2]


def test_a_session_applies_no_pattern(ir):
    stream = store(ops.identity(xljax.constant(1) + 2))
    with xljax.Session(ir) as session:
        assert session.run()[stream] == 3
    assert op_names(ir.main_graph) == ["add", "identity", "host_store"]


def test_long_chains_need_no_recursion_and_gain_few_edges(ir):
    with xljax.in_sequence():
        t, c = xljax.variable(X), xljax.constant(0)
        for _ in range(1500):
            t, c = ops.relu(ops.identity(t).T.T), c + 1
        store(t), store(c)
    transforms.apply_patterns(ir.main_graph)
    assert transforms.apply_in_place(ir.main_graph) == 1499
    assert op_names(ir.main_graph) == ["relu", *["relu_"] * 1499, "host_store", "host_store"]
    assert ir.main_graph.ops[-1].operand(0).host_data == 1500
    assert sum(len(op.after) for op in ir.main_graph.ops) < 3000


# Constant folding

NUMBERS = {
    np.float32: [0.1, -2.5, 1 / 3, 16777216, 1e-30, 3e38, 1e-40, np.nan, -0.0],
    np.float16: [0.1, -2.5, 1 / 3, 2048, 1e-4, 6e4, 1e-6, np.inf, -0.0],
    np.int32: [7, -7, 2, 2**31 - 1, -(2**31), -1, 0, 16777217, 300],
    np.uint8: [7, 200, 2, 255, 1, 128, 0, 3, 100],
}


@pytest.mark.parametrize("dtype", NUMBERS)
def test_folding_gives_the_bits_that_the_device_computes_from_inputs(dtype):
    values = np.array(NUMBERS[dtype], dtype)
    targets = [xljax.float32, xljax.float16, xljax.int32, xljax.int8, xljax.uint32, xljax.bool]

    def results(a, b):
        return [a + b, a - b, a * b, a / b, -a, *(ops.cast(a, to) for to in targets)]

    ir, folded = xljax.Ir(), {}
    with ir.main_graph:
        for i, j in np.ndindex(len(values), len(values)):
            for k, t in enumerate(results(xljax.constant(values[i]), xljax.constant(values[j]))):
                folded[k, i, j] = ops.print_tensor(t).producer
    transforms.apply_patterns(ir.main_graph, "minimal")

    on_device = run(results, *np.meshgrid(values, values, indexing="ij"))
    constants = {key: op.operand(0) for key, op in folded.items() if not op.operand(0).producer}
    assert len(constants) > len(folded) // 2
    for (k, i, j), t in constants.items():
        assert t.host_data.tobytes() == on_device[k][i, j].tobytes(), (k, values[i], values[j])


def test_a_chain_of_shape_ops_folds_into_one_constant():
    def function(x, y):
        column = ops.transpose_(ops.reshape(xljax.constant([1, 2, 3]), (1, 3)))[1:]
        return x + ops.cast(ops.broadcast_to(column * 2, (2, 3)), xljax.float32)

    check(function, "minimal", "add", X + np.float32([[4], [6]]))


def test_a_result_that_is_written_is_not_folded():
    def function(x, y):
        scratch = xljax.constant(X) * 2
        ops.add_(ops.slice_(scratch, 0, 1), y[:1])
        return -scratch

    check(
        function, "default", "mul slice_ slice add_ negate", -(2 * X + Y * np.float32([[1], [0]]))
    )


def test_a_large_result_is_not_folded(ir):
    store(ops.broadcast_to(xljax.constant(1.0), (2**20, 2**20)))
    assert not transforms.apply_patterns(ir.main_graph)


def test_an_offset_is_still_checked_only_when_it_is_used(ir):
    store(ops.remote_load(xljax.remote_buffer((), xljax.int32, 2), xljax.constant(1) + 1))
    transforms.apply_patterns(ir.main_graph)
    with xljax.Session(ir) as session, pytest.raises(RunError, match="out of range"):
        session.run()


# The in-place pass


def test_an_op_overwrites_what_it_is_the_last_to_use():
    def function(x, y):
        total = x + y
        early, late = ops.relu(total), total * y
        return early - late

    check(function, "in place", "add relu mul_ sub_", np.maximum(X + Y, 0) - (X + Y) * Y)


def test_inputs_outputs_and_aliased_operands_are_not_overwritten():
    def function(x, y):
        kept, twice = -x, -y
        return kept, ops.relu(kept), twice + ops.slice_(twice, step=-1)

    names = "negate negate relu slice_ add"
    check(function, "in place", names, -X, np.maximum(-X, 0), -Y - Y[::-1])


def test_a_copy_becomes_a_view_unless_a_side_is_written_later():
    def function(x, y):
        with xljax.in_sequence():
            before = x.T
            x += y
            return before, ops.concat([x, y]), ops.relu(y.T)

    names = "transpose add_ concat_ transpose relu_"
    check(function, "in place", names, X.T, np.concatenate([X + Y, Y]), np.maximum(Y.T, 0))


def test_saved_values_survive_both_passes():
    def transform(info):
        for graph in (info.forward_graph, info.graph):
            transforms.apply_patterns(graph)
            transforms.apply_in_place(graph)
        return info

    def function(x):
        return ops.relu(ops.exp(ops.identity(x + 1)) - 3)

    (dx,) = run(lambda x: gradients(function, [x], transform=transform)[1], X)
    np.testing.assert_allclose(dx, np.exp(X + 1) * (np.exp(X + 1) > 3), rtol=1e-6)
