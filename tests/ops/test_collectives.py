"""Collectives across replicas, against a NumPy model of each group."""

import contextlib
import re

import jax
import jax.extend.core
import numpy as np
import pytest

import popart._internal.ir as _ir
import popxl  # noqa: F401  (installs the low-level views)
import xljax
from helpers import equations, floats, gradients, op_names, run, store
from op_checks import run_many
from xljax import ops
from xljax.device.replicas import cpu_devices
from xljax.errors import ProgramError
from xljax.ops import collectives as cc
from xljax.primitives import REPLICA_AXIS

REPLICA_COUNTS = [1, 2, 3, 4, 6, 8, 16]
MODELS = {
    "add": lambda xs: xs.sum(0),
    "mean": lambda xs: xs.mean(0),
    "mul": lambda xs: xs.prod(0),
    "min": lambda xs: xs.min(0),
    "max": lambda xs: xs.max(0),
    "and": lambda xs: xs.all(0),
    "or": lambda xs: xs.any(0),
    "square_add": lambda xs: (xs * xs).sum(0),
}


def groupings(replicas):
    sizes = range(1, replicas + 1)
    pairs = [(s, g) for s in sizes for g in sizes[1:] if replicas % (s * g) == 0]
    return [(1, 1), *pairs]


def per_group(model, xs, stride, size):
    """Give each replica `model(its group's values, its rank)`."""
    results = []
    for replica in range(len(xs)):
        rank = replica // stride % size
        members = [replica + (k - rank) * stride for k in range(size)]
        results.append(model(xs[members], rank))
    return np.stack(results)


def piece(x, rank, size):
    return np.pad(x.ravel(), (0, -x.size % size)).reshape(size, -1 if x.size else 0)[rank]


def reduced(op, xs):
    wide = np.float64 if xs.dtype.kind == "f" else np.int64 if xs.dtype.kind != "c" else complex
    result = np.asarray(MODELS[op](xs.astype(wide)))
    return (result if wide is not np.int64 else result.astype(wide)).astype(xs.dtype)


def check(cases, *arrays):
    """Run all `(label, tensor, expected)` that `cases` yields as one program, and compare them."""
    replicas, found = len(arrays[0]), []

    def build(*ts):
        found.extend(cases(*ts))
        return [t for _, t, _ in found]

    results = run_many(build, *(a if replicas > 1 else a[0] for a in arrays), replicas=replicas)
    assert found
    for (label, _, expected), result in zip(found, results, strict=True):
        result = result if replicas > 1 else result[None]
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(result, expected, 1e-5, 1e-5, err_msg=label, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, label, strict=True)


def reductions(t, xs, stride, size, names=tuple(MODELS)):
    group = xljax.gir().replica_grouping(stride, size)
    for op in names:
        label = f"{op} of {xs.dtype} over {group}"
        whole = per_group(lambda ms, _, op=op: reduced(op, ms), xs, stride, size)
        pieces = per_group(lambda ms, k: piece(ms[k], k, size), whole, stride, size)
        yield label, cc.replicated_all_reduce(t, op, group), whole
        yield label, cc.replicated_reduce_scatter(t, op, group), pieces


def movements(t, xs, stride, size):
    group = xljax.gir().replica_grouping(stride, size)
    label = f"{xs.dtype} over {group}"

    def model(function, values=xs):
        return per_group(function, values, stride, size)

    joined = cc.replicated_all_gather(t, group=group)
    yield label, joined, model(lambda ms, _: np.concatenate(ms))
    block = cc.replicated_slice(joined, group=group)
    yield label, block, xs
    shard = cc.replica_sharded_slice(t, group)
    shards = model(lambda ms, k: piece(ms[k], k, size))
    yield label, shard, shards
    wholes = model(lambda ms, _: ms.ravel()[: xs[0].size].reshape(xs.shape[1:]), shards)
    yield label, cc.replicated_all_gather(shard, group=group), wholes


@pytest.mark.parametrize("replicas", REPLICA_COUNTS)
@pytest.mark.usefixtures("each_layout")
def test_every_collective_reduction_and_grouping_matches_numpy(replicas):
    xs = floats(replicas, 5, 7)  # 35 elements need padding for every group size
    xs[xs < -1] = 0
    xs[:, 0, 0] = 0

    def cases(t):
        for stride, size in groupings(replicas):
            yield from reductions(t, xs, stride, size)
            yield from movements(t, xs, stride, size)

    check(cases, xs)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16"]
)
@pytest.mark.usefixtures("each_layout")
def test_collectives_keep_each_dtype(dtype):
    low, high = (0, 2) if dtype == "bool" else (0, 128) if dtype[0] == "u" else (-100, 100)
    xs = np.random.default_rng(0).integers(low, high, (4, 3, 3))
    xs = (xs / 16 if dtype == "float16" else xs).astype(dtype)
    check(lambda t: [*reductions(t, xs, 1, 4), *movements(t, xs, 2, 2)], xs)


@pytest.mark.usefixtures("each_layout")
def test_complex_values_are_reduced_and_moved():
    xs = (floats(2, 3) + 1j * floats(2, 3, seed=1)).astype(np.complex64)
    check(lambda t: [*reductions(t, xs, 1, 2, ["add", "mean", "mul"]), *movements(t, xs, 1, 2)], xs)


@pytest.mark.usefixtures("each_layout")
@pytest.mark.real_compiler
def test_float16_is_rounded_only_once():
    xs = np.float16([[2048, 60000], [1, 60000], [1, -60000], [2, -30000]])
    check(lambda t: reductions(t, xs, 1, 4, ["add", "mean"]), xs)


@pytest.mark.usefixtures("each_layout")
@pytest.mark.real_compiler
def test_a_nan_on_any_replica_reaches_the_minimum_and_maximum():
    xs = np.where(np.eye(4, 20_000), np.nan, floats(4, 20_000)).astype(np.float32)
    check(lambda t: reductions(t, xs, 1, 4, ["min", "max"]), xs)


@pytest.mark.parametrize("dtype", [xljax.float8_143, xljax.float8_152])
@pytest.mark.usefixtures("each_layout")
@pytest.mark.real_compiler
def test_float8_is_moved_bit_for_bit(dtype):
    raw = np.arange(256, dtype=np.uint8).reshape(2, 128)[:, :127].copy()

    def build(t):
        return cc.replicated_all_gather(t), cc.replica_sharded_slice(t)

    joined, shards = run(build, raw.view(dtype.as_numpy()), replicas=2)
    np.testing.assert_array_equal(joined.view(np.uint8), [raw.ravel()] * 2)
    np.testing.assert_array_equal(shards.view(np.uint8), [raw[0, :64], [*raw[1, 64:], 0]])


@pytest.mark.usefixtures("each_layout")
def test_scalars_and_empty_tensors_take_part():
    scalars, empty = floats(4), floats(4, 2, 0)

    def cases(scalar, nothing):
        yield from reductions(scalar, scalars, 1, 4, ["add", "max"])
        yield from reductions(nothing, empty, 1, 4, ["mean", "min", "and"])
        yield from movements(nothing, empty, 2, 2)
        for mode in ("concat", "new_axis"):
            joined = cc.replicated_all_gather(scalar, output_shape=mode)
            yield mode, joined, np.tile(scalars, (4, 1))

    check(cases, scalars, empty)


@pytest.mark.usefixtures("each_layout")
def test_gather_and_slice_work_on_any_axis():
    xs = floats(4, 2, 4, 6, 2)

    def cases(t):
        group = xljax.gir().replica_grouping(stride=2)

        def model(function):
            return per_group(function, xs, 2, 2)

        for a in range(-5, 5):
            stacked = cc.replicated_all_gather(t, a, group, "new_axis")
            yield f"stack {a}", stacked, model(lambda ms, _, a=a: np.stack(ms, a))
        for a in range(-4, 4):
            joined = cc.replicated_all_gather(t, a, group)
            yield f"concat {a}", joined, model(lambda ms, _, a=a: np.concatenate(ms, a))
            blocks = model(lambda ms, k, a=a: np.split(ms[k], 2, a)[k].squeeze())
            yield f"slice {a}", cc.replicated_slice(t, a, group), blocks
        flat = cc.replicated_all_gather(t, 1, group, "meta_shape")
        yield "flat", flat, model(lambda ms, _: ms.ravel())

    check(cases, xs)


@pytest.mark.usefixtures("each_layout")
def test_the_in_place_all_reduce_overwrites_its_operand():
    xs = floats(3, 2)

    def cases(t):
        result = cc.replicated_all_reduce_(t, "max")
        return [("max", u, np.tile(xs.max(0), (3, 1))) for u in (t, result)]

    check(cases, xs)


@pytest.mark.usefixtures("each_layout")
def test_gradients_follow_popxl_and_are_not_transposes():
    xs, wide, narrow, flat = floats(4, 3, 4), floats(4, 3, 8), floats(4, 3, 2), floats(4, 5)

    def cases(x, d_wide, d_narrow, d_flat):
        group = xljax.gir().replica_grouping(stride=2)

        def gradient(function, t, dy):
            return gradients(function, [t], [dy])[1][0]

        dx = gradient(lambda t: cc.replicated_all_gather(t, 1, group), x, d_wide)
        yield "gather", dx, per_group(lambda ms, k: np.split(ms[k], 2, 1)[k], wide, 2, 2)
        dx = gradient(lambda t: cc.replicated_slice(t, 1, group), x, d_narrow)
        yield "slice", dx, per_group(lambda ms, _: np.concatenate(ms, 1), narrow, 2, 2)

        whole = x[:, :3]
        d_shard = ops.init((5,), xljax.float32, meta_shape=(3, 3)) + d_flat
        dx = gradient(lambda t: cc.replica_sharded_slice(t, group), whole, d_shard)
        yield "shard", dx, per_group(lambda ms, _: ms.ravel()[:9].reshape(3, 3), flat, 2, 2)
        dx = gradient(lambda t: cc.replicated_all_gather(t, group=group), d_shard, whole)
        assert dx.meta_shape == (3, 3)
        yield "join", dx, per_group(lambda ms, k: piece(ms[k, :, :3], k, 2), xs, 2, 2)

    check(cases, xs, wide, narrow, flat)


@pytest.mark.usefixtures("each_layout")
def test_a_tensor_parallel_mlp_has_the_gradients_of_the_whole_one():
    x, w1, w2, dy = (floats(*s, seed=i) for i, s in enumerate([(3, 6), (6, 8), (8, 12), (3, 12)]))

    def whole(x, w1, w2):
        return ops.relu(x @ w1) @ w2

    def build(x, w1, w2, dy):
        def first(x, w):
            return cc.replicated_all_gather(ops.relu(x @ cc.replicated_slice(w, 1)), 1)

        def second(h, w):
            return cc.replicated_all_gather(h @ cc.replicated_slice(w, 1), 1)

        (h,), _ = gradients(first, [x, w1])
        (y,), (dh, dw2) = gradients(second, [h, w2], [dy])
        _, (dx, dw1) = gradients(first, [x, w1], [cc.replicated_all_reduce(dh)])
        return y, cc.replicated_all_reduce(dx), dw1, dw2

    def build_whole(x, w1, w2, dy):
        ys, dxs = gradients(whole, [x, w1, w2], [dy])
        return *ys, *dxs

    expected = run(build_whole, x, w1, w2, dy)
    np.testing.assert_allclose(expected[3], np.maximum(x @ w1, 0).T @ dy, 1e-5, 1e-5)
    results = run(build, *(np.stack([a] * 4) for a in (x, w1, w2, dy)), replicas=4)
    for result, one in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, np.stack([one] * 4), 1e-5, 1e-5)


@contextlib.contextmanager
def replicated(replicas=4, shape=(4, 3), dtype=xljax.float32):
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph:
        yield ir, ops.init(shape, dtype, "x")


def test_all_reduce_stops_the_gradient_with_a_warning():
    def cases(t):
        with pytest.warns(UserWarning, match="replicated_all_reduce"):
            _, (dx,) = gradients(lambda x: x + cc.replicated_all_reduce(x), [t])
        yield "dx", dx, np.ones((2, 3), np.float32)

    check(cases, floats(2, 3))


def test_reduce_scatter_refuses_autodiff():
    with replicated() as (ir, x), pytest.raises(ProgramError, match="cannot be differentiated"):
        xljax.transforms.autodiff(ir.create_graph(cc.replicated_reduce_scatter, x))


@pytest.mark.parametrize(
    ("function", "kind", "tensors"),
    [
        (cc.replicated_all_reduce, "ReplicatedAllReduce", 1),
        (cc.replicated_all_reduce_, "ReplicatedAllReduceInplace", 1),
        (cc.replicated_all_gather, "ReplicatedAllGather", 3),
        (lambda t: cc.replicated_all_gather(t, output_shape="new_axis"), "ReplicatedAllGather", 3),
        (lambda t: cc.replicated_all_gather(t, 0, None, "meta_shape"), "ReplicatedAllGather", 1),
        (cc.replicated_reduce_scatter, "ReplicatedReduceScatter", 1),
        (cc.replica_sharded_slice, "ReplicatedReduceScatter", 1),
        (cc.replicated_slice, "ReplicatedReduceScatter", 3),
    ],
)
def test_each_collective_adds_popxls_op_and_tensors(function, kind, tensors):
    with replicated() as (ir, x):
        function(x)
    assert len(ir.main_graph.tensors) == 1 + tensors
    (op,) = [op for op in ir.main_graph.ops if op.opType() == kind]
    assert isinstance(op, getattr(_ir.op.collectives, f"{kind}Op"))


def test_meta_shapes_mark_shards():
    with replicated(shape=(5, 2)) as (_, x):
        assert cc.replicated_reduce_scatter(x).spec == xljax.TensorSpec((3,), x.dtype)
        shard = cc.replicated_reduce_scatter(x, "add", None, True)
        assert shard.spec == xljax.TensorSpec((3,), x.dtype, (5, 2))
        assert cc.replica_sharded_slice(x).spec == shard.spec
        assert cc.replicated_all_reduce(shard).spec == shard.spec
        assert cc.replicated_all_gather(shard).spec == x.spec
        joined = cc.replicated_all_gather(shard, output_shape="concat")
        assert joined.spec == xljax.TensorSpec((12,), x.dtype)


ALL = [
    cc.replicated_all_reduce,
    cc.replicated_all_reduce_,
    cc.replicated_reduce_scatter,
    cc.replica_sharded_slice,
    cc.replicated_slice,
    cc.replicated_all_gather,
]


@pytest.mark.parametrize("function", ALL)
def test_bad_operands_and_groupings_leave_the_graph_as_it_was(function):
    foreign = xljax.Ir(replication=8).replica_grouping()
    with replicated(8, (8,)) as (ir, x):
        irregular = ir.replica_grouping_from_assignments([0, 0, 1, 1, 0, 0, 1, 1])
        with pytest.raises(NotImplementedError, match="test_collectives.py.*constant stride"):
            function(x, group=irregular)
        with pytest.raises(ValueError, match="another Ir"):
            function(x, group=foreign)
        with pytest.raises(TypeError, match="replica_grouping"):
            function(x, group=2)
        with pytest.raises(TypeError, match="must be a Tensor"):
            function(np.zeros(8))
        with ir.create_empty_graph(), pytest.raises(ValueError, match="not in the current Graph"):
            function(x)
    assert op_names(ir.main_graph) == ["init"]


@pytest.mark.parametrize("function", ALL)
def test_a_grouping_for_another_replica_count_is_refused_at_compile(function):
    with replicated(2) as (ir, x):
        function(x, group=ir.replica_grouping())
    ir.replication_factor = 4
    with pytest.raises(ProgramError, match="grouping of 2 replicas.*test_collectives.py"):
        xljax.Session(ir, "ipu_model")


def test_the_default_all_reduce_follows_a_later_replication_factor():
    with replicated(1) as (ir, x):
        stream = store(cc.replicated_all_reduce(x + 1))
    ir.replication_factor = 3
    with xljax.Session(ir, "ipu_model") as session:
        np.testing.assert_array_equal(session.run()[stream], np.full((3, 4, 3), 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: cc.replicated_all_reduce(x, "local"), "Not a valid op"),
        (lambda x: cc.replicated_all_reduce_(x, "sum"), "Not a valid op"),
        (lambda x: cc.replicated_reduce_scatter(x, "local"), "Not a valid op"),
        (lambda x: cc.replicated_all_gather(x, output_shape="flat"), "output_shape"),
        (lambda x: cc.replicated_all_gather(x, 1.0), "integer"),
        (lambda x: cc.replicated_all_gather(x, None, output_shape="meta_shape"), "integer"),
        (lambda x: cc.replicated_all_gather(x, 2), "out of range"),
        (lambda x: cc.replicated_slice(x, -3), "out of range"),
        (lambda x: cc.replicated_slice(x, 1), "must divide axis 1"),
    ],
)
def test_bad_attributes_are_value_errors_with_the_line(build, message):
    with replicated() as (ir, x), pytest.raises(ValueError, match=message) as caught:
        build(x)
    assert "test_collectives.py" in str(caught.value)
    assert op_names(ir.main_graph) == ["init"]


@pytest.mark.parametrize(
    ("dtype", "build", "message"),
    [
        (xljax.float8_143, cc.replicated_all_reduce, "not reduced"),
        (xljax.float8_152, cc.replicated_reduce_scatter, "not reduced"),
        (xljax.complex64, lambda x: cc.replicated_all_reduce(x, "max"), "no order"),
        (
            xljax.float32,
            lambda x: cc.replicated_all_gather(ops.init((2,), x.dtype, meta_shape=(9,))),
            "too few",
        ),
    ],
)
def test_what_has_no_meaning_is_refused_at_compile(dtype, build, message):
    with replicated(dtype=dtype) as (ir, x):
        build(x)
    with pytest.raises(ProgramError, match=message):
        xljax.Session(ir, "ipu_model")


def test_the_jaxpr_shows_op_group_and_ipu_compactly():
    with replicated(256) as (ir, x), xljax.ipu(1):
        store(cc.replicated_all_reduce(x, "max", ir.replica_grouping(4, 8)))
    jaxpr = ir.to_jaxpr()
    (params,) = [e.params for e in equations(jaxpr) if e.primitive.name == "replicated_all_reduce"]
    assert (params["op"], params["ipu"]) == ("max", 1)
    assert "group=Groups(replicas=256, stride=4, size=8)" in str(jaxpr)


def test_groups_of_one_do_not_communicate():
    def lowered(size):
        with replicated() as (ir, x):
            for function in ALL:
                store(function(ops.identity(x), group=ir.replica_grouping(group_size=size)))
        function = jax.extend.core.jaxpr_as_fun(ir.to_jaxpr())
        mapped = jax.pmap(lambda _: function(), REPLICA_AXIS, devices=cpu_devices(4))
        return re.findall(r"stablehlo\.(all_|reduce_scatter)", mapped.lower(np.ones(4)).as_text())

    assert lowered(2)
    assert not lowered(1)
