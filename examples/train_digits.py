"""Train a classifier of handwritten digits on 4 data-parallel replicas of 2 IPUs each.

The data is the "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository, CC BY 4.0), in the copy of 1,797 images that ships with scikit-learn.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import xljax
from xljax import Tensor, TensorByRef, ops, transforms

REPLICAS = 4
BATCH = 16  # on each replica
STEPS_PER_RUN = 50
RUNS = 30
LEARNING_RATE = 0.3
PIXELS, HIDDEN, CLASSES = 64, 128, 10
IPUS = (0, 0, 1, 1)  # of w1, b1, w2 and b2


class Trainer(NamedTuple):
    session: xljax.Session
    weights: list[xljax.Variable]
    images: xljax.HostToDeviceStream
    labels: xljax.HostToDeviceStream
    losses: xljax.DeviceToHostStream


def model(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    with xljax.ipu(0):
        hidden = ops.relu(x @ w1 + b1)
    with xljax.ipu(1):
        return hidden.copy_to_ipu(1) @ w2 + b2


def initial_weights(rng: np.random.Generator) -> list[np.ndarray]:
    weights = []
    for rows, columns in ((PIXELS, HIDDEN), (HIDDEN, CLASSES)):
        weights += [rng.normal(0, (2 / rows) ** 0.5, (rows, columns)), np.zeros(columns)]
    return [w.astype(np.float32) for w in weights]


def build_trainer(initial: list[np.ndarray]) -> Trainer:
    ir = xljax.Ir(replication=REPLICAS)
    ir.num_host_transfers = STEPS_PER_RUN
    with ir.main_graph:
        images = xljax.h2d_stream((BATCH, PIXELS), xljax.float32, "images")
        labels = xljax.h2d_stream((BATCH,), xljax.int32, "labels")
        losses = xljax.d2h_stream((), xljax.float32, "losses")
        weights = [xljax.variable(w, name=n) for w, n in zip(initial, ("w1", "b1", "w2", "b2"))]

        forward = ir.create_graph(model, images.spec, *weights)
        backward = transforms.autodiff(forward, grads_required=forward.inputs[1:])

        def step(*weights: TensorByRef) -> None:
            with transforms.merge_exchange():
                with xljax.ipu(0):
                    x = ops.host_load(images, "x")
                with xljax.ipu(1):
                    y = ops.host_load(labels, "y")

            with xljax.in_sequence():
                site = ops.call_with_info(forward, x, weights)
                with xljax.ipu(1):
                    probabilities = ops.softmax(site.outputs[0], axis=-1)
                    loss, dlogits = ops.nll_loss_with_softmax_grad(probabilities, y)
                    ops.host_store(losses, loss)
                grads = ops.call(backward.graph, dlogits, inputs_dict=backward.inputs_dict(site))
                for weight, grad, ipu in zip(weights, grads, IPUS):
                    with xljax.ipu(ipu):
                        mean = ops.collectives.replicated_all_reduce(grad, "mean")
                        ops.scaled_add_(weight, mean, b=-LEARNING_RATE)

        ops.repeat(ir.create_graph(step, *weights), STEPS_PER_RUN, weights)
    return Trainer(xljax.Session(ir, "ipu_model"), weights, images, labels, losses)


def predict(weights: list[np.ndarray], images: np.ndarray) -> np.ndarray:
    ir = xljax.Ir()
    with ir.main_graph:
        stream = xljax.h2d_stream(images.shape, xljax.float32, "images")
        logits = model(ops.host_load(stream), *map(xljax.variable, weights))
        output = xljax.d2h_stream(logits.shape, logits.dtype, "logits")
        with xljax.ipu(1):
            ops.host_store(output, logits)
    with xljax.Session(ir, "ipu_model") as session:
        return session.run({stream: images})[output].argmax(axis=-1)


def load_data() -> list[np.ndarray]:
    """Return the images to train on and those held out, then the labels of each."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    return train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)


def batches(count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the indices of the examples for one run after another."""
    while True:
        yield rng.integers(count, size=(STEPS_PER_RUN, REPLICAS, BATCH))


def main() -> float:
    rng = np.random.default_rng(0)
    train_images, test_images, train_labels, test_labels = load_data()
    session, weights, images, labels, losses = build_trainer(initial_weights(rng))
    with session, trange(RUNS, desc="Training", unit="run") as progress:
        for _, chosen in zip(progress, batches(len(train_images), rng)):
            outputs = session.run({images: train_images[chosen], labels: train_labels[chosen]})
            progress.set_postfix(loss=f"{outputs[losses].mean():.4f}")

    trained = [session.get_tensor_data(weight) for weight in weights]
    accuracy = float(np.mean(predict(trained, test_images) == test_labels))
    print(f"Accuracy on {len(test_labels)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
