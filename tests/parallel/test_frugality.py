"""The bytes that a partitioned program exchanges, against what an expert's would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import models
import xljax
from helpers import floats, gradients, op_names, store
from meshes import check_partition, exchanged
from models import WIDTH, bytes_of, training
from xljax import ops, parallel, transforms, trees
from xljax.report import estimate

MODEL, TOKENS = models.transformer(), models.tokens()
W, HIDDEN = bytes_of(MODEL), 8 * 16 * WIDTH * 4
COLUMNS, ROWS = P(None, "tensor"), P("tensor")
MEGATRON = {"o": ROWS, "down": ROWS, "bias": ROWS} | dict.fromkeys(["q", "k", "v", "up"], COLUMNS)


def tensor_specs(params):
    return {w[name]: spec for w in params["blocks"] for name, spec in MEGATRON.items()}


def assert_exchanges(ir, **expected):
    """Scalars and the like may add a hundredth."""
    actual = exchanged(ir)
    for kind in {*actual, *expected}:
        assert actual[kind] == pytest.approx(
            expected.get(kind, 0), abs=sum(expected.values()) / 100
        )


@pytest.fixture(scope="module")
def step():
    return training(models.language_loss, MODEL, TOKENS)


def test_data_parallel_reduces_each_gradient_once(step):
    ir, _, stream = step
    assert_exchanges(parallel.partition(ir, {"data": 4}, {stream: P("data")}), all_reduce=W)


def test_split_state_turns_that_into_a_scatter_and_a_gather(step):
    ir, optimizer, stream = step
    specs = {t: P("data") for t in jax.tree.leaves(optimizer.state) if t.shape}
    wide = parallel.partition(ir, {"data": 4}, specs | {stream: P("data")})
    assert_exchanges(wide, reduce_scatter=W, all_gather=W)
    assert estimate(wide).ipus[0].variable_bytes == W + 2 * W // 4 + 4


def test_tensor_parallel_has_four_all_reduces_a_block_and_state_split_like_its_weight(step):
    ir, optimizer, _ = step
    wide = parallel.partition(ir, {"tensor": 4}, specs := tensor_specs(optimizer.params))
    assert_exchanges(wide, all_reduce=2 * 4 * HIDDEN)
    split = sum(t.spec.nbytes for t in specs)
    assert estimate(wide).ipus[0].variable_bytes == 3 * (W - split + split // 4) + 4


def test_a_split_vocabulary_is_never_gathered(step):
    ir, optimizer, _ = step
    params = optimizer.params
    wide = parallel.partition(ir, {"tensor": 4}, {params["table"]: ROWS, params["head"]: COLUMNS})
    # The softmax of JAX 0.12 makes the loss reduce one more number for each token.
    per_token = 3 if jax.__version_info__ < (0, 12) else 4
    assert_exchanges(wide, all_reduce=2 * HIDDEN + per_token * 8 * 16 * 4)


def test_all_at_once_gives_the_same_results(step):
    ir, optimizer, stream = step
    params = optimizer.params
    specs = tensor_specs(params) | {stream: P("data"), params["head"]: P("data", "tensor")}
    specs[params["table"]] = P(("tensor", "data"))
    check_partition(ir, {"data": 2, "tensor": 2}, specs, {stream: TOKENS}, 2, 1e-4)


def test_split_weights_are_gathered_for_each_way_and_not_kept():
    model = [floats(128, 128, seed=i) / 11 for i in range(12)]

    def loss(model, x):
        for w in model:
            x = jnp.tanh(x @ w)
        return (x * x).mean()

    ir, optimizer, stream = training(loss, model, floats(512, 128), optax.sgd(0.1))
    specs = dict.fromkeys([stream, *optimizer.params], P("data"))
    wide, layer = parallel.partition(ir, {"data": 16}, specs), model[0].nbytes
    # The first layer's input needs no gradient, and the last layer is still at hand.
    assert_exchanges(wide, all_gather=22 * layer, reduce_scatter=12 * layer)
    activations = 2 * 12 * 32 * 128 * 4
    assert estimate(wide).ipus[0].peak_bytes < 12 * layer / 16 + activations + 3 * layer


def test_native_ops_in_called_graphs_cost_what_they_do_by_hand():
    def program(parts):
        by_hand, c = parts > 1, ops.collectives

        def layer(x, up, down):
            h = c.replicated_all_reduce_identical_inputs(x) if by_hand else x
            y = ops.gelu(h @ up) @ down
            return x + (c.replicated_all_reduce_identical_grad_inputs(y) if by_hand else y)

        def model(x, *weights):
            graph = xljax.gir().create_graph(layer, x, *weights[:2])
            for i in (0, 2):
                (x,) = ops.call(graph, x, *weights[i : i + 2])
            return ops.sum(ops.softmax(x, 1) * x)

        with xljax.Ir(parts).main_graph as graph, xljax.in_sequence():
            shapes = [(8, 16), *[(16, 64 // parts), (64 // parts, 16)] * 2]
            tensors = [xljax.variable(floats(*s, seed=i) / 4) for i, s in enumerate(shapes)]
            for t, grad in zip(tensors, gradients(model, tensors)[1]):
                ops.scaled_add_(t, grad, b=-0.1)
        return graph.ir, tensors[1:]

    (ir, weights), (by_hand, _) = program(1), program(4)
    wide = check_partition(ir, {"tensor": 4}, dict(zip(weights, [COLUMNS, ROWS] * 2)))
    assert exchanged(wide).total() == exchanged(by_hand).total()
    assert estimate(wide).flops == pytest.approx(estimate(by_hand).flops, rel=0.02)
    assert op_names(wide.main_graph).count("call") == 2


def test_batch_norm_exchanges_only_its_statistics():
    def loss(model, x):
        for kernel in model:
            x = lax.conv(x, kernel, (1, 1), "SAME")
            x = jax.nn.relu(jax.nn.standardize(x, (0, 2, 3)))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return (x**2).mean()

    model, images = [floats(16, 3, 3, 3), floats(16, 16, 3, 3)], floats(8, 3, 8, 8)
    ir, _, stream = training(loss, model, images)
    wide = check_partition(ir, {"data": 4}, {stream: P("data")}, {stream: images}, 1, 1e-4)
    assert_exchanges(wide, all_reduce=bytes_of(model) + 2 * 4 * 16 * 4)


def test_tokens_reach_their_experts_by_all_to_alls():
    experts, capacity = 4, 4

    def loss(model, x):
        gates = jax.nn.softmax((x := x @ model["in"]) @ model["router"])
        chosen = jax.nn.one_hot(gates.argmax(-1), experts)
        slots = jax.nn.one_hot((chosen.cumsum(1) * chosen - 1).astype(int), capacity)
        h = jnp.einsum("gsec,gsm->egcm", slots, x)
        h = jax.nn.relu(jnp.einsum("egcm,emh->egch", h, model["up"]))
        h = jnp.einsum("egch,ehm->egcm", h, model["down"])
        return (jnp.einsum("gsec,egcm->gsm", slots * gates[..., None], h) ** 2).mean()

    shared = {"in": floats(8, 8), "router": floats(8, experts)}
    model, x = shared | {"up": floats(4, 8, 32), "down": floats(4, 32, 8)}, floats(4, 12, 8) / 8
    ir, optimizer, stream = training(loss, model, x)
    specs = dict.fromkeys([stream, optimizer.params["up"], optimizer.params["down"]], P("expert"))
    wide = check_partition(ir, {"expert": 4}, specs, {stream: x}, 1, 1e-4)
    assert_exchanges(wide, all_to_all=4 * experts * capacity * 8 * 4, all_reduce=bytes_of(shared))


@pytest.mark.parametrize("is_pipelined", [False, True])
def test_accumulated_gradients_are_reduced_once_a_step(is_pipelined):
    def first(x, w):
        return ops.tanh(x @ w)

    def last(x, w):
        return ops.mean(ops.tanh(x @ w))

    with xljax.Ir().main_graph as graph, xljax.in_sequence():
        graph.ir.num_host_transfers = 1 if is_pipelined else 3
        weights = [xljax.variable(floats(32, 32, seed=i) / 6) for i in range(2)]
        stream = xljax.h2d_stream((3, 8, 32) if is_pipelined else (8, 32), xljax.float32)
        if is_pipelined:
            like = xljax.TensorSpec((8, 32), xljax.float32), weights[0]
            graphs = [graph.ir.create_graph(f, *like) for f in (first, last)]
            stages = [transforms.Stage(graphs[0], ops.host_load(stream), weights[0])]
            stages.append(transforms.Stage(graphs[1], weights[1]))
            grads = transforms.pipeline(stages, 3, grads_required=weights).grads.values()
        else:

            def accumulate(sums, weights):
                loss = trees.value_and_grad(lambda ws, x: last(first(x, ws[0]), ws[1]))
                for total, grad in zip(sums, loss(weights, ops.host_load(stream))[1]):
                    ops.add_(total, grad)

            grads = [ops.init((32, 32), xljax.float32) for _ in weights]
            ops.repeat(trees.create_graph(accumulate, grads, weights), 3, grads, weights)
        for w, grad in zip(weights, grads):
            with xljax.ipu(w.ipu):
                ops.scaled_add_(w, grad, b=-0.1)
    specs = {stream: P(None, "data") if is_pipelined else P("data")}
    wide = check_partition(graph.ir, {"data": 2}, specs, {stream: floats(3, 8, 32)}, 2)
    assert exchanged(wide) == {"all_reduce": 2 * 32 * 32 * 4}
    assert ("cycles(" in str(wide)) == is_pipelined


def test_a_scan_over_layers_costs_what_a_list_of_them_does():
    def loss(model, x):
        return (lax.scan(lambda x, w: (models.block(x, w), None), x, model)[0] ** 2).mean()

    stacked, x = jax.tree.map(lambda *ws: np.stack(ws), *MODEL["blocks"]), floats(8, 16, WIDTH)
    ir, optimizer, stream = training(loss, stacked, x)
    specs = {optimizer.params[name]: P(None, *spec) for name, spec in MEGATRON.items()}
    wide = check_partition(ir, {"tensor": 2}, specs, {stream: x}, 1, 1e-4)
    assert_exchanges(wide, all_reduce=2 * 4 * HIDDEN)


def test_random_masks_and_zeros_are_made_at_their_local_size():
    @xljax.custom_op
    def noisy(x, seed):
        is_kept = jax.random.bernoulli(jax.random.wrap_key_data(seed), 0.5, x.shape)
        return jnp.where(is_kept, x, jnp.zeros_like(x)) + jnp.tril(jnp.ones_like(x))

    with xljax.Ir().main_graph as graph:
        x, seed = xljax.variable(floats(16, 6)), xljax.variable(np.uint32([1, 2]))
        store(ops.dropout(noisy(x, seed), seed, 0.5))
    wide = check_partition(graph.ir, {"data": 4}, {x: P("data")})
    assert not exchanged(wide)
    assert max(t.nelms for t in wide.main_graph.tensors) == 4 * 6


@pytest.mark.parametrize(
    "cut", [lambda x: jnp.split(x, 3, -1), lambda x: [x[:, i : i + 8] for i in (0, 8, 16)]]
)
def test_a_fused_matrix_is_stored_with_a_block_of_each_part(cut):
    def loss(model, x):
        q, k, v = cut(x @ model[0])
        return jnp.tanh((q * k * v) @ model[1]).mean()

    ir, optimizer, stream = training(
        loss, [floats(4, 24) / 2, floats(8, 4) / 2], x := floats(16, 4)
    )
    specs = dict(zip(optimizer.params, [COLUMNS, ROWS]))
    assert_exchanges(
        check_partition(ir, {"tensor": 2}, specs, {stream: x}, 2), all_reduce=16 * 4 * 4 + 4
    )


def test_activations_that_are_split_between_the_blocks_move_to_the_weights():
    def loss(model, x):
        for w in model["blocks"]:
            x = models.block(parallel.constrain(x, P(None, "tensor")), w)
        return (parallel.constrain(x, P(None, "tensor")) ** 2).mean()

    ir, optimizer, _ = training(loss, {"blocks": MODEL["blocks"]}, floats(2, 16, WIDTH))
    moved = exchanged(parallel.partition(ir, {"tensor": 4}, tensor_specs(optimizer.params)))
    assert moved.total() + moved["all_reduce"] < 1.05 * 2 * 4 * 2 * HIDDEN / 4


def test_a_sum_over_two_axes_is_one_all_reduce(step):
    ir, optimizer, stream = step
    specs = {stream: P(("a", "b"))}
    assert_exchanges(parallel.partition(ir, {"a": 2, "b": 2}, specs), all_reduce=W)
    specs[optimizer.params["blocks"][0]["gain1"]] = P("a")  # so that the axes do not act as one
    assert_exchanges(parallel.partition(ir, {"a": 2, "b": 2}, specs), all_reduce=W)


def test_a_recurrent_net_gathers_its_weight_once_each_way():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].mean()

    ir, optimizer, stream = training(loss, floats(8, 8), floats(10, 64, 8), optax.sgd(1.0))
    wide = parallel.partition(
        ir, {"data": 2}, {stream: P(None, "data"), optimizer.params: P("data")}
    )
    assert exchanged(wide)["all_gather"] <= 2 * 8 * 8 * 4
