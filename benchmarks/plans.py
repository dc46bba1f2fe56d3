"""A Trainer's step under a plan, against plain `jit` on one device and XLA's own partitioner."""

import fnmatch
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.reporting import duration, judged
from benchmarks.timing import in_fresh_process, interleaved
from xljax import parallel
from xljax.device.replicas import cpu_devices

TITLE = "A transformer under a plan on four replicas: a step, and the time to the first"
LAYERS, WIDTH, HEADS, VOCABULARY, ROWS, LENGTH = 4, 256, 4, 1024, 16, 64
SPLIT = {
    "*.[qkv]": P(None, "tensor"),
    "*.up": P(None, "tensor"),
    "*.o": P("tensor"),
    "*.down": P("tensor"),
}
PLANS = {
    "plan-data": parallel.Plan({"data": 4}),
    "plan-tensor": parallel.Plan({"tensor": 4}, SPLIT),
    "plan-shard-optimizer": parallel.Plan({"data": 4}, shard="optimizer"),
    "plan-shard-parameters": parallel.Plan({"data": 4}, shard="parameters"),
}
NAMES = list(PLANS)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-4))
OF_JIT, OF_XLA, FIRST_OF_XLA = 1.25, 1.0, 1.5


def transformer(layers=LAYERS, width=WIDTH):
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32)

    shapes = dict.fromkeys("qkvo", (width, width)) | {"gain1": (width,), "gain2": (width,)}
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {"table": matrix(VOCABULARY, width), "blocks": blocks, "head": matrix(width, VOCABULARY)}


def loss(model, tokens):
    x = model["table"][tokens[:, :-1]]
    for w in model["blocks"]:
        h = jax.nn.standardize(x) * (1 + w["gain1"])
        q, k, v = ((h @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        x += jax.nn.gelu(jax.nn.standardize(x) * (1 + w["gain2"]) @ w["up"]) @ w["down"]
    return optax.softmax_cross_entropy_with_integer_labels(x @ model["head"], tokens[:, 1:]).mean()


def tokens():
    return np.random.default_rng(0).integers(0, VOCABULARY, (ROWS, LENGTH + 1), np.int32)


def with_xljax(plan, layout="auto"):
    trainer, batch = parallel.Trainer(loss, transformer(), OPTIMIZER, tokens(), plan), tokens()
    trainer.ir.options.replica_layout = layout
    return lambda: trainer.step(batch)


def with_jit(plan):
    """Return a step on one device without a plan, and else with the plan's specs as shardings."""

    def step(model, state, batch):
        value, grads = jax.value_and_grad(loss)(model, batch)
        updates, state = OPTIMIZER.update(grads, state, model)
        return optax.apply_updates(model, updates), state, value

    model, batch, options = transformer(), tokens(), {}
    kept = model, OPTIMIZER.init(model)
    if plan:
        mesh = Mesh(np.array(cpu_devices(4)), list(plan.mesh))

        def sharding(path, x, is_sharded):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            specs = [spec for pattern, spec in plan.split.items() if fnmatch.fnmatch(name, pattern)]
            return NamedSharding(mesh, P("data") if is_sharded and x.ndim else [*specs, P()][0])

        shardings = [
            jax.tree.map_with_path(lambda path, x, on=on: sharding(path, x, on), tree)
            for tree, on in zip(kept, (plan.shard == "parameters", plan.shard))
        ]
        options["in_shardings"] = (
            *shardings,
            NamedSharding(mesh, P("data" if "data" in plan.mesh else None)),
        )
        options["out_shardings"] = (*shardings, NamedSharding(mesh, P()))
        kept = jax.device_put(kept, tuple(shardings))
    compiled, kept = (
        jax.jit(step, donate_argnums=(0, 1), **options),
        [*jax.tree.map(jnp.asarray, kept)],
    )

    def run():
        *kept[:], value = compiled(*kept, batch)
        return float(value)

    return run


def first_step(make, plan):
    start = time.perf_counter()
    make(plan)()
    return time.perf_counter() - start


def row(name, layout, quick):
    plan = PLANS[name]
    steps = {"xljax": with_xljax(plan, layout), "jit": with_jit(None), "xla": with_jit(plan)}
    for _ in range(2):
        np.testing.assert_allclose(values := [step() for step in steps.values()], values[1], 1e-4)
    times = interleaved(steps, 2 if quick else 9, 0.5)
    ours, theirs = (in_fresh_process(first_step, make, plan) for make in (with_xljax, with_jit))
    return {
        "Name": name,
        "A step": duration(times["xljax"]),
        "/ jit": judged(times["xljax"] / times["jit"], OF_JIT),
        "/ XLA's partitioner": judged(times["xljax"] / times["xla"], OF_XLA),
        "The first step": duration(ours),
        "/ XLA's first": judged(ours / theirs, FIRST_OF_XLA),
    }
