"""Small models in plain JAX, with nothing parallel in them, and a program that trains one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xljax
from helpers import floats, store
from xljax import ops, trees

VOCABULARY, WIDTH, HEADS = 64, 32, 4


def transformer(layers=2, width=WIDTH):
    shapes = dict.fromkeys("qkvo", (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    shapes |= {"gain1": (width,), "gain2": (width,), "bias": (4 * width,)}
    blocks = [
        {
            name: floats(*shape, seed=10 * i + k) / 6
            for k, (name, shape) in enumerate(shapes.items())
        }
        for i in range(layers)
    ]
    table, head = floats(VOCABULARY, width), floats(width, VOCABULARY, seed=1) / 6
    return {"table": table, "blocks": blocks, "head": head}


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(centred.var(-1, keepdims=True) + 1e-5) * (1 + gain)


def block(x, w):
    h = layer_norm(x, w["gain1"])
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
    return x + jax.nn.gelu(layer_norm(x, w["gain2"]) @ w["up"] + w["bias"]) @ w["down"]


def token_losses(model, tokens):
    x = jnp.asarray(model["table"])[tokens[:, :-1]]
    for w in model["blocks"]:
        x = block(x, w)
    return optax.softmax_cross_entropy_with_integer_labels(x @ model["head"], tokens[:, 1:])


def language_loss(model, tokens):
    return token_losses(model, tokens).mean()


def tokens(rows=8, length=16, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (rows, length + 1), np.int32)


def bytes_of(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-2, eps=1e-3))


def training(loss, model, batch, transformation=CLIPPED_ADAM, is_native=False):
    """Return the program of one step, its optimiser and its stream."""
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        optimizer = trees.Optimizer(transformation, params := trees.variables(model, "m"))
        stream = xljax.h2d_stream(batch.shape, batch.dtype, "batch")
        differentiated = trees.value_and_grad(loss if is_native else xljax.custom_op(loss))
        value, grads = differentiated(params, ops.host_load(stream))
        optimizer.update_(grads)
        store(value, "loss")
    return ir, optimizer, stream
