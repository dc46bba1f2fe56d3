"""PopXL's module paths, each filled from the modules of xljax that hold its names."""

from __future__ import annotations

import functools
import importlib
import sys
from collections import ChainMap
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import popart
import xljax
from popxl import _extras

# Maps each module below `popxl` to the modules below `xljax` that fill it. A source gives the names
# that are listed after its colon, or else all its public ones.
_MODULES = {
    "context": "ir.building.context",
    "dtypes": "ir.dtypes",
    "errors": "errors",
    "fp8_utils": "ir.host.fp8_utils",
    "graph": "ir.graph:Graph",
    "ir": "ir.ir:Ir",
    "module": "ir.building.module:Module",
    "random_seed": "ir.host.seeds",
    "remote_buffer": "ir.storage.remote:RemoteBuffer,remote_buffer",
    "replica_grouping": "ir.grouping:ReplicaGrouping",
    "session": "runtime.session:Session",
    "streams": "ir.storage.streams",
    "tensor": """
        ir.tensor ir.storage.variables ir.storage.remote_variables ops.sharded_variables
        ir.building.from_functions
    """,
    "tensorlocation": "ir.storage.location ir.settings",
    "testing": "testing",
    "utils": "ir.host.data:to_numpy,HostTensor ir.dtypes:np_dtype_float8_143,np_dtype_float8_152",
    "ops": "ops",
    "ops.utils": "ops.utils",
    "ops.collectives": "ops.collectives",
    "ops.var_updates": "ops.var_updates",
    "transforms": "transforms",
    "transforms.autodiff": "transforms",
    "transforms.decompose_sum": "transforms:decompose_sum",
    "transforms.merge_exchange": "transforms:merge_exchange,io_tile_exchange",
}

# PopXL has a module for nearly every op. Here each has all the names of its package.
_OP_MODULES = {
    "ops": """
        abs add argminmax batch_norm call cast ceil clip code_copy concat conditional conv cos
        cumsum detach div dropout dynamic_slice dynamic_update equal exp floor fmod gather gelu
        geluerf greater group_norm histogram host_load host_store identity increment_mod init
        interpolate io_tile_copy ipu_copy isfinite isinf isnan l1 l2 lamb log logical_and
        logical_not logical_or logsum logsumexp matmul max mean median min mul negate
        negative_log_likelihood onehot pool pow print_tensor prod random random_seed relu
        remote_load remote_store repeat reshape roialign scaled_add scatter scatter_reduce
        shaped_dropout sign sin slice softmax split sqrt squeeze sub subsample sum sumsquare swish
        tanh topk transpose where
    """,
    "ops.collectives": """
        all_reduce collectives replicated_all_gather replicated_all_reduce
        replicated_reduce_scatter
    """,
    "ops.var_updates": "accumulate adam_updater adam_var_update copy_var_update",
}


def install() -> None:
    modules = [_register(path, sources.split()) for path, sources in _MODULES.items()]
    for package, names in _OP_MODULES.items():
        modules += [_register(f"{package}.{name}", [package]) for name in names.split()]
    # Programs import a name from any of PopXL's modules that imports it, so each offers them all.
    # Where two modules have the same name, the first one counts.
    top = sys.modules["popxl"]
    imported = {"popxl": top, "popart": popart, "_ir": popart._internal.ir}
    everything = ChainMap(vars(top), imported, *map(vars, modules))
    for module in modules:
        vars(module)["__getattr__"] = functools.partial(_find, everything, module.__name__)


def _find(everything: Mapping[str, Any], module: str, name: str) -> Any:
    if name in _extras.LAZY_NAMES:
        return _extras.LAZY_NAMES[name]()
    if name.startswith("__") or name not in everything:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return everything[name]


def _register(path: str, sources: Iterable[str]) -> ModuleType:
    name = f"popxl.{path}"
    module = sys.modules[name] = ModuleType(name)
    names = {name: value for source in sources for name, value in _names_in(source).items()}
    names |= _extras.NAMES.get(path, {})
    vars(module).update(names, __all__=[name for name in names if not name.startswith("_")])
    if path in _OP_MODULES or path == "transforms":
        module.__path__ = []
    # Where a function has the module's name, the attribute stays the function.
    parent, _, leaf = name.rpartition(".")
    if not callable(getattr(sys.modules[parent], leaf, None)):
        setattr(sys.modules[parent], leaf, module)
    return module


def _names_in(source: str) -> dict[str, Any]:
    path, _, listed = source.partition(":")
    module = importlib.import_module(f"{xljax.__name__}.{path}")
    public = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    return {name: getattr(module, name) for name in (listed.split(",") if listed else public)}
