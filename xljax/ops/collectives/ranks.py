"""The op that gives a replica its rank within its group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from xljax.ir import dtypes
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import ReplicaCollective, current_ipu, define, groups_of
from xljax.ops.collectives.transport import Groups, Transport


def _rank(transport: Transport, *, group: Groups, **_: Any) -> Array:
    return group.rank_of(transport.replica()) if group.size > 1 else jnp.int32(0)


_rank_p = define("replica_index", _rank, lambda **_: ShapedArray((), jnp.int32))


@dataclass(frozen=True)
class ReplicaIndex(ReplicaCollective):
    group: Groups
    communicates = False

    def infer(self) -> TensorSpec:
        return TensorSpec((), dtypes.int32)

    def apply(self) -> Array:
        return _rank_p.bind(group=self.group, ipu=self.ipu)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return self.name


def replica_index(group: ReplicaGrouping | None = None) -> Tensor:
    """Return this replica's rank, which is its position in its group. Nothing is communicated.

    Args:
        group: The groups within which ranks count. By default, the rank is the number of the
            replica among all, those of other processes included.

    Returns:
        An int32 scalar, from 0 to one less than the group's size.

    Raises:
        NotImplementedError: If the grouping has no constant stride.

    Examples:
        >>> ir = xljax.Ir(replication=4)
        >>> with ir.main_graph:
        ...     rank = ops.collectives.replica_index(ir.replica_grouping(stride=2))
        >>> with xljax.Session(ir, "ipu_model", watch=[rank]) as session:
        ...     _ = session.run()
        >>> session.watched[rank].tolist()
        [0, 0, 1, 1]
    """
    return ReplicaIndex(groups_of(group), ipu=current_ipu())()
