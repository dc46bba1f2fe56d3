"""Each phase of the main graph as one pure function of the state."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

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
from xljax.ir.aliasing import Aliases
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream, Stream
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor
from xljax.jax_config import neutral_config
from xljax.primitives import REPLICA_AXIS
from xljax.tracing import replica_checks, watching
from xljax.tracing.callbacks import Mailbox
from xljax.tracing.faults import AnyFault
from xljax.tracing.interpreter import Frame, ProgramTracer
from xljax.tracing.state import Cursor, Key, Recording, Signal, State, UndoLog, UndoOffsets, type_of
from xljax.tracing.usage import NO_PROBES, Footprint, Probes, Usage


@dataclass(frozen=True)
class Signature:
    """The meaning of a phase's arguments and results, which is known without tracing it.

    Arrays without elements are left out of both, as they crash some versions of XLA.
    """

    phase: ExecutionContext
    arguments: tuple[Key, ...]
    results: tuple[Key, ...]
    footprint: Footprint
    """All state that the phase touches, including that which starts afresh in each run."""
    rows_stored: Mapping[Stream, int]
    """For each output stream, how many rows a run fills, unless its cursor is a result."""
    usage: Usage
    uses_float64: bool
    recordings: Mapping[Tensor, Recording]
    """Each watched tensor's recording. If a run may not fill one, its cursor is a result too."""
    faults: Sequence[AnyFault]
    """The checks that the fault record refers to by number. Tracing or the cache fills this in."""
    mailbox: Mailbox


@dataclass(frozen=True)
class Program(Signature):
    """A phase with its jaxpr, on one replica."""

    jaxpr: ClosedJaxpr


def trace(ir: Ir, phases: Iterable[ExecutionContext]) -> dict[ExecutionContext, Program]:
    """Validate a program, and trace some phases of its main graph."""
    return trace_phases(ir, check(ir, phases))


def check(
    ir: Ir, phases: Iterable[ExecutionContext], probes: Probes = NO_PROBES
) -> dict[ExecutionContext, Signature]:
    """Validate a program, and return the signatures of some phases of its main graph."""
    try:
        check_nesting(ir.main_graph)
        schedules = validate(ir)
        check_shard_order(schedules)
        warn_of_lost_writes(schedules)
        usage = Usage(schedules, ir.num_host_transfers, probes, lay_out(ir))
    except ProgramError as error:
        raise error.with_traceback(None) from error.__cause__
    float64 = needs_float64(schedules)
    return {phase: _signature_of(ir, usage, phase, float64) for phase in phases}


def trace_phases(
    ir: Ir, signatures: Mapping[ExecutionContext, Signature], precision: str | None = None
) -> dict[ExecutionContext, Program]:
    """Trace the phases that `check` returned. `precision` is the default for matmuls."""
    first, *_ = signatures.values()
    try:
        with neutral_config(first.uses_float64, precision):
            tracer = ProgramTracer(first.usage)
            return {phase: _trace_phase(ir, tracer, each) for phase, each in signatures.items()}
    except ProgramError as error:
        # The message names the user's line. The frames of JAX's tracing would only bury it.
        raise error.with_traceback(None) from error.__cause__


def needs_float64(schedules: Mapping[Graph, Sequence[Op]]) -> bool:
    """Return whether any of the graphs computes in 64 bits."""
    types = {t.dtype for graph in schedules for t in graph.tensors}
    return not types.isdisjoint({dtypes.float64, dtypes.complex128}) or any(
        op.operator.needs_float64 for ops in schedules.values() for op in ops
    )


def _signature_of(ir: Ir, usage: Usage, phase: ExecutionContext, float64: bool) -> Signature:
    ops, aliases = usage.schedules[ir.main_graph], Aliases()
    is_run = phase is ExecutionContext.Normal
    recordings = usage.recordings if is_run else {}
    uses = [*_tensor_uses(aliases, ops, phase)]
    uses += usage.uses.of(
        (op for op in ops if op.phase is phase), ir.main_graph if is_run else None
    )
    held = filter(watching.is_held, usage.watched[ir.main_graph])
    for root in (root for t in held for root in aliases.roots(t)):
        is_made_here = root.producer is not None and root.producer.phase is phase
        if is_made_here or (recordings and not isinstance(root, Constant)):
            uses.append((root, is_made_here))
    if is_run and (compared := usage.assumptions.variables.values()):
        uses += [
            *((holding.holder, False) for holding in compared),
            (Signal.FAULT, True),
            (Signal.TRUSTED, False),
        ]
    keys, changed = footprint = Footprint.of(uses)

    def select(keys: Iterable[Key], *kinds: type) -> list[Key]:
        return [k for kind in kinds for k in keys if isinstance(k, kind) and _has_elements(k)]

    outputs = [key for key in changed if isinstance(key, DeviceToHostStream)]
    arguments = select(keys, Tensor, RemoteBuffer, HostToDeviceStream)
    arguments += [key for key in (Signal.LIVE, Signal.TRUSTED) if key in keys]
    results = select(changed, Tensor, RemoteBuffer, DeviceToHostStream)
    results += [Cursor(stream) for stream in outputs if usage.least[stream] != usage.most[stream]]
    results += select(recordings.values(), Recording)
    results += [Cursor(recording) for recording in recordings.values() if not recording.is_filled]
    results += select(changed, UndoLog, UndoOffsets) if is_run else []
    results += [key for key in (Signal.FAULT, Signal.TURN) if key in changed]
    return Signature(
        phase=phase,
        arguments=tuple(arguments),
        results=tuple(results),
        footprint=footprint,
        rows_stored={stream: usage.most[stream] for stream in outputs},
        usage=usage,
        uses_float64=float64,
        recordings=recordings,
        faults=(),
        mailbox=Mailbox(),
    )


def _trace_phase(ir: Ir, tracer: ProgramTracer, signature: Signature) -> Program:
    ops = [op for op in tracer.schedules[ir.main_graph] if op.phase is signature.phase]
    usage, arguments, results = signature.usage, signature.arguments, signature.results
    keys, changed = signature.footprint
    held = [t for t in usage.watched[ir.main_graph] if watching.is_held(t)]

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
        if signature.phase is ExecutionContext.Normal and (compared := usage.assumptions.variables):
            final[Signal.FAULT] = replica_checks.compare_variables(
                tracer.faults, compared.values(), state | final
            )
        return [final[key] for key in results]

    make_jaxpr = jax.make_jaxpr(function, axis_env=[(REPLICA_AXIS, ir.replication_factor)])
    jaxpr = make_jaxpr(*map(type_of, arguments))
    traced = replace(signature, faults=tracer.faults, mailbox=tracer.mailbox)
    return Program(**vars(traced), jaxpr=jaxpr)


def _tensor_uses(
    aliases: Aliases, ops: Sequence[Op], phase: ExecutionContext
) -> Iterator[tuple[Key, bool]]:
    """Yield the variables, and the tensors that outlive a phase, which a phase reads or changes."""
    for op in ops:
        writes = set(op.operator.writes)
        for index, t in enumerate(op.inputs):
            for root in () if t is None else aliases.roots(t):
                made_in = op.phase if root.producer is None else root.producer.phase
                if op.phase is phase and (isinstance(root, Variable) or made_in is not phase):
                    yield root, index in writes
                elif made_in is phase and op.phase is not phase:
                    yield root, True


def _has_elements(key: Key) -> bool:
    return math.prod(type_of(key).shape) > 0
