"""Pipelines give what the unpipelined program gives, and what JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xljax
from helpers import compile_program, floats, gradients, run, store
from xljax import TensorByRef, ops
from xljax.ops import collectives
from xljax.transforms import Stage, merge_exchange, pipeline

X = xljax.TensorSpec((2, 3), xljax.float32)
W = xljax.TensorSpec((3, 3), xljax.float32)


def graph(fn, *specs):
    return xljax.gir().create_graph(fn, *specs)


def layer(x, w):
    return ops.tanh(x @ w.T)


def squares(x):
    return ops.sum(x * x)


def layers_loss(ws, xs):
    """The mean loss of the micro-batches `xs`, in JAX."""
    for w in ws:
        xs = jnp.tanh(xs @ w.T)
    return jnp.sum(xs**2) / len(xs)


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(actual, expected, strict=True):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("stages", "count"), [(1, 1), (1, 3), (3, 2), (3, 3), (3, 7)])
def test_inference_stacks_the_last_stages_outputs(stages, count):
    xs, ws = floats(count, 2, 3), floats(stages, 3, 3, seed=1)

    def build(xs):
        shared = graph(layer, X, W)
        first, *others = map(xljax.variable, ws)
        return pipeline([Stage(shared, xs, first), *(Stage(shared, w) for w in others)], count)[0]

    expected = xs
    for w in ws:
        expected = np.tanh(expected @ w.T)
    assert_close(run(build, xs), [expected])


@settings(max_examples=settings().max_examples // 13)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_gradients_are_jaxs_for_any_ipus_recomputation_and_frozen_layers(layers, count):
    xs, ws = floats(count, 2, 3), floats(len(layers), 3, 3, seed=1)
    trained = [i for i, (_, _, frozen) in enumerate(layers) if not frozen] or [0]

    def build():
        shared, weights = graph(layer, X, W), [*map(xljax.variable, ws)]
        stages = [
            Stage(shared, [xs] * (w is weights[0]), w, ipu=ipu, recompute=recompute)
            for w, (ipu, recompute, _) in zip(weights, layers)
        ]
        stages.append(Stage(graph(squares, X)))
        result = pipeline(stages, count, grads_required=[weights[i] for i in trained])
        return [ops.mean(result.outputs[0]), *result.grads.values()]

    loss, dws = jax.value_and_grad(layers_loss)(ws, xs)
    assert_close(run(build), [loss, *(dws[i] for i in trained)], 1e-4)


def test_one_stage_accumulates_the_sum_of_gradients_of_a_loss_with_axes():
    xs, w = floats(4, 2, 3), floats(3, 3, seed=1)

    def build(xs, w):
        stages = [Stage(graph(layer, X, W), xs, w)]
        return pipeline(stages, 4, grads_required=[w], reduction="sum").grads[w]

    assert_close([run(build, xs, w)], [jax.grad(lambda w: jnp.tanh(xs @ w.T).sum())(w)])


@pytest.mark.parametrize("recompute", [False, True])
def test_a_language_model_with_dropout_and_a_tied_table_matches_the_unpipelined_one(recompute):
    count, rng = 6, np.random.default_rng(0)
    tokens, labels = rng.integers(0, 5, (2, count, 2)).astype(np.int32)
    seeds = xljax.create_seeds(1, batches_per_step=count)

    def embed(tokens, table):
        x = ops.gather(table, tokens)
        return x, x, tokens, ops.greater(tokens, xljax.constant(0))

    def middle(x, skip, tokens, mask, seed, w):
        return mask, ops.dropout(ops.call(graph(layer, X, W), x, w)[0], seed, 0.3), skip, tokens

    def head(mask, x, skip, tokens, labels, table):
        logits = ops.where(mask.reshape((2, 1)), x + skip, skip) @ table.T
        return ops.nll_loss(ops.softmax(logits, 1), labels), logits, tokens

    def whole(table, w, tokens, seed, labels):
        return head(*middle(*embed(tokens, table), seed, w), labels, table)[0]

    def build():
        table, w = xljax.variable(floats(5, 3)), xljax.variable(floats(3, 3, seed=1))
        ids, seed = xljax.TensorSpec((2,), xljax.int32), xljax.TensorSpec((2,), xljax.uint32)
        first = graph(embed, ids, table)
        second = graph(middle, *first.outputs, seed, w)
        third = graph(head, *second.outputs, ids, table)
        stages = [
            Stage(first, tokens, table, recompute=recompute),
            Stage(second, seeds, w, recompute=recompute),
            Stage(third, labels, inputs_dict={third.inputs[-1]: table}, recompute=recompute),
        ]
        (losses, logits, passed), grads = pipeline(stages, count, grads_required=[table, w])
        assert (grads[table].ipu, grads[w].ipu, table.ipu, w.ipu, losses.ipu) == (0, 1, 0, 1, 2)
        assert logits.shape == (count, 2, 5)
        return passed, losses, grads[table], grads[w]

    def unpipelined(table, w, *batch):
        (loss,), grads = gradients(whole, [table, w, *batch], required=[0, 1])
        return loss, *grads

    session, feed, outputs = compile_program(
        unpipelined, floats(5, 3), floats(3, 3, seed=1), tokens[0], seeds[0], labels[0]
    )
    with session:
        runs = [
            session.run(feed | dict(zip(list(feed)[2:], batch)))
            for batch in zip(tokens, seeds, labels)
        ]
    losses, dtable, dw = (np.stack([results[s] for results in runs]) for s in outputs)
    assert_close(run(build), [tokens, losses, dtable.mean(0), dw.mean(0)])


@pytest.mark.parametrize("recompute", [False, True])
def test_stages_load_and_store_one_row_of_a_stream_for_each_micro_batch(recompute):
    count = 5
    xs, ys, w = floats(count, 2, 3), floats(count, 2, 3, seed=1), floats(3, 3, seed=2)
    ir = xljax.Ir()
    ir.num_host_transfers = count
    with ir.main_graph:
        inputs, targets = (xljax.h2d_stream(X.shape, X.dtype) for _ in range(2))
        hidden = xljax.d2h_stream(X.shape, X.dtype)

        def first(w):
            with xljax.io_tiles(), merge_exchange():
                x = ops.host_load(inputs)
            h = layer(ops.io_tile_copy(x), w)
            ops.host_store(hidden, h)
            return h

        weight = xljax.variable(w)
        stages = [
            Stage(graph(first, W), weight, ipu=1, recompute=recompute),
            Stage(graph(lambda h: squares(h - ops.host_load(targets)), X), ipu=0),
        ]
        dw = store(pipeline(stages, count, grads_required=[weight]).grads[weight])
    with xljax.Session(ir, "ipu_model") as session:
        results = session.run({inputs: xs, targets: ys})
    expected = jax.grad(lambda w: jnp.sum((jnp.tanh(xs @ w.T) - ys) ** 2) / count)(w)
    assert_close([results[hidden], results[dw][0]], [np.tanh(xs @ w.T), expected])


def test_a_stacked_tensor_gets_a_gradient_for_each_row_from_every_stage_that_takes_it():
    xs, w = floats(4, 2, 3), floats(3, 3, seed=1)

    def build(xs, w):
        last = graph(lambda h, x: squares(h * x), X, X)
        stages = [Stage(graph(layer, X, W), xs, w), Stage(last, xs)]
        return pipeline(stages, 4, grads_required=[xs]).grads[xs]

    expected = jax.grad(lambda xs: jnp.sum((jnp.tanh(xs @ w.T) * xs) ** 2) / 4)(xs)
    assert_close([run(build, xs, w)], [expected])


@pytest.mark.parametrize("mode", ["inference", "stash", "recompute"])
def test_a_stage_updates_its_state_once_for_each_micro_batch_in_order(mode):
    xs, w = floats(5, 2, 3), floats(3, 3, seed=1)

    def tick(steps: TensorByRef):
        steps += 1

    def scaled(x, w, steps: TensorByRef, average: TensorByRef):
        with xljax.in_sequence():
            h = layer(x * steps, w)
            ops.call(graph(tick, steps), steps)
            ops.var_updates.accumulate_moving_average_(average, h, 0.5)
            return h * steps

    def build(xs):
        state = [xljax.variable(value) for value in (w, 1.0, np.zeros((2, 3), np.float32))]
        first = Stage(graph(scaled, X, *state), xs, state, recompute=mode == "recompute")
        required = state[: mode != "inference"]
        result = pipeline([first, Stage(graph(squares, X))], 5, grads_required=required)
        return *state[1:], *result.outputs, *result.grads.values()

    steps = np.arange(1, 6, dtype=np.float32).reshape(5, 1, 1)

    def losses(w):
        return jnp.sum((jnp.tanh(xs * steps @ w.T) * (steps + 1)) ** 2, (1, 2))

    average = np.sum(np.tanh(xs * steps @ w.T) * 0.5 ** (6 - steps), 0)
    dw = [jax.grad(lambda w: losses(w).mean())(w)] * (mode != "inference")
    assert_close(run(build, xs), [6, average, losses(w), *dw], 1e-4)


@pytest.mark.parametrize(("count", "prints"), [(2, True), (7, True), (7, False)])
def test_transfers_state_and_collectives_happen_once_for_each_micro_batch(
    count, prints, each_layout
):
    """Passes that print are staggered, so that they are idle in some cycles."""
    xs, w = floats(count, 2, 2, 3), floats(3, 3, seed=1)
    ir = xljax.Ir(replication=2)
    ir.num_host_transfers = count
    with ir.main_graph:
        inputs, hidden = xljax.h2d_stream(X.shape, X.dtype), xljax.d2h_stream(X.shape, X.dtype)
        weight, steps = xljax.variable(w), xljax.variable(0)

        def show(x):
            return ops.print_tensor(x) if prints else x

        def middle(x, steps: TensorByRef):
            steps += 1
            ops.host_store(hidden, collectives.replicated_all_reduce(x))
            return show(ops.tanh(x))

        stages = [
            Stage(graph(lambda w: show(layer(ops.host_load(inputs), w)), W), weight),
            Stage(graph(middle, X, steps), steps),
            Stage(graph(squares, X)),
        ]
        grad = pipeline(stages, count, grads_required=[weight]).grads[weight]
        dw = store(collectives.replicated_all_reduce(grad, "mean"))
    (squared,) = (
        t
        for g in ir.graphs
        if g.id.endswith("stage2_fwd")
        for t in g.tensors
        if t.name == "mul_out"
    )
    with xljax.Session(ir, "ipu_model", watch=[squared]) as session:
        results = session.run({inputs: xs})
    total = np.tanh(xs @ w.T).sum(1)
    expected = jax.grad(lambda w: jnp.sum(jnp.tanh(jnp.tanh(xs @ w.T)) ** 2) / (2 * count))(w)
    assert_close([results[hidden][:, 1], results[dw][0, 1]], [total, expected], 1e-4)
    assert session.get_tensor_data(steps) == count
    assert_close([session.watched[squared]], [np.tanh(np.tanh(xs @ w.T)) ** 2], 1e-4)


def test_a_stage_may_hold_loops_and_branches():
    xs, w = floats(4, 2, 3), floats(3, 3, seed=1)
    flags = np.array([True, False, False, True])

    def twice_or_thrice(x, w, flag):
        once = graph(layer, X, W)
        (x,) = ops.repeat(graph(layer, X, W), 2, x, w)
        return ops.conditional(flag, once, graph(ops.identity, X), [x, w], [x])

    def build():
        weight = xljax.variable(w)
        first = graph(twice_or_thrice, X, W, xljax.TensorSpec((), xljax.bool))
        stages = [Stage(first, xs, weight, flags, ipu=2), Stage(graph(squares, X))]
        return pipeline(stages, 4, grads_required=[weight]).grads[weight]

    def loss(w):
        return (layers_loss([w] * 3, xs[flags]) + layers_loss([w] * 2, xs[~flags])) / 2

    assert_close([run(build)], [jax.grad(loss)(w)], 1e-4)


def test_float16_gradients_add_up_in_float32():
    count = 3000  # a sum of ones stops at 2048 in float16

    def build():
        w = xljax.variable(1.0, xljax.float16)
        stages = [Stage(graph(lambda w: w * 1, w), w), Stage(graph(ops.identity, w))]
        return pipeline(stages, count, grads_required=[w], reduction="sum").grads[w]

    total = run(build)
    assert (total, total.dtype) == (count, np.float32)


def test_a_pipeline_computes_in_float64():
    xs = 1 + np.arange(3) * 2.0**-40

    def build():
        w = xljax.variable(1.0, xljax.float64)
        rows = xljax.constant(xs, xljax.float64)
        stages = [Stage(graph(ops.mul, w, w), rows, w), Stage(graph(ops.identity, w))]
        return pipeline(stages, 3, grads_required=[w], reduction="sum").grads[w]

    assert run(build) == xs.sum()


def test_replicas_run_a_pipeline_each_and_may_meet_in_a_stage(each_layout):
    xs, w = floats(2, 4, 2, 3), floats(3, 3, seed=1)

    def gathering(x, shard):
        return layer(x, collectives.replicated_all_gather(shard))

    def build(xs):
        first = xljax.variable(w)
        with xljax.ipu(1):
            shard = collectives.replica_sharded_slice(xljax.variable(w.T.copy()))
        stages = [
            Stage(graph(layer, X, W), xs, first, recompute=True),
            Stage(graph(gathering, X, shard), shard),
            Stage(graph(squares, X)),
        ]
        grads = pipeline(stages, 4, grads_required=[first, shard]).grads
        assert grads[shard].spec == shard.spec
        return collectives.replicated_all_reduce(grads[first], "mean")

    expected = jax.grad(layers_loss)([w, w.T], xs.reshape(8, 2, 3))[0]
    assert_close(run(build, xs, replicas=2), [expected] * 2, 1e-4)


def test_a_loop_of_training_steps_starts_each_with_fresh_gradients():
    xs, ws = floats(4, 2, 3), floats(2, 3, 3, seed=1)

    def step(weights: list[TensorByRef]):
        shared = graph(layer, X, W)
        stages = [Stage(shared, xs, weights[0]), Stage(shared, weights[1])]
        stages.append(Stage(graph(squares, X)))
        for w, dw in pipeline(stages, 4, grads_required=weights).grads.items():
            with xljax.ipu(dw.ipu):
                ops.var_updates.accumulate_(w, dw, -0.1)

    def build():
        weights = [*map(xljax.variable, ws)]
        ops.repeat(graph(step, weights), 3, weights)
        assert [w.ipu for w in weights] == [0, 1]
        return weights

    expected = ws
    for _ in range(3):
        expected = expected - 0.1 * jax.grad(layers_loss)(expected, xs)
    assert_close(run(build), expected, 1e-4)
