"""The workloads that are timed, each with the most that xljax may take relative to JAX."""

from typing import NamedTuple

from benchmarks.workloads.base import Workload
from benchmarks.workloads.cnn import CNN
from benchmarks.workloads.mlp import MLP
from benchmarks.workloads.transformer import Transformer


class Row(NamedTuple):
    title: str
    workload: Workload
    target: float


SMALL = MLP((64, 128, 10))
WIDE = MLP((784, 1024, 1024, 10))
DEEP = MLP((*[128] * 16, 10))
CONVOLUTIONAL = CNN(side=28, channels=(1, 16, 32))
TRANSFORMER = Transformer(layers=4, width=128, heads=4, length=32, vocabulary=256)

ROWS = {
    "small-x1": Row("MLP 64-128-10", Workload(SMALL, 32), 1.05),
    "wide-x1": Row("MLP 784-1024-1024-10", Workload(WIDE, 32), 1.05),
    "cnn-x1": Row("CNN 1-16-32 on 28x28", Workload(CONVOLUTIONAL, 32), 1.05),
    "transformer-x1": Row("Transformer, Adam", Workload(TRANSFORMER, 4, adam=True), 1.05),
    "small-x4": Row("MLP 64-128-10", Workload(SMALL, 32, 4), 0.4),
    "small-x16": Row("MLP 64-128-10", Workload(SMALL, 32, 16), 0.4),
    "small-x64": Row("MLP 64-128-10", Workload(SMALL, 32, 64), 0.4),
    "loop-x4": Row("MLP 64-128-10, 100 steps a run", Workload(SMALL, 32, 4, steps=100), 0.6),
    "deep-x4": Row("16 layers of 128", Workload(DEEP, 32, 4), 0.8),
    "transformer-x4": Row(
        "Transformer, data parallel", Workload(TRANSFORMER, 4, 4, adam=True), 0.8
    ),
    "tensor-parallel-x4": Row(
        "Transformer, tensor parallel",
        Workload(TRANSFORMER, 4, 4, adam=True, tensor_parallel=True),
        0.8,
    ),
    "wide-x4": Row("MLP 784-1024-1024-10", Workload(WIDE, 32, 4), 1.0),
    "cnn-x4": Row("CNN 1-16-32 on 28x28", Workload(CONVOLUTIONAL, 32, 4), 1.0),
    **{
        f"{style}-x4": Row(f"The wide MLP, {style}", Workload(WIDE, 32, 4, style=style), 1.0)
        for style in ("guarded", "accumulated", "recomputed")
    },
}
