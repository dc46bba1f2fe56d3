"""What a model provides, and how it is trained."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

SGD_RATE = 0.01
ADAM_RATE, BETA1, BETA2, EPSILON = 1e-4, 0.9, 0.999, 1e-8


class Model:
    """A classifier. Each `*_logits` method takes the inputs and a flat list of weights.

    Subclasses also have `initial_weights(rng)`, and `examples(rng, shape)`, which returns inputs
    and labels with those leading axes.
    """

    def weights_for_jax(self, weights):
        """Return the weights in the layout that suits XLA best."""
        return weights


def normal(rng, shape, fan_in):
    return rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)


@dataclass(frozen=True)
class Workload:
    model: Model
    batch: int
    """The examples on each replica in one step."""
    replicas: int = 1
    steps: int = 1
    """The steps in one call."""
    adam: bool = False
    tensor_parallel: bool = False
    """Whether the replicas split the weights and see the same examples."""
    style: Literal["plain", "guarded", "accumulated", "recomputed"] = "plain"
    """What xljax alone does besides: skip an update that is not finite, add up the gradients of
    two halves of the batch in a loop, or compute the forward pass again for the gradient."""

    @cached_property
    def weights(self):
        return self.model.initial_weights(np.random.default_rng(0))

    @cached_property
    def _examples(self):
        parts = 1 if self.tensor_parallel else self.replicas
        return self.model.examples(np.random.default_rng(1), (self.steps, parts, self.batch))

    def split_batch(self):
        """Return inputs and labels, with leading axes for the steps and the replicas."""
        if self.tensor_parallel:
            return [np.repeat(a, self.replicas, axis=1) for a in self._examples]
        return self._examples

    def merged_batch(self):
        """Return inputs and labels, with a leading axis for the steps and one batch for each."""
        return [a.reshape(self.steps, -1, *a.shape[3:]) for a in self._examples]

    def split_axes(self):
        """Return the axis along which the replicas split each weight, or None."""
        return self.model.split_axes() if self.tensor_parallel else [None] * len(self.weights)
