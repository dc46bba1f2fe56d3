"""How values travel between replicas. Each collective is written once, in these few moves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.ir.storage.remote_variables import shard_size
from xljax.ops.collectives.combining import Fold, fold_rows
from xljax.primitives import REPLICA_AXIS


class Groups(NamedTuple):
    """A partition of `replicas` into groups of `size`, whose members are `stride` apart."""

    replicas: int
    stride: int
    size: int

    @classmethod
    def whole(cls, replicas: int) -> Groups:
        """Return the one group of all replicas."""
        return cls(replicas, 1, replicas)

    def members(self) -> np.ndarray:
        """Return a row for each group, with its replicas in order of rank."""
        blocks = np.arange(self.replicas).reshape(-1, self.size, self.stride)
        return blocks.swapaxes(1, 2).reshape(-1, self.size)

    def rank_of(self, replica: Any) -> Any:
        """Return the rank of a replica, or of an array of them."""
        return replica // self.stride % self.size


def cut(x: Array, count: int) -> Array:
    """Return the flattened and padded value, with one piece in each row."""
    length = shard_size(x.size, count)
    return jnp.pad(x.ravel(), (0, count * length - x.size)).reshape(count, length)


class Transport:
    """The moves among replicas that each have an XLA device. Packed ones have subclasses."""

    def replica(self) -> Array:
        """Return the number of this replica."""
        return lax.axis_index(REPLICA_AXIS)

    def gather(self, x: Array, group: Groups) -> Array:
        """Return the values of the group's members, as rows in order of rank."""
        return lax.all_gather(x, **_over(group)) if group.size > 1 and x.size else x[None]

    def reduce(self, fold: Fold, x: Array, group: Groups) -> Array:
        """Return the fold of the members' values."""
        if group.size == 1 or not x.size:
            return x
        if fold is jnp.add:
            return lax.psum(x, **_over(group))
        return self.gather(self.scatter(fold, x, group), group).ravel()[: x.size].reshape(x.shape)

    def scatter(self, fold: Fold, x: Array, group: Groups) -> Array:
        """Return this member's piece of the fold of the members' values."""
        pieces = cut(x, group.size)
        if group.size == 1 or not x.size:
            return pieces[0]
        if fold is jnp.add:
            return lax.psum_scatter(pieces, **_over(group))
        # XLA has no product across devices, and its minimum and maximum can lose a NaN.
        return fold_rows(fold, lax.all_to_all(pieces, split_axis=0, concat_axis=0, **_over(group)))

    def add_within(self, x: Array, parts: Sequence[Sequence[int]]) -> Array:
        """Return the sum over this replica's part of any partition of the replicas."""
        return lax.psum(x, REPLICA_AXIS, axis_index_groups=parts)

    def own_piece(self, x: Array, group: Groups) -> Array:
        """Return the piece of this replica's own value that its rank selects."""
        rank = group.rank_of(self.replica())
        return lax.dynamic_index_in_dim(cut(x, group.size), rank, keepdims=False)


def _over(group: Groups) -> dict[str, Any]:
    members = None if group.size == group.replicas else group.members().tolist()
    return {"axis_name": REPLICA_AXIS, "axis_index_groups": members}
