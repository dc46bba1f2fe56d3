"""The modules that popxl-addons would compile, entered in `sys.modules` under their full names.

That is the only place which Python consults before the import hook of cppimport. `popxl` and
`popdist` import this package, so the entries are there whichever of the three a script names first.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# The modules of each package, with their classes. A class has the name that it has in
# `popxl._addons.bindings`, or the two are given with a colon between.
_ADDONS = {
    "replicated_strided_collectives": {
        "replicated_all_reduce_strided_binding": "ReplicatedAllReduceStridedOp",
        "replicated_all_gather_strided_binding": "ReplicatedAllGatherStridedOp",
        "replicated_reduce_scatter_strided_binding": "ReplicatedReduceScatterStridedOp",
    },
    "replicated_all_reduce_TP": {"replicated_all_reduce_TP_binding": "ReplicatedAllReduceTPOp"},
    "rotary_pos_embed": {"rotary_pos_embed_binding": "RotaryPosEmbedOp"},
    "cross_entropy_sharded_loss": {"crossentropysharded_binding": "CrossEntropyShardedOp"},
    "grad_reduce_square_add": {"grad_reduce_square_add_binding": "GradReduceSquareAddOp"},
    "layer_norm_distributed": {"layer_norm_distributed_binding": "LayerNormDistributedOp"},
    "group_quantize_decompress": {"group_quantize_decompress_binding": "GroupQuantizeDecompressOp"},
    "cross_entropy_sharded_wr_loss": {
        "crossentropysharded_wr_binding": "CrossEntropyShardedOp:CrossEntropyAcrossIpusOp"
    },
    "linear_layout": {"linear_layout_impl": "LinearLayoutOp LinearLayoutParams"},
    "static_sparse_ops": {
        "dense_sparse_matmul_impl": "DenseSparseMatMulOp DenseSparseMatMulParams"
    },
    "fp8_mse_scale": {"fp8_mse_scale_impl": "Fp8FindBestScaleOp Fp8ScalingBiasParams"},
}
PACKAGES = {
    **{f"popxl_addons.ops.{package}": modules for package, modules in _ADDONS.items()},
    # Llama and Dolly have a copy of their own, which pairs other features.
    "modelling.rotary_pos_embed": {
        "rotary_pos_embed_binding": "RotaryPosEmbedOp:RotaryPosEmbedHalvesOp"
    },
}


def install() -> None:
    for package, modules in PACKAGES.items():
        for module, listed in modules.items():
            name = f"{package}.{module}"
            sys.modules[name] = _stand_in(name, listed.split())
        if package in sys.modules:
            _attach(sys.modules[package])
    sys.meta_path.insert(0, _PackageFinder)


def _stand_in(name: str, listed: Sequence[str]) -> ModuleType:
    classes = {entry.partition(":")[0]: entry.rpartition(":")[2] for entry in listed}
    module = ModuleType(name, "xljax's stand-in for a C++ extension.")
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(__all__=list(classes), __getattr__=functools.partial(_get, name, classes))
    return module


def _get(module: str, classes: Mapping[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module("popxl._addons.bindings"), classes[name])


def _attach(package: ModuleType) -> None:
    """Make the stand-ins attributes of their package, as a real import of them would."""
    for module in PACKAGES[package.__name__]:
        setattr(package, module, sys.modules[f"{package.__name__}.{module}"])


class _PackageLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _attach(module)
        super().exec_module(module)


class _PackageFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in PACKAGES else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _PackageLoader(name, spec.loader.path)
        return spec
