"""The two layouts of replicas: what a program computes, holds and skips in each."""

import re
from unittest import mock

import jax
import numpy as np
import pytest

import xljax
from helpers import compile_program, floats, gradients, run, store
from xljax import ops
from xljax.device.rewrites import early_sums, matmuls
from xljax.errors import ProgramError
from xljax.ops.collectives import replicated_all_reduce, replicated_reduce_scatter
from xljax.ops.var_updates import copy_var_update_

pytestmark = pytest.mark.real_compiler

REPLICAS = 4


def compiled(build, *arrays, layout="auto"):
    def laid_out(*tensors):
        xljax.gir().options.replica_layout = layout
        return build(*tensors)

    session, feed, outputs = compile_program(laid_out, *arrays, replicas=REPLICAS)
    with session:
        results = session.run(feed)
    executable = session._engine.executable
    text = executable.phases[xljax.ExecutionContext.Normal].function.as_text()
    values = [results[s] for s in outputs] if isinstance(outputs, list) else results[outputs]
    return executable.replicas, text, values


def branch(x):
    graph = xljax.gir().create_graph(ops.relu, x)
    return ops.conditional(ops.cast(ops.sum(x), xljax.bool), graph, graph, [x], [x])[0]


@pytest.mark.parametrize("product", [ops.matmul, ops.conv])
@pytest.mark.parametrize(("layout", "copies"), [("auto", 1), ("spread", REPLICAS)])
def test_replicas_that_run_the_same_ops_hold_their_weights_once_unless_spread(
    product, layout, copies
):
    x, w = floats(REPLICAS, 1, 1, 8, 8), floats(64, 1, 8, 8, seed=1)

    def build(x):
        x.ir.options.replica_layout = layout
        return product(x, xljax.variable(w))

    session, feed, output = compile_program(build, x, replicas=REPLICAS)
    with session:
        y = session.run(feed)[output]
    expected = x @ w if product is ops.matmul else (x * w).sum((2, 3, 4))
    np.testing.assert_allclose(y.ravel(), expected.ravel(), atol=1e-4)

    function = session._engine.executable.phases[xljax.ExecutionContext.Normal].function
    devices = jax.tree.leaves(function.input_shardings)[0].num_devices
    assert devices * function.memory_analysis().argument_size_in_bytes // w.nbytes == copies


@pytest.mark.parametrize(("layout", "skips"), [("auto", True), ("packed", False)])
def test_replicas_that_branch_apart_skip_the_other_branch_unless_packed(layout, skips):
    def build(x, condition):
        first, second = (x.ir.create_graph(f, x) for f in (lambda t: t @ t, ops.tanh))
        return ops.conditional(condition, first, second, [x], [x])[0]

    x, conditions = floats(REPLICAS, 2, 2), np.bool_([1, 0, 0, 1])
    _, text, y = compiled(build, x, conditions, layout=layout)
    np.testing.assert_allclose(y, np.where(conditions[:, None, None], x @ x, np.tanh(x)), atol=1e-5)
    assert (" conditional(" in text) == skips


def test_a_layout_that_cannot_be_had_is_refused():
    with pytest.raises(ValueError, match="'vmap'"):
        compiled(ops.relu, floats(REPLICAS), layout="vmap")
    with pytest.raises(ProgramError, match="print in both branches"):
        compiled(lambda x: ops.print_tensor(branch(x)), floats(REPLICAS), layout="packed")
    tell = xljax.custom_op(lambda x: (jax.debug.print("{}", x), x)[1])
    with pytest.raises(ProgramError, match="print in both branches"):
        compiled(lambda x: tell(branch(x)), floats(REPLICAS), layout="packed")


def test_packed_replicas_share_exactly_the_state_that_stays_equal():
    def build(x):
        names = "read", "reduced", "local", "downstream", "pairs"
        read, reduced, local, downstream, pairs = (xljax.variable(1.0, name=n) for n in names)
        grouping = xljax.gir().replica_grouping(group_size=2)
        grouped = xljax.variable([1.0, 2.0], name="grouped", replica_grouping=grouping)
        downstream += local
        local += x
        reduced += replicated_all_reduce(x) * read
        pairs += replicated_all_reduce(x, group=grouping)
        return reduced, local, downstream, pairs, grouped

    replicas, _, values = compiled(build, np.float32([1, 2, 3, 4]))
    variables = {key.name for key in replicas.shared if isinstance(key, xljax.Variable)}
    assert variables == {"read", "reduced"}
    assert [v.tolist() for v in values] == [
        [11] * 4,
        [2, 3, 4, 5],
        [2] * 4,
        [4, 4, 8, 8],
        [1, 1, 2, 2],
    ]


def test_a_difference_that_takes_many_runs_to_arrive_is_not_lost():
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream((), xljax.int32)
        queue = [*(xljax.variable(0) for _ in range(6)), ops.host_load(stream)]
        for target, source in zip(queue, queue[1:]):  # noqa: RUF007
            copy_var_update_(target, source)
        output = store(queue[0])
    with xljax.Session(ir, "ipu_model") as session:
        outputs = [session.run({stream: [1, 2]})[output].tolist() for _ in range(6)]
    assert outputs == [[0, 0]] * 5 + [[1, 2]]


@pytest.mark.parametrize("collective", [replicated_all_reduce, replicated_reduce_scatter])
def test_a_summed_weight_gradient_is_one_product(collective):
    x, w = floats(REPLICAS, 3, 5), floats(7, 5, seed=1)

    def build(x):
        def layer(x, w):
            return x @ w.T + (x * 2) @ w.T + ops.sum(w)

        _, (dw,) = gradients(layer, [x, xljax.variable(w)], required=[1])
        return collective(dw, "mean").flatten()

    _, text, dw = compiled(build, x)
    expected = np.broadcast_to(3 * x.astype(np.float64).sum(1).mean(0) + 21, (7, 5)).ravel()
    dw = dw[0] if collective is replicated_all_reduce else dw.ravel()[:35]
    np.testing.assert_allclose(dw, expected, rtol=4 * np.finfo(np.float32).eps)
    assert not re.search(rf"\[{REPLICAS},(7,5|5,7)\]", text)


@pytest.mark.usefixtures("each_layout")
def test_summed_products_of_batches_and_of_groups_match_numpy():
    a, b = floats(REPLICAS, 2, 3, 4), floats(REPLICAS, 2, 4, 5, seed=1)

    def build(a, b):
        pairs = xljax.gir().replica_grouping(group_size=2)
        product = a @ b
        options = [{}, {"group": pairs}, {"op": "max"}, {"op": "square_add"}]
        return [
            *(replicated_all_reduce(product, **o) for o in options),
            replicated_all_reduce(product + 1),
        ]

    each = a @ b
    expected = [each.sum(0), each[:2].sum(0), each.max(0), (each**2).sum(0), (each + 1).sum(0)]
    for actual, wanted in zip(run(build, a, b, replicas=REPLICAS), expected, strict=True):
        np.testing.assert_allclose(actual[0], wanted, rtol=1e-5, atol=1e-5)


def test_a_summed_product_keeps_a_type_that_is_wider_than_its_operands():
    @xljax.custom_op
    def square(x):
        return jax.lax.dot(x, x, preferred_element_type=np.float32)

    a = np.full((REPLICAS, 2, 2), 100, np.int8)
    _, _, total = compiled(lambda a: replicated_all_reduce(square(a)), a, layout="packed")
    np.testing.assert_array_equal(total, np.full(a.shape, REPLICAS * 20_000))


def test_a_product_that_is_summed_by_many_ways_is_computed_once():
    a = floats(REPLICAS, 2, 2)

    def build(a):
        y = a @ a
        for _ in range(6):
            y = y + y
        return replicated_all_reduce(y)

    with mock.patch.object(matmuls, "_summed_product", wraps=matmuls._summed_product) as products:
        _, _, total = compiled(build, a, layout="packed")
    np.testing.assert_allclose(total[0], 64 * (a @ a).sum(0), rtol=1e-5)
    assert products.call_count == 1


def test_spread_replicas_merge_small_all_reduces_that_do_not_need_each_other():
    small, large = floats(REPLICAS, 3), floats(REPLICAS, 2**16)

    def build(small, large):
        def body(x):
            first = [replicated_all_reduce(x * n) for n in (1, 2, 3)]
            return x, replicated_all_reduce(first[0] + x), replicated_all_reduce(x, "max"), *first

        reduced = ops.call(xljax.gir().create_graph(body, small), small)[1:]
        return *reduced, replicated_all_reduce(large)

    _, text, values = compiled(build, small, large, layout="spread")
    total = small.sum(0)
    expected = [5 * total, small.max(0), total, 2 * total, 3 * total, large.sum(0)]
    for actual, wanted in zip(values, expected, strict=True):
        np.testing.assert_allclose(actual[0], wanted, rtol=1e-5, atol=1e-5)
    reduced = " ".join(re.findall(r"= (.*) all-reduce\(", text))
    assert sorted(map(int, re.findall(r"f32\[(\d+)\]", reduced))) == [3, 9, 2**16]


def test_a_product_that_is_rounded_to_float8_is_summed_after_that_rounding():
    def build(x):
        scale = xljax.constant(0)
        rounded = ops.cast(ops.pow2scale_cast_to_fp8(x @ x, scale, xljax.float8_152), xljax.float32)
        return replicated_all_reduce(rounded)

    assert run(build, np.full((REPLICAS, 1, 1), 3, np.float32), replicas=REPLICAS)[0] == 4 * 8


@pytest.mark.parametrize(
    ("parts", "given", "casts"),
    [
        ([2.0**24, 1, 1, 1], np.float32, [np.float64]),
        ([1 + 2.0**-11, -1, 0, 0], np.float32, [np.float16]),
        ([1 + 2.0**-11, -1, 0, 0], np.float32, [np.float16, np.float32]),
        ([40_000, -40_000, 1, 1], np.float16, []),
        ([683, -2, -2, -2], np.float16, [np.float32]),
    ],
)
def test_each_replica_rounds_its_product_before_the_sum(parts, given, casts):
    parts, factor = (
        np.array(parts, given).reshape(REPLICAS, 1, 1),
        [[3 if given is np.float16 else 1]],
    )

    def build(x):
        y = x @ xljax.constant(factor, x.dtype)
        for dtype in casts:
            y = ops.cast(y, dtype)
        return replicated_all_reduce(y)

    with np.errstate(all="ignore"):
        each = parts @ np.array(factor, given)
        for dtype in casts:
            each = each.astype(dtype)
        expected = each.astype(np.float64).sum().astype(each.dtype)
    np.testing.assert_array_equal(compiled(build, parts, layout="packed")[2].ravel(), expected)


def test_replicas_that_certainly_agree_on_a_condition_stay_packed_and_take_one_branch(capsys):
    def build(x):
        tell, keep = (x.ir.create_graph(f, x) for f in (ops.print_tensor, ops.identity))
        total = replicated_all_reduce(x)
        conditions = ops.greater(total, total), ops.equal(total, total)
        return [ops.conditional(c, tell, keep, [x], [x])[0] for c in conditions]

    _, text, _ = compiled(build, np.float32([1, 2, 3, 4]))
    assert " all-reduce(" not in text  # no device waits for another
    assert [line[-2:] for line in capsys.readouterr().out.splitlines()] == ["1.", "2.", "3.", "4."]


@pytest.mark.parametrize("layout", ["packed", "spread"])
def test_the_compiled_program_keeps_the_ipus_and_name_scopes(layout):
    def build(x):
        with xljax.ipu(1), xljax.name_scope("head"):
            return ops.call(x.ir.create_graph(ops.tanh, x), x.copy_to_ipu(1))[0]

    _, text, _ = compiled(build, floats(REPLICAS, 2), layout=layout)
    assert re.search(r'op_name="[^"]*ipu1/head[^"]*tanh', text)


def accumulated(x, w, also_read=False):
    @xljax.in_sequence()
    def body(seen, total: xljax.TensorByRef, x, w):
        seen = seen + ops.sum(total) if also_read else seen
        ops.var_updates.accumulate_(total, gradients(ops.matmul, [x, w], required=[1])[1][0], 0.5)
        return seen

    total, seen = w * ops.sum(x), xljax.constant(0.0)
    (seen,) = ops.repeat(x.ir.create_graph(body, seen, total, x, w), 3, seen, total, x, w)
    return replicated_all_reduce(total), seen


def test_a_gradient_that_is_accumulated_in_a_loop_is_summed_inside_it():
    x, w = floats(REPLICAS, 3, 5), floats(5, 7, seed=1)
    start, step = w * x.sum((1, 2))[:, None, None], 0.5 * x.sum(1)[..., None]
    for also_read in (False, True):
        _, text, (total, seen) = compiled(
            lambda x, read=also_read: accumulated(x, xljax.variable(w), read), x
        )
        np.testing.assert_allclose(total[0], (start + 3 * step).sum(0), rtol=1e-4, atol=1e-4)
        expected = (3 * start + 3 * step).sum((1, 2)) * also_read
        np.testing.assert_allclose(seen, expected, rtol=1e-4, atol=1e-4)
        assert bool(re.search(rf"\[{REPLICAS},5,7\][^\n]* while\(", text)) == also_read


def test_a_loop_is_analysed_once_however_many_gradients_it_accumulates():
    x = floats(REPLICAS, 2, 2)

    def analyses(count):
        def build(x):
            graph = x.ir.create_graph(lambda x, *ts: (x, *(t + x @ x for t in ts)), *[x] * count)
            return [*map(replicated_all_reduce, ops.repeat(graph, 2, *[x] * count)[1:])]

        with mock.patch.object(early_sums, "_uses", wraps=early_sums._uses) as uses:
            _, _, totals = compiled(build, x)
        np.testing.assert_allclose(totals[-1][0], (x + 2 * x @ x).sum(0), rtol=1e-4, atol=1e-5)
        return uses.call_count

    assert analyses(2) == analyses(4)


def test_a_recomputed_gradient_is_summed_where_it_is_made():
    x, w = floats(REPLICAS, 3, 5), floats(5, 7, seed=1)

    def build(x):
        arguments, options = [x, xljax.variable(w)], {"transform": xljax.transforms.recompute}
        return replicated_all_reduce(
            gradients(ops.matmul, arguments, required=[1], **options)[1][0]
        )

    _, text, dw = compiled(build, x)
    np.testing.assert_allclose(dw[0], np.broadcast_to(x.sum((0, 1))[:, None], w.shape), rtol=1e-5)
    assert not re.search(rf"\[{REPLICAS},5,7\][^\n]* conditional\(", text)


def test_packed_convolutions_are_never_grouped():
    x, w = floats(REPLICAS, 2, 3, 4, 4), floats(5, 3, 4, 4, seed=1)

    def build(x):
        first, second = (gradients(ops.conv, [t, xljax.variable(w)])[1][1] for t in (x, x * 2))
        return replicated_all_reduce(first), second

    _, text, (total, own) = compiled(build, x)
    each = np.broadcast_to(x.sum(1)[:, None], (REPLICAS, *w.shape))
    np.testing.assert_allclose(total[0], each.sum(0), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(own, 2 * each, rtol=1e-4, atol=1e-5)
    assert "group_count" not in text
