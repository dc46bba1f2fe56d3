"""The all-to-all, the permute, ranks and the tiled operators, against a NumPy model."""

import re

import jax
import numpy as np
import pytest

import xljax
from helpers import floats, op_names, run, store
from test_collectives import check, groupings, per_group, reduced, replicated
from xljax import ops
from xljax.ops import collectives as cc
from xljax.ops.collectives.gathering import TiledAllGather, TiledSlice
from xljax.ops.collectives.scattering import TiledReduceScatter
from xljax.ops.collectives.transport import Groups


def moves(t, xs, stride, size, axes=((1, 0),), reductions=()):
    group, groups = xljax.gir().replica_grouping(stride, size), Groups(len(xs), stride, size)

    def case(label, result, model):
        return f"{label} of {xs.dtype} over {group}", result, per_group(model, xs, stride, size)

    def block(x, k, axis):
        return np.split(x, size, axis)[k]

    for a, b in axes:
        yield case(
            f"all-to-all {a} {b}",
            cc.replicated_all_to_all(t, a, b - t.rank, group),
            lambda ms, k, a=a, b=b: np.concatenate([block(m, k, a) for m in ms], b),
        )
        yield case("gather", TiledAllGather(groups, a)(t), lambda ms, _, a=a: np.concat(ms, a))
        yield case("slice", TiledSlice(groups, a)(t), lambda ms, k, a=a: block(ms[k], k, a))
        for op in reductions:
            result = TiledReduceScatter(groups, a, op=op)(t)
            yield case(op, result, lambda ms, k, a=a, op=op: block(reduced(op, ms), k, a))
    for pairs in [(k, (k + 1) % size) for k in range(size)], [(size - 1, 0)], []:
        sources = {to: start for start, to in pairs}
        yield case(
            f"permute {pairs}",
            cc.replicated_permute(t, pairs, group),
            lambda ms, k, s=sources: ms[s[k]] if k in s else np.zeros_like(ms[k]),
        )
    yield case("rank", cc.replica_index(group), lambda _, k: np.int32(k))


@pytest.mark.parametrize("replicas", [1, 6])
@pytest.mark.usefixtures("each_layout")
def test_each_grouping_matches_numpy(replicas):
    xs = floats(replicas, 2, 6)

    def cases(t):
        for stride, size in groupings(replicas):
            yield from moves(t, xs, stride, size, reductions=["add", "max"])
            shared = np.stack([xs[0]] * replicas)  # which packed replicas hold once
            yield from moves(xljax.constant(xs[0]), shared, stride, size)

    check(cases, xs)


@pytest.mark.usefixtures("each_layout")
def test_each_axis_and_dtype_matches_numpy():
    xs = floats(2, 2, 4, 6) * 50
    others = [
        xs[:, 0] > 0,
        xs[:, 0].astype(np.int8),
        np.float16(xs[:, 0]),
        xs[:, 0] * np.csingle(1j),
    ]
    others += [xs[:, 0, :0], xs[:, 0, :, :0]]

    def cases(t, *ts):
        yield from moves(t, xs, 1, 2, [(0, 0), (0, 2), (1, 1), (2, 1)], ["mean"])
        for u, values in zip(ts, others):
            reductions = ["add", "max", "min"] if values.dtype.kind in "bi" else []
            yield from moves(u, values, 1, 2, reductions=reductions)

    check(cases, xs, *others)


@pytest.mark.usefixtures("each_layout")
def test_float8_is_exchanged_bit_for_bit():
    raw = np.arange(256, dtype=np.uint8).reshape(2, 128)

    def build(t):
        return cc.replicated_all_to_all(t, 0, 0), cc.replicated_permute(t, [(1, 0)])

    mixed, sent = run(build, raw.view(xljax.float8_143.as_numpy()), replicas=2)
    expected = raw.reshape(2, 2, 64).swapaxes(0, 1).reshape(2, 128)
    np.testing.assert_array_equal(mixed.view(np.uint8), expected)
    np.testing.assert_array_equal(sent.view(np.uint8), [raw[1], raw[0] * 0])


@pytest.mark.usefixtures("each_layout")
def test_one_group_can_permute_while_another_does_not():
    def build(x):
        ir = xljax.gir()
        pairs = ir.replica_grouping(group_size=2)
        swap = ir.create_graph(lambda t: cc.replicated_permute(t, [(0, 1), (1, 0)], pairs), x)
        is_second = ops.cast(cc.replica_index(pairs.transpose()), xljax.bool)
        return ops.conditional(is_second, swap, ir.create_graph(ops.identity, x), [x], [x])[0]

    assert run(build, np.arange(4, dtype=np.int32), replicas=4).tolist() == [0, 1, 3, 2]


def test_to_jax_gives_functions_for_vmap():
    def function(x):
        return (
            cc.replicated_permute(x, [(0, 1)]),
            cc.replicated_all_to_all(x, 0, 0),
            cc.replica_index(),
        )

    graph = xljax.Ir(2).create_graph(function, xljax.TensorSpec((2,), xljax.int32))
    results = jax.vmap(xljax.to_jax(graph), axis_name="replica")(np.int32([[1, 2], [3, 4]]))
    assert [y.tolist() for y in results] == [[[0, 0], [1, 2]], [[1, 3], [2, 4]], [0, 1]]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: cc.replicated_all_to_all(x, 1, 0), ValueError, "4 must divide axis 1"),
        (lambda x: cc.replicated_all_to_all(x, 0, 2), ValueError, "out of range"),
        (lambda x: cc.replicated_permute(x, [(0, 4)]), ValueError, "Rank 4 .* out of range"),
        (lambda x: cc.replicated_permute(x, [(0, 1), (0, 2)]), ValueError, "0 sends more"),
        (lambda x: cc.replicated_permute(x, [(0, 1), (2, 1)]), ValueError, "1 receives more"),
        (lambda x: cc.replicated_permute(x, [1, 0]), TypeError, "pairs of ranks"),
    ],
)
def test_bad_arguments_are_refused_with_the_tensor_and_line(build, error, message):
    with replicated() as (ir, x), pytest.raises(error, match=message) as caught:
        build(x)
    assert "test_exchanging_collectives.py" in str(caught.value)
    assert x.describe() in str(caught.value)
    assert op_names(ir.main_graph) == ["init"]


def test_text_pictures_and_reports_show_collectives_with_their_reasons():
    with replicated() as (ir, x):
        store(TiledAllGather(Groups(4, 1, 4), 1, reason="a <b> needs it")(x))
        store(cc.replicated_permute(cc.replicated_all_to_all(x, 0, 1), [(0, 1)]))
        store(cc.replica_index())
    assert re.search(r"group=all, axis=1\)  # test_\w+.py:\d+: a <b> needs it\n", str(ir))
    assert "a &lt;b&gt; needs it" in xljax.report.draw(ir).dot
    report = xljax.report.estimate(ir)
    assert [(t.name, t.bytes, t.reason) for t in report.traffic if t.kind == "collective"] == [
        ("replicated_all_gather", 4 * 48, "a <b> needs it"),
        ("replicated_all_to_all", 48, ""),
        ("replicated_permute", 48, ""),
    ]
    assert "a <b> needs it" in str(report)
