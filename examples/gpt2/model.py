"""GPT-2, as functions of tensors. Each can be a graph of its own, or part of a larger one.

Tokens have the shape `(batch, length)`, and activations `(batch, length, width)`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import xljax
from xljax import Tensor, ops
from xljax.ops import collectives

ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], ops.gelu),
    **dict.fromkeys(["gelu", "gelu_python"], ops.geluerf),
    **dict.fromkeys(["silu", "swish"], ops.swish),
    "relu": ops.relu,
    "tanh": ops.tanh,
}
"""By their names in transformers."""


class Cache(NamedTuple):
    """One block's keys and values, each of the shape `(batch, heads, positions, head_width)`."""

    keys: Tensor
    values: Tensor

    def write(self, start: Tensor, *new: Tensor) -> list[Tensor]:
        """Put new keys and values at the position `start`, and return all."""
        return [
            ops.dynamic_update_(old, start, t, [2], [t.shape[2]], no_overlap=True)
            for old, t in zip(self, new)
        ]


@dataclass(frozen=True)
class GPT2:
    """The sizes of a model, and its maths. Weights are arguments, in the order of `Weights`."""

    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int
    epsilon: float
    end_of_text: int | None
    """The token that stands before a new text."""
    stops: tuple[int, ...]
    """The tokens at which a generated text ends."""
    hidden: int
    activation: str = "gelu_new"
    tied: bool = True
    """Whether the head shares the embedding's table of tokens."""
    scale_by_width: bool = True
    """Whether attention's scores are divided by the square root of a head's width."""
    scale_by_layer: bool = False
    """Whether they are divided by the layer's number, from 1. Then `block` needs its `layer`."""
    float32_scores: bool = False
    """Whether the scores and their softmax are in float32 even if the rest is not."""
    dropout: float = 0.0
    """The probability. Where it is not 0, `embed` and `block` need a seed."""
    parts: int = 1
    """For tensor parallelism: the number of replicas, each with a part of each large matrix."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def embed(
        self, tokens: Tensor, *weights: Tensor, seed: Tensor | None = None, start: Tensor | int = 0
    ) -> Tensor:
        """Return the activations of tokens, the first of which is at the position `start`."""
        table, positions = weights
        if self.parts > 1:  # `gather` gives zeros for the tokens in other replicas' rows
            tokens = tokens - collectives.replica_index() * table.shape[0]
        x = self._sum_parts(ops.gather(table, tokens, zero_OOR=True))
        return self._drop(x + ops.gather(positions, count(tokens.shape[1]) + start), seed, 0)

    def block(
        self,
        x: Tensor,
        *weights: Tensor,
        layer: Tensor | int | None = None,
        seed: Tensor | None = None,
        start: Tensor | int = 0,
        cache: Cache | None = None,
    ) -> Tensor:
        """Apply one layer. With a `cache`, `x` continues a text of `start` tokens."""
        gain1, shift1, qkv, qkv_bias, out, out_bias = weights[:6]
        gain2, shift2, up, up_bias, down, down_bias = weights[6:]
        batch, length, _ = x.shape

        h = self._norm(x, gain1, shift1) @ qkv.reshape((self.width, -1)) + qkv_bias.flatten()
        h = h.reshape((batch, length, -1, self.head_width)).transpose((0, 2, 1, 3))
        q, k, v = ops.split(h, 3, axis=1)
        if cache is not None:
            k, v = cache.write(start, k, v)
        h = self._drop(self._attention(q, k, start, layer), seed, 1) @ v
        h = h.transpose((0, 2, 1, 3)).reshape((batch, length, -1))
        x = x + self._drop(self._sum_parts(h @ out) + out_bias, seed, 2)

        h = ACTIVATIONS[self.activation](self._norm(x, gain2, shift2) @ up + up_bias)
        return x + self._drop(self._sum_parts(h @ down) + down_bias, seed, 3)

    def head(self, x: Tensor, *weights: Tensor) -> Tensor:
        """Return the logits of the token after each position."""
        table, gain, shift = weights
        logits = self._norm(x, gain, shift) @ table.T
        if self.parts > 1:
            logits = collectives.replicated_all_gather(logits, axis=2)[:, :, : self.vocabulary]
        return logits

    def loss(self, x: Tensor, labels: Tensor, *weights: Tensor) -> Tensor:
        """Return the mean cross-entropy of `head` for the tokens that really follow."""
        return ops.nll_loss(ops.log_softmax(self.head(x, *weights), axis=2), labels, log_prob=True)

    def _attention(
        self, q: Tensor, k: Tensor, start: Tensor | int, layer: Tensor | int | None
    ) -> Tensor:
        """Return the share that each query takes of each position."""
        dtype = q.dtype
        if self.float32_scores:
            q, k = ops.cast(q, xljax.float32), ops.cast(k, xljax.float32)
        if self.scale_by_width:
            q = q * self.head_width**-0.5
        if self.scale_by_layer:
            q = q / ((ops.cast(layer, q.dtype) if isinstance(layer, Tensor) else layer) + 1)
        is_future = ops.greater(count(k.shape[2]), count(q.shape[2]).reshape((-1, 1)) + start)
        scores = q @ k.transpose((0, 1, 3, 2))
        shares = ops.softmax(ops.where(is_future, xljax.constant(-np.inf, q.dtype), scores), axis=3)
        return ops.cast(shares, dtype) if self.float32_scores else shares

    def _norm(self, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        rows = x.reshape((-1, self.width))
        return ops.layer_norm(rows, gain, shift, self.epsilon).reshape(x.shape)

    def _sum_parts(self, x: Tensor) -> Tensor:
        return collectives.replicated_all_reduce(x) if self.parts > 1 else x

    def _drop(self, x: Tensor, seed: Tensor | None, site: int) -> Tensor:
        if not self.dropout:
            return x
        seed = ops.create_random_seed(seed, xljax.constant(site, xljax.uint32))
        return ops.dropout(x, seed, self.dropout)


def count(n: int) -> Tensor:
    """Return the numbers from 0 to `n - 1`."""
    return xljax.constant(np.arange(n), xljax.int32)
