"""What a partitioned program says about itself, what it refuses, and how its Session is used."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import xljax
from helpers import floats, store
from meshes import check_partition
from xljax import ops, parallel, report
from xljax.errors import ProgramWarning

X, UP, DOWN = floats(4, 6), floats(6, 8, seed=1), floats(8, 6, seed=2)


@pytest.fixture
def mlp():
    with xljax.Ir().main_graph as graph, xljax.in_sequence():
        xs = xljax.h2d_stream((4, 6), xljax.float32, "x")
        up, down = xljax.variable(UP, name="up"), xljax.variable(DOWN, name="down")
        h = ops.rename(ops.relu(ops.host_load(xs) @ up) @ down, "h")
        ys = store(ops.softmax(h, 1))
        ops.add_(up, xljax.constant(1.0))
    return graph.ir, xs, up, down, ys


def test_each_collective_gives_its_line_and_reason(mlp):
    ir, _, up, down, _ = mlp
    before = str(ir)
    wide = parallel.partition(ir, {"tensor": 2}, {up: P(None, "tensor"), down: P("tensor")})
    line = next(op.source for op in ir.main_graph.ops if op.operator.name == "softmax")
    reason = f"`h` is a partial sum over `tensor`, and `softmax` ({line}) needs it whole"
    for shown in (wide, report.estimate(wide)):
        assert reason in str(shown)
    assert "partial sum" in report.draw(wide).dot
    names = [op.operator.name for op in wide.main_graph.ops]
    assert names[2:7] == ["matmul", "relu", "matmul", "replicated_all_reduce", "softmax"]
    assert str(ir) == before


def test_the_session_takes_the_originals_handles_and_leaves_its_values(mlp, tmp_path):
    ir, xs, up, down, ys = mlp
    specs = {xs: P("data"), up: P(None, "tensor"), down: P("tensor")}
    wide = parallel.partition(ir, {"data": 2, "tensor": 2}, specs)
    assert [(v.shape, v.split_axis) for v in wide.main_graph.variables] == [
        ((4, 6), 0),
        ((6, 4), 1),
    ]
    with xljax.Session(wide, "ipu_model") as session:
        assert session.expected_inputs() == {xs}
        session.write_variable_data(down, -DOWN)
        session.run_with_outputs({xs: X}, outputs := session.create_host_outputs())
        with pytest.raises(ValueError, match=r"Expected \(4, 6\)"):
            session.run({xs: X[:2]})
        session.save(tmp_path / "weights")
    powers = np.exp(np.maximum(X @ UP, 0) @ -DOWN)
    np.testing.assert_allclose(outputs[ys], powers / powers.sum(1, keepdims=True), 1e-4)
    np.testing.assert_array_equal((original := xljax.Session(ir)).get_tensor_data(up), UP)
    original.load(tmp_path / "weights")
    np.testing.assert_array_equal(original.get_tensor_data(up), UP + 1)


def test_a_constraint_splits_a_value_that_nothing_else_would():
    @xljax.custom_op
    def squared(x):
        return (parallel.constrain(x, P(None, "a")) ** 2).sum()

    with xljax.Ir().main_graph as graph:
        store(squared(x := xljax.variable(X)) + ops.sum(parallel.constrain(x, P("a"))))
    wide = check_partition(graph.ir, {"a": 2}, {x: P()})
    assert {(2, 6), (4, 3)} < {t.shape for t in wide.main_graph.tensors}
    with pytest.raises(ValueError, match=r"test_explanations.py.*split along 'a', but the mesh"):
        parallel.partition(graph.ir, {"b": 2}, {})


def test_a_large_tensor_that_is_gathered_for_lack_of_a_rule_gets_a_warning():
    halved = xljax.custom_op(lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x))
    with xljax.Ir().main_graph as graph:
        small, large = (xljax.variable(floats(n, n), name=f"w{n}") for n in (4, 256))
        store(halved(small)), store(halved(large))
    with pytest.warns(ProgramWarning, match="no rule to divide `while`: `w256` is split") as caught:
        check_partition(graph.ir, {"a": 2}, {small: P("a"), large: P("a")})
    assert len(caught) == 1


def test_indices_out_of_range_mean_what_they_do_in_the_whole():
    @xljax.custom_op
    def looked_up(table, i):
        taken = [table.at[i].get(mode=mode) for mode in ("fill", "clip")]
        return *taken, table.at[i].add(1), table.at[i[:2], 1].set(9), jnp.argmax(table > 0, 0)

    with xljax.Ir().main_graph as graph:
        table = xljax.variable(DOWN)
        for t in looked_up(table, xljax.variable(np.int32([7, 0, -1, 8, 3, -20, 3]))):
            store(t)
    wide = check_partition(graph.ir, {"a": 2, "b": 2}, {table: P(("b", "a"))})
    gathered = (op.results[0] for op in wide.main_graph.ops if "all_gather" in op.operator.name)
    assert xljax.float32 not in {t.dtype for t in gathered}


@pytest.mark.parametrize(
    ("mesh", "spec", "error", "message"),
    [
        ({"a": 4}, P("a"), ValueError, "`up`.*along 'a'.*dimension 0 has the size 6"),
        ({"a": 2}, P("b"), ValueError, "`up`.*along 'b'"),
        ({"a": 2}, P("a", "a"), ValueError, "`up`.*'a' twice"),
        ({"a": 2}, P(None, None, "a"), ValueError, "`up`.*3 entries"),
        ({"a": 2}, "a", TypeError, "`up`.*PartitionSpec"),
        ({"a": 2.0}, P(), ValueError, "'a' a positive size"),
        ({"a": 1024}, P(), ValueError, "512 replicas"),
    ],
)
def test_a_mesh_or_spec_that_does_not_fit_is_named(mlp, mesh, spec, error, message):
    ir, _, up, *_ = mlp
    with pytest.raises(error, match=message):
        parallel.partition(ir, mesh, {up: spec})


def test_what_is_no_sum_of_its_blocks_results_is_still_right():
    calls = itertools.count(1)

    @xljax.custom_op
    def awkward(bits, terms):
        number = io_callback(lambda: np.int32(next(calls) % 2), jax.ShapeDtypeStruct((), jnp.int32))
        extreme = jnp.max(terms + 1j)
        return lax.reduce_or(bits, [0]), terms.sum().astype(jnp.float16), extreme, bits * number

    with xljax.Ir().main_graph as graph:
        bits, terms = xljax.variable([1, 2, 4, 8]), xljax.variable([1e5, 1.0, -1e5, 0.0])
        for t in awkward(bits, terms):
            store(t)
        store(
            ops.cast(
                ops.pow2scale_cast_to_fp8(terms / 1e4, xljax.constant(1), xljax.float8_143),
                xljax.float32,
            )
        )
    check_partition(graph.ir, {"a": 2}, dict.fromkeys([bits, terms], P("a")), runs=2)
    assert next(calls) == 5


def test_a_watched_sum_is_whole(mlp):
    ir, xs, up, down, _ = mlp
    wide = parallel.partition(ir, {"tensor": 2}, {up: P(None, "tensor"), down: P("tensor")})
    with xljax.Session(wide, "ipu_model", watch=[h := ir.main_graph.get_tensor("h")]) as session:
        session.run({xs: X})
    np.testing.assert_allclose(session.watched[h], [np.maximum(X @ UP, 0) @ DOWN] * 2, 1e-4)


@pytest.mark.parametrize("collection", [list, set, iter])
def test_watched_tensors_of_the_original_are_not_taken_for_their_namesakes(collection):
    with xljax.Ir().main_graph as graph:
        xs = xljax.h2d_stream((2,), xljax.float32)
        y = outer = ops.host_load(xs) * 2
        callees = [graph.ir.create_graph(lambda t, k=k: t * k, y) for k in (3, 5)]
        for callee in callees:
            (y,) = ops.call(callee, y)
        store(y)
    wide = parallel.partition(graph.ir, {"data": 2}, {xs: P("data")})
    items = [outer, outer.name, *(callee.outputs[0] for callee in callees)]
    with xljax.Session(wide, "ipu_model", watch=collection(items)) as session:
        session.run({xs: [1.0, 2.0]})
    watched = [session.watched[item].ravel().tolist() for item in items]
    assert watched == [[2, 4], [2, 4], [6, 12], [30, 60]]


def test_watching_a_tensor_of_a_graph_with_several_versions_asks_for_one():
    with xljax.Ir().main_graph as graph:
        split, whole = xljax.variable([1.0, 2.0]), xljax.variable([3.0, 4.0])
        callee = graph.ir.create_graph(lambda t: t * 3, split)
        for variable in split, whole:
            ops.add_(variable, *ops.call(callee, variable))
    wide = parallel.partition(graph.ir, {"data": 2}, {split: P("data"), whole: P()})
    with pytest.raises(ValueError, match="several copies. Give the id of one"):
        xljax.Session(wide, "ipu_model", watch=callee.outputs[0])


def test_a_branchs_input_and_the_tensor_that_is_passed_to_it_can_both_be_watched():
    with xljax.Ir().main_graph as graph:
        x = xljax.variable([1.0, 2.0])
        passed = x * 2
        then, other = (graph.ir.create_graph(lambda t, k=k: t * k, passed) for k in (3, 5))
        store(*ops.conditional(xljax.variable(True), then, other, [passed], [passed]))
    wide = parallel.partition(graph.ir, {"data": 2}, {x: P("data")})
    with xljax.Session(wide, "ipu_model", watch=[passed, *then.inputs]) as session:
        session.run()
    assert [values.ravel().tolist() for values in session.watched.values()] == [[2, 4], [2, 4]]


def test_a_split_output_can_receive_the_next_run():
    with xljax.Ir().main_graph as graph:
        xs = xljax.h2d_stream((3, 2), xljax.float32)
        ys = store(ops.host_load(xs) * 2)
    wide = parallel.partition(graph.ir, {"data": 2}, {xs: P(None, "data"), ys: P(None, "data")})
    with xljax.Session(wide, "ipu_model") as session:
        outputs = session.run({xs: floats(3, 2)})
        session.run_with_outputs({xs: (x := floats(3, 2, seed=1))}, outputs)
    np.testing.assert_array_equal(outputs[ys], x * 2)


@pytest.mark.parametrize("spec", [P(), P("tensor")])
def test_each_watched_result_is_the_originals_although_an_op_is_opened_and_names_repeat(spec):
    layer = xljax.custom_op(lambda x, w: jnp.tanh(jnp.sin(x) @ w))
    with xljax.Ir().main_graph as graph, xljax.in_sequence():
        w = xljax.variable(matrix := np.float32([[1, 2], [-1, 0.5]]))
        first = layer(xljax.constant(matrix.T), w)
        second = layer(first, w)
        early = ops.transpose_(second)
        doubled = ops.add_(second, second)
        store(early)
    wide = parallel.partition(graph.ir, {"tensor": 2}, {w: spec})
    with xljax.Session(wide, "ipu_model", watch=[first, first.name, second, doubled]) as session:
        session.run()
    once = np.tanh(np.sin(matrix.T) @ matrix)
    twice = np.tanh(np.sin(once) @ matrix)
    for values, expected in zip(session.watched.values(), (once, once, twice, 2 * twice)):
        whole = values[0] if values.shape[1:] == (2, 2) else np.concatenate(values, axis=1)
        np.testing.assert_allclose(whole, expected, 1e-5)
    with pytest.raises(ValueError, match="no tensor with its value"):  # it is read after the write
        xljax.Session(wide, "ipu_model", watch=[early])
