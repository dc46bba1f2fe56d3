"""Where an optimiser's variable lives, and how its tensor relates to the whole array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax import ops
from xljax.analysis.variable_layout import Layout
from xljax.ir.building.context import ipu
from xljax.ir.spec import Shape
from xljax.ir.storage.remote import remote_buffer
from xljax.ir.storage.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    shard_size,
)
from xljax.ir.storage.variables import Variable, held_by_group, variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import current_ipu
from xljax.ops.collectives.gathering import ReplicatedSlice
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import ReplicatedReduceScatter
from xljax.ops.collectives.transport import Groups
from xljax.ops.marks import Spec
from xljax.ops.sharded_variables import replica_sharded_variable


class Home(NamedTuple):
    """A variable, with the number of shards that its value is cut into, or None if it is not."""

    variable: Variable
    shards: int | None

    @classmethod
    def of(cls, t: Variable) -> Home:
        """Return the home of a variable."""
        is_sharded = t.remote_slot is not None and t.remote_slot.sharded
        return cls(t, Layout(t, lambda _: set()).shard_count if is_sharded else None)

    @property
    def is_remote(self) -> bool:
        """Whether the value has to be loaded for each step, and stored again."""
        return self.variable.remote_slot is not None and self.variable._shard is None

    @property
    def is_part(self) -> bool:
        """Whether a replica has only a part of the whole."""
        return self._blocks > 1 or self.shards is not None

    @property
    def whole_shape(self) -> Shape:
        """The shape of the array that optax sees."""
        return self.variable.shape_on_host if self.variable._split else self.variable.shape

    def initial_value(self, replica: int) -> np.ndarray:
        """Return the whole host array from which a replica gets its initial value."""
        t = self.variable
        is_one = t._values_on_host == 1
        return t.host_data if is_one else t.host_data[t.replica_grouping.assignment[replica]]

    def companion(self, data: Any, name: str) -> Variable:
        """Return a new variable that is split, sharded and remote in the same way as this one."""
        t = self.variable
        layout: Any = {"replica_grouping": t._grouping, "split_axis": t.split_axis}
        options = {"name": name, "downcast": False, **layout}
        if t.remote_slot is None:
            return variable(data, **options)
        if t._shard is not None:
            with ipu(t._shard.ipu):
                return replica_sharded_variable(data, shard_over=self.shards, **options)[0]
        if self.shards is None:
            shape, _ = held_by_group(data.shape, t._grouping, t.split_axis)
            return remote_variable(data, remote_buffer(shape, data.dtype), **options)
        buffer = replica_sharded_buffer(data.shape, data.dtype, shard_over=self.shards, **layout)
        return remote_replica_sharded_variable(data, buffer, **options)

    def load(self) -> Tensor:
        """Return the value of a remote variable."""
        slot: Any = self.variable.remote_slot
        t = ops.remote_load(slot.buffer, slot.offset, self.variable.name)
        return (
            t if self.shards or t.shape == self.variable.shape else t.reshape(self.variable.shape)
        )

    def store(self, t: Tensor) -> None:
        """Overwrite a remote variable."""
        slot: Any = self.variable.remote_slot
        fits = t.shape == slot.buffer.tensor_shape
        ops.remote_store(
            slot.buffer, slot.offset, t if fits else t.reshape(slot.buffer.tensor_shape)
        )

    def reduced(self, grad: Tensor, reduction: Any) -> Tensor:
        """Reduce a gradient over the replicas that share the variable, into a shard if need be."""
        t, replicas, here = self.variable, grad.ir.replication_factor, current_ipu()
        if self.shards is None:
            is_alone = reduction is None or replicas == 1
            return (
                grad
                if is_alone
                else ops.collectives.replicated_all_reduce(grad, reduction, t._grouping)
            )
        stride, size = t.replica_grouping.stride, t.replica_grouping.group_size
        if grad.shape == t.shape and not grad.meta_shape:
            group = Groups(replicas, stride, self.shards)
            scatter = ReplicatedReduceScatter(group, True, op=reduction, ipu=here)
            grad = (scatter if reduction else ReplicatedSlice(group, True, ipu=here))(grad)
        if reduction is None or size == self.shards:
            return grad
        others = Groups(replicas, stride * self.shards, size // self.shards)
        return ReplicatedAllReduce(others, reduction, ipu=here)(grad)

    # A step is traced on the parts of all replicas joined into one array, and then partitioned.

    @property
    def _blocks(self) -> int:
        return self.variable.replica_grouping.num_groups if self.variable._split else 1

    @property
    def held_shape(self) -> Shape:
        """The shape of all blocks or shards, joined."""
        if self.shards is None:
            return self.whole_shape
        return (self._blocks * self.shards * shard_size(self.variable.nelms, self.shards),)

    def whole(self, held: Array) -> Array:
        """Return the array that optax sees, given one of `held_shape`."""
        if self.shards is None:
            return held
        t = self.variable
        blocks = held.reshape(self._blocks, -1)[:, : t.nelms].reshape(self._blocks, *t.shape)
        return jnp.moveaxis(blocks, 0, t.split_axis or 0).reshape(self.whole_shape)

    def held(self, whole: Array) -> Array:
        """Return the array of `held_shape` for one that optax returns. It inverts `whole`."""
        if self.shards is None:
            return whole
        t, axis = self.variable, self.variable.split_axis or 0
        blocks = whole.reshape(*t.shape[:axis], self._blocks, *t.shape[axis:])
        rows = jnp.moveaxis(blocks, axis, 0).reshape(self._blocks, t.nelms)
        return (
            jnp.pad(rows, [(0, 0), (0, padding)]) if (padding := -t.nelms % self.shards) else rows
        ).ravel()

    def strides(self) -> tuple[int, int, int]:
        """Return the distances between replicas at which a mesh needs a boundary between axes.

        They are the groups' stride, and its products with the number of shards and the group size.
        """
        grouping = self.variable.replica_grouping
        stride = grouping.stride
        return stride, stride * (self.shards or 1), stride * grouping.group_size

    def spec(self, mesh: Mapping[str, int]) -> Spec:
        """Return how an array of `held_shape` is split over a mesh from `mesh_of`."""
        dims: list[tuple[str, ...]] = [()] * len(self.held_shape)
        if self.is_part:
            first, shards_end, end = self.strides()
            apart = {name: math.prod([*mesh.values()][i + 1 :]) for i, name in enumerate(mesh)}
            blocks = [name for name in mesh if self._blocks > 1 and not first <= apart[name] < end]
            shards = [name for name in mesh if first <= apart[name] < shards_end]
            dims[0 if self.shards else self.variable.split_axis or 0] = (*blocks, *shards)
        return tuple(dims)


def mesh_of(homes: Iterable[Home], where: str) -> dict[str, int]:
    """Return the smallest mesh along whose axes all the variables are split and sharded."""
    ends: dict[int, Variable] = {}
    for home in filter(lambda home: home.is_part, homes):
        if not (t := home.variable).replica_grouping.is_const:
            raise ValueError(f"{where} cannot train {t.describe()}, whose groups have no stride.")
        ends |= dict.fromkeys((1, *home.strides(), t.ir.replication_factor), t)
    mesh, strides = {}, sorted(ends, reverse=True)
    for outer, inner in itertools.pairwise(strides):
        if outer % inner:
            raise ValueError(
                f"{where} cannot train {ends[outer].describe()} with {ends[inner].describe()}, as "
                "their groups of replicas are not the rows or columns of one grid."
            )
        mesh[f"replicas {inner} apart"] = outer // inner
    return mesh
