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
    """The memory that holds a variable, and whether it is sharded."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
