"""The cache key of a program: a hash of everything that can affect its compiled code.

A key that misses a change would load the wrong code. So the hash covers every field of every
object, except those in `_LEFT_OUT`. A program that holds an object of a user's class gets no key.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import marshal
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.options import Options
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor

_OUR_PACKAGES = ("xljax", "popxl", "popart")
_IMPORTED_AT = time.time()

_PLAIN = {type(None), bool, int, float, complex, str, bytes, type(...)}
_NODES = (Ir, Options, Graph, Op, Tensor, RemoteBuffer, Stream)
"""The objects that refer to each other, and whose identity matters."""
_LEFT_OUT: dict[type, set[str]] = {
    Ir: {
        "_id",
        "_journal",
        "_placements",
        "_arguments",
        "_prepared",
        "_warned",
        "_host_copies",
        "_handles",
    },
    Options: {"cache_executables", "cache_path", "hints", "show_progress"},
    Graph: {"_journal", "_hooks", "_hook_handles", "_entered_by"},
    Tensor: {"_uses"},
    Variable: {"host_data", "replica_data"},
}
"""The fields that serve only to build or to run a program."""


class _Foreign(Exception):
    """Something, such as a user's function, may behave in a way that its fields do not show."""


def fingerprint(devices: Sequence[Any], *values: Any) -> str | None:
    """Return a hash of `values`, the devices and the software, or None if no hash is safe."""
    describer, digest = _Describer(), hashlib.sha256()
    try:
        digest.update(_encode((_surroundings(devices), describer.describe(values))))
        for node in describer.nodes:  # the list grows while its nodes are described
            digest.update(_encode(describer.fields(node)))
    except (_Foreign, OSError, RecursionError):  # also unreadable source, or a cycle of non-nodes
        return None
    return digest.hexdigest()[:32]


def _encode(plain: Any) -> bytes:
    return marshal.dumps(plain, 2)  # later versions of the format depend on object identity


class _Describer:
    """Turns objects into plain values, in which each node is a number."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self._known: dict[int, Any] = {}
        self._alive: list[Any] = []
        """The described objects, kept alive so that no other object can get one's id."""

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple or kind is list:
            return kind(map(self.describe, value))
        if (known := self._known.get(id(value))) is None:
            known = self._known[id(value)] = self._describe_anew(value)
            self._alive.append(value)
        return known

    def _describe_anew(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, _NODES):
            self.nodes.append(value)
            return {"node": len(self.nodes)}
        if kind is dict:
            return {"dict": self.describe([*value.items()])}
        if kind is Source:
            return {"source": str(value)}  # only what error messages show of it
        if kind is set or kind is frozenset:
            return {"set": sorted(_encode(self.describe(item)) for item in value)}
        if kind is slice or kind is range:
            return {kind.__name__: self.describe((value.start, value.stop, value.step))}
        if isinstance(value, np.dtype):
            return {"dtype": repr(value)}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            data = hashlib.sha256(value.tobytes()).hexdigest()
            return {kind.__name__: (repr(value.dtype), value.shape, data)}
        return self.fields(value)

    def fields(self, value: Any) -> Any:
        kind: Any = type(value)
        name, left_out = _about(kind)
        if isinstance(value, enum.Enum):
            return {name: repr(value)}
        if isinstance(value, tuple):
            return {name: self.describe([*value])}
        if isinstance(value, TensorSpec):
            return {name: self.describe(value.to_tuple())}
        if not _has_only_fields(kind):
            raise _Foreign
        return {name: {k: self.describe(v) for k, v in vars(value).items() if k not in left_out}}


@functools.lru_cache(1024)
def _about(kind: Any) -> tuple[str, set[str]]:
    """Return the name of one of our own classes, and the fields to leave out."""
    package = kind.__module__.partition(".")[0]
    is_global = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    if package not in _OUR_PACKAGES or not is_global:
        raise _Foreign
    left_out = {name for base in kind.__mro__ for name in _LEFT_OUT.get(base, ())}
    return f"{kind.__module__}.{kind.__qualname__} {_source_of(package)}", left_out


@functools.lru_cache(1024)
def _has_only_fields(kind: type) -> bool:
    """Return whether `vars` gives all of an object's state, unlike with slots or a `dict` base."""
    *bases, _ = kind.__mro__
    return not any(b.__module__ == "builtins" or vars(b).get("__slots__") for b in bases)


def _surroundings(devices: Sequence[Any]) -> Any:
    """Describe the software and the hardware that compile and run a program."""
    client = devices[0].client
    settings = jax.config.values.items()
    return (
        (_source_of("xljax"), sys.version, np.__version__, jax.__version__, jax.lib.__version__),
        sorted((name, repr(value)) for name, value in settings if "_cache" not in name),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        (client.platform, client.platform_version, [(d.id, d.device_kind) for d in devices]),
        (platform.machine(), os.cpu_count(), _processor()),
    )


@functools.cache
def _source_of(package: str) -> str:
    """Return a digest of a package's code. Raise `_Foreign` if it changed after the import."""
    digest = hashlib.sha256()
    files = sorted(Path(sys.modules[package].__path__[0]).rglob("*.py"))
    if not files or any(file.stat().st_ctime > _IMPORTED_AT for file in files):
        raise _Foreign
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _processor() -> list[str]:
    """Return the CPU's model and instruction sets or, where they are unknown, the host's name."""
    wanted, found = ("model", "cpu family", "flags", "Features", "CPU part"), []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        found = [line for line in lines if line.startswith(wanted)]
    return sorted(set(found)) or [platform.node()]
