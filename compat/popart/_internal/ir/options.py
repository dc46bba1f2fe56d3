"""PopART's session options."""

from __future__ import annotations

import copy
import enum
from typing import Any

from popart._internal.ir.view_base import View
from xljax.ir.options import Options


class VirtualGraphMode(enum.Enum):
    """A hint without effect. Ops are always on the IPUs that the program gives them."""

    Off = enum.auto()
    Manual = enum.auto()
    Auto = enum.auto()
    ExecutionPhases = enum.auto()


_FIELDS = {
    "replicatedGraphCount": "replica_count",
    "enableReplicatedGraphs": "replicated",
    "enableDistributedReplicatedGraphs": "distributed",
    "globalReplicationFactor": "global_replica_count",
    "globalReplicaOffset": "global_replica_offset",
    "enableInplaceAmbiguityChecking": "check_inplace_ambiguity",
    "throwIfLog2ScaleTensorNotInRange": "check_log2_scale",
    "partialsTypeMatMuls": "matmul_partials",
    "enableEngineCaching": "cache_executables",
    "cachePath": "cache_path",
}

_HINT_DEFAULTS: dict[str, Any] = {
    "aliasZeroCopy": True,
    "bufferingDepthMap": {},
    "convolutionOptions": {},
    "decomposeGradSum": True,
    "defaultBufferingDepth": 1,
    "enableExplicitMainLoops": True,
    "enableFloatingPointChecks": False,
    "enableOutlining": True,
    "enablePrefetchDatastreams": True,
    "enableStochasticRounding": False,
    "enableVariablesCaching": False,
    "engineOptions": {},
    "explicitRecomputation": True,
    "gclOptions": {},
    "matmulOptions": {},
    "numIOTiles": 0,
    "rearrangeAnchorsOnHost": True,
    "reportOptions": {},
    "useHostCopyOps": True,
    "virtualGraphMode": VirtualGraphMode.Manual,
}


class SessionOptions(View[Options]):
    """PopART's names for `ir.options`. Other options are stored as hints, without any effect."""

    def __getattr__(self, name: str) -> Any:
        if name in _FIELDS:
            return getattr(self.target, _FIELDS[name])
        if name in _HINT_DEFAULTS:
            return self.target.hints.setdefault(name, copy.copy(_HINT_DEFAULTS[name]))
        if name != "target" and name in self.target.hints:
            return self.target.hints[name]
        raise AttributeError(f"There is no session option {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "target":
            super().__setattr__(name, value)
        elif name in _FIELDS:
            setattr(self.target, _FIELDS[name], value)
        else:
            self.target.hints[name] = value
