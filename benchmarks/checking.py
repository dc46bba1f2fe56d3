"""What `check_replicas` costs where no variable is provably equal.

"By inputs" gives the replicas the same learning rate, from which the host can tell that they stay
equal. In "by values", its stream also has an unused number that differs, so that the device has to
compare everything.
"""

import numpy as np

import xljax
from benchmarks.reporting import duration, judged
from benchmarks.timing import interleaved
from xljax import ops, trees
from xljax.ops import collectives

TITLE = "A training step of 4 replicas with `check_replicas`, none of whose variables is provable"
NAMES = [
    f"check {kind} parallel by {how}" for kind in ("data", "tensor") for how in ("inputs", "values")
]
REPLICAS, LAYERS, WIDTH, BATCH = 4, 4, 512, 64
TARGET = 1.2


def block(h, weights, is_split):
    inner = collectives.replicated_all_reduce_identical_inputs(h) if is_split else h
    out = ops.gelu(inner @ weights["up"]) @ weights["down"]
    if is_split:
        out = collectives.replicated_all_reduce_identical_grad_inputs(out)
    return h + out * weights["gain"]


def program(is_split, layout, by_values=False):
    """Return an Ir and its inputs. As the learning rate is streamed, any weight might drift."""
    ir, rng = xljax.Ir(REPLICAS), np.random.default_rng(0)
    ir.options.replica_layout = layout

    def matrix():
        parts = (REPLICAS,) * is_split
        data = rng.normal(0, 0.02, (*parts, WIDTH, WIDTH)).astype(np.float32)
        grouping = ir.replica_grouping(group_size=1 if is_split else None)
        return xljax.variable(data, replica_grouping=grouping)

    def loss(model, h):
        for weights in model:
            h = block(h, weights, is_split)
        return ops.mean(h * h)

    with ir.main_graph, xljax.in_sequence():
        model = [
            {"up": matrix(), "down": matrix(), "gain": xljax.variable(np.ones(WIDTH, np.float32))}
            for _ in range(LAYERS)
        ]
        xs = xljax.h2d_stream((BATCH, WIDTH), xljax.float32)
        rates = xljax.h2d_stream((2,), xljax.float32)
        _, grads = trees.value_and_grad(loss)(model, ops.host_load(xs))
        rate = ops.host_load(rates)[0]
        for weights, own in zip(model, grads):
            for name, w in weights.items():
                grad = (
                    own[name] if is_split else collectives.replicated_all_reduce(own[name], "mean")
                )
                ops.scaled_add_(w, grad, b=rate)
    x = rng.normal(size=(REPLICAS, BATCH, WIDTH)).astype(np.float32)
    rate_rows = np.float32([[-1e-3, replica * by_values] for replica in range(REPLICAS)])
    return ir, {xs: x[[0] * REPLICAS] if is_split else x, rates: rate_rows}


def row(name, layout, quick):
    ir, inputs = program("tensor" in name, layout, "values" in name)
    plain, checked = (xljax.Session(ir, "ipu_model", check_replicas=on) for on in (False, True))
    with plain, checked:
        runs = {"Plain": lambda: plain.run(inputs), "Checked": lambda: checked.run(inputs)}
        times = interleaved(runs, 1 if quick else 9, 0.2)
    return {
        "Name": name,
        **{kind: duration(time) for kind, time in times.items()},
        "Ratio": judged(times["Checked"] / times["Plain"], TARGET),
        "Target": TARGET,
    }
