import numpy as np
import pytest
import safetensors.numpy

import xljax
from xljax import ops, trees
from xljax.errors import CheckpointError
from xljax.ir.storage.splits import Cut, Split

WHOLE = np.arange(24, dtype=np.float32).reshape(2, 12)


def adding_rank(replicas, group_size, home="chip", data=WHOLE):
    """Return a variable to whose blocks each run adds 100 times their index."""
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph, xljax.in_sequence():
        grouping = ir.replica_grouping(group_size=group_size)
        options = {"name": "w", "replica_grouping": grouping, "split_axis": -1}
        step = ops.cast(ops.collectives.replica_index(grouping.transpose()), xljax.float32) * 100
        if home == "chip":
            ops.add_(w := xljax.variable(data, **options), step)
        elif home == "remote":
            buffer = xljax.remote_buffer((2, 12 // grouping.num_groups), xljax.float32)
            w = xljax.remote_variable(data, buffer, **options)
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + step)
        else:
            w, shard = xljax.replica_sharded_variable(data, **options)
            ops.add_(shard, step)
    return w


@pytest.mark.parametrize("home", ["chip", "remote", "shards"])
def test_a_split_variable_is_whole_on_the_host(home):
    w = adding_rank(6, 2, home)
    assert (w.shape, w.shape_on_host, w.split_axis) == ((2, 4), (2, 12), 1)
    added = np.repeat([0, 100, 200], 4)
    with xljax.Session(w.ir, "ipu_model") as session:
        session.run()
        np.testing.assert_array_equal(session.get_tensor_data(w), WHOLE + added)
        session.write_variable_data(w, -WHOLE)
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(w), added - WHOLE)


def test_a_checkpoint_loads_under_any_other_split(tmp_path):
    path, expected = tmp_path / "w.safetensors", WHOLE
    safetensors.numpy.save_file({"w": WHOLE}, path)
    for parts in (4, 2, 1):
        with xljax.Session(adding_rank(parts, 1, data=0 * WHOLE).ir, "ipu_model") as session:
            session.load(path)
            session.run()
            session.save(path)
        expected = expected + np.repeat(100 * np.arange(parts), 12 // parts)
        np.testing.assert_array_equal(safetensors.numpy.load_file(path)["w"], expected)


def test_rows_for_groups_are_not_taken_for_a_whole(tmp_path):
    with xljax.Ir(replication=2).main_graph as graph:
        grouping = graph.ir.replica_grouping(group_size=1)
        ops.add_(xljax.variable(WHOLE, name="w", replica_grouping=grouping), xljax.constant(1.0))
    xljax.Session(graph.ir, "ipu_model").save(tmp_path / "w")
    with pytest.raises(CheckpointError, match="`w`.* is split"):
        xljax.Session(adding_rank(2, 1).ir, "ipu_model").load(tmp_path / "w")


def test_later_cuts_divide_the_blocks_of_earlier_ones():
    split = Split((Cut(1, 2, outer=3), Cut(0, 2)), None)
    blocks = split.divide(WHOLE[None], leading=1)
    assert blocks.shape == (1, 4, 1, 6)
    assert blocks[0, 1, 0].tolist() == [12, 13, 16, 17, 20, 21]
    assert blocks[0, 2, 0].tolist() == [2, 3, 6, 7, 10, 11]
    np.testing.assert_array_equal(split.join(blocks, leading=1), WHOLE[None])


MODEL = {"layers": [{"up": WHOLE, "down": WHOLE.T}], "gain": np.ones(3, np.float32)}


def split_model(split):
    with xljax.Ir(replication=4).main_graph as graph:
        grouping = graph.ir.replica_grouping(group_size=1)
        return trees.variables(MODEL, "m", replica_grouping=grouping, split=split)


def test_the_first_pattern_wins_and_other_leaves_are_shared():
    model = split_model({"*.up": 1, "layers.*": 0})
    assert [t.shape for t in model["layers"][0].values()] == [(3, 2), (2, 3)]
    assert (model["gain"].shape, model["gain"].replica_grouping.num_groups) == ((3,), 1)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"m.gain": 0}, r"'m.gain' in `split` \(test_split.*matches no leaf.*'gain'"),
        ({"*.up": 0}, r"Axis 0 .* among 4 .*`m.layers.0.up`.*'\*.up'"),
        ({"gain": 1}, "no axis 1 .*`m.gain`"),
    ],
)
def test_a_split_that_does_not_fit_is_named(split, message):
    with pytest.raises(ValueError, match=message):
        split_model(split)


def test_a_split_that_could_have_no_effect_is_refused():
    with xljax.Ir(replication=2).main_graph, pytest.raises(ValueError, match="replica_grouping"):
        xljax.variable(WHOLE, split_axis=0)
