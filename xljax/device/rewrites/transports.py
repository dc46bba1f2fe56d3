"""How values travel between replicas that `jax.vmap` has packed into one array.

Under `vmap`, gathering from the whole pack is free, and a value that is equal on all replicas is
computed once. But `vmap` has no collectives over groups, so each is built on that gather.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching

from xljax.device.rewrites.interpreter import Value
from xljax.device.rewrites.matmuls import sum_of_products
from xljax.ops.collectives.combining import FOLDS, Fold, fold_rows
from xljax.ops.collectives.exchanging import all_to_all_p
from xljax.ops.collectives.gathering import all_gather_p, slice_p
from xljax.ops.collectives.reducing import all_reduce_p
from xljax.ops.collectives.transport import Groups, Pairs, Transport, cut, permuted
from xljax.primitives import REPLICA_AXIS, define, reshaped


class Packed(Transport):
    """The moves of one collective among packs of `size` consecutive replicas, one on each device.

    A move is made within every pack and then between the devices, so that a device sends one value
    for a group, however many of its members it holds. Between devices it binds the primitives of
    spread replicas, on values that `vmap` does not batch.
    """

    def __init__(self, size: int, devices: int, operands: Sequence[Value] = ()) -> None:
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
        operand = next((value for value in self._operands if value.array is x), None)
        if fold is jnp.add and within.size == self._size and operand is not None:
            total = sum_of_products(operand)
        rows = fold_rows(fold, _by_rank(x, within)) if total is None else total[None]
        if between.size > 1:
            op = next(name for name in FOLDS if FOLDS[name] is fold)
            rows = all_reduce_p.bind(rows, op=op, group=between)
        return _own_row(rows, within)

    def scatter(self, fold: Fold, x: Array, group: Groups, **piece: Any) -> Array:
        if not self._is_local(group) or group.size in (1, self._size) or not x.size:
            return self.own_piece(self.reduce(fold, x, group), group, **piece)
        within = group._replace(replicas=self._size)
        totals = fold_rows(fold, _by_rank(cut(x, group.size, **piece), within))
        return _own(totals.swapaxes(0, 1), within)

    def exchange(self, rows: Array, group: Groups) -> Array:
        if group.size == 1 or not rows.size:
            return rows
        if (split := self._split(group)) is None:
            return self.own_piece(self.gather(rows, group).swapaxes(0, 1), group, shape=rows.shape)
        within, between = split
        ranked = _by_rank(rows, within).swapaxes(0, 2)  # by receiver, group and sender
        if between.size > 1:
            ranked = all_to_all_p.bind(ranked, split_axis=0, concat_axis=2, group=between)
        return _own(ranked, within)

    def permute(self, x: Array, pairs: Pairs, group: Groups) -> Array:
        if not self._is_local(group):
            return self.permute_by_gather(x, pairs, group)
        within = group._replace(replicas=self._size)
        return _own(permuted(_by_rank(x, within), pairs), within)

    def own_piece(self, x: Array, group: Groups, **piece: Any) -> Array:
        if not self._is_local(group):
            return super().own_piece(x, group, **piece)
        return _own(cut(x, group.size, **piece)[:, None], group._replace(replicas=self._size))

    def compare(self, distance: Callable[[Array, Array], Array], x: Array, group: Groups) -> Array:
        if not self._is_local(group):
            return super().compare(distance, x, group)
        ranked = _by_rank(x, within := group._replace(replicas=self._size))
        found = jax.vmap(jax.vmap(distance), (0, None))(ranked[1:], ranked[0])
        return _own(jnp.pad(found, ((1, 0), (0, 0))), within)

    def add_within(self, x: Array, parts: Sequence[Sequence[int]]) -> Array:
        everyone = self.gather(x, Groups.whole(self._size * self._devices))
        if len(parts) == 1:
            return everyone.sum(0, x.dtype)
        part_of = np.zeros(len(everyone), np.int32)
        for number, members in enumerate(parts):
            part_of[members] = number
        sums = jnp.zeros((len(parts), *x.shape), x.dtype).at[part_of].add(everyone)
        return sums[jnp.asarray(part_of)[self.replica()]]

    def _is_local(self, group: Groups) -> bool:
        """Return whether each group lies within one pack."""
        return self._size % (group.stride * group.size) == 0

    def _split(self, group: Groups) -> tuple[Groups, Groups] | None:
        """Factor groups into groups within a pack and groups of devices, or return None."""
        size, devices, span = self._size, self._devices, group.stride * group.size
        if self._is_local(group):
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
    return _own(by_group[None], group)


def _own(ranked: Array, group: Groups) -> Array:
    """Return this replica's entry of `ranked[rank, group]`. An axis of length 1 is broadcast."""
    if ranked.shape[:2] == (1, 1):
        return ranked[0, 0]
    return _own_p.bind(ranked, lax.axis_index(REPLICA_AXIS), group=group)


def _look_up(ranked: Array, replica: Array, *, group: Groups) -> Array:
    number = replica // (group.size * group.stride) * group.stride + replica % group.stride
    for index in (group.rank_of(replica), number):
        is_shared = len(ranked) == 1
        ranked = ranked[0] if is_shared else lax.dynamic_index_in_dim(ranked, index, keepdims=False)
    return ranked


def _deal(operands: Any, axes: Any, *, group: Groups) -> tuple[Array, int]:
    """Batch `_look_up`. An array that is held once is only rearranged, which undoes `_by_rank`."""
    if axes[0] is not None:
        return jax.vmap(functools.partial(_look_up, group=group), tuple(axes))(*operands), 0
    shape, blocks = operands[0].shape[2:], group.replicas // (group.size * group.stride)
    ranked = jnp.broadcast_to(operands[0], (group.size, blocks * group.stride, *shape))
    everyone = ranked.reshape(group.size, blocks, group.stride, *shape).swapaxes(0, 1)
    return everyone.reshape(group.replicas, *shape), 0


_own_p = define("own_entry", _look_up, lambda ranked, *_, **__: reshaped(ranked, ranked.shape[2:]))
batching.primitive_batchers[_own_p] = _deal
