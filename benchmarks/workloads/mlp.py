"""A multi-layer perceptron."""

from dataclasses import dataclass
from itertools import pairwise

import jax
import numpy as np

from benchmarks.workloads.base import Model, normal
from xljax import ops


@dataclass(frozen=True)
class MLP(Model):
    widths: tuple[int, ...]

    def initial_weights(self, rng):
        return [
            weight
            for rows, columns in pairwise(self.widths)
            for weight in (normal(rng, (rows, columns), rows / 2), np.zeros(columns, np.float32))
        ]

    def examples(self, rng, shape):
        inputs = rng.standard_normal((*shape, self.widths[0]), np.float32)
        return inputs, rng.integers(self.widths[-1], size=shape, dtype=np.int32)

    def xljax_logits(self, x, weights):
        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = ops.relu(x @ w + b)
        return x @ weights[-2] + weights[-1]

    def jax_logits(self, x, weights):
        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = jax.nn.relu(x @ w + b)
        return x @ weights[-2] + weights[-1]

    def torch_logits(self, x, weights):
        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = b.addmm(x, w).relu_()
        return weights[-1].addmm(x, weights[-2])
