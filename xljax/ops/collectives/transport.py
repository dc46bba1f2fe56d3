"""How values travel between replicas. Each collective is written once, in terms of a Transport."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.ir.spec import Shape
from xljax.ir.storage.remote_variables import shard_size
from xljax.ops.bases import resized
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


Pairs: TypeAlias = tuple[tuple[int, int], ...]
"""The rank that sends and the rank that receives, for each value that travels."""


def cut(x: Array, count: int, shape: Shape | None = None, axis: int = 0) -> Array:
    """Cut a value into `count` pieces along an axis, and return them stacked as rows.

    Along axis 0, the pieces take the flattened elements in order, padded with zeros. They have
    `shape`, or by default are the shortest vectors that hold all elements.
    """
    if axis:
        return jnp.moveaxis(
            x.reshape(resized(x.shape, axis, count, x.shape[axis] // count)), axis, 0
        )
    shape = (shard_size(x.size, count),) if shape is None else shape
    return jnp.pad(x.ravel(), (0, count * math.prod(shape) - x.size)).reshape(count, *shape)


def join(rows: Array, shape: Shape, axis: int = 0) -> Array:
    """Undo `cut`: join the rows into a value of this shape, without any padding."""
    if rows.size > math.prod(shape):
        return rows.ravel()[: math.prod(shape)].reshape(shape)
    return jnp.moveaxis(rows, 0, axis).reshape(shape)


def permuted(rows: Array, pairs: Pairs) -> Array:
    """Move each row from its sender's position to its receiver's. The other rows are zeros."""
    shifts = {to: start - to for start, to in pairs}
    runs = []
    for shift, ranks in itertools.groupby(range(len(rows)), shifts.get):
        count = len(run := [*ranks])
        runs.append(
            jnp.zeros_like(rows[:count]) if shift is None else rows[run[0] + shift :][:count]
        )
    return jnp.concatenate(runs)


class Transport:
    """Communication between replicas that each have an XLA device. Packing uses subclasses."""

    def replica(self) -> Array:
        """Return the number of this replica."""
        return lax.axis_index(REPLICA_AXIS)

    def gather(self, x: Array, group: Groups) -> Array:
        """Return the values of the group's members, as rows in order of rank."""
        return lax.all_gather(x, **_over(group)) if group.size > 1 and x.size else x[None]

    def reduce(self, fold: Fold, x: Array, group: Groups) -> Array:
        """Return the members' values, reduced with `fold`."""
        if group.size == 1 or not x.size:
            return x
        if fold is jnp.add:
            return lax.psum(x, **_over(group))
        return join(self.gather(self.scatter(fold, x, group), group), x.shape)

    def scatter(self, fold: Fold, x: Array, group: Groups, **piece: Any) -> Array:
        """Reduce the members' values with `fold`, `cut` the result and return this rank's piece."""
        pieces = cut(x, group.size, **piece)
        if group.size == 1 or not x.size:
            return pieces[0]
        if fold is jnp.add:
            return lax.psum_scatter(pieces, **_over(group))
        # XLA has no product across devices, and its minimum and maximum can lose a NaN.
        return fold_rows(fold, self.exchange(pieces, group))

    def exchange(self, rows: Array, group: Groups) -> Array:
        """Send a row to each member, and return the rows that arrive, in order of rank."""
        if group.size == 1 or not rows.size:
            return rows
        return lax.all_to_all(rows, split_axis=0, concat_axis=0, **_over(group))

    def permute(self, x: Array, pairs: Pairs, group: Groups) -> Array:
        """Return the value that is sent to this member, or zeros if none is."""
        if not 1 < group.size == group.replicas or not x.size:
            # XLA's permute waits for all replicas, but other groups may be in another branch.
            return self.permute_by_gather(x, pairs, group)
        # Under `vmap`, as in `to_jax`, each member has to send and to receive.
        silent, missed = (sorted({*range(group.size)} - {p[i] for p in pairs}) for i in (0, 1))
        y = lax.ppermute(x, REPLICA_AXIS, [*pairs, *zip(silent, missed)])
        if not missed:
            return y
        return jnp.where((self.replica() == np.array(missed, np.int32)).any(), jnp.zeros_like(y), y)

    def permute_by_gather(self, x: Array, pairs: Pairs, group: Groups) -> Array:
        """Implement `permute` with an all-gather, from which each member picks its value."""
        if not x.size:
            return x
        return self.own_piece(permuted(self.gather(x, group), pairs), group, shape=x.shape)

    def compare(self, distance: Callable[[Array, Array], Array], x: Array, group: Groups) -> Array:
        """Return the distance of this member's value from the previous member's, and 0 on rank 0.

        The first member with a non-zero distance follows members that all equal rank 0, so its
        result is also its distance from rank 0.
        """
        ring = tuple((rank, (rank + 1) % group.size) for rank in range(group.size))
        found = distance(x, self.permute(x, ring, group))
        return jnp.where(group.rank_of(self.replica()) == 0, jnp.zeros_like(found), found)

    def add_within(self, x: Array, parts: Sequence[Sequence[int]]) -> Array:
        """Sum `x` over the one of `parts` that holds this replica. Any partition is allowed."""
        return lax.psum(x, REPLICA_AXIS, axis_index_groups=parts)

    def own_piece(self, x: Array, group: Groups, **piece: Any) -> Array:
        """Cut this replica's own value as `cut` does, and return the piece at its rank."""
        rank = group.rank_of(self.replica())
        return lax.dynamic_index_in_dim(cut(x, group.size, **piece), rank, keepdims=False)


def _over(group: Groups) -> dict[str, Any]:
    members = None if group.size == group.replicas else group.members().tolist()
    return {"axis_name": REPLICA_AXIS, "axis_index_groups": members}
