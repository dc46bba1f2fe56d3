"""Models that are written once, and run in JAX or in native ops."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp

from xljax import ops

HEADS = 4

JAX = SimpleNamespace(
    relu=jax.nn.relu,
    tanh=jnp.tanh,
    sin=jnp.sin,
    gelu=jax.nn.gelu,
    swish=jax.nn.swish,
    softmax=jax.nn.softmax,
    layer_norm=lambda x, gain, bias: jax.nn.standardize(x) * gain + bias,
    sum=jnp.sum,
    reshape=jnp.reshape,
    transpose=jnp.transpose,
)
NATIVE = SimpleNamespace(
    **{name: getattr(ops, name) for name in vars(JAX)}
    | {"reshape": ops.reshape_, "transpose": ops.transpose_}
)


def attend(lib, q, k, v):
    scores = q @ lib.transpose(k, (0, 2, 1)) * 0.125
    return lib.softmax(scores, -1) @ v


def attention(lib, x, w):
    def heads(t):
        return lib.transpose(lib.reshape(t, (x.shape[0], HEADS, x.shape[1] // HEADS)), (1, 0, 2))

    mixed = attend(lib, *(heads(x @ w[name]) for name in "qkv"))
    return lib.reshape(lib.transpose(mixed, (1, 0, 2)), x.shape) @ w["o"]


def mlp(activation):
    return lambda lib, x, w: getattr(lib, activation)(x @ w["up"] + w["b"]) @ w["down"]


def dense(activation):
    return lambda lib, x, w: getattr(lib, activation)(x @ w["q"])


def gated(lib, x, w):
    return (lib.swish(x @ w["up"]) * (x @ w["gate"])) @ w["down"]


def normed(lib, x, w):
    return lib.layer_norm(x, w["gain"], w["bias"]) @ w["q"]


def chain(lib, x, w):
    x = x @ w["q"]
    for _ in range(8):
        x = lib.sin(x)
    return x


def transformer(lib, x, w):
    x = x + attention(lib, lib.layer_norm(x, w["gain"], w["bias"]), w)
    return x + mlp("gelu")(lib, lib.layer_norm(x, w["gain"], w["bias"]), w)


def shapes(width):
    wide = {"up": (width, 4 * width), "gate": (width, 4 * width), "down": (4 * width, width)}
    vectors = {"b": (4 * width,), "gain": (width,), "bias": (width,)}
    return dict.fromkeys("qkvo", (width, width)) | wide | vectors
