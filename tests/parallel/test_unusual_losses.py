"""A Trainer takes any loss that `jax.grad` does, and says when a loss or a plan is a mistake."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import xljax
from helpers import floats
from xljax.errors import CheckpointError, ProgramWarning
from xljax.parallel import Loss, Plan, Trainer, stage_boundary

WEIGHTS, X, SGD = [floats(4, 4, seed=seed) / 2 for seed in range(4)], floats(4, 4), optax.sgd(1.0)
PLANS = [Plan({"data": 2}), Plan(recompute=True), Plan(stages=2, micro_batches=2)]


def layers(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def halved(x):
    return lax.while_loop(lambda pair: pair[0] < 2, lambda p: (p[0] + 1, p[1] / 2), (0, x))[1]


def awkward(weights, x):
    """JAX can differentiate neither the batch's preparation nor the metric."""
    x = halved(x)
    y = layers(weights, x)
    metric = halved(y).mean()
    return Loss(lax.pmean(y.mean(), "replica"), metrics=metric)


@pytest.mark.parametrize("plan", PLANS)
def test_only_what_lies_between_the_weights_and_the_loss_is_differentiated(plan):
    trainer = Trainer(awkward, WEIGHTS, SGD, X, plan)
    value, grads = jax.value_and_grad(lambda weights: layers(weights, X / 4).mean())(WEIGHTS)
    np.testing.assert_allclose([trainer.step(X), trainer.metrics], [value, value / 4], 1e-4)
    np.testing.assert_allclose(trainer.model, np.subtract(WEIGHTS, grads), atol=1e-5)


@pytest.mark.parametrize("plan", PLANS[1:])
def test_a_callback_and_a_named_value_belong_to_the_forward_pass(plan):
    calls = []

    def loss(weights, x):
        h = checkpoint_name(x @ weights[0], "hidden")
        return jax.debug.callback(calls.append, h) or layers(weights[1:], jnp.sin(h)).mean()

    trainer = Trainer(loss, WEIGHTS, SGD, X, plan, watch=["hidden"])
    trainer.step(X)
    np.testing.assert_allclose(np.vstack(calls), X @ WEIGHTS[0], 1e-5)
    np.testing.assert_allclose(trainer.session.watched["hidden"].reshape(4, 4), np.vstack(calls))


def test_complex_weights_go_through_a_pipeline():
    def loss(weights, x):
        return jnp.abs(x @ weights[0] @ weights[1]).mean()

    weights = [w * np.complex64(1 + 2j) for w in WEIGHTS[:2]]
    trainer = Trainer(loss, weights, SGD, X, PLANS[2])
    trainer.step(X)
    expected = np.subtract(weights, jax.grad(loss)(weights, X))
    np.testing.assert_allclose(trainer.model, expected, atol=1e-5)


@pytest.mark.parametrize(("factor", "expected"), [(np.float32(300), 90_000), (300.0, np.inf)])
def test_only_pythons_numbers_are_weakly_typed(factor, expected):
    trainer = Trainer(lambda w, factor: w * factor, np.array(300, np.float16), SGD, factor)
    assert trainer.evaluate(factor) == expected


@pytest.mark.parametrize(
    ("layer", "ipus"),
    [
        (lambda w, x: layers([w], stage_boundary(x)), [0, 0, 1, 1]),
        (lambda w, x: stage_boundary(layers([w], x)), [0, 0, 0, 1]),
    ],
)
def test_a_boundary_in_a_checkpointed_function_moves_to_its_nearer_end(layer, ipus):
    def loss(weights, x):
        x = jax.checkpoint(layer)(weights[2], layers(weights[:2], x))
        return layers(weights[3:], x).mean()

    main = Trainer(loss, WEIGHTS, SGD, X, PLANS[2]).ir.main_graph
    assert [main.get_tensor(f"model.{index}").ipu for index in range(4)] == ipus


def test_a_boundary_in_a_scan_is_not_ignored():
    def loss(stack, x):
        return lax.scan(lambda x, w: (stage_boundary(x @ w), None), x, stack)[0].mean()

    with pytest.raises(ValueError, match="`stages`.*only 0 calls.*outside JAX's loops"):
        Trainer(loss, np.stack(WEIGHTS), SGD, X, PLANS[2])


def test_a_loss_that_changes_its_model_is_warned_of():
    def loss(model, x):
        model["mean"] = x.mean()
        return model["w"] * model["mean"]

    with pytest.warns(ProgramWarning, match="changes `model.mean`, but only in its own copy"):
        Trainer(loss, {"w": 1.0, "mean": 0.0}, SGD, X)


def plain(weights, x):
    return layers(weights, x).mean()


def test_an_axis_that_splits_nothing_is_warned_of():
    with pytest.warns(ProgramWarning, match=r"test_unusual_losses.py.*'dp'.*2 replicas repeat"):
        xljax.parallel.compare(plain, WEIGHTS, SGD, X, {"plan": Plan({"dp": 2})})


def test_misplaced_arguments_are_told_where_to_go():
    with pytest.raises(TypeError, match=r"Plan\(stages="):
        Trainer(plain, WEIGHTS, SGD, X, stages=2)
    with pytest.raises(TypeError, match=r"dict\(mesh.shape\)"):
        Plan(jax.sharding.Mesh(np.array(jax.devices()[:1]), ["data"]))


def test_a_run_resumes_with_another_optimiser_only_if_loading_is_not_strict(tmp_path):
    Trainer(lambda w, x: w * x, np.float32(3), optax.adam(0.1), 1.0).save(path := tmp_path / "run")
    trainer = Trainer(lambda w, x: w * x, np.float32(0), SGD, 1.0)
    with pytest.raises(CheckpointError, match="strict=False"):
        trainer.load(path)
    trainer.load(path, strict=False)
    assert trainer.model == 3
