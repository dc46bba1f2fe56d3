"""Stages of a 3x3 convolution, a ReLU and a 2x2 max pool, then a linear layer."""

from dataclasses import dataclass
from itertools import pairwise

import jax
import numpy as np

from benchmarks.workloads.base import Model, normal
from xljax import ops

CLASSES = 10


@dataclass(frozen=True)
class CNN(Model):
    side: int
    channels: tuple[int, ...]

    def initial_weights(self, rng):
        weights = []
        for before, after in pairwise(self.channels):
            weights += [normal(rng, (after, before, 3, 3), 9 * before), np.zeros(after, np.float32)]
        features = self.channels[-1] * (self.side >> (len(self.channels) - 1)) ** 2
        return [*weights, normal(rng, (features, CLASSES), features), np.zeros(CLASSES, np.float32)]

    def examples(self, rng, shape):
        images = rng.standard_normal((*shape, self.channels[0], self.side, self.side), np.float32)
        return images, rng.integers(CLASSES, size=shape, dtype=np.int32)

    def xljax_logits(self, x, weights):
        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = ops.relu(ops.conv(x, w, padding=(1, 1, 1, 1)) + b.reshape((-1, 1, 1)))
            x = ops.max_pool(x, (2, 2), stride=(2, 2))
        return x.reshape((x.shape[0], -1)) @ weights[-2] + weights[-1]

    def weights_for_jax(self, weights):
        return [w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for w in weights]

    def jax_logits(self, x, weights):
        x = x.transpose(0, 2, 3, 1)  # XLA's CPU convolutions want the channels last
        layout = ("NHWC", "HWIO", "NHWC")
        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
            n, height, width, c = x.shape
            x = jax.nn.relu(x + b).reshape(n, height // 2, 2, width // 2, 2, c).max((2, 4))
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ weights[-2] + weights[-1]

    def torch_logits(self, x, weights):
        from torch.nn import functional

        for w, b in zip(weights[:-2:2], weights[1::2]):
            x = functional.max_pool2d(functional.conv2d(x, w, b, padding=1).relu_(), 2)
        return weights[-1].addmm(x.flatten(1), weights[-2])
