"""Ops that combine values across replicas, or across the IPUs of one replica.

Each `group` defaults to all replicas, and its groups act separately.
"""

from xljax.ops.collectives.across_ipus import (
    all_reduce,
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
)
from xljax.ops.collectives.combining import CollectiveOps
from xljax.ops.collectives.exchanging import replicated_all_to_all, replicated_permute
from xljax.ops.collectives.gathering import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_slice,
)
from xljax.ops.collectives.ranks import replica_index
from xljax.ops.collectives.reducing import (
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from xljax.ops.collectives.scattering import replicated_reduce_scatter

__all__ = [
    "CollectiveOps",
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_index",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_all_reduce_identical_grad_inputs",
    "replicated_all_reduce_identical_inputs",
    "replicated_all_to_all",
    "replicated_permute",
    "replicated_reduce_scatter",
    "replicated_slice",
]
