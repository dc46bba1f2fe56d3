"""The primitives for collectives across replicas. Only this module speaks to the replica axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax import primitives
from xljax.ir.remote_variables import shard_size
from xljax.ir.spec import Shape
from xljax.ops.collectives.combining import CollectiveOps, Fold, combine, fold_rows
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


def replica_count() -> int:
    """Return the number of replicas of the program that is being traced."""
    return lax.axis_size(REPLICA_AXIS)


def _over(group: Groups) -> dict[str, Any]:
    members = None if group.size == group.replicas else group.members().tolist()
    return {"axis_name": REPLICA_AXIS, "axis_index_groups": members}


def cut(x: Array, count: int) -> Array:
    """Return the flattened and padded value, with one piece in each row."""
    length = shard_size(x.size, count)
    return jnp.pad(x.ravel(), (0, count * length - x.size)).reshape(count, length)


def _fold_own_row(group: Groups, fold: Fold, pieces: Array) -> Array:
    if group.size == 1 or not pieces.size:
        return pieces[0]
    if fold is jnp.add:
        return lax.psum_scatter(pieces, **_over(group))
    # XLA has no product across devices, and its minimum and maximum can lose a NaN.
    return fold_rows(fold, lax.all_to_all(pieces, split_axis=0, concat_axis=0, **_over(group)))


def _fold_all(group: Groups, fold: Fold, x: Array) -> Array:
    if group.size == 1 or not x.size:
        return x
    if fold is jnp.add:
        return lax.psum(x, **_over(group))
    return _all_gather(_fold_own_row(group, fold, cut(x, group.size)), group=group, shape=x.shape)


def _all_reduce(x: Array, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
    return combine(op, x, group.size, functools.partial(_fold_all, group))


def _reduce_scatter(x: Array, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
    return combine(op, cut(x, group.size), group.size, functools.partial(_fold_own_row, group))


def _all_gather(x: Array, *, group: Groups, shape: Shape, **_: Any) -> Array:
    if group.size > 1 and x.size:
        x = lax.all_gather(x, **_over(group))
    return x.ravel()[: math.prod(shape)].reshape(shape)


def _slice(x: Array, *, group: Groups, **_: Any) -> Array:
    rank = group.rank_of(lax.axis_index(REPLICA_AXIS))
    return lax.dynamic_index_in_dim(cut(x, group.size), rank, keepdims=False)


def _poll(condition: Array, *, groups: Sequence[Groups], **_: Any) -> Array:
    replicas = groups[0].replicas
    is_own = jnp.arange(replicas) == lax.axis_index(REPLICA_AXIS)
    vote = jnp.where(is_own, 1 + condition.astype(jnp.int32), 0)
    return lax.psum(vote, REPLICA_AXIS, axis_index_groups=connected(groups))


def connected(groups: Sequence[Groups]) -> list[list[int]]:
    """Return the finest partition of the replicas that splits none of the groups."""
    labels = np.arange(groups[0].replicas)
    for members in (row for group in groups for row in group.members()):
        labels[np.isin(labels, labels[members])] = labels[members].min()
    return [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]


def _abstract_piece(x: Any, *, group: Groups, **_: Any) -> Any:
    return primitives.reshaped(x, (shard_size(x.size, group.size),))


def _abstract_gather(x: Any, *, shape: Shape, **_: Any) -> Any:
    return primitives.reshaped(x, shape)


def _abstract_poll(condition: Any, *, groups: Sequence[Groups], **_: Any) -> Any:
    return primitives.reshaped(condition, (groups[0].replicas,)).update(dtype=np.dtype(np.int32))


all_reduce_p = primitives.define("replicated_all_reduce", _all_reduce)
reduce_scatter_p = primitives.define("replicated_reduce_scatter", _reduce_scatter, _abstract_piece)
all_gather_p = primitives.define("replicated_all_gather", _all_gather, _abstract_gather)
slice_p = primitives.define("replicated_slice", _slice, _abstract_piece)

poll_p = primitives.define("replicated_poll", _poll, _abstract_poll)
"""Shares a condition among the replicas that `groups` connect, directly or through one another.

The result has an entry for each replica: 1 for false, 2 for true, and 0 if it is not connected.
"""
