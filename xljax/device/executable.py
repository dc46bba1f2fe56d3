"""Compiled programs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from xljax import tracing
from xljax.analysis.variable_layout import Layout
from xljax.device.replicas import Replicas
from xljax.device.targets import Target
from xljax.ir.ir import Ir
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.tracing.state import Key


class Phase(NamedTuple):
    """One phase of the main graph, compiled."""

    program: tracing.Signature
    function: jax.stages.Compiled
    temporaries: int
    """The bytes that the function needs on one device beside its arguments and results."""
    kept: tuple[Key, ...]
    """The results that stay on the device, as state."""
    may_fault: bool
    """Whether it makes checks at run time, and so returns a record of the first that failed."""
    calls_out: bool
    """Whether it prints, or calls the host or foreign code."""
    restored: tuple[Key, ...]
    """The state that is not donated to XLA, so that a failed run can be undone."""
    restored_entries: Mapping[RemoteBuffer, list[int]]
    """For each buffer that is only partly restored, the entries that hold variables."""


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A compiled program, as `compile` returns it. Later changes to the Ir do not affect it.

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
    updated: frozenset[Variable] = frozenset()
    """The variables that the program may change."""
    derived: Mapping[Key, frozenset[Variable]] = field(default_factory=dict)
    """The state that the upload phase changes, with the variables that it is computed from."""

    def __repr__(self) -> str:
        return f"Executable[{self.ir!r} for {self.target}]"
