import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import train_digits
from train_digits import LEARNING_RATE, PIXELS


def test_the_example_reaches_95_percent_on_held_out_digits():
    assert train_digits.main() >= 0.95


@jax.jit
def plain_step(weights, images, labels):
    def loss(weights):
        w1, b1, w2, b2 = weights
        logits = jax.nn.relu(images @ w1 + b1) @ w2 + b2
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
        return -picked.mean(), -jnp.log(jnp.exp(picked) + 1e-7).mean()  # as the op reports it

    grads, value = jax.grad(loss, has_aux=True)(weights)
    return [w - LEARNING_RATE * g for w, g in zip(weights, grads)], value


@pytest.mark.usefixtures("each_layout")
def test_four_replicas_train_as_plain_jax_does_on_one_device():
    rng = np.random.default_rng(0)
    images, _, labels, _ = train_digits.load_data()
    weights = train_digits.initial_weights(rng)
    trainer = train_digits.build_trainer(weights)
    with trainer.session as session:
        # One run. Later, rounding flips a ReLU whose input is within 1e-7 of zero.
        for chosen in itertools.islice(train_digits.batches(len(images), rng), 1):
            outputs = session.run({trainer.images: images[chosen], trainer.labels: labels[chosen]})
            for step, losses in zip(chosen, outputs[trainer.losses], strict=True):
                weights, loss = plain_step(
                    weights, images[step].reshape(-1, PIXELS), labels[step].ravel()
                )
                np.testing.assert_allclose(losses.mean(), loss, rtol=2e-6)
    trained = [session.get_tensor_data(variable) for variable in trainer.weights]
    chex.assert_trees_all_close(trained, weights, rtol=0, atol=1e-6)
