"""The stand-ins for the C++ ops of popxl-addons, called as its wrappers call them."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from popxl.context import get_current_context
from popxl.ops.collectives.collectives import to_collective_op

import popart
import popxl
from helpers import compile_program, floats, gradients, run, store
from popxl import ops
from surgery import clone, erase, move_into_loop, public

STRIDED = "replicated_strided_collectives.replicated_"
REDUCE = f"{STRIDED}all_reduce_strided_binding.ReplicatedAllReduceStridedOp"
GATHER = f"{STRIDED}all_gather_strided_binding.ReplicatedAllGatherStridedOp"
SCATTER = f"{STRIDED}reduce_scatter_strided_binding.ReplicatedReduceScatterStridedOp"
TP = "replicated_all_reduce_TP.replicated_all_reduce_TP_binding.ReplicatedAllReduceTPOp"
ROTARY = "rotary_pos_embed.rotary_pos_embed_binding.RotaryPosEmbedOp"
LOSS = "cross_entropy_sharded_loss.crossentropysharded_binding.CrossEntropyShardedOp"
IPU_LOSS = "cross_entropy_sharded_wr_loss.crossentropysharded_wr_binding.CrossEntropyShardedOp"
SQUARES = "grad_reduce_square_add.grad_reduce_square_add_binding.GradReduceSquareAddOp"
NORM = "layer_norm_distributed.layer_norm_distributed_binding.LayerNormDistributedOp"
UNPACK = "group_quantize_decompress.group_quantize_decompress_binding.GroupQuantizeDecompressOp"
LAYOUT = "linear_layout.linear_layout_impl.LinearLayout"
SPARSE = "static_sparse_ops.dense_sparse_matmul_impl.DenseSparseMatMul"
FP8 = "fp8_mse_scale.fp8_mse_scale_impl.Fp8"

ADD, MEAN = to_collective_op("add"), to_collective_op("mean")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def find(path):
    module, _, name = path.rpartition(".")
    prefix = "" if module.startswith("modelling") else "popxl_addons.ops."
    return getattr(importlib.import_module(prefix + module), name)


def custom(path, inputs, *args, outputs=1, **kwargs):
    context = get_current_context()
    graph, settings = context.graph, context._get_op_settings("custom")
    ins = {index: t.id for index, t in enumerate(inputs)}
    outs = {index: graph._create_tensor_id(f"out{index}") for index in range(outputs)}
    if "params" in kwargs:
        op = find(path).create_op_in_graph(
            graph=graph._pb_graph, inputs=ins, outputs=outs, settings=settings, **kwargs
        )
    elif kwargs:
        op = find(path).createOpInGraph(
            graph._pb_graph, ins, outs, *args, settings=settings, **kwargs
        )
    else:
        op = find(path).createOpInGraph(graph._pb_graph, ins, outs, *args, settings)
    context._op_created(op)
    # Each test runs a clone, which shows that the operator holds all that the op needs.
    copy = clone(op, graph, {t: t for t in inputs})
    context._op_created(copy)
    erase(graph, [op])
    assert isinstance(copy, find(path))
    results = [public(copy.outTensor(index)) for index in range(outputs)]
    return results if outputs > 1 else results[0]


def group(stride=1, size=None):
    return popxl.gir().replica_grouping(stride, size)._pb_replica_grouping


def assert_close(actual, expected, dtype):
    tolerance = 1e-4 if dtype is np.float32 else 2e-2
    for values, wanted in zip(actual, expected, strict=True):
        assert (values.dtype, values.shape) == (dtype, np.shape(wanted))
        np.testing.assert_allclose(values, wanted, rtol=tolerance, atol=tolerance)


def partners(x):
    """Return, for each of four replicas, the values of its group with a stride of 2."""
    return x[[[0, 2], [1, 3], [0, 2], [1, 3]]]


@each_dtype
def test_strided_collectives_and_their_gradients(each_layout, dtype):
    x, dy = floats(4, 5).astype(dtype), floats(4, 5, seed=1).astype(dtype)

    def build(x, dy):
        results = []
        for function in (
            lambda t: custom(REDUCE, [t], MEAN, 2, 2, False, False),
            lambda t: custom(REDUCE, [t], ADD, 2, 2, True, False),
            lambda t: custom(TP, [t], ADD, group(2), False, True),
            lambda t: custom(
                TP, [t], op=ADD, group=group(2), identicalInputs=1, identicalGradInputs=1
            ),
        ):
            (y,), (dx,) = gradients(function, [x], [dy])
            assert y.spec == dx.spec == x.spec
            results += y, dx
        shard = custom(SCATTER, [x], ADD, 2, 2, True)
        piece = custom(SCATTER, [x], MEAN, 2, 2, False)
        assert (shard.meta_shape, piece.meta_shape) == ((5,), ())
        assert custom(TP, [shard], ADD, group(1, 2), False, False).meta_shape == (5,)
        whole = ops.collectives.replicated_all_gather(shard, group=x.ir.replica_grouping(2))
        return *results, piece, whole, custom(GATHER, [shard], 2, 2), custom(GATHER, [x], 2, 2)

    total, dtotal = partners(x).sum(1), partners(dy).sum(1)
    padded = np.pad(total, [(0, 0), (0, 1)])
    pieces = np.concatenate([padded[:2, :3], padded[2:, 3:]]) / 2
    expected = [total / 2, dtotal / 2, x, dtotal, total, dy, x, dy]
    expected += [pieces, total, padded, partners(x).reshape(4, 10)]
    assert_close(run(build, x, dy, replicas=4), expected, dtype)


def test_shards_line_up_with_a_sharded_variable_inside_a_moved_graph(each_layout):
    ir, w, x = popxl.Ir(replication=4), floats(2, 5), floats(4, 5, seed=1)
    ir.num_host_transfers = 2
    with ir.main_graph, popxl.in_sequence():
        grouping, inputs = ir.replica_grouping(2), popxl.h2d_stream((5,), popxl.float32)
        variable, shard = popxl.replica_sharded_variable(w, replica_grouping=grouping)
        term = custom(TP, [ops.host_load(inputs)], ADD, group(2), False, False)
        shard += custom(SCATTER, [term], MEAN, 2, 2, True)
        stream = store(custom(GATHER, [shard], 2, 2)[:5])
    move_into_loop(ir.main_graph, 2)
    with popxl.Session(ir, "ipu_hw") as session:
        gathered = session.run({inputs: np.stack([x, x])})[stream]
    expected = w + 2 * (x[:2] + x[2:])
    actual = [session.get_tensor_data(variable), gathered[1]]
    assert_close(actual, [expected, np.tile(expected, (2, 1))], np.float32)


def test_collectives_on_one_replica_keep_the_values():
    def build(x):
        (y,), (dx,) = gradients(lambda t: custom(TP, [t], ADD, group(), False, False), [x], [x])
        reduced = custom(REDUCE, [x], MEAN, 1, 1, False, False)
        return y, dx, reduced, custom(GATHER, [x], 1, 1), custom(SCATTER, [x], ADD, 1, 1, True)

    x = floats(2, 3)
    assert_close(run(build, x), [x, x, x, x.ravel(), x.ravel()], np.float32)


def test_a_gather_over_other_groups_than_the_scatters_is_refused():
    def build(x):
        return custom(GATHER, [custom(SCATTER, [x], ADD, 2, 2, True)], 1, 2)

    with pytest.raises(popart.popart_exception, match="Give both the same `group`"):
        compile_program(build, floats(4, 6), replicas=4)


@each_dtype
@pytest.mark.parametrize(
    ("path", "first", "second", "batch"),
    [(ROTARY, [0, 2], [1, 3], 1), (f"modelling.{ROTARY}", [0, 1], [2, 3], 2)],
)
def test_rotary_embeddings_rotate_their_pairs(path, first, second, batch, dtype):
    x, dy, angles = floats(2, 3, 2, 5), floats(2, 3, 2, 5, seed=1), floats(batch, 3, 2)

    def rotated(x, angles):
        z, y = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, :, None]), x.copy()
        y[..., first], y[..., second] = z.real, z.imag
        return y

    def build(dy, *inputs):
        y, dx = gradients(lambda *ts: custom(path, ts, 4), inputs, [dy], [0])
        return *y, *dx

    arrays = (array.astype(dtype) for array in (dy, x, np.sin(angles), np.cos(angles)))
    assert_close(run(build, *arrays), [rotated(x, angles), rotated(dy, -angles)], dtype)


def cross_entropy(logits, labels, dy):
    """Return the losses, the negated log-softmax and the gradient, for one matrix of logits."""
    logits = logits.astype(np.float64)
    surprisals = np.logaddexp.reduce(logits, axis=1, keepdims=True) - logits
    onehot = labels[:, None] == np.arange(logits.shape[1])
    return (surprisals * onehot).sum(1), surprisals, dy[:, None] * (np.exp(-surprisals) - onehot)


def joined(x):
    """Return each replica's view of the columns of its group, and its own place among them."""
    wholes = np.concatenate(partners(x).swapaxes(0, 1), axis=-1) if len(x) > 1 else x
    width = x.shape[-1]
    return [(whole, slice(r // 2 * width, (r // 2 + 1) * width)) for r, whole in enumerate(wholes)]


def run_on(replicas, build, *arrays):
    results = run(build, *(a if replicas > 1 else a[0] for a in arrays), replicas=replicas)
    return [r if replicas > 1 else r[None] for r in results]


CASES = [(1, np.float32), (4, np.float32), (4, np.float16)]


@pytest.mark.parametrize(("replicas", "dtype"), CASES)
def test_sharded_cross_entropy_and_its_gradient(each_layout, replicas, dtype):
    logits = (floats(replicas, 4, 3) + 100).astype(dtype)  # which overflows unless it is shifted
    labels, dy = np.array([0, 2, 4, 9]), floats(replicas, 4, seed=1).astype(dtype)
    shifted = np.stack([labels - r // 2 * 3 for r in range(replicas)])

    def loss(*inputs):
        rows = group(min(replicas, 2))
        return custom(LOSS, inputs, outputs=2, group=rows, availableMemoryProportion=0.4)

    def build(dy, *inputs):
        _, dx = gradients(lambda *ts: loss(*ts)[0], inputs, [dy], [0])
        return *loss(*inputs), *dx

    expected = []
    for (whole, own), weights in zip(joined(logits), dy):
        losses, surprisals, gradient = cross_entropy(whole, labels, weights)
        expected.append([losses, surprisals[:, own], gradient[:, own]])
    label_type = np.int32 if dtype is np.float32 else np.uint32
    actual = run_on(replicas, build, dy, logits, shifted.astype(label_type))
    assert_close(actual, zip(*expected), dtype)


def test_cross_entropy_across_ipus_and_its_gradient():
    logits, labels, dy = floats(3, 5), np.int32([4, 0, 2]), floats(3, seed=1)

    def loss(*inputs):
        return custom(IPU_LOSS, inputs, ipus=[1, 2], outputs=3)

    def build(dy, *inputs):
        results = loss(*inputs)
        assert [t.ipu for t in results] == [1, 1, 2]
        return *results, *gradients(lambda *ts: loss(*ts)[0], inputs, [dy], [0, 1])[1]

    losses, surprisals, gradient = cross_entropy(logits, labels, dy)
    expected = [losses, *np.hsplit(surprisals, [2]), *np.hsplit(gradient, [2])]
    assert_close(run(build, dy, *np.hsplit(logits, [2]), labels, labels), expected, np.float32)


@pytest.mark.parametrize(("replicas", "dtype"), CASES)
def test_distributed_layer_norm_matches_jax_when_recomputed(each_layout, replicas, dtype):
    shapes = [(2, 3), (2, 3), (3,), (3,)]
    arrays = [floats(replicas, *s, seed=seed).astype(dtype) for seed, s in enumerate(shapes)]

    def norm(*inputs):
        return custom(NORM, inputs, 0.1, group(min(replicas, 2)), outputs=3)

    def build(dy, *inputs):
        recompute = popxl.transforms.recompute
        _, dxs = gradients(lambda *ts: norm(*ts)[0], inputs, [dy], transform=recompute)
        return *norm(*inputs), *dxs

    def reference(x, w, b):
        return (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 0.1) * w + b

    expected = []
    for (dy, own), (x, _), (w, _), (b, _) in zip(*(joined(np.float32(a)) for a in arrays)):
        y, pullback = jax.vjp(reference, x, w, b)
        statistics = x.mean(1), (x.var(1) + 0.1) ** -0.5
        expected.append([y[:, own], *statistics, *(dx[..., own] for dx in pullback(dy))])
    assert_close(run_on(replicas, build, *arrays), zip(*expected), dtype)


def test_replicas_that_split_at_a_layer_norms_gradient_get_an_error():
    def build(x, condition):
        ir, w = x.ir, x[0]
        forward = ir.create_graph(lambda *ts: custom(NORM, ts, 0.1, group(), outputs=3)[0], x, w, w)
        info = popxl.transforms.autodiff(forward, grads_required=forward.inputs[:1])
        saved = info.inputs_dict(ops.call_with_info(forward, x, w, w))
        other = ir.create_graph(lambda t: t, x)
        return ops.conditional(condition, info.graph, other, [x], [x], saved)

    with pytest.raises(popart.popart_runtime_error, match="Replicas disagree"):
        run(build, floats(2, 2, 3), [True, False], replicas=2)


def sparse_params():
    return find(f"{SPARSE}Params")([1.0, 2.0, 3.0], [0, 3, 1], [0, 2, 2, 3], 4)


def fp8_params(span):
    return find(f"{FP8}ScalingBiasParams")(
        min_fp32_exp_index=0, quantisation_error=0.5, format_span=span
    )


@each_dtype
def test_the_ops_without_gradients_match_numpy(dtype):
    x, words = floats(2, 3).astype(dtype), np.uint16([[[0x0123, 0xFEDC], [0x8000, 0x0009]]])
    scale, bias = dtype([[[0.5], [2]]]), dtype([[[1], [-1]]])

    def body(x, words, scale, bias):
        big = popxl.constant([300, 400], x.dtype)  # whose squares overflow float16
        return [
            custom(SQUARES, [big, popxl.constant(0.5)]),
            custom(UNPACK, [words, scale, bias]),
            custom(f"{LAYOUT}Op", [x], params=find(f"{LAYOUT}Params")(2)),
            custom(f"{SPARSE}Op", [x], params=sparse_params()),
        ]

    squares, *others = run(body, x, words, scale, bias)
    values = np.array([[0, 1, 2, 3, 15, 14, 13, 12], [8, 0, 0, 0, 0, 0, 0, 9]])
    dense = np.array([[1, 0, 0, 2], [0, 0, 0, 0], [0, 3, 0, 0]])
    assert (squares.dtype, squares) == (np.float32, 125_000)
    assert_close(others, [(values * scale + bias).reshape(1, 16), x, x @ dense], dtype)


def test_the_best_float8_scale_is_the_hosts():
    arrays = [floats(50, seed=n) * np.float32(10.0**n) for n in (0, 1, 7)]
    arrays += [
        np.float16(floats(50) / 1000),
        np.float32([0, np.inf, np.nan]),
        np.float32([1e-9, 3]),
    ]
    formats = {18: popxl.float8_143, 33: popxl.float8_152}

    def build(*tensors):
        op = f"{FP8}FindBestScaleOp"
        return [custom(op, [t], params=fp8_params(span)) for t in tensors for span in formats]

    choose = popxl.fp8_utils.host_fp8_mse_scale
    expected = [choose(array, dtype)[1] for array in arrays for dtype in formats.values()]
    assert len(set(expected)) > 4
    assert run(build, *arrays) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda t: custom(GATHER, [t], 1, 1),
        lambda t: custom(SCATTER, [t], ADD, 1, 1, False),
        lambda t: custom(SQUARES, [t, popxl.constant(1.0)]),
        lambda t: custom(
            UNPACK, [popxl.constant([[[1]] * 3], popxl.uint16), *[t.reshape((1, 3, 1))] * 2]
        ),
        lambda t: custom(f"{LAYOUT}Op", [t], params=find(f"{LAYOUT}Params")(bs=1)),
        lambda t: custom(f"{SPARSE}Op", [t], params=sparse_params()),
        lambda t: custom(f"{FP8}FindBestScaleOp", [t], params=fp8_params(18)),
    ],
)
def test_autodiff_refuses_an_op_without_a_gradient(ir, function):
    graph = ir.create_graph(function, popxl.TensorSpec((3,), popxl.float32))
    with pytest.raises(popart.popart_exception, match="has no gradient|cannot be differentiated"):
        popxl.transforms.autodiff(graph)


def test_bad_arguments_are_refused_and_leave_nothing_behind(ir):
    x, heads = popxl.variable(floats(2, 3), name="x"), popxl.variable(floats(1, 2, 1, 4))
    before = ir.main_graph.tensors
    for message, mistake in {
        "takes 'add' or 'mean', not 'max'": lambda: custom(REDUCE, [x], "max", 1, 1, 0, 0),
        "takes 'add', not 'mean'": lambda: custom(TP, [x], MEAN, group(), 0, 0),
        "must divide": lambda: custom(GATHER, [x], 1, 2),
        "must be even": lambda: custom(ROTARY, [heads, x, x], 3),
        "must end in the axes": lambda: custom(ROTARY, [heads, x, x], 4),
        "one integer label.*`x`": lambda: custom(LOSS, [x, x], group=group(), outputs=2),
        "its logits and its labels": lambda: custom(IPU_LOSS, [x], [0]),
        "bias per column": lambda: custom(NORM, [x, x, x], 0.1, group()),
        "must be uint16": lambda: custom(UNPACK, [x, x, x]),
        "one number": lambda: custom(SQUARES, [x, x]),
        "3 rows": lambda: custom(f"{SPARSE}Op", [heads], params=sparse_params()),
        "compressed sparse rows": lambda: find(f"{SPARSE}Params")([1.0], [4], [0, 1], 4),
        "is 18 for": lambda: custom(f"{FP8}FindBestScaleOp", [x], params=fp8_params(5)),
    }.items():
        with pytest.raises((popart.popart_exception, ValueError), match=message):
            mistake()
    assert (ir.main_graph.tensors, ir.main_graph.ops) == (before, ())
