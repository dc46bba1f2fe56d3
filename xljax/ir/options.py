"""The settings of an Ir that affect how it is compiled."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from xljax.ir.source import user_source
from xljax_launcher.instances import Instance, this_instance

ReplicaLayout: TypeAlias = Literal["auto", "spread", "packed"]

MAX_REPLICAS = 512
"""A replica can be an XLA device with threads of its own, and a process has only so many."""


def check_replica_count(count: int) -> None:
    """Raise ValueError unless this many replicas can be run."""
    if not 1 <= count <= MAX_REPLICAS:
        raise ValueError(
            f"A program has from 1 to {MAX_REPLICAS} replicas, not {count} ({user_source()})."
        )


def _cache_dir() -> str | None:
    return os.environ.get("POPXL_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR")


@dataclass
class Options:
    """The settings of one Ir, as `ir.options`. A Session reads them when it is made."""

    replica_count: int = 1
    """The number of replicas, which counts only if `replicated`. See `Ir.replication_factor`."""
    replicated: bool = False
    """Whether there is more than one replica. Setting `Ir.replication_factor` turns it on."""
    distributed: bool = False
    """Whether the replicas are one instance's share of more, as in `Ir("popdist")`."""
    global_replica_count: int = 1
    """The number of replicas of all instances, which counts only if `distributed`."""
    global_replica_offset: int = 0
    """The index of this instance's first replica among those of all instances."""
    replica_layout: ReplicaLayout = "auto"
    """`"spread"` gives each replica an XLA device, and `"packed"` puts several on one device."""
    allow_tf32: bool = False
    """Whether a GPU or TPU may round the operands of float32 matmuls and convolutions."""
    check_inplace_ambiguity: bool = True
    """Whether compiling rejects an in-place op that is not ordered against another use."""
    check_log2_scale: bool = True
    """Whether a run fails when the scale of a float8 op is out of range."""
    matmul_partials: str = ""
    """`"half"` or `"float"`. A hint: sums always accumulate in float32."""
    cache_executables: bool = field(default_factory=lambda: bool(_cache_dir()))
    """Whether compiled programs are kept in `cache_path` for later processes."""
    cache_path: str = field(default_factory=lambda: _cache_dir() or "session_cache")
    """The cache's directory. `POPXL_CACHE_DIR` in the environment sets it and turns caching on."""
    hints: dict[str, Any] = field(default_factory=dict)
    """Options for real IPUs. They are stored and have no effect on results."""
    show_progress: bool = field(default_factory=lambda: os.environ.get("XLJAX_PROGRESS") != "0")
    """Whether a long compile shows its stage, as it does unless `XLJAX_PROGRESS` is `0`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Options.__annotations__ and not name.startswith("_"):
            known = ", ".join(Options.__annotations__)
            raise AttributeError(f"There is no option {name!r} ({user_source()}). Use: {known}.")
        super().__setattr__(name, value)


def share_replicas(options: Options, instance: Instance | None = None) -> None:
    """Give a program this instance's share of the replicas that `xljax run` was asked for."""
    instance = instance or this_instance()
    options.replica_count, options.replicated = instance.replicas, instance.replicas > 1
    options.distributed = instance.total > 1
    options.global_replica_count = instance.all_replicas
    options.global_replica_offset = instance.first_replica
