"""Refusing programs that do not fit in memory, before the system kills the process for them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xljax.device.executable import Phase
from xljax.device.replicas import Replicas
from xljax.errors import ProgramError
from xljax.ir.ir import Ir
from xljax.ir.schedule import reachable_graphs
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.tensor import Tensor
from xljax.tracing.state import Key, Recording, UndoLog, type_of


def check_declared(ir: Ir, homes: Iterable[Key], available: float) -> None:
    """Raise if the state or one tensor is too large, before XLA can crash on an absurd size."""
    ops = [op for graph in reachable_graphs(ir.main_graph) for op in graph.ops]
    keys = {*homes, *(resource for op in ops for resource in op.operator.resources)}
    _require(_sizes_by_kind(keys), ir.instance_replication_factor, available)
    results = (t for op in ops for t in op.outputs if t is not None)
    if (largest := max(results, key=_size_of, default=None)) is not None:
        _require({largest.describe(): _size_of(largest)}, ir.instance_replication_factor, available)


def check_recordings(ir: Ir, recordings: Iterable[Recording], available: float) -> None:
    """Raise if the watched tensors need too much memory, as one in a long loop easily does."""
    sizes = {
        f"{r.rows:,} values of the watched {r.tensor.describe()}": _size_of(r) for r in recordings
    }
    _require(sizes, ir.instance_replication_factor, available)


def check_compiled(
    phase: Phase, state: Iterable[Key], replicas: Replicas, available: float
) -> None:
    """Raise if running a compiled phase needs too much memory."""
    needs = _sizes_by_kind({*state, *phase.program.arguments, *phase.program.results})
    needs["temporaries"] = phase.temporaries // replicas.per_device
    logs = (key for key in phase.program.results if isinstance(key, UndoLog))
    needs["copies with which to undo a failed run"] = sum(map(_size_of, (*phase.restored, *logs)))
    _require(needs, replicas.count, available)


def capacity_of(devices: Sequence[Any]) -> float:
    """Return the total memory of some accelerators in bytes. For CPUs, return the host's."""
    if all(device.platform == "cpu" for device in devices):
        return capacity()
    return sum((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in devices)


def capacity() -> float:
    """Return the bytes of memory that the machine has, or the lower limit of a control group."""
    try:
        physical: float = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows
        physical = math.inf
    return min([physical, *control_group_limits(Path("/"))])


def control_group_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's control groups, under cgroup v1 or v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    files = {"": "memory.max", "memory": "memory.limit_in_bytes"}
    for line in lines:
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in files else ():
            file = root / "sys/fs/cgroup" / controller / group / files[controller]
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int(file.read_text())


def _size_of(key: Key) -> int:
    if isinstance(key, Tensor):  # a shortcut, as a program has many tensors
        return key.spec.nbytes
    like = type_of(key)
    return math.prod(like.shape) * like.dtype.itemsize


def _sizes_by_kind(keys: Collection[Key]) -> dict[str, int]:
    kinds = {"variables": Tensor, "remote buffers": RemoteBuffer, "streams": Stream | Recording}
    return {
        name: sum(_size_of(key) for key in keys if isinstance(key, kind))
        for name, kind in kinds.items()
    }


def _require(parts: Mapping[str, int], replicas: int, available: float) -> None:
    """Raise unless all replicas fit. `parts` gives the bytes that each needs, by purpose."""
    needed = sum(parts.values()) * replicas
    if needed > available:
        figures = "".join(
            f"\n  {format_bytes(size):>12} for {name}" for name, size in parts.items()
        )
        raise ProgramError(
            f"The program needs at least {format_bytes(needed)} of memory, but this machine has "
            f"{format_bytes(available)}. The replication factor is {replicas}, and each replica "
            f"needs:{figures}"
        )


def format_bytes(size: float) -> str:
    """Return a size in the largest binary unit that it fills."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
