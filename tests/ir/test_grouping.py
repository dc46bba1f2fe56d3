import itertools

import pytest

import xljax
from xljax.ops.collectives.transport import Groups


def partitions(replicas, size):
    """Yield every assignment to groups of one size, with labels in order of first appearance."""
    if not replicas:
        yield {}
        return
    for others in itertools.combinations(replicas[1:], size - 1):
        for rest in partitions([r for r in replicas[1:] if r not in others], size):
            yield dict.fromkeys((replicas[0], *others), 0) | {r: g + 1 for r, g in rest.items()}


@pytest.mark.parametrize(
    ("arguments", "assignment", "stride"),
    [
        ((), [0] * 8, 1),
        ((2,), [0, 1] * 4, 2),
        ((1, 4), [0] * 4 + [1] * 4, 1),
        ((2, 2), [0, 1, 0, 1, 2, 3, 2, 3], 2),
        ((4, 1), list(range(8)), 1),
        ((8,), list(range(8)), 1),
    ],
)
def test_a_strided_grouping_equals_the_one_made_from_its_assignment(arguments, assignment, stride):
    ir = xljax.Ir(replication=8)
    grouping = ir.replica_grouping(*arguments)
    assert (grouping.assignment, grouping.stride) == (assignment, stride)
    assert (grouping.num_groups, grouping.group_size) == (len(set(assignment)), assignment.count(0))
    assert grouping.const_rg is grouping
    assert grouping.to_device_map is grouping.to_host_map is None
    assert {grouping} == {ir.replica_grouping_from_assignments(assignment)}


def test_an_irregular_grouping_is_made_of_strided_ones():
    ir = xljax.Ir(replication=8)
    grouping = ir.replica_grouping(2, 2).transpose()
    assert repr(grouping) == "ReplicaGrouping(assignment=[0, 0, 1, 1, 0, 0, 1, 1])"
    assert not grouping.is_const
    assert grouping.const_rg == ir.replica_grouping(1, 2)
    assert (grouping.to_device_map, grouping.to_host_map) == ([0, 1, 0, 1], [0, 1])
    assert grouping.transpose() == ir.replica_grouping(2, 2)
    with pytest.raises(NotImplementedError, match="no constant stride"):
        _ = grouping.stride


@pytest.mark.parametrize(("replicas", "size"), [(6, 2), (6, 3), (8, 2), (8, 4), (9, 3), (12, 6)])
def test_the_strided_groups_of_every_partition_lie_within_its_own(replicas, size):
    ir = xljax.Ir(replication=replicas)
    for labels in partitions(list(range(replicas)), size):
        assignment = [labels[r] for r in range(replicas)]
        strided = ir.replica_grouping_from_assignments(assignment).const_rg
        assert strided == ir.replica_grouping(strided.stride, strided.group_size)
        members = Groups(replicas, strided.stride, strided.group_size).members()
        assert members.tolist() == [list(group) for group in strided.groups]
        assert all(len({assignment[r] for r in group}) == 1 for group in members)


def test_groupings_compare_only_with_groupings_of_their_ir():
    grouping = xljax.Ir(replication=8).replica_grouping(2)
    assert repr(grouping) == "ReplicaGrouping(num_replicas=8, stride=2, group_size=4, num_groups=2)"
    assert grouping != xljax.Ir(replication=8).replica_grouping(2)
    with pytest.raises(TypeError):
        _ = grouping == 2
    with pytest.raises(RuntimeError, match="cannot be constructed"):
        xljax.ReplicaGrouping()


@pytest.mark.parametrize(
    "arguments", [(0,), (3,), (16,), (1, 0), (1, 3), (1, 16), (4, 4), (-2, -2)]
)
def test_strides_and_sizes_must_divide_the_replicas(arguments):
    with pytest.raises(ValueError, match="must divide the 8 replicas .test_grouping.py"):
        xljax.Ir(replication=8).replica_grouping(*arguments)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ([0, 0, 1], "one entry for each"),
        ([0, 0, 0, 1], "same size"),
        ([1, 1, 0, 0], "first appear"),
        ([0, 0, 2, 2], "first appear"),
    ],
)
def test_bad_assignments_are_refused(assignment, message):
    with pytest.raises(ValueError, match=message):
        xljax.Ir(replication=4).replica_grouping_from_assignments(assignment)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("stride", lambda ir: ir.replica_grouping(stride=4 / 2)),
        ("group_size", lambda ir: ir.replica_grouping(group_size=4 / 2)),
        ("assignment", lambda ir: ir.replica_grouping_from_assignments([0, 0, 1.0, 1])),
        ("shard_over", lambda ir: xljax.replica_sharded_buffer((4,), float, shard_over=4 / 2)),
        ("replica_grouping", lambda ir: xljax.replica_sharded_buffer((4,), float, 2)),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(name, make):
    with xljax.Ir(replication=4).main_graph, pytest.raises(TypeError, match=f"`{name}.* must be"):
        make(xljax.gir())
