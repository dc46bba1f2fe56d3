"""Causal attention over a sequence of which each of 4 replicas holds a quarter.

The queries stay, while the keys and values travel round a ring, so that a replica computes only one
block of scores at a time. `autodiff` turns the loop round, and sends the gradients back.
"""

import jax
import jax.numpy as jnp
import numpy as np

import xljax
from xljax import Tensor, ops, transforms
from xljax.ops import collectives

REPLICAS, HEADS, BLOCK, FEATURES = 4, 2, 8, 16
RING = [(rank, (rank + 1) % REPLICAS) for rank in range(REPLICAS)]


@xljax.custom_op
def attend(
    out: jax.Array, log_sum: jax.Array, q: jax.Array, kv: jax.Array, ahead: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Add keys and values to the attention so far. The queries are `ahead` blocks after them."""
    keys, values = kv
    visible = jnp.arange(BLOCK)[:, None] + ahead * BLOCK >= jnp.arange(BLOCK)
    scores = jnp.where(visible, q @ keys.mT / FEATURES**0.5, -1e30)
    new_log_sum = jnp.logaddexp(log_sum, jax.nn.logsumexp(scores, -1, keepdims=True))
    return out * jnp.exp(log_sum - new_log_sum) + jnp.exp(
        scores - new_log_sum
    ) @ values, new_log_sum


def hop(out: Tensor, log_sum: Tensor, kv: Tensor, owner: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    """Attend to the block that is here, and pass it on with the rank that it belongs to."""
    out, log_sum = attend(out, log_sum, q, kv, collectives.replica_index() - owner)
    return out, log_sum, *(collectives.replicated_permute(t, RING) for t in (kv, owner))


def ring_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Take this replica's blocks, of shape `(HEADS, BLOCK, FEATURES)`, and return the result's."""
    out = xljax.constant(np.zeros(q.shape, np.float32))
    log_sum = xljax.constant(np.full((HEADS, BLOCK, 1), -1e30, np.float32))
    kv = ops.concat([k, v]).reshape((2, *k.shape))
    inputs = out, log_sum, kv, collectives.replica_index(), q
    return ops.repeat(xljax.gir().create_graph(hop, *inputs), REPLICAS, *inputs)[0]


def forward_and_backward(*arrays: np.ndarray) -> list[np.ndarray]:
    """Return the result and three gradients, from whole `q`, `k`, `v` and the result's gradient."""
    ir = xljax.Ir(replication=REPLICAS)
    with ir.main_graph, xljax.in_sequence():
        inputs = [xljax.h2d_stream((HEADS, BLOCK, FEATURES), xljax.float32) for _ in arrays]
        *qkv, d_out = map(ops.host_load, inputs)
        forward = ir.create_graph(ring_attention, *qkv)
        backward = transforms.autodiff(forward, collectives="exact")
        site = ops.call_with_info(forward, *qkv)
        gradients = ops.call(backward.graph, d_out, inputs_dict=backward.inputs_dict(site))
        outputs = [xljax.d2h_stream(d_out.shape, d_out.dtype) for _ in arrays]
        for stream, t in zip(outputs, (site.outputs[0], *gradients)):
            ops.host_store(stream, t)

    blocks = [np.stack(np.split(array, REPLICAS, axis=1)) for array in arrays]
    with xljax.Session(ir, "ipu_model") as session:
        results = session.run(dict(zip(inputs, blocks)))
    return [np.concatenate(results[stream], axis=1) for stream in outputs]


def main() -> None:
    shape = 4, HEADS, REPLICAS * BLOCK, FEATURES
    q, k, v, d_out = np.random.default_rng(0).standard_normal(shape, np.float32)
    out, *_ = forward_and_backward(q, k, v, d_out)
    whole = jax.nn.dot_product_attention(*(x.swapaxes(0, 1) for x in (q, k, v)), is_causal=True)
    print(f"Largest difference from whole attention: {abs(out - whole.swapaxes(0, 1)).max():.1e}")


if __name__ == "__main__":
    main()
