"""A plan changes no result: a Trainer against plain `jax.jit` and optax on the whole batch."""

import dataclasses
import functools
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import settings
from jax.sharding import PartitionSpec as P

from helpers import floats
from launching import launch
from models import CLIPPED_ADAM
from xljax import parallel
from xljax.errors import CheckpointError
from xljax.parallel import Loss, Plan, Trainer

SPLIT = {"*.up": P(None, "tensor"), "*.down": P("tensor"), "table": P("tensor")}
MODEL = {
    "table": floats(12, 8),
    "layers": [
        {"up": floats(8, 16, seed=i) / 3, "down": floats(16, 8, seed=i) / 4} for i in (1, 2)
    ],
    "frozen": floats(8),
    "odd": floats(3),
    "temperature": np.float32(0.7),
    "offset": np.int32(1),
    "unused": floats(4),
    "activation": jnp.tanh,
}
TRAINABLE = dict.fromkeys(MODEL, True) | {"frozen": False}


def masked_loss(model, batch):
    """It has a tied table, and padding."""
    x = model["table"][(batch["tokens"] + model["offset"]) % 12] * model["frozen"]
    for layer in model["layers"]:
        x = x + model["activation"](x @ layer["up"]) @ layer["down"] * model["odd"].mean()
    logits, mask = x @ model["table"].T * model["temperature"] * batch["gain"], batch["mask"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"])
    accuracy = ((logits.argmax(-1) == batch["tokens"]) * mask).sum() / mask.sum()
    return Loss((losses * mask).sum() / mask.sum(), mask.sum(), metrics={"accuracy": accuracy})


def batch_of(step):
    """The second of four micro-batches is all padding."""
    rng = np.random.default_rng(step)
    lengths = rng.integers(1, 6, 16) * (np.arange(16) // 4 != 1)
    return {
        "tokens": rng.integers(0, 12, (16, 5)),
        "mask": np.arange(5) < lengths[:, None],
        "gain": 0.5,
    }


@functools.cache
def in_plain_jax(steps):
    """Return each step's loss and accuracy, and the last model."""
    mask = jax.tree.map(
        lambda t, x: jax.tree.map(lambda x: t and eqx.is_inexact_array(x), x), TRAINABLE, MODEL
    )
    params, rest = eqx.partition(MODEL, mask)

    @jax.jit
    def step(params, state, batch):
        def loss(params):
            result = masked_loss(
                eqx.combine(
                    params, jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, rest)
                ),
                batch,
            )
            return result.value, result.metrics["accuracy"]

        results, grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = CLIPPED_ADAM.update(grads, state, params)
        return optax.apply_updates(params, updates), state, results

    state, history = CLIPPED_ADAM.init(params), []
    for index in range(steps):
        params, state, results = step(params, state, batch_of(index))
        history.append(results)
    return np.array(history), eqx.combine(params, rest)


def trainer_for(plan, **options):
    return Trainer(
        masked_loss, MODEL, CLIPPED_ADAM, batch_of(0), plan, trainable=TRAINABLE, **options
    )


def assert_trees_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for array, wanted in zip(
        *(jax.tree.leaves(eqx.filter(t, eqx.is_array)) for t in (actual, expected))
    ):
        assert array.dtype == wanted.dtype
        np.testing.assert_allclose(array, wanted, tolerance, tolerance)


def random_plan(chance):
    mesh = chance.choice([{"data": 4}, {"data": 2, "tensor": 2}, {"tensor": 2, "data": 2}])
    return Plan(
        mesh,
        split=SPLIT if "tensor" in mesh else {},
        shard=chance.choice([None, "optimizer", "parameters"]),
        offload=chance.random() < 0.4,
        stages=chance.choice([1, 1, 2, 3]),
        micro_batches=chance.choice([1, 2, 4]),
        recompute=chance.random() < 0.4,
        loss_scale=chance.choice([None, None, 8, "dynamic"]),
    )


GRID = {"mesh": {"data": 2, "tensor": 2}, "split": SPLIT}
PLANS = [
    Plan(),
    Plan({"data": 4}, shard="optimizer", micro_batches=4, loss_scale="dynamic"),
    Plan(**GRID, shard="parameters", offload=True, recompute=True, micro_batches=2, loss_scale=8),
    Plan(**GRID, stages=3, micro_batches=4, loss_scale="dynamic"),
    Plan({"data": 2}, shard="parameters", offload=True, stages=2, recompute=True),
]


def test_a_run_that_changes_its_plan_at_every_step_equals_plain_jax(tmp_path):
    """A long search goes on with random plans."""
    plans = PLANS + [random_plan(random) for _ in range(settings().max_examples // 100)]
    history, expected = in_plain_jax(len(plans))
    for index, (plan, results) in enumerate(zip(plans, history)):
        trainer = trainer_for(plan, check_replicas=True)
        if index:
            trainer.load(tmp_path / "run")
        actual = trainer.step(batch_of(index)), trainer.metrics["accuracy"]
        np.testing.assert_allclose(actual, results, 1e-4, 1e-6, err_msg=str(plan))
        trainer.save(tmp_path / "run")
    assert_trees_close(trainer.model, expected, 1e-4)


def test_an_evaluation_changes_nothing_and_follows_the_steps():
    trainer, (history, _) = (
        trainer_for(Plan({"data": 2}, micro_batches=2)),
        in_plain_jax(len(PLANS)),
    )
    for index in range(2):
        values = [trainer.evaluate(batch_of(index)) for _ in range(2)]
        np.testing.assert_allclose(
            [*values, trainer.step(batch_of(index))], history[index, 0], 1e-5
        )
    np.testing.assert_array_equal(MODEL["table"], floats(12, 8))


class Normalised(eqx.Module):
    layers: list
    norms: list

    def __init__(self, key):
        self.layers = [eqx.nn.Linear(4, 4, key=k) for k in jax.random.split(key)]
        self.norms = [eqx.nn.BatchNorm(4, "rows", mode="batch") for _ in range(2)]

    def __call__(self, x, state, key):
        for layer, norm in zip(self.layers, self.norms):
            x, state = norm(layer(x), state)
            x = parallel.stage_boundary(eqx.nn.Dropout(0.25)(x, key=key))
        return x, state


def noisy_loss(model, x, state, key):
    keys = jax.random.split(key, len(x))
    y, state = jax.vmap(model, (0, None, 0), (0, None), "rows")(x, state, keys)
    return Loss(((y - x) ** 2).mean(), state=state, metrics=jax.random.uniform(key))


@pytest.mark.parametrize("options", [{"recompute": True}, {"stages": 2}], ids=str)
def test_state_passes_from_one_micro_batch_to_the_next_and_each_has_its_own_key(options):
    model, state = eqx.nn.make_with_state(Normalised)(jax.random.key(0))
    x, key, plan = floats(16, 4), jax.random.key(1), Plan({"data": 2}, micro_batches=2, **options)
    trainer = Trainer(noisy_loss, model, optax.sgd(0.1), x, plan, state=state, key=key)

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(model, *arguments):
        return (result := noisy_loss(model, *arguments)).value, result

    for step in range(2):
        trainer.step(x)
        draws, before = [], model
        for index, rows in enumerate(np.split(x, 2)):
            own = jax.random.fold_in(jax.random.fold_in(key, step), index)
            grads, (_, _, state, draw) = gradient(before, rows, state, own)
            model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.05 * g, grads))
            draws.append(draw)
        assert trainer.metrics == pytest.approx(np.mean(draws))
    assert_trees_close((trainer.model, trainer.state), (model, state))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_step_that_overflows_on_one_replica_is_skipped_everywhere(stages, tmp_path):
    def loss(model, x, state):
        y = jnp.tanh(x @ model[0]) @ model[1]
        assert y.dtype == jnp.float16
        return Loss(y.astype(jnp.float32).mean() / 64, state=state + 1)

    model, x = [floats(4, 4), floats(4, 4, seed=1)], floats(8, 4) / 4
    plan = Plan(
        {"data": 2}, shard="optimizer", stages=stages, dtype="float16", loss_scale="dynamic"
    )
    trainer = Trainer(loss, model, optax.sgd(1.0, 0.9), x, plan, state=0)
    trainer.step(np.where(np.arange(8)[:, None] == 7, 1e6, x))
    assert (trainer.loss_scale, trainer.state) == (2**14, 0)
    assert_trees_close(trainer.model, model, 0)
    trainer.step(x)
    assert (trainer.loss_scale, trainer.state) == (2**14, 1)
    grads = jax.grad(lambda m: (jnp.tanh(x @ m[0]) @ m[1]).mean() / 64)(model)
    for new, old, grad in zip(trainer.model, model, grads):
        np.testing.assert_allclose(old - new, grad, 0.02, 1e-5)


def test_a_dynamic_scale_starts_afresh_from_a_file_without_one(tmp_path):
    def trainer_of(loss_scale, optimizer=optax.sgd(0.1)):  # noqa: B008
        return Trainer(
            lambda w, x: w * x, np.float32(1), optimizer, 1.0, Plan(loss_scale=loss_scale)
        )

    dynamic = trainer_of("dynamic")
    dynamic.step(np.inf)
    dynamic.save(tmp_path / "dynamic")
    trainer_of(None).save(tmp_path / "plain")
    for name, scale in [("plain", 2**15), ("dynamic", 2**14)]:
        dynamic.load(tmp_path / name)
        assert dynamic.loss_scale == scale
    with pytest.raises(CheckpointError, match="optimizer.0.trace"):
        trainer_of(None, optax.sgd(0.1, 0.9)).load(tmp_path / "plain")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"data": 0}}, "'data' a positive size"),
        ({"mesh": {"data": 3}}, "`batch`.*`batch.mask`.*size 16, which 3 does not divide"),
        ({"mesh": {"data": 4}, "micro_batches": 8}, "8 `micro_batches` of `batch.mask`"),
        ({"micro_batches": 3}, "`micro_batches`.*16 rows"),
        ({"shard": "optimizer"}, "`shard`.*`mesh`"),
        ({"mesh": {"data": 2}, "shard": "all"}, "`shard`.*'all'"),
        ({"split": SPLIT}, "`split`.*'tensor'.*`mesh`"),
        ({"mesh": {"tensor": 2}, "split": {"*.upp": P()}}, "'\\*.upp' in `split`.*'layers.1.up'"),
        ({"mesh": {"tensor": 2}, "split": {"o*": P("tensor")}}, "`split`.*'o\\*'.*`odd`"),
        ({"stages": 500}, "`stages`.*only"),
        ({"dtype": "int8"}, "`dtype`"),
        ({"loss_scale": -1}, "`loss_scale`"),
    ],
)
def test_a_plan_that_cannot_work_names_its_field(options, message):
    with pytest.raises(ValueError, match=message) as raised:
        trainer_for(Plan(**options))
    assert "test_trainer.py" in str(raised.value)


def test_a_short_batch_is_refused_before_anything_compiles():
    trainer = trainer_for(Plan())
    with pytest.raises(ValueError, match=r"`batch.mask`.*\(12, 5\).*short last batch"):
        trainer.step(jax.tree.map(lambda x: x[:12] if np.ndim(x) else x, batch_of(0)))
    assert trainer._session is None


SCRIPT = """
import numpy as np, optax
from jax.sharding import PartitionSpec as P
from xljax import parallel

x = np.arange(32, dtype=np.float32).reshape(8, 4) / 32
plan = parallel.Plan({"data": 2, "tensor": 2}, {"w": P(None, "tensor")}, shard="parameters")
loss = lambda model, x: ((x @ model["w"]) ** 2).mean()
trainer = parallel.Trainer(loss, {"w": np.eye(4)}, optax.sgd(0.5), x, plan)
assert trainer.ir.instance_replication_factor == 2
assert np.isclose(trainer.step(x), (x**2).mean())
assert np.allclose(trainer.model["w"], np.eye(4) - x.T @ x / 32)
trainer.save("run")
"""


def test_two_processes_share_the_mesh_and_equal_one(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = launch(tmp_path, "--num-instances", 2, "train.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert safetensors.numpy.load_file(tmp_path / "run")["model.w"].shape == (4, 4)


@pytest.mark.parametrize(
    "options", [{}, {"stages": 2}, {"stages": 2, "micro_batches": 2}, {"micro_batches": 2}], ids=str
)
def test_unusual_state_leaves_and_weights(options):
    """The second micro-batch has no weight, and only what the last stage holds is trained."""

    def loss(model, batch, state):
        h = parallel.stage_boundary(batch["x"] @ model["frozen"] * state["now"])
        y = jnp.abs(h * model["gain"] * state["now"]).sum(1)
        count = (y > 0).sum()
        new = {"now": state["now"] + 1, "seen": state["seen"] + count, "last": state["seen"]}
        return Loss(y.sum() / count * batch["factor"], count, new)

    x = np.float32([[1, 2], [3, 4], [0, 0], [0, 0]])
    model = {"frozen": np.eye(2), "gain": 2.0, "key": jax.random.key(0)}
    batch, state = (
        {"x": x, "factor": 0.5, "key": jax.random.key(1)},
        {"now": 3, "seen": 1, "last": 0},
    )
    plan = dataclasses.replace(Plan(**options), mesh={"data": 2})
    optimizer, is_gain = optax.sgd(1.0, 0.9), lambda leaf: leaf.ndim == 0
    trainer = Trainer(loss, model, optimizer, batch, plan, state=state, trainable=is_gain)
    slope = 10 * 3 * 3 / 2 * 0.5
    assert (trainer.step(batch), trainer.model["gain"]) == (2 * slope, 2 - slope)
    count = plan.micro_batches
    assert trainer.state == {"now": 3 + count, "seen": 3, "last": 3 if count > 1 else 1}
    assert "all_reduce" in str(trainer.ir)


def test_state_on_both_sides_of_every_cut_is_named():
    def loss(w, x, state):
        y = jnp.tanh(parallel.stage_boundary((x - state) @ w) @ w)
        return Loss(y.sum(), state=y.mean())

    with pytest.raises(ValueError, match=r"`stages`.*`state` is"):
        Trainer(loss, np.eye(2), optax.sgd(1), floats(2, 2), Plan(stages=2, micro_batches=2), 0.0)


def test_an_nnx_model_trains_its_params_and_nothing_else():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.BatchNorm(2, use_running_average=True, rngs=rngs), nnx.Dropout(0, rngs=rngs)
    )
    arguments = (lambda model, x: model(x).sum(), model, optax.adam(1.0), floats(4, 2))
    trainer = Trainer(*arguments, trainable=nnx.Param)
    trainer.step(floats(4, 2))
    norm = trainer.model.layers[0]
    np.testing.assert_allclose([norm.bias[...], norm.mean[...]], [[-1, -1], [0, 0]], atol=1e-4)
    with pytest.raises(TypeError, match="`trainable`.*True or False"):
        Trainer(*arguments, trainable="bias")


def test_a_lookahead_is_given_the_gradients_of_its_fast_weights_and_evaluations_see_writes():
    model, optimizer = (
        optax.LookaheadParams(*np.float32([0, 0])),
        optax.lookahead(optax.sgd(1), 1, 0.5),
    )
    trainer = Trainer(lambda model, x: model.fast * x, model, optimizer, 4.0)
    trainer.step(4.0)
    assert (*trainer.model, trainer.evaluate(1.0)) == (-2, -2, -2)
    trainer.session.write_variable_data(trainer.ir.main_graph.get_tensor("model.fast"), 7)
    assert trainer.evaluate(1.0) == 7
