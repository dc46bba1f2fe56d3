"""Collectives among replicas that are packed, several to a device, onto several devices.

Each is a collective within every pack and then one between the devices, so that a device sends
one value for a group, however many of its members it holds. The latter are the primitives of
spread replicas, on values that `vmap` does not batch: what is left is a program for one device.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.device.rewrites.collectives_on_one_device import Rules, by_rank, fold_each, own_row
from xljax.device.rewrites.interpreter import Value
from xljax.ops.collectives import lowering
from xljax.ops.collectives.combining import CollectiveOps, Fold, combine, fold_rows
from xljax.ops.collectives.lowering import Groups
from xljax.primitives import REPLICA_AXIS


class AcrossDevices(NamedTuple):
    """Collectives for a pack of `size` consecutive replicas on each of some devices."""

    size: int
    devices: int

    @property
    def rules(self) -> Rules:
        """The rules for `packing.pack`. A conditional must not hold a collective."""
        return {
            lax.axis_index_p: self._replica,
            lowering.all_reduce_p: self._all_reduce,
            lowering.reduce_scatter_p: self._reduce_scatter,
            lowering.all_gather_p: self._all_gather,
            lowering.slice_p: self._slice,
        }

    def _replica(self, **_: Any) -> Array:
        numbers = jnp.arange(self.devices, dtype=jnp.int32)
        device = lowering.slice_p.bind(numbers, group=Groups.whole(self.devices))[0]
        return device * self.size + lax.axis_index(REPLICA_AXIS)

    def _split(self, group: Groups) -> tuple[Groups, Groups] | None:
        """Return the groups within a pack and those of devices, unless packs cut them unevenly."""
        size, devices, span = self.size, self.devices, group.stride * group.size
        if size % span == 0:
            return group._replace(replicas=size), Groups(devices, 1, 1)
        if group.stride % size == 0:
            return Groups(size, 1, 1), Groups(devices, group.stride // size, group.size)
        if size % group.stride == 0 and span % size == 0:
            within = Groups(size, group.stride, size // group.stride)
            return within, Groups(devices, 1, span // size)
        return None

    def _all_reduce(self, operand: Value, *, op: CollectiveOps, group: Groups, **_: Any) -> Array:
        def over(fold: Fold, terms: Array) -> Array:
            if group.size == 1 or not terms.size:
                return terms
            if (split := self._split(group)) is None:
                return fold_rows(fold, self._members(terms, group))
            within, between = split
            rows = fold_each(operand, op, within, fold, terms)
            name = "add" if fold is jnp.add else op
            return own_row(lowering.all_reduce_p.bind(rows, op=name, group=between), within)

        return combine(op, jnp.asarray(operand.array), group.size, over)

    def _reduce_scatter(self, operand: Value, **params: Any) -> Array:
        return self._slice(Value(self._all_reduce(operand, **params)), **params)

    def _slice(self, operand: Value, *, group: Groups, **_: Any) -> Array:
        pieces = lowering.cut(jnp.asarray(operand.array), group.size)
        return lax.dynamic_index_in_dim(pieces, group.rank_of(self._replica()), keepdims=False)

    def _all_gather(self, operand: Value, *, group: Groups, shape: Any, **_: Any) -> Array:
        x = jnp.asarray(operand.array)
        joined = self._members(x, group) if group.size > 1 and x.size else x
        return joined.ravel()[: math.prod(shape)].reshape(shape)

    def _members(self, x: Array, group: Groups) -> Array:
        """Return the values of this replica's group, in order of rank."""
        everyone = Groups.whole(self.size), Groups.whole(self.devices)
        within, between = (split := self._split(group)) or everyone
        ranked = by_rank(x, within)
        shape = (between.size * within.size, *ranked.shape[1:])
        ranked = lowering.all_gather_p.bind(ranked, group=between, shape=shape)
        gathered = own_row(ranked.swapaxes(0, 1), within)
        if split is not None:
            return gathered
        members = group.members()
        of_each = members[np.argsort(members, axis=None) // group.size]
        return gathered[jnp.asarray(of_each, jnp.int32)[self._replica()]]
