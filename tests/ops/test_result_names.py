"""The names of results, by which programs sort tensors and pair them up."""

import numpy as np
import pytest

import xljax
from xljax import ops
from xljax.ops import collectives as cc
from xljax.ops import var_updates as vu

NAMES = [
    ("w_all_reduce", lambda w, g: cc.replicated_all_reduce(w)),
    ("w_all_reduce", lambda w, g: cc.replicated_all_reduce_(w)),
    ("w_all_reduce", lambda w, g: cc.replicated_all_reduce_identical_inputs(w)),
    ("w_all_gathered", lambda w, g: cc.replicated_all_gather(w, output_shape="meta_shape")),
    ("w_all_gathered_reshaped", lambda w, g: cc.replicated_all_gather(w)),
    ("w_reduce_scattered", lambda w, g: cc.replicated_reduce_scatter(w)),
    ("w_sharded_slice", lambda w, g: cc.replica_sharded_slice(w)),
    ("w_replicated_slice_reshaped", lambda w, g: cc.replicated_slice(w)),
    ("w_replicated_slice_reshaped", lambda w, g: cc.replicated_slice(w, axis=1)),
    ("scaled_add__w", ops.scaled_add_),
    ("updated__w", vu.copy_var_update_),
    ("accumulate__w", vu.accumulate_),
    ("accumulate_square__w", vu.accumulate_square_),
    ("accumulate_mean__w", lambda w, g: vu.accumulate_mean_(w, g, 3)),
    ("accumulate_moving_avg__w", lambda w, g: vu.accumulate_moving_average_(w, g, 0.9)),
    ("accumulate_moving_avg_square__w", lambda w, g: vu.accumulate_moving_average_square_(w, g, 1)),
    ("accumulator_scale__w", lambda w, g: vu.accumulator_scale_(w, 2)),
    ("sparse_accumulate__w", lambda w, g: vu.sparse_accumulate_(w, g, xljax.constant([1, 0]))),
]


@pytest.mark.parametrize(("name", "build"), NAMES)
def test_a_result_is_named_after_its_first_operand(name, build):
    with xljax.Ir(replication=2).main_graph:
        w, g = (xljax.variable(np.ones((2, 4)), name=each) for each in "wg")
        assert build(w, g).name == name


def test_a_remote_load_is_named_after_its_entry_unless_it_is_given_a_name(ir):
    xljax.remote_buffer((2,), xljax.float32)
    buffer = xljax.remote_buffer((2,), xljax.float32, entries=2)
    layer = xljax.variable(1, name="layer")
    assert ops.remote_load(buffer, 1).name == "id_2_offset_offset_remote_loaded"
    assert ops.remote_load(buffer, layer).name == "id_2_offset_layer_remote_loaded"
    assert ops.remote_load(buffer, 0, "bias").name == "bias_remote_loaded"
