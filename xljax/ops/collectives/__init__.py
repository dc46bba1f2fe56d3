"""Ops that combine values across replicas, or across the IPUs of one replica."""

from xljax.ops.collectives.replicated import replicated_all_reduce, replicated_all_reduce_

__all__ = ["replicated_all_reduce", "replicated_all_reduce_"]
