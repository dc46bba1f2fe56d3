"""The benchmarks compare like with like: every implementation trains the same model."""

import numpy as np
import pytest

from benchmarks.training import all_trainers, check_agreement
from benchmarks.workloads.base import Workload
from benchmarks.workloads.cnn import CNN
from benchmarks.workloads.mlp import MLP
from benchmarks.workloads.transformer import Transformer
from xljax.device.replicas import cpu_devices

PERCEPTRON = MLP((6, 8, 3))
TRANSFORMER = Transformer(layers=1, width=8, heads=2, length=4, vocabulary=7)

WORKLOADS = {
    "cnn": Workload(CNN(side=4, channels=(2, 3)), 4),
    "mlp in a loop": Workload(PERCEPTRON, 4, replicas=2, steps=3),
    "transformer with adam": Workload(TRANSFORMER, 2, adam=True),
    # With SGD, since Adam would hide a gradient of the wrong scale.
    "tensor parallel": Workload(TRANSFORMER, 2, replicas=2, tensor_parallel=True),
}


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_all_implementations_give_the_same_losses(workload):
    with all_trainers(workload, devices=cpu_devices(2)) as trainers:
        check_agreement(workload, trainers, calls=5)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [([3, 2, 1.01], [3, 2, 1], "xljax differs"), ([3, 3, 3], [3, 3, 3], "fall too little")],
)
def test_losses_that_differ_or_stand_still_are_refused(ours, theirs, message):
    trainers = {"xljax": iter(np.array(ours)).__next__, "JAX": iter(np.array(theirs)).__next__}
    with pytest.raises(AssertionError, match=message):
        check_agreement(Workload(PERCEPTRON, 4), trainers)
