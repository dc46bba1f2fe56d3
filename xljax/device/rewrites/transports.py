"""How values travel between replicas that `jax.vmap` has packed into one array.

There, gathering from the whole pack is free, and what does not depend on the replica is held and
computed once. But `vmap` has no collectives over groups, so all are built on that gather.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.device.rewrites.interpreter import Value
from xljax.device.rewrites.matmuls import sum_of_products
from xljax.ops.collectives.combining import FOLDS, Fold, fold_rows
from xljax.ops.collectives.gathering import all_gather_p, slice_p
from xljax.ops.collectives.reducing import all_reduce_p
from xljax.ops.collectives.transport import Groups, Transport
from xljax.primitives import REPLICA_AXIS


class Packed(Transport):
    """The moves of one collective among packs of `size` consecutive replicas, one on each device.

    A move is made within every pack and then between the devices, so that a device sends one value
    for a group, however many of its members it holds. Between devices it binds the primitives of
    spread replicas, on values that `vmap` does not batch.
    """

    def __init__(self, size: int, devices: int, operands: Sequence[Value]) -> None:
        self._size, self._devices, self._operands = size, devices, operands

    def replica(self) -> Array:
        if self._devices == 1:
            return super().replica()
        numbers = jnp.arange(self._devices, dtype=jnp.int32)
        device = slice_p.bind(numbers, group=Groups.whole(self._devices))[0]
        return device * self._size + super().replica()

    def gather(self, x: Array, group: Groups) -> Array:
        if group.size == 1 or not x.size:
            return super().gather(x, group)
        everyone = Groups.whole(self._size), Groups.whole(self._devices)
        within, between = (split := self._split(group)) or everyone
        ranked = _by_rank(x, within)
        if between.size > 1:
            shape = (between.size * within.size, *ranked.shape[1:])
            ranked = all_gather_p.bind(ranked, group=between, shape=shape)
        gathered = _own_row(ranked.swapaxes(0, 1), within)
        if split is not None:
            return gathered
        members = group.members()
        of_each = members[np.argsort(members, axis=None) // group.size]
        return gathered[jnp.asarray(of_each, jnp.int32)[self.replica()]]

    def reduce(self, fold: Fold, x: Array, group: Groups) -> Array:
        if group.size == 1 or not x.size:
            return x
        if (split := self._split(group)) is None:
            return fold_rows(fold, self.gather(x, group))
        (within, between), total = split, None
        if fold is jnp.add and within.size == self._size and x is self._operands[0].array:
            total = sum_of_products(self._operands[0])
        rows = fold_rows(fold, _by_rank(x, within)) if total is None else total[None]
        if between.size > 1:
            op = next(name for name in FOLDS if FOLDS[name] is fold)
            rows = all_reduce_p.bind(rows, op=op, group=between)
        return _own_row(rows, within)

    def scatter(self, fold: Fold, x: Array, group: Groups) -> Array:
        return self.own_piece(self.reduce(fold, x, group), group)

    def add_within(self, x: Array, parts: Sequence[Sequence[int]]) -> Array:
        everyone = self.gather(x, Groups.whole(self._size * self._devices))
        if len(parts) == 1:
            return everyone.sum(0, x.dtype)
        part_of = np.zeros(len(everyone), np.int32)
        for number, members in enumerate(parts):
            part_of[members] = number
        sums = jnp.zeros((len(parts), *x.shape), x.dtype).at[part_of].add(everyone)
        return sums[jnp.asarray(part_of)[self.replica()]]

    def _split(self, group: Groups) -> tuple[Groups, Groups] | None:
        """Return the groups within a pack and those of devices, unless packs cut them unevenly."""
        size, devices, span = self._size, self._devices, group.stride * group.size
        if size % span == 0:
            return group._replace(replicas=size), Groups(devices, 1, 1)
        if group.stride % size == 0:
            return Groups(size, 1, 1), Groups(devices, group.stride // size, group.size)
        if size % group.stride == 0 and span % size == 0:
            within = Groups(size, group.stride, size // group.stride)
            return within, Groups(devices, 1, span // size)
        return None


def _by_rank(x: Array, group: Groups) -> Array:
    """Return the values of the whole pack, indexed by rank and then by group."""
    everyone = lax.all_gather(x, REPLICA_AXIS)
    blocks = group.replicas // (group.size * group.stride)
    ranked = everyone.reshape(blocks, group.size, group.stride, *x.shape).swapaxes(0, 1)
    return ranked.reshape(group.size, blocks * group.stride, *x.shape)


def _own_row(by_group: Array, group: Groups) -> Array:
    """Return the row of this replica's group."""
    if len(by_group) == 1:
        return by_group[0]
    replica = lax.axis_index(REPLICA_AXIS)
    index = replica // (group.size * group.stride) * group.stride + replica % group.stride
    return lax.dynamic_index_in_dim(by_group, index, keepdims=False)
