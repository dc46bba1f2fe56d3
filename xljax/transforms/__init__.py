"""Transforms: functions and blocks that rewrite graphs or derive new ones."""

from xljax.analysis.shard_groups import Ports, ShardGroup, ShardTracer
from xljax.dataflow.opening import open_custom_ops
from xljax.transforms.gradients.autodiff import autodiff
from xljax.transforms.gradients.decompose import decompose_sum
from xljax.transforms.gradients.info import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
)
from xljax.transforms.gradients.recompute import recompute
from xljax.transforms.merging import io_tile_exchange, merge_exchange
from xljax.transforms.patterns import apply_in_place, apply_patterns, pattern_names
from xljax.transforms.pipelining.pipeline import PipelineResult, pipeline
from xljax.transforms.pipelining.stages import Stage

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "PipelineResult",
    "Ports",
    "ShardGroup",
    "ShardTracer",
    "Stage",
    "apply_in_place",
    "apply_patterns",
    "autodiff",
    "decompose_sum",
    "io_tile_exchange",
    "merge_exchange",
    "open_custom_ops",
    "pattern_names",
    "pipeline",
    "recompute",
]
