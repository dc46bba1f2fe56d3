"""Grouped, remote and sharded variables: what each replica holds, and what the host reads back."""

import itertools

import numpy as np
import pytest

import xljax
from helpers import floats, on_purpose, store
from xljax import ops
from xljax.errors import ProgramError
from xljax.ops import collectives as cc

SHAPE = (5, 3)
ASSIGNMENTS = {
    "all": ([0] * 8, 8, 1),
    "blocks": ([0] * 4 + [1] * 4, 4, 1),
    "strided": ([0, 1] * 4, 4, 2),
    "both": ([0, 1, 0, 1, 2, 3, 2, 3], 2, 2),
    "alone": (list(range(8)), 1, 1),
    "irregular": ([0, 0, 1, 1, 0, 0, 1, 1], 2, 1),
    "scattered": ([0, 1, 1, 0, 0, 1, 0, 1], 1, 1),
}
"""Each with the size and stride of the strided groups that it is made of."""


class Case:
    """A variable to which each run adds the replica's number, and a model of it in NumPy."""

    def __init__(self, kind, assignment, stride, count, mode, number):
        self.label = f"{kind} in {count} shards, {mode}"
        self.assignment, self.stride, self.count = assignment, stride, count
        self.sharded = "sharded" in kind
        groups = max(assignment) + 1
        self.expanded = mode == "all_replicas" and groups < 8
        self.host_shape = (groups, *SHAPE) if groups > 1 else SHAPE
        self.set(data := floats(*self.host_shape, seed=count))

        grouping = xljax.gir().replica_grouping_from_assignments(assignment)
        options = {"replica_grouping": grouping, "retrieval_mode": mode}
        if kind == "plain":
            self.variable = t = xljax.variable(data, **options)
        elif kind == "sharded":
            self.variable, t = xljax.replica_sharded_variable(data, shard_over=count, **options)
        else:
            if self.sharded:
                buffer = xljax.replica_sharded_buffer(data.shape, xljax.float32, grouping, count, 3)
                self.variable = xljax.remote_replica_sharded_variable(data, buffer, 1, **options)
            else:
                buffer = xljax.remote_buffer(SHAPE, xljax.float32, 3)
                self.variable = xljax.remote_variable(data, buffer, 1, **options)
            t = ops.remote_load(buffer, 1)
        assert t.meta_shape == (SHAPE if self.sharded else ())
        assert (self.variable.shape, self.variable.shape_on_host) == (SHAPE, self.host_shape)
        t += number
        self.stream = store(t)
        if "remote" in kind:
            ops.remote_store(buffer, 1, t)

    def set(self, data):
        flat = np.pad(data.reshape(-1, 15), [(0, 0), (0, -15 % self.count)])
        pieces = flat.reshape(len(flat), self.count, -1)
        self.held = pieces[self.assignment, np.arange(8) // self.stride % self.count]

    def step(self):
        self.held = self.held + np.arange(8, dtype=np.float32)[:, None]
        return self.held if self.sharded else self.held.reshape(8, *SHAPE)

    def per_group(self):
        firsts = [self.assignment.index(group) for group in range(max(self.assignment) + 1)]
        rows = [self.held[first :: self.stride][: self.count].ravel()[:15] for first in firsts]
        return np.reshape(rows, (-1, *SHAPE))

    def on_host(self):
        if not self.expanded:
            return self.per_group().reshape(self.host_shape)
        return self.per_group()[self.assignment] if self.sharded else self.held.reshape(8, *SHAPE)


@on_purpose
@pytest.mark.parametrize("name", ASSIGNMENTS)
@pytest.mark.usefixtures("each_layout")
def test_variables_of_every_kind_are_spread_updated_read_and_written(name):
    assignment, size, stride = ASSIGNMENTS[name]
    ir = xljax.Ir(replication=8)
    counts = [count for count in (1, 2, 4, 8) if count <= size]
    kinds = [("plain", 1), ("remote", 1), *itertools.product(["sharded", "remote sharded"], counts)]
    with ir.main_graph, xljax.in_sequence():
        alone = ir.replica_grouping(group_size=1)
        number = xljax.variable(np.arange(8.0), replica_grouping=alone)
        cases = [
            Case(kind, assignment, stride, count, mode, number)
            for kind, count in kinds
            for mode in ("one_per_group", "all_replicas")
        ]
    session = xljax.Session(ir, "ipu_model")

    def run():
        results = session.run()
        for case in cases:
            np.testing.assert_array_equal(results[case.stream], case.step(), case.label)

    def read():
        for case in cases:
            data = session.get_tensor_data(case.variable)
            np.testing.assert_array_equal(data, case.on_host(), case.label, strict=True)

    def write(chosen, seed):
        new = {case: floats(*case.host_shape, seed=seed) for case in chosen if not case.expanded}
        session.write_variables_data({case.variable: data for case, data in new.items()})
        for case, data in new.items():
            case.set(data)

    read()
    with session:
        run()
        run()
        read()
        run()
        write(cases[::4], seed=10)  # the others keep what they hold on the device
        run()
        write(cases[2::4], seed=11)
        read()
        run()
    read()
    for case in cases:  # entering again starts from the host's copies
        case.set(case.per_group())
    write(cases[::3], seed=12)
    with session:
        run()
        read()


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int64", "float8_143"])
@pytest.mark.parametrize("shape", [(), (0,), (2,), (3, 3)])
def test_sharding_keeps_any_dtype_and_shape(dtype, shape):
    dtype = xljax.dtype.as_dtype(dtype)
    data = np.arange(1, 1 + np.prod(shape, dtype=int), dtype=np.uint8).reshape(shape)
    data = data.view(dtype.as_numpy()) if dtype.is_float8 else data.astype(dtype.as_numpy())
    ir = xljax.Ir(replication=4)
    with ir.main_graph:
        variable, shard = xljax.replica_sharded_variable(data, downcast=False)
        stream = store(cc.replicated_all_gather(shard))
    with xljax.Session(ir, "ipu_model") as session:
        for gathered in session.run()[stream]:
            np.testing.assert_array_equal(gathered, data)
    np.testing.assert_array_equal(session.get_tensor_data(variable), data, strict=True)


@pytest.mark.usefixtures("each_layout")
def test_a_sharded_memmap_receives_the_weights(tmp_path):
    mapped = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(5,))
    mapped[:] = np.arange(5)
    ir = xljax.Ir(replication=2)
    with ir.main_graph:
        _, shard = xljax.replica_sharded_variable(mapped)
        shard += shard
    with xljax.Session(ir, "ipu_model") as session:
        session.run()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "weights", np.float32), [0, 2, 4, 6, 8])


@pytest.mark.parametrize(
    ("size", "expected"), [(None, [1, 2, 0, 0]), (4, [1, 2, 0, 0]), (2, [1, 2, 1, 2])]
)
def test_collectives_decide_the_shard_count_that_a_hand_made_buffer_leaves_open(size, expected):
    ir = xljax.Ir(replication=4)
    with ir.main_graph:
        buffer = xljax.remote_buffer((1,), xljax.float32)
        variable = xljax.remote_replica_sharded_variable([1.0, 2.0], buffer)
        shard = ops.remote_load(buffer, 0)
        stream = store(shard)
        if size:
            group = ir.replica_grouping(group_size=size)
            graph = ir.create_graph(lambda t: cc.replicated_all_gather(-t, group=group), shard)
            whole = store(*ops.call(graph, shard))
    with xljax.Session(ir, "ipu_model") as session:
        results = session.run()
    np.testing.assert_array_equal(results[stream].ravel(), expected)
    np.testing.assert_array_equal(session.get_tensor_data(variable), [1, 2])
    if size:
        np.testing.assert_array_equal(results[whole], [[-1, -2]] * 4)


def test_the_shape_of_a_hand_made_buffer_gives_its_shard_count():
    ir = xljax.Ir(replication=4)
    with ir.main_graph:
        buffer = xljax.remote_buffer((3,), xljax.int32)
        xljax.remote_replica_sharded_variable([1, 2, 3, 4, 5], buffer)
        stream = store(ops.remote_load(buffer, 0))
    with xljax.Session(ir, "ipu_model") as session:
        np.testing.assert_array_equal(session.run()[stream], [[1, 2, 3], [4, 5, 0]] * 2)


@pytest.mark.parametrize(
    ("make", "shape", "dtype", "offset", "message"),
    [
        (xljax.remote_variable, (3,), xljax.float32, 0, "does not fit"),
        (xljax.remote_variable, (4,), xljax.int32, 0, "does not fit"),
        (xljax.remote_variable, (4,), xljax.float32, 2, "offset 2 .* out of range"),
        (xljax.remote_variable, (4,), xljax.float32, -1, "offset -1 .* out of range"),
        (xljax.remote_variable, (4,), xljax.float32, 0.5, "offset 0.5 .* integer"),
        (xljax.remote_replica_sharded_variable, (3,), xljax.float32, 0, "No sharding"),
    ],
)
def test_a_variable_that_does_not_fit_is_refused_only_at_compile(
    make, shape, dtype, offset, message
):
    ir = xljax.Ir(replication=2)
    with ir.main_graph:
        make(floats(4), xljax.remote_buffer(shape, dtype, 2), offset, name="w")
        ops.init((), xljax.float32)
    with pytest.raises(ProgramError, match=message) as caught:
        xljax.Session(ir, "ipu_model")
    assert "`w` (float32[4], test_layout.py" in str(caught.value)


def test_a_grouping_of_another_replica_count_is_refused_but_the_default_follows():
    def build(grouped):
        ir = xljax.Ir(replication=2)
        with ir.main_graph:
            grouping = ir.replica_grouping() if grouped else None
            stream = store(xljax.variable(5, replica_grouping=grouping))
        ir.replication_factor = 3
        return xljax.Session(ir, "ipu_model"), stream

    session, stream = build(grouped=False)
    with session:
        np.testing.assert_array_equal(session.run()[stream], [5, 5, 5])
    with pytest.raises(ProgramError, match="grouping of 2 replicas"):
        build(grouped=True)


def test_bad_sharding_is_refused_and_leaves_the_graph_as_it_was():
    ir = xljax.Ir(replication=4)
    with ir.main_graph:
        for count in (0, 3, 8):
            with pytest.raises(ValueError, match="must divide the group size 4"):
                xljax.replica_sharded_variable(floats(8), shard_over=count)
        with pytest.raises(ProgramError, match="number of replica groups"):
            xljax.replica_sharded_variable(floats(8), replica_grouping=ir.replica_grouping(2))
        buffer = xljax.replica_sharded_buffer((2, 4), xljax.float32)
        with pytest.raises(ValueError, match="meta shape"):
            xljax.remote_replica_sharded_variable(floats(8), buffer)
        for make in (xljax.remote_variable, xljax.remote_replica_sharded_variable):
            with pytest.raises(TypeError, match="must be a RemoteBuffer"):
                make(floats(8), 0)
    assert not ir.main_graph.tensors
    with xljax.Ir().main_graph, pytest.raises(ValueError, match="several replicas"):
        xljax.replica_sharded_variable(floats(8))
