"""What plans cost in the report, against the textbook's figures."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import models
from xljax import parallel
from xljax.parallel import Plan

LAYERS, WIDTH, ROWS, LENGTH, N = 8, 512, 16, 1, 8


def abstract(x):
    sizes = {models.WIDTH: WIDTH, 4 * models.WIDTH: 4 * WIDTH}
    return jax.ShapeDtypeStruct([sizes.get(size, size) for size in x.shape], x.dtype)


MODEL = jax.tree.map(abstract, models.transformer(LAYERS))
W = sum(4 * leaf.size for leaf in jax.tree.leaves(MODEL))
HIDDEN = ROWS * LENGTH * WIDTH * 4
SPLIT = {"*.[qkv]": P(None, "tensor"), "*.up": P(None, "tensor")}
SPLIT |= dict.fromkeys(["*.o", "*.down", "*.bias"], P("tensor"))
DATA = {"data": N}
PLANS = {
    "data": Plan(DATA),
    "accumulated": Plan(DATA, micro_batches=2),
    "pipelined": Plan(DATA, micro_batches=2, stages=4),
    "optimizer": Plan(DATA, shard="optimizer"),
    "parameters": Plan(DATA, shard="parameters"),
    "recomputed": Plan(DATA, shard="parameters", recompute=True),
    "tensor": Plan({"tensor": 4}, SPLIT),
    "offloaded": Plan(offload=True),
    "offloaded stages": Plan(DATA, offload=True, micro_batches=2, stages=2),
    "offloaded <in parts>": Plan(offload=True, micro_batches=2, dtype=jnp.bfloat16, recompute=True),
}


pytestmark = pytest.mark.xdist_group("costs")  # so that the plans are compared once


@pytest.fixture(scope="module")
def costs():
    batch = models.tokens(ROWS, LENGTH)
    return parallel.compare(models.language_loss, MODEL, models.CLIPPED_ADAM, batch, PLANS)


@pytest.mark.parametrize(
    ("name", "exchanged", "variables"),
    [
        ("data", 2 * W, 3 * W),
        ("accumulated", 2 * W, 3 * W),
        ("pipelined", 2 * W, 3 * W / 4),
        ("optimizer", 2 * W, W + 2 * W / N),
        ("parameters", 3 * W, 3 * W / N),
        ("recomputed", 3 * W, 3 * W / N),
        ("tensor", 2 * 4 * LAYERS * HIDDEN, 3 * W / 4),
        ("offloaded", 0, 4),
        ("offloaded stages", 2 * W, 4),
    ],
)
def test_traffic_and_variables_are_the_textbooks(costs, name, exchanged, variables):
    assert costs[name].exchanged_bytes == pytest.approx(exchanged, rel=0.02)
    fullest = max(usage.variable_bytes for usage in costs[name].report.ipus)
    assert fullest == pytest.approx(variables, rel=0.02, abs=4)


@pytest.mark.parametrize(
    ("name", "resident"),
    [
        ("parameters", 4 * W / N),
        ("offloaded", 0),
        ("offloaded stages", 0),
        ("offloaded <in parts>", 0),
    ],
)
def test_sharded_or_offloaded_weights_are_whole_for_only_about_two_layers(costs, name, resident):
    assert costs[name].peak_bytes < resident + 2.5 * W / LAYERS


def test_offloaded_entries_move_in_merged_exchanges(costs):
    assert costs["offloaded"].remote_bytes == pytest.approx(4 * W, abs=4)
    small = models.transformer(1), optax.adam(0.1), models.tokens(), Plan(offload=True)
    assert "with merge_exchange():" in str(parallel.Trainer(models.language_loss, *small).ir)


def test_recomputing_keeps_a_fraction_of_the_activations():
    batch, model = jax.ShapeDtypeStruct((64, 65), jnp.int32), models.transformer(LAYERS)
    plans = {"kept": Plan(), "recomputed": Plan(recompute=True)}
    kept, recomputed = parallel.compare(
        models.language_loss, model, optax.sgd(1), batch, plans
    ).values()
    assert recomputed.peak_bytes < kept.peak_bytes / 4
    assert 1.1 < recomputed.report.flops / kept.report.flops < 1.4


def test_the_table_has_a_row_for_each_plan(costs):
    row = next(line for line in str(costs).splitlines() if "pipelined" in line).split()
    assert (row[1], row[4], row[-1]) == ("32", "yes", "75%")
    page = costs._repr_html_()
    assert "offloaded &lt;in parts&gt;" in page
    assert "<img" in page
