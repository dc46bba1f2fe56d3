"""Fit a linear model on 4 replicas, each of which keeps only a quarter of Adam's state.

The weights and both moments live in one remote buffer, as shards. Each step gathers the weights,
scatters the mean gradient, and updates only this replica's shards.
"""

import numpy as np

import xljax
from xljax import Tensor, ops, transforms
from xljax.ops import collectives, var_updates

REPLICAS, BATCH, FEATURES, TARGETS = 4, 8, 7, 3
STEPS = 200
LEARNING_RATE, BETA1, BETA2 = 0.05, 0.9, 0.999


def squared_error(w: Tensor, x: Tensor, y: Tensor) -> Tensor:
    error = x @ w - y
    return ops.mean(error * error)


def train(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Take a step for each batch, of shape `(REPLICAS, BATCH, ...)`, and return the weights."""
    ir = xljax.Ir(replication=REPLICAS)
    with ir.main_graph, xljax.in_sequence():
        zeros = np.zeros((FEATURES, TARGETS), np.float32)
        state = xljax.replica_sharded_buffer(zeros.shape, xljax.float32, entries=3)
        weights, *_ = [xljax.remote_replica_sharded_variable(zeros, state, i) for i in range(3)]
        step = xljax.variable(0.0, name="step")
        x_stream = xljax.h2d_stream((BATCH, FEATURES), xljax.float32, "x")
        y_stream = xljax.h2d_stream((BATCH, TARGETS), xljax.float32, "y")

        w, m, v = (ops.remote_load(state, i) for i in range(3))
        inputs = collectives.replicated_all_gather(w), *map(ops.host_load, (x_stream, y_stream))
        loss = ir.create_graph(squared_error, *inputs)
        backward = transforms.autodiff(loss, grads_required=loss.inputs[:1])
        site = ops.call_with_info(loss, *inputs)
        (dw,) = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(site))
        dw = collectives.replicated_reduce_scatter(
            dw, "mean", configure_output_for_replicated_tensor_sharding=True
        )

        var_updates.accumulate_moving_average_(m, dw, BETA1)
        var_updates.accumulate_moving_average_square_(v, dw, BETA2)
        update = var_updates.adam_updater(m, v, time_step=step, beta1=BETA1, beta2=BETA2)
        var_updates.accumulate_(w, update, -LEARNING_RATE)
        for i, shard in enumerate((w, m, v)):
            ops.remote_store(state, i, shard)

    with xljax.Session(ir, "ipu_model") as session:
        for x, y in zip(xs, ys):
            session.run({x_stream: x, y_stream: y})
    return session.get_tensor_data(weights)


def main() -> None:
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(FEATURES, TARGETS))
    xs = rng.normal(size=(STEPS, REPLICAS, BATCH, FEATURES))
    error = np.abs(train(xs, xs @ truth) - truth).max()
    print(f"Largest error of a weight after {STEPS} steps: {error:.4f}")


if __name__ == "__main__":
    main()
