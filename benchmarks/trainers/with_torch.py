"""Training in eager PyTorch, with all the replicas' data as one batch."""

from contextlib import contextmanager

import numpy as np
import torch

from benchmarks.workloads.base import ADAM_RATE, BETA1, BETA2, EPSILON, SGD_RATE


@contextmanager
def trainer(workload):
    weights = [torch.tensor(w, requires_grad=True) for w in workload.weights]
    if workload.adam:
        optimizer = torch.optim.Adam(weights, ADAM_RATE, (BETA1, BETA2), EPSILON, fused=True)
    else:
        optimizer = torch.optim.SGD(weights, SGD_RATE, fused=True)
    inputs, labels = workload.merged_batch()
    labels = labels.reshape(workload.steps, -1).astype(np.int64)

    def step(x, y):
        logits = workload.model.torch_logits(torch.from_numpy(x), weights)
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    yield lambda: np.array([step(x, y) for x, y in zip(inputs, labels)], np.float32)
