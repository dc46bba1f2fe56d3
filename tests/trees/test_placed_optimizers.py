"""An optimiser whose variables are split, sharded, remote or on several IPUs, against optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xljax
from helpers import floats
from xljax import ops, trees
from xljax.errors import ProgramWarning
from xljax.report import estimate

SHAPES = {"shared": (4, 6), "scalar": (), "split": (6, 8), "sharded": (8, 4), "odd": (3, 5)}
SHAPES |= {"remote": (4, 4), "both": (4, 8)}
MODEL = {name: floats(*shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}
AXES, IPUS = {"split": 1, "both": 1}, {"split": 1, "odd": 1, "scalar": 1, "remote": 2}
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


def make_variables(ir, ipus):
    with xljax.ipu(ipus.get("odd", 0)):
        odd, _ = xljax.replica_sharded_variable(MODEL["odd"], shard_over=2)
    halves = {"replica_grouping": ir.replica_grouping(stride=2), "split_axis": 1}
    buffers = [
        xljax.remote_buffer((4, 4), xljax.float32, 2),
        xljax.replica_sharded_buffer((4, 8), xljax.float32, **halves),
    ]
    return {
        "shared": xljax.variable(MODEL["shared"]),
        "scalar": xljax.variable(MODEL["scalar"]),
        "split": xljax.variable(MODEL["split"], **halves),
        "sharded": xljax.replica_sharded_variable(MODEL["sharded"])[1],
        "odd": odd,
        "remote": xljax.remote_variable(MODEL["remote"], buffers[0], 1),
        "both": xljax.remote_replica_sharded_variable(MODEL["both"], buffers[1], **halves),
    }


def local(name, rows):
    """Return each replica's own gradient, given a whole one for each."""
    if name not in AXES:
        return rows
    return np.stack([np.split(row, 2, AXES[name])[r % 2] for r, row in enumerate(rows)])


def mean(name, rows):
    if name not in AXES:
        return rows.mean(0)
    return np.concatenate([local(name, rows)[half::2].mean(0) for half in (0, 1)], AXES[name])


@pytest.mark.parametrize(
    ("transformation", "in_graph", "ipus"),
    [
        (CLIPPED, True, {}),
        (optax.lamb(0.1), False, IPUS),
        (optax.adafactor(0.1, min_dim_size_to_factor=4), False, {}),
        (optax.apply_if_finite(CLIPPED, 3), True, IPUS),
    ],
    ids=["clipped", "lamb", "adafactor", "if_finite"],
)
def test_a_step_is_optaxs_on_the_whole_model(transformation, in_graph, ipus):
    steps = [{n: floats(4, *s, seed=10 * k + len(n)) for n, s in SHAPES.items()} for k in range(3)]
    if in_graph and ipus:
        steps[1]["both"][3, 0, -1] = np.inf
    with xljax.Ir(replication=4).main_graph as graph, xljax.in_sequence():
        optimizer = trees.Optimizer(transformation, params := make_variables(graph.ir, ipus))
        streams = {n: xljax.h2d_stream(local(n, x)[0].shape, x.dtype) for n, x in steps[0].items()}

        def step(optimizer):
            grads = {}
            for name, stream in streams.items():
                with xljax.ipu(ipus.get(name, 0)):
                    grads[name] = ops.host_load(stream)
            optimizer.update_(grads)

        if in_graph:
            ops.call(trees.create_graph(step, optimizer), optimizer)
        else:
            step(optimizer)

    expected, state = MODEL, transformation.init(MODEL)
    update = jax.jit(transformation.update)
    with xljax.Session(graph.ir, "ipu_model", check_replicas=True) as session:
        for rows in steps:
            session.run({streams[name]: local(name, x) for name, x in rows.items()})
            updates, state = update({n: mean(n, x) for n, x in rows.items()}, state, expected)
            expected = optax.apply_updates(expected, updates)
        actual = trees.read(session, (params, optimizer.state))
    for array, wanted in zip(*map(jax.tree.leaves, (actual, (expected, state))), strict=True):
        np.testing.assert_allclose(array, wanted, 1e-4, 1e-5)
    copies = [row for row in estimate(graph.ir).traffic if row.kind == "copy"]
    assert bool(copies) == bool(ipus)
    assert all(row.bytes <= 4 * row.count for row in copies)


def test_state_lives_as_its_variable_does_and_only_norms_are_exchanged():
    with xljax.Ir(replication=4).main_graph as graph, xljax.in_sequence():
        params = {name: t for name, t in make_variables(graph.ir, {}).items() if name != "odd"}
        optimizer = trees.Optimizer(CLIPPED, params, reduction=None)
        optimizer.update_(
            {n: ops.init(local(n, [MODEL[n]])[0].shape, t.dtype) for n, t in params.items()}
        )
    mu = optimizer.state[1][0].mu
    assert (mu["split"].shape, mu["both"].split_axis, mu["shared"].split_axis) == ((6, 4), 1, None)
    report = estimate(graph.ir)
    on_chip = 4 * 6 + 1 + 6 * 4 + 8 * 4 // 4
    assert report.ipus[0].variable_bytes == 4 * (3 * on_chip + 1 + 8)  # with `count` and `odd`
    assert all(row.bytes == 4 * row.count for row in report.traffic if row.kind == "collective")


@pytest.mark.parametrize(
    ("transformation", "is_global"),
    [
        (CLIPPED, True),
        (optax.apply_if_finite(optax.sgd(0.1), 3), True),
        (optax.lamb(0.1), False),
        (optax.MultiSteps(optax.adam(0.1), 2), False),
        (
            optax.GradientTransformation(optax.adam(0.1).init, jax.jit(optax.adam(0.1).update)),
            False,
        ),
    ],
    ids=["clipped", "if_finite", "lamb", "in a branch", "jitted"],
)
def test_there_is_a_warning_if_a_shared_update_depends_on_a_replicas_own_value(
    transformation, is_global, recwarn
):
    with xljax.Ir(replication=2).main_graph as graph:
        each = graph.ir.replica_grouping(group_size=1)
        params = [
            xljax.variable(1.0, name="all"),
            xljax.variable([1.0, 2.0], None, "own", True, each),
        ]
        trees.Optimizer(transformation, params).update_(params)
    messages = [str(w.message) for w in recwarn if w.category is ProgramWarning]
    assert len(messages) == is_global
    assert all("update of `all`" in m and "depends on `own`" in m for m in messages)


def test_splits_that_fit_no_one_grid_are_refused():
    with xljax.Ir(replication=6).main_graph as graph:
        groupings = [graph.ir.replica_grouping(group_size=size) for size in (2, 3)]
        params = [xljax.variable(jnp.ones(6), replica_grouping=g, split_axis=0) for g in groupings]
        with pytest.raises(ValueError, match="one grid"):
            trees.Optimizer(CLIPPED, params)


def test_there_is_a_warning_for_a_keyword_that_differs_between_replicas():
    with xljax.Ir(replication=2).main_graph as graph:
        w, each = xljax.variable(1.0), graph.ir.replica_grouping(group_size=1)
        loss = xljax.variable([1.0, 2.0], name="loss", replica_grouping=each)
        with pytest.warns(ProgramWarning, match="depends on `loss`"):
            trees.Optimizer(optax.polyak_sgd(), w).update_(w, value=loss)


@pytest.mark.parametrize("ipus", [(1, 1), (1, 2)])
def test_the_step_runs_where_the_variables_are_and_takes_its_gradients_as_a_keyword(ipus):
    def update(grads, state, params, *, grad, scale):  # its state is a copy of the gradients
        return jax.tree.map(lambda g: -scale * g * optax.tree.norm(grad), grads), grad

    transformation = optax.GradientTransformationExtraArgs(lambda params: params, update)
    model = {"scalar": np.float32(3), "sharded": MODEL["odd"]}
    with xljax.Ir(replication=2).main_graph as graph, xljax.in_sequence():
        with xljax.ipu(ipus[0]):
            params = {"scalar": xljax.variable(model["scalar"])}
            grads = {"scalar": params["scalar"] * 1}
        with xljax.ipu(ipus[1]):
            params["sharded"], _ = xljax.replica_sharded_variable(model["sharded"])
        grads["sharded"] = xljax.constant(model["sharded"]) * 1  # on IPU 0
        optimizer = trees.Optimizer(transformation, params)
        optimizer.update_(grads, grad=grads, scale=xljax.constant(0.25) * 2)
    with xljax.Session(graph.ir, "ipu_model") as session:
        session.run()
    actual = trees.read(session, optimizer)
    factor = 1 - 0.5 * np.sqrt(sum(np.sum(x**2) for x in model.values()))
    for name, x in model.items():
        np.testing.assert_allclose(actual.params[name], factor * x, 1e-5)
        np.testing.assert_allclose(actual.state[name], x, 1e-6)


def test_optimizers_of_one_transformation_are_alike_as_pytrees(ir):
    first, second = (trees.Optimizer(CLIPPED, xljax.variable(1.0)) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
