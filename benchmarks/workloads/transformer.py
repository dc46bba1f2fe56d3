"""A causal, pre-norm transformer that predicts a token at each position.

Each layer is two residual branches, attention and feed-forward. Each branch has four weights: the
scale and bias of its norm, and a matrix in and a matrix out. Under tensor parallelism the replicas
split the columns of the first matrix and the rows of the second, and add up their results.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import xljax
from benchmarks.workloads.base import Model, normal
from xljax import ops, transforms


def branches(weights):
    """Return the four weights of each branch. Those of even index are attention."""
    return [weights[start : start + 4] for start in range(2, len(weights) - 3, 4)]


@dataclass(frozen=True)
class Transformer(Model):
    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int

    @property
    def head_size(self):
        return self.width // self.heads

    def initial_weights(self, rng):
        d = self.width

        def norm():
            return [np.ones(d, np.float32), np.zeros(d, np.float32)]

        weights = [normal(rng, (self.vocabulary, d), 1), normal(rng, (self.length, d), 1)]
        for _ in range(self.layers):
            weights += [*norm(), normal(rng, (d, 3 * d), d), normal(rng, (d, d), d)]
            weights += [*norm(), normal(rng, (d, 4 * d), d), normal(rng, (4 * d, d), 4 * d)]
        return [*weights, *norm(), normal(rng, (d, self.vocabulary), d)]

    def split_axes(self):
        return [None] * 2 + [None, None, 1, 0] * 2 * self.layers + [None] * 3

    def examples(self, rng, shape):
        return list(rng.integers(self.vocabulary, size=(2, *shape, self.length), dtype=np.int32))

    # xljax

    def xljax_logits(self, tokens, weights):
        x = self._embed(tokens, *weights[:2])
        graphs = {}
        for index, (scale, bias, *matrices) in enumerate(branches(weights)):
            branch = self._feed_forward if index % 2 else self._attend
            if branch not in graphs:
                graphs[branch] = xljax.gir().create_graph(branch, x, *matrices)
            x = x + ops.call(graphs[branch], ops.layer_norm(x, scale, bias), *matrices)[0]
        return self._project(x, *weights[-3:])

    def xljax_tensor_parallel(self, tokens, weights):
        """Return the logits, and a function from their gradient to the weights' gradients.

        No gradient flows through `replicated_all_reduce`, so the graphs between the collectives
        are differentiated one by one.
        """
        all_reduce = ops.collectives.replicated_all_reduce
        differentiated = {}

        def call(function, *arguments):
            if function not in differentiated:
                graph = xljax.gir().create_graph(function, *arguments)
                floats = [t for t in graph.inputs if t.dtype == xljax.float32]
                differentiated[function] = graph, transforms.autodiff(graph, grads_required=floats)
            graph, info = differentiated[function]
            site = ops.call_with_info(graph, *arguments)
            saved = info.inputs_dict(site)
            return site.outputs[0], lambda dy: ops.call(info.graph, dy, inputs_dict=saved)

        x, embed_back = call(self._embed, tokens, *weights[:2])
        tape = []
        for index, (scale, bias, *matrices) in enumerate(branches(weights)):
            h, norm_back = call(self._norm, x, scale, bias)
            h, branch_back = call(self._feed_forward if index % 2 else self._attend, h, *matrices)
            x = x + all_reduce(h)
            tape.append((norm_back, branch_back))
        logits, project_back = call(self._project, x, *weights[-3:])

        def backward(dlogits):
            dx, *grads = project_back(dlogits)
            for norm_back, branch_back in reversed(tape):
                dh, *dmatrices = branch_back(dx)
                dh, *dnorm = norm_back(all_reduce(dh))
                dx, grads = dx + dh, [*dnorm, *dmatrices, *grads]
            return [*embed_back(dx), *grads]

        return logits, backward

    def _embed(self, tokens, table, positions):
        return (ops.gather(table, tokens) + positions).reshape((-1, self.width))

    def _norm(self, x, scale, bias):
        return ops.layer_norm(x, scale, bias)

    def _attend(self, x, w_in, w_out):
        rows, size = x.shape[0], self.head_size
        qkv = (x @ w_in).reshape((rows // self.length, self.length, -1, 3 * size))
        q, k, v = ops.split(qkv.transpose((0, 2, 1, 3)), 3, axis=3)
        mask = np.triu(np.full((self.length, self.length), -1e9, np.float32), 1)
        scores = q @ k.transpose((0, 1, 3, 2)) * size**-0.5 + xljax.constant(mask)
        mixed = ops.softmax(scores, axis=-1) @ v
        return mixed.transpose((0, 2, 1, 3)).reshape((rows, -1)) @ w_out

    def _feed_forward(self, x, w_in, w_out):
        return ops.gelu(x @ w_in) @ w_out

    def _project(self, x, scale, bias, w):
        return ops.layer_norm(x, scale, bias) @ w

    # JAX

    def jax_logits(self, tokens, weights, fork=lambda x: x, join=lambda x: x):
        """`fork` and `join` are applied where a branch's split part begins and ends."""
        size = self.head_size

        def norm(x, scale, bias):
            return jax.nn.standardize(x, epsilon=1e-5) * scale + bias

        def attend(qkv):
            qkv = qkv.reshape(*tokens.shape, -1, 3 * size).transpose(0, 2, 1, 3)
            q, k, v = jnp.split(qkv, 3, axis=3)
            scores = jnp.where(np.tri(self.length, dtype=bool), q @ k.mT * size**-0.5, -1e9)
            return (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(tokens.size, -1)

        x = (weights[0][tokens] + weights[1]).reshape(-1, self.width)
        for index, (scale, bias, w_in, w_out) in enumerate(branches(weights)):
            h = fork(norm(x, scale, bias)) @ w_in
            x = x + join((jax.nn.gelu(h) if index % 2 else attend(h)) @ w_out)
        return norm(x, *weights[-3:-1]) @ weights[-1]

    # PyTorch

    def torch_logits(self, tokens, weights):
        from torch.nn import functional

        def norm(x, scale, bias):
            return functional.layer_norm(x, (self.width,), scale, bias)

        def attend(qkv):
            q, k, v = qkv.view(*tokens.shape, self.heads, -1).transpose(1, 2).chunk(3, dim=3)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return mixed.transpose(1, 2).reshape(-1, self.width)

        x = (functional.embedding(tokens, weights[0]) + weights[1]).view(-1, self.width)
        for index, (scale, bias, w_in, w_out) in enumerate(branches(weights)):
            h = norm(x, scale, bias) @ w_in
            x = x.addmm(functional.gelu(h, approximate="tanh") if index % 2 else attend(h), w_out)
        return norm(x, *weights[-3:-1]) @ weights[-1]
