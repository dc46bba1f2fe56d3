"""Partitions of the replicas into groups of equal size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xljax.ir.building.context import get_current_context
from xljax.ir.spec import as_integer

if TYPE_CHECKING:
    from xljax.ir.ir import Ir


class ReplicaGrouping:
    """A partition of the replicas into equal groups, whose members are ranked by replica index.

    `Ir.replica_grouping` and `Ir.replica_grouping_from_assignments` make them. A collective
    communicates within each group, and a variable starts with one value for each group.

    Examples:
        >>> pairs = xljax.Ir(replication=6).replica_grouping(group_size=2)
        >>> pairs.assignment, pairs.ranks()
        ([0, 0, 1, 1, 2, 2], [0, 1, 0, 1, 0, 1])
        >>> pairs.transpose().groups
        ((0, 2, 4), (1, 3, 5))
    """

    ir: Ir
    """The Ir whose replicas are grouped."""
    _assignment: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    """The replicas of each group."""

    def __init__(self) -> None:
        raise RuntimeError("A ReplicaGrouping cannot be constructed. Use `ir.replica_grouping`.")

    @classmethod
    def _strided(cls, ir: Ir, replicas: int, stride: int, size: int | None) -> ReplicaGrouping:
        if not 1 <= stride <= replicas or replicas % stride:
            raise _invalid(f"The stride {stride} must divide the {replicas} replicas")
        size = replicas // stride if size is None else size
        if not 1 <= size <= replicas or replicas % (stride * size):
            raise _invalid(
                f"The group size {size} times the stride {stride} must divide "
                f"the {replicas} replicas"
            )
        stride, size = as_integer("stride", stride), as_integer("group_size", size)
        return cls._assigned(ir, _strided_assignment(replicas, stride, size))

    @classmethod
    def _assigned(cls, ir: Ir, assignment: Iterable[int]) -> ReplicaGrouping:
        self = object.__new__(cls)
        self.ir = ir
        self._assignment = tuple(as_integer("assignment[r]", group) for group in assignment)
        members: dict[int, list[int]] = {}
        for replica, group in enumerate(self._assignment):
            members.setdefault(group, []).append(replica)
        if list(members) != list(range(len(members))):
            raise _invalid(f"Groups must first appear in the order 0, 1, 2...: {self.assignment}")
        if len({len(group) for group in members.values()}) != 1:
            raise _invalid(f"All groups must be of the same size: {self.assignment}")
        self.groups = tuple(map(tuple, members.values()))
        return self

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._assignment)

    @property
    def num_replicas(self) -> int:
        """The number of replicas that the Ir had when the grouping was made."""
        return len(self._assignment)

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self.groups)

    @property
    def group_size(self) -> int:
        """The number of replicas in each group."""
        return len(self.groups[0])

    @property
    def is_const(self) -> bool:
        """Whether successive members of a group are always the same distance apart."""
        return len(self._gaps()) <= 1

    @property
    def stride(self) -> int:
        """The distance between successive members of a group, or 1 for groups of one.

        Raises NotImplementedError unless `is_const`.
        """
        if not self.is_const:
            raise NotImplementedError(f"{self!r} has no constant stride.")
        return min(self._gaps(), default=1)

    @property
    def const_rg(self) -> ReplicaGrouping:
        """This grouping if `is_const`, and otherwise a finer one that has a constant stride.

        That stride is the least distance between two members of a group here, and the groups are
        as large as it allows.
        """
        if self.is_const:
            return self
        stride = min(self._gaps())
        runs = [
            len(list(run))
            for group in self.groups
            for _, run in itertools.groupby(enumerate(group), lambda m: m[1] - m[0] * stride)
        ]
        assignment = _strided_assignment(self.num_replicas, stride, math.gcd(*runs))
        return self._assigned(self.ir, assignment)

    @property
    def to_device_map(self) -> list[int] | None:
        """For each group of `const_rg`, the group that contains it. None if `is_const`."""
        if self.is_const:
            return None
        return [self._assignment[group[0]] for group in self.const_rg.groups]

    @property
    def to_host_map(self) -> list[int] | None:
        """For each group, the first group of `const_rg` inside it. None if `is_const`."""
        if (containing := self.to_device_map) is None:
            return None
        return [containing.index(group) for group in range(self.num_groups)]

    def ranks(self) -> list[int]:
        """Return each replica's rank within its group."""
        return [self.groups[group].index(r) for r, group in enumerate(self._assignment)]

    def transpose(self) -> ReplicaGrouping:
        """Return the grouping that puts replicas of equal rank together."""
        return self._assigned(self.ir, self.ranks())

    def _gaps(self) -> set[int]:
        return {b - a for group in self.groups for a, b in itertools.pairwise(group)}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"A ReplicaGrouping cannot be compared with a {type(other).__name__}.")
        return self.ir is other.ir and self._assignment == other._assignment

    def __hash__(self) -> int:
        return hash((self.ir, self._assignment))

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        return (
            f"ReplicaGrouping(num_replicas={self.num_replicas}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )


def _strided_assignment(replicas: int, stride: int, size: int) -> list[int]:
    return [r % stride + stride * (r // (stride * size)) for r in range(replicas)]


def _invalid(problem: str) -> ValueError:
    return ValueError(f"{problem} ({get_current_context().source()}).")
