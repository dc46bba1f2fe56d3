import chex
import jax
import jax.numpy as jnp
import numpy as np

import train_digits
from train_digits import LEARNING_RATE, PIXELS


def test_the_example_reaches_95_percent_on_held_out_digits():
    assert train_digits.main() >= 0.95


@jax.jit
def plain_step(weights, images, labels):
    def loss(weights):
        w1, b1, w2, b2 = weights
        logits = jax.nn.relu(images @ w1 + b1) @ w2 + b2
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    value, grads = jax.value_and_grad(loss)(weights)
    return [w - LEARNING_RATE * g for w, g in zip(weights, grads)], value


def test_four_replicas_train_as_plain_jax_does_on_one_device():
    rng = np.random.default_rng(0)
    images, _, labels, _ = train_digits.load_data()
    weights = train_digits.initial_weights(rng)
    trainer = train_digits.build_trainer(weights)
    with trainer.session as session:
        for _, chosen in zip(range(2), train_digits.batches(len(images), rng)):
            outputs = session.run({trainer.images: images[chosen], trainer.labels: labels[chosen]})
            for step, losses in zip(chosen, outputs[trainer.losses], strict=True):
                weights, loss = plain_step(
                    weights, images[step].reshape(-1, PIXELS), labels[step].ravel()
                )
                np.testing.assert_allclose(losses.mean(), loss, rtol=2e-5)
    trained = [session.get_tensor_data(variable) for variable in trainer.weights]
    chex.assert_trees_all_close(trained, weights, rtol=0, atol=5e-6)
