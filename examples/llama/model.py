"""Llama in plain Equinox. It knows nothing of xljax, or of how it is run.

Tokens have the shape `(batch, length)`, and activations `(batch, length, width)`. The fields have
the names that transformers gives the weights, and a matrix has a row for each output, as there.
"""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Config:
    """The sizes of a model."""

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    """The heads of keys and values. Each serves a group of the queries' heads."""
    head_width: int
    context: int = 4096
    epsilon: float = 1e-5
    rope_base: float = 10_000.0
    tied: bool = False
    """Whether the head shares the embedding's table of tokens."""


LLAMA_7B = Config(32_000, 4096, 11_008, layers=32, heads=32, key_heads=32, head_width=128)
LLAMA_70B = Config(32_000, 8192, 28_672, layers=80, heads=64, key_heads=8, head_width=128)


class Attention(eqx.Module):
    """Causal attention with grouped queries and rotary positions."""

    q_proj: Array
    k_proj: Array
    v_proj: Array
    o_proj: Array
    config: Config = eqx.field(static=True)

    def __init__(self, config: Config, key: Array) -> None:
        q, k, v, o = jax.random.split(key, 4)
        self.config = config
        self.q_proj = matrix(q, config.heads * config.head_width, config.width)
        self.k_proj = matrix(k, config.key_heads * config.head_width, config.width)
        self.v_proj = matrix(v, config.key_heads * config.head_width, config.width)
        self.o_proj = matrix(o, config.width, config.heads * config.head_width)

    def __call__(self, x: Array) -> Array:
        (batch, length, _), config = x.shape, self.config
        shape = batch, length, config.key_heads, -1, config.head_width
        q, k, v = (linear(x, w).reshape(shape) for w in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(q * config.head_width**-0.5, config.rope_base), rotate(k, config.rope_base)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k.squeeze(3)).astype(jnp.float32)
        shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhgqk,bkhd->bqhgd", shares.astype(x.dtype), v.squeeze(3))
        return linear(mixed.reshape(batch, length, -1), self.o_proj)


class MLP(eqx.Module):
    gate_proj: Array
    up_proj: Array
    down_proj: Array

    def __init__(self, config: Config, key: Array) -> None:
        gate, up, down = jax.random.split(key, 3)
        self.gate_proj = matrix(gate, config.hidden, config.width)
        self.up_proj = matrix(up, config.hidden, config.width)
        self.down_proj = matrix(down, config.width, config.hidden)

    def __call__(self, x: Array) -> Array:
        hidden = jax.nn.silu(linear(x, self.gate_proj)) * linear(x, self.up_proj)
        return linear(hidden, self.down_proj)


class Layer(eqx.Module):
    input_layernorm: Array
    self_attn: Attention
    post_attention_layernorm: Array
    mlp: MLP
    epsilon: float = eqx.field(static=True)

    def __init__(self, config: Config, key: Array) -> None:
        attention, mlp = jax.random.split(key)
        self.input_layernorm = jnp.ones(config.width)
        self.self_attn = Attention(config, attention)
        self.post_attention_layernorm = jnp.ones(config.width)
        self.mlp = MLP(config, mlp)
        self.epsilon = config.epsilon

    def __call__(self, x: Array) -> Array:
        x = x + self.self_attn(rms_norm(x, self.input_layernorm, self.epsilon))
        return x + self.mlp(rms_norm(x, self.post_attention_layernorm, self.epsilon))


class Llama(eqx.Module):
    embed_tokens: Array
    layers: list[Layer]
    norm: Array
    lm_head: Array | None
    config: Config = eqx.field(static=True)

    def __init__(self, config: Config, key: Array) -> None:
        embedding, head, *layers = jax.random.split(key, 2 + config.layers)
        self.config = config
        self.embed_tokens = matrix(embedding, config.vocabulary, config.width)
        self.layers = [Layer(config, layer) for layer in layers]
        self.norm = jnp.ones(config.width)
        self.lm_head = None if config.tied else matrix(head, config.vocabulary, config.width)

    def __call__(self, tokens: Array) -> Array:
        """Return the logits of the token after each position."""
        x = jnp.take(self.embed_tokens, tokens, axis=0)
        for layer in self.layers:
            x = layer(x)
        table = self.embed_tokens if self.lm_head is None else self.lm_head
        return linear(rms_norm(x, self.norm, self.config.epsilon), table)


def loss(model: Llama, tokens: Array) -> Array:
    """Return the mean cross-entropy of each token but the first, given those before it."""
    log_shares = jax.nn.log_softmax(model(tokens[:, :-1]).astype(jnp.float32))
    return -jnp.take_along_axis(log_shares, tokens[:, 1:, None], axis=-1).mean()


def outline(config: Config) -> Llama:
    """Return a model whose leaves are `jax.ShapeDtypeStruct`s, without making any weights."""
    return jax.eval_shape(lambda: Llama(config, jax.random.key(0)))


def matrix(key: Array, outputs: int, inputs: int) -> Array:
    return jax.random.normal(key, (outputs, inputs)) * inputs**-0.5


def linear(x: Array, weight: Array) -> Array:
    return jnp.einsum("bli,oi->blo", x, weight)


def rms_norm(x: Array, gain: Array, epsilon: float) -> Array:
    wide = x.astype(jnp.float32)  # the squares would overflow in float16
    normal = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + epsilon)
    return normal.astype(x.dtype) * gain


def rotate(x: Array, base: float) -> Array:
    """Turn element `i` of each half of a head, as a pair, by an angle that grows with position."""
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None, None] / base ** (jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
