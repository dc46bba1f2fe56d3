"""Each phase of the main graph as one pure function of the state."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from xljax.analysis.checks.lost_writes import warn_of_lost_writes
from xljax.analysis.checks.nesting import check_nesting
from xljax.analysis.checks.shard_order import check_shard_order
from xljax.analysis.checks.validation import validate
from xljax.analysis.variable_layout import lay_out
from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream, Stream
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor
from xljax.primitives import REPLICA_AXIS
from xljax.tracing import watching
from xljax.tracing.callbacks import Mailbox
from xljax.tracing.config import neutral_config
from xljax.tracing.faults import Fault
from xljax.tracing.interpreter import Frame, ProgramTracer
from xljax.tracing.state import Cursor, Key, Recording, Signal, State, type_of
from xljax.tracing.usage import NO_PROBES, Footprint, Probes, Usage


@dataclass(frozen=True)
class Program:
    """The jaxpr of one phase on one replica, and the meaning of its arguments and results.

    Arrays without elements are left out of both, as they crash some versions of XLA.
    """

    jaxpr: ClosedJaxpr
    arguments: tuple[Key, ...]
    results: tuple[Key, ...]
    rows_stored: Mapping[Stream, int]
    """For each output stream, how many rows a run fills, unless its cursor is a result."""
    faults: Sequence[Fault]
    mailbox: Mailbox
    usage: Usage
    uses_float64: bool
    recordings: Mapping[Tensor, Recording]
    """Where each watched tensor's values go. Unless it is filled, its cursor is a result too."""


def trace(
    ir: Ir,
    phases: Iterable[ExecutionContext],
    probes: Probes = NO_PROBES,
    precision: str | None = None,
) -> dict[ExecutionContext, Program]:
    """Validate a program, and trace some phases of its main graph with a matmul precision."""
    try:
        check_nesting(ir.main_graph)
        schedules = validate(ir)
        check_shard_order(schedules)
        warn_of_lost_writes(schedules)
        tracer = ProgramTracer(Usage(schedules, ir.num_host_transfers, probes, lay_out(ir)))
        float64 = needs_float64(schedules)
        with neutral_config(float64, precision):
            return {phase: _trace_phase(ir, tracer, phase, float64) for phase in phases}
    except ProgramError as error:
        # The message names the user's line. The frames of JAX's tracing would only bury it.
        raise error.with_traceback(None) from error.__cause__


def needs_float64(schedules: Mapping[Graph, Sequence[Op]]) -> bool:
    """Return whether any of the graphs computes in 64 bits."""
    types = {t.dtype for graph in schedules for t in graph.tensors}
    return not types.isdisjoint({dtypes.float64, dtypes.complex128}) or any(
        op.operator.needs_float64 for ops in schedules.values() for op in ops
    )


def _trace_phase(ir: Ir, tracer: ProgramTracer, phase: ExecutionContext, float64: bool) -> Program:
    ops = [op for op in tracer.schedules[ir.main_graph] if op.phase is phase]
    usage, is_run = tracer.usage, phase is ExecutionContext.Normal
    recordings = usage.recordings if is_run else {}
    uses = [*_tensor_uses(tracer, tracer.schedules[ir.main_graph], phase)]
    uses += usage.uses.of(ops, ir.main_graph if is_run else None)
    held = [t for t in usage.watched[ir.main_graph] if watching.is_held(t)]
    for root in (root for t in held for root in tracer.aliases.roots(t)):
        is_made_here = root.producer is not None and root.producer.phase is phase
        if is_made_here or (recordings and not isinstance(root, Constant)):
            uses.append((root, is_made_here))
    keys, changed = Footprint.of(uses)

    def select(keys: Iterable[Key], *kinds: type) -> list[Key]:
        return [k for kind in kinds for k in keys if isinstance(k, kind) and _has_elements(k)]

    outputs = [key for key in changed if isinstance(key, DeviceToHostStream)]
    arguments = select(keys, Tensor, RemoteBuffer, HostToDeviceStream)
    arguments += [Signal.LIVE] * (Signal.LIVE in keys)
    results = select(changed, Tensor, RemoteBuffer, DeviceToHostStream)
    results += [Cursor(stream) for stream in outputs if usage.least[stream] != usage.most[stream]]
    results += select(recordings.values(), Recording)
    results += [Cursor(recording) for recording in recordings.values() if not recording.is_filled]
    results += [key for key in (Signal.FAULT, Signal.TURN) if key in changed]

    def step(state: State) -> list[Array]:
        tensors = {key: value for key, value in state.items() if isinstance(key, Tensor)}
        frame = Frame(tracer, tensors, state)
        frame.run(ops)
        watching.record(frame, held)
        return [frame.storage.read(k) if isinstance(k, Tensor) else state[k] for k in changed]

    def function(*values: Array) -> list[Array]:
        state: State = dict(zip(arguments, values))
        for key in keys:
            if key not in state:
                state[key] = jnp.zeros(type_of(key).shape, type_of(key).dtype)
        if Signal.LIVE in state and not usage.in_place.isdisjoint(changed):
            # Only inside a loop does XLA update a buffer in place while a row of it is in use.
            _, new = lax.while_loop(
                lambda carry: carry[0],
                lambda carry: (jnp.bool_(False), step(state | dict(zip(changed, carry[1])))),
                (state[Signal.LIVE], [state[key] for key in changed]),
            )
        else:
            new = step(state)
        final = dict(zip(changed, new))
        return [final[key] for key in results]

    make_jaxpr = jax.make_jaxpr(function, axis_env=[(REPLICA_AXIS, ir.replication_factor)])
    jaxpr = make_jaxpr(*map(type_of, arguments))
    rows_stored: dict[Stream, int] = {stream: usage.most[stream] for stream in outputs}
    return Program(
        jaxpr,
        tuple(arguments),
        tuple(results),
        rows_stored,
        tracer.faults,
        tracer.mailbox,
        usage,
        float64,
        recordings,
    )


def _tensor_uses(
    tracer: ProgramTracer, ops: Sequence[Op], phase: ExecutionContext
) -> Iterator[tuple[Key, bool]]:
    """Yield the variables, and the tensors that outlive a phase, which a phase reads or changes."""
    for op in ops:
        writes = set(op.operator.writes)
        for index, t in enumerate(op.inputs):
            for root in () if t is None else tracer.aliases.roots(t):
                made_in = op.phase if root.producer is None else root.producer.phase
                if op.phase is phase and (isinstance(root, Variable) or made_in is not phase):
                    yield root, index in writes
                elif made_in is phase and op.phase is not phase:
                    yield root, True


def _has_elements(key: Key) -> bool:
    return math.prod(type_of(key).shape) > 0
