"""Train a mixture of experts on 4 replicas, each of which has its own tokens and one expert.

A router that all share picks an expert for each token. One all-to-all takes the tokens to their
experts, and a second brings the results back. `autodiff` sends the gradients the opposite way.
"""

import jax
import jax.numpy as jnp
import numpy as np

import xljax
from xljax import Tensor, ops, trees
from xljax.ops import collectives

EXPERTS, TOKENS, FEATURES, HIDDEN = 4, 16, 8, 32
CAPACITY = 6
"""How many tokens of one replica an expert takes. Later ones skip the layer."""
STEPS, LEARNING_RATE = 300, 0.5

Weights = dict[str, np.ndarray]


@xljax.custom_op
def route(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return each token's slot, one-hot among those of all experts, and its expert's weight."""
    choice = jax.nn.one_hot(logits.argmax(1), EXPERTS, dtype=jnp.int32)
    place_in_queue = choice.cumsum(0) * choice - 1
    slots = jax.nn.one_hot(place_in_queue, CAPACITY).reshape(TOKENS, EXPERTS * CAPACITY)
    return slots, jax.nn.softmax(logits).max(1, keepdims=True)


def mixture(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    """Apply the layer to this replica's tokens. `up` and `down` are this replica's expert."""
    slots, gate = route(x @ weights["router"])
    arrived = collectives.replicated_all_to_all(slots.T @ x, 0, 0)
    answers = ops.relu(arrived @ weights["up"]) @ weights["down"]
    return x + gate * (slots @ collectives.replicated_all_to_all(answers, 0, 0))


def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Return the mean squared error over the tokens of all replicas."""
    error = mixture(weights, x) - y
    return collectives.replicated_all_reduce(ops.mean(error * error), "mean")


def train(start: Weights, xs: np.ndarray, ys: np.ndarray) -> tuple[list[float], Weights]:
    """Take a step for each batch, of shape `(EXPERTS, TOKENS, FEATURES)`. Return the losses too."""
    ir = xljax.Ir(replication=EXPERTS)
    with ir.main_graph, xljax.in_sequence():
        each = ir.replica_grouping(group_size=1)
        weights = {
            name: xljax.variable(w, name=name, replica_grouping=None if name == "router" else each)
            for name, w in start.items()
        }
        streams = [xljax.h2d_stream((TOKENS, FEATURES), xljax.float32, name) for name in "xy"]
        with_gradient = trees.value_and_grad(loss, collectives="exact")
        value, grads = with_gradient(weights, *map(ops.host_load, streams))

        # Exact gradients are those of the sum of the replicas' losses, which here are all the same.
        grads["router"] = collectives.replicated_all_reduce(grads["router"])
        for name, w in weights.items():
            ops.var_updates.accumulate_(w, grads[name], -LEARNING_RATE / EXPERTS)
        ops.host_store(reported := xljax.d2h_stream((), xljax.float32, "loss"), value)

    with xljax.Session(ir, "ipu_model") as session:
        losses = [float(session.run(dict(zip(streams, b)))[reported][0]) for b in zip(xs, ys)]
    return losses, {name: session.get_tensor_data(w) for name, w in weights.items()}


def initial_weights(rng: np.random.Generator) -> Weights:
    shapes = {
        "router": (FEATURES, EXPERTS),
        "up": (EXPERTS, FEATURES, HIDDEN),
        "down": (EXPERTS, HIDDEN, FEATURES),
    }
    return {name: rng.standard_normal(s, np.float32) / s[-2] ** 0.5 for name, s in shapes.items()}


def main() -> None:
    rng = np.random.default_rng(0)
    xs = rng.standard_normal((STEPS, EXPERTS, TOKENS, FEATURES), np.float32)
    losses, _ = train(initial_weights(rng), xs, abs(xs))
    print(f"Loss in the first step and after {STEPS}: {losses[0]:.3f} {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
