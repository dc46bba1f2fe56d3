"""Leaves are matched by where they are, and the host's values are computed on a CPU."""

import collections

import jax
import numpy as np
import optax
import pytest

import xljax
from helpers import store
from xljax import ops, trees
from xljax.device.replicas import cpu_devices


def alike(first, second):
    """Return a tree of two leaves whose key paths print alike."""
    return {"a.b": np.float32(first), "a": {"b": np.float32(second)}}


def constants(tree):
    return jax.tree.map(xljax.constant, tree)


def test_leaves_that_print_alike_are_trained_and_saved_apart(tmp_path):
    def build(start):
        with xljax.Ir().main_graph as graph:
            model = trees.variables(start, "m")
            trees.Optimizer(optax.sgd(1.0, 0.5), model).update_(constants(alike(10, 20)))
        return xljax.Session(graph.ir), model

    session, model = build(alike(1, 2))
    with session:
        session.run()
        session.save(tmp_path / "m")
    session, model = build(alike(0, 0))
    with session:
        session.load(tmp_path / "m")
        session.run()
    assert trees.read(session, model) == alike(1 - 10 - 15, 2 - 20 - 30)


def test_assigning_goes_by_keys_and_not_by_their_order_or_text(ir):
    model = trees.variables(collections.OrderedDict([(1, np.int32(0)), ("1", np.int32(0))]), "m")
    trees.assign_(model, constants(collections.OrderedDict([("1", 5), (1, 6)])))
    with pytest.raises(ValueError, match=r"none is expected. Its keys are \['a.b'\]"):
        trees.assign_({"a": {"b": model[1]}}, {"a.b": model["1"]})
    with xljax.Session(ir) as session:
        session.run()
    assert dict(trees.read(session, model)) == {1: 6, "1": 5}


def test_assigning_swaps_views_and_takes_a_tied_tensor(ir):
    a, b, c = xljax.variable([1]), xljax.variable([2]), xljax.variable([3])
    with xljax.in_sequence():
        negated = -c
        trees.assign_([a, b, c, c], [ops.flatten_(b), ops.flatten_(a), negated, negated])
        store(c)
    with xljax.Session(ir) as session:
        session.run()
    assert trees.read(session, [a, b, c]) == [2, 1, -3]


@pytest.mark.parametrize("platforms", [None, "cuda"])
def test_an_optimizer_starts_and_is_read_away_from_the_default_device(ir, platforms):
    seen = []

    def init(params):
        state = jax.numpy.zeros(2), jax.random.key(0)
        seen.extend([params, *state])
        return state

    w = xljax.variable([1.0])
    store(w)
    cpu, accelerator, before = jax.devices("cpu")[0], cpu_devices(2)[1], jax.config.jax_platforms
    jax.config.update("jax_platforms", platforms)
    try:
        with jax.default_device(accelerator):
            optimizer = trees.Optimizer(optax.GradientTransformation(init, None), w)
            read = trees.read(xljax.Session(ir), optimizer)
            assert jax.grad(lambda x: (x * x).sum())(read.params).devices() == {accelerator}
    finally:
        jax.config.update("jax_platforms", before)
    devices = set().union(*(x.devices() for x in seen + jax.tree.leaves(read)))
    assert devices == {cpu_devices(1)[0] if platforms else cpu}
    assert read.params + jax.numpy.ones(1) == 2
