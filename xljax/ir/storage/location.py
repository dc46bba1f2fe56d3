"""Where a variable is stored."""

import enum
from dataclasses import dataclass


class TensorStorage(enum.Enum):
    """The memory that holds a variable."""

    OnChip = 0
    OffChip = 1


class ReplicatedTensorSharding(enum.Enum):
    """Whether each replica holds only a shard of a variable."""

    Off = 0
    On = 1


@dataclass(frozen=True)
class TensorLocation:
    """Where a variable is kept.

    `storage` is the memory that holds it, and `replicated_tensor_sharding` says whether it is
    sharded over replicas.
    """

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
