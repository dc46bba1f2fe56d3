"""The mixture of experts and ring attention, against plain JAX on the whole data."""

import jax
import jax.numpy as jnp
import numpy as np

import experts
import ring_attention
from helpers import floats


def dense_mixture_loss(weights, x, y):
    """Run every expert on every token, and keep what the router and the capacity allow."""
    gates = jax.nn.softmax(x @ weights["router"])
    chosen = gates.argmax(-1)
    hidden = jax.nn.relu(jnp.einsum("rtf,efh->rteh", x, weights["up"]))
    answers = jnp.einsum("rteh,ehf->rtef", hidden, weights["down"]) * gates[..., None]
    answer = jnp.take_along_axis(answers, chosen[..., None, None], 2)[:, :, 0]
    fits = jnp.tril(chosen[:, :, None] == chosen[:, None]).sum(-1) <= experts.CAPACITY
    return jnp.mean((x + answer * fits[..., None] - y) ** 2), fits


def test_the_experts_get_the_loss_and_the_gradients_of_the_whole_mixture():
    start = experts.initial_weights(np.random.default_rng(1))
    xs, ys = floats(2, 1, experts.EXPERTS, experts.TOKENS, experts.FEATURES)
    (loss,), end = experts.train(start, xs, ys)
    reference = jax.jit(jax.value_and_grad(dense_mixture_loss, has_aux=True))
    (expected, fits), grads = reference(start, xs[0], ys[0])
    assert 0 < np.mean(fits) < 1
    np.testing.assert_allclose(loss, expected, 1e-5)
    for name, grad in grads.items():
        step = (start[name] - end[name]) / experts.LEARNING_RATE
        np.testing.assert_allclose(step, grad, atol=1e-6, strict=True)


def test_the_experts_learn(capsys):
    experts.main()
    first, last = map(float, capsys.readouterr().out.split()[-2:])
    assert last < first / 4


def test_ring_attention_gives_the_values_and_the_gradients_of_whole_attention():
    def whole(q, k, v):
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return jax.nn.softmax(scores, where=np.tri(q.shape[1], dtype=bool)) @ v

    @jax.jit
    def reference(q, k, v, d_out):
        out, pull_back = jax.vjp(whole, q, k, v)
        return out, *pull_back(d_out)

    length = ring_attention.REPLICAS * ring_attention.BLOCK
    arrays = floats(4, ring_attention.HEADS, length, ring_attention.FEATURES)
    actual = ring_attention.forward_and_backward(*arrays)
    np.testing.assert_allclose(actual, reference(*arrays), atol=1e-5, strict=True)
