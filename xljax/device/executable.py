"""Compiled programs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax

from xljax import tracing
from xljax.device import memory
from xljax.device.boundary import Boundary, Function
from xljax.device.replicas import Compiled, Replicas, arrange, find_devices
from xljax.device.targets import Target
from xljax.device.variable_layout import Layout, lay_out
from xljax.errors import ProgramError
from xljax.ir.ir import Ir
from xljax.ir.options import check_replica_count
from xljax.ir.remote import RemoteBuffer
from xljax.ir.schedule import reachable_graphs
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.streams import DeviceToHostStream, HostToDeviceStream, Stream
from xljax.ir.tensor import Tensor
from xljax.ir.validation import ipus_of
from xljax.ir.variables import Variable
from xljax.tracing import watching
from xljax.tracing.state import Key, Signal, type_of
from xljax.tracing.usage import Probes

S = TypeVar("S", bound=Stream)


class Phase(NamedTuple):
    """One phase of the main graph, compiled."""

    program: tracing.Program
    function: Compiled
    kept: tuple[Key, ...]
    """The results that stay on the device, as state."""
    may_fault: bool
    restored: tuple[Key, ...]
    """The state that is not donated, so that it can be put back after a fault."""
    restored_entries: Mapping[Key, list[int]]
    """The same for donated buffers: the entries that hold variables, which are copied first."""


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """An Ir, compiled. Later changes to the Ir do not reach it.

    Its public fields are `ir`, `target`, `inputs` and `outputs`. The others are for the Engine.
    """

    ir: Ir
    target: Target
    inputs: Collection[HostToDeviceStream]
    """The streams that each run needs data for."""
    outputs: Collection[DeviceToHostStream]
    """The streams that each run returns data for."""
    replicas: Replicas
    num_host_transfers: int
    phases: Mapping[ExecutionContext, Phase]
    layouts: Mapping[Variable, Layout]
    state_types: Mapping[Key, jax.ShapeDtypeStruct]
    """The type, on one replica, of each tensor and remote buffer that the device keeps."""
    watched: Mapping[Tensor | str, Tensor] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Executable[{self.ir!r} for {self.target}]"


def count_ipus(ir: Ir) -> int:
    """Return the number of IPUs that each replica needs."""
    graphs = reachable_graphs(ir.main_graph)
    ipus = {ipu or 0 for graph in graphs for op in graph.ops for ipu in ipus_of(op)}
    return int(max(ipus, default=-1)) + 1  # an IPU may be given as a NumPy integer


def smallest_target(ir: Ir) -> Target:
    """Return the target with the lowest power of two of IPUs that holds all replicas."""
    check_replica_count(ir.replication_factor)
    needed = max(count_ipus(ir), 1) * ir.instance_replication_factor
    return Target(1 << (needed - 1).bit_length())


def compile(
    ir: Ir,
    target: Target | None = None,
    *,
    watch: Iterable[Tensor | str] = (),
    debug_nans: bool = False,
    platform: str | None = None,
) -> Executable:
    """Check, trace and compile a program. Its replication factor is fixed from then on.

    The target needs the IPUs of one replica. By default it has enough for all of them. The
    keywords are those of `Session`.
    """
    if not isinstance(ir, Ir) or not isinstance(target, Target | None):
        raise TypeError(f"`compile` takes an Ir and a Target, but got {ir!r} and {target!r}.")
    check_replica_count(ir.replication_factor)
    target = target or smallest_target(ir)
    if (count := count_ipus(ir)) > target.num_ipus:
        raise ProgramError(
            f"The program uses IPU {count - 1}, but is compiled ({user_source()}) for {target}."
        )
    watched = watching.resolve(ir, watch)
    layouts = lay_out(ir)
    homes: list[Key] = [layout.home for layout in layouts.values()]
    pool = find_devices(ir, platform)
    capacity = memory.capacity_of(pool.own)
    memory.check_declared(ir, homes, capacity)

    used = {ExecutionContext.Normal, *(op.phase for op in ir.main_graph.ops)}
    programs = tracing.trace(ir, sorted(used), Probes(watched.values(), debug_nans), pool.precision)
    memory.check_recordings(ir, programs[ExecutionContext.Normal].recordings.values(), capacity)
    arguments = (key for program in programs.values() for key in program.arguments)
    types = {key: type_of(key) for key in (*homes, *filter(_is_kept, arguments))}
    with tracing.neutral_config(programs[ExecutionContext.Normal].uses_float64, pool.precision):
        replicas, boundary, functions = arrange(
            ir, [*programs.values()], types, layouts.values(), pool
        )
        phases = {
            which: _compile_phase(ir, program, function, replicas, boundary)
            for (which, program), function in zip(programs.items(), functions)
        }
    for phase in phases.values():
        memory.check_compiled(phase, types, replicas, capacity)

    ir._prepared = True
    inputs, outputs = _by_name(ir.get_all_h2d_streams()), _by_name(ir.get_all_d2h_streams())
    return Executable(
        ir,
        target,
        inputs,
        outputs,
        replicas,
        ir.num_host_transfers,
        phases,
        layouts,
        types,
        watched,
    )


def _compile_phase(
    ir: Ir, program: tracing.Program, function: Function, replicas: Replicas, boundary: Boundary
) -> Phase:
    kept = tuple(filter(_is_kept, program.results))
    may_fault = Signal.FAULT in program.results
    at_risk = set(kept) if may_fault else set()
    restored = tuple(key for key in at_risk if isinstance(key, Tensor))
    # Remote buffers are too large to hold twice, and the program stops storing after a fault.
    entries: dict[Key, list[int]] = {}
    for variable in ir.main_graph.variables:
        if (slot := variable.remote_slot) is not None and slot.buffer in at_risk:
            entries.setdefault(slot.buffer, []).append(slot.offset)
    given_up = set(kept) - set(restored)
    donated = [index for index, key in enumerate(program.arguments) if key in given_up]
    cache = ir.options.cache_path if ir.options.cache_executables else None
    compiled = replicas.compile(function, program, boundary, donated, cache)
    return Phase(program, compiled, kept, may_fault, restored, entries)


def _by_name(streams: Iterable[S]) -> Collection[S]:
    return dict.fromkeys(sorted(streams, key=lambda stream: stream.tensor_id)).keys()


def _is_kept(key: Key) -> bool:
    return isinstance(key, Tensor | RemoteBuffer) or key in (Signal.LIVE, Signal.PRINTS)
