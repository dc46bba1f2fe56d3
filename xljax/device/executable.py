"""Compiled programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from xljax import tracing
from xljax.device.layout import Layout
from xljax.device.replicas import Replicas
from xljax.ir.ir import Ir
from xljax.ir.remote import RemoteBuffer
from xljax.ir.schedule import reachable_graphs
from xljax.ir.settings import ExecutionContext
from xljax.ir.tensor import Tensor
from xljax.ir.validation import ipus_of
from xljax.ir.variables import Variable
from xljax.tracing.state import Key, Signal, type_of


class Phase(NamedTuple):
    """One phase of the main graph, compiled."""

    program: tracing.Program
    function: Callable[..., Any]
    kept: tuple[Key, ...]
    """The results that stay on the device, as state."""
    restored: tuple[Key, ...]
    """The state that is not donated, so that it can be put back after a fault."""


@dataclass(frozen=True, eq=False)
class Executable:
    """An Ir, compiled. Later changes to the Ir do not reach it."""

    ir: Ir
    replicas: Replicas
    num_host_transfers: int
    phases: Mapping[ExecutionContext, Phase]
    layouts: Mapping[Variable, Layout]
    state_types: Mapping[Key, jax.ShapeDtypeStruct]
    """The type, on one replica, of each tensor and remote buffer that the device keeps."""


def count_ipus(ir: Ir) -> int:
    """Return the number of IPUs that each replica needs."""
    graphs = reachable_graphs(ir.main_graph)
    ipus = {ipu or 0 for graph in graphs for op in graph.ops for ipu in ipus_of(op)}
    return max(ipus, default=-1) + 1


def compile(ir: Ir) -> Executable:
    """Check, trace and compile a program. Its replication factor is fixed from then on."""
    layouts = {v: Layout(v, ir.replication_factor) for v in ir.main_graph.variables}
    used = {ExecutionContext.Normal, *(op.phase for op in ir.main_graph.ops)}
    programs = tracing.trace(ir, sorted(used))
    replicas = Replicas(ir.replication_factor)
    phases = {phase: _compile_phase(program, replicas) for phase, program in programs.items()}

    state: list[Key] = [v if v.remote_slot is None else v.remote_slot.buffer for v in layouts]
    state += (key for program in programs.values() for key in program.arguments if _is_kept(key))
    types = {key: type_of(key) for key in state}
    ir._prepared = True
    return Executable(ir, replicas, ir.num_host_transfers, phases, layouts, types)


def _compile_phase(program: tracing.Program, replicas: Replicas) -> Phase:
    kept = tuple(filter(_is_kept, program.results))
    may_fault = Signal.FAULT in program.results
    # Remote buffers are too large to hold twice. The program stops storing to them instead.
    restored = tuple(key for key in kept if may_fault and isinstance(key, Tensor))
    given_up = set(kept) - set(restored)
    donated = [index for index, key in enumerate(program.arguments) if key in given_up]
    with tracing.neutral_config(program.uses_float64):
        return Phase(program, replicas.compile(program.jaxpr, donated), kept, restored)


def _is_kept(key: Key) -> bool:
    return isinstance(key, Tensor | RemoteBuffer) or key is Signal.LIVE
