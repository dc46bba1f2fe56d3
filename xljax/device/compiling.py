"""From an Ir to an Executable."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeVar

from xljax import tracing
from xljax.analysis.checks.validation import ipus_of
from xljax.analysis.dependence import derived_from
from xljax.device import memory_limit
from xljax.device.arrangement import arrange
from xljax.device.executable import Executable, Phase
from xljax.device.functions import Functions
from xljax.device.platforms import find_devices
from xljax.device.progress import Progress
from xljax.device.targets import Target
from xljax.errors import ProgramError
from xljax.ir.ir import Ir
from xljax.ir.options import check_replica_count
from xljax.ir.schedule import reachable_graphs
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.tracing import replica_checks, watching
from xljax.tracing.state import Key, Signal, type_of
from xljax.tracing.usage import Probes

S = TypeVar("S", bound=Stream)


def count_ipus(ir: Ir) -> int:
    """Return the number of IPUs that each replica needs."""
    graphs = reachable_graphs(ir.main_graph)
    ipus = {ipu or 0 for graph in graphs for op in graph.ops for ipu in ipus_of(op)}
    # An IPU may be given as a NumPy integer. A negative one is refused later, with its op's line.
    return int(max(0, *ipus)) + 1 if ipus else 0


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
    check_replicas: bool | Iterable[Variable] = False,
    platform: str | None = None,
) -> Executable:
    """Check, trace and compile a program for an `Engine`. A `Session` does this by itself.

    Afterwards, the program's replication factor can no longer be changed.

    Args:
        ir: The program.
        target: What to compile for, with at least the IPUs of one replica. By default it has the
            lowest power of two of IPUs that holds all replicas.
        watch: Tensors, or their names, whose values `Engine.watched` gives after a run.
        debug_nans: Whether a run raises `FloatingPointError` at the first NaN or new infinity.
        check_replicas: Whether a run checks that replicas which should agree do. See `Session`.
        platform: One of JAX's, such as `"gpu"`. By default, CPU devices of xljax's own are used.

    Returns:
        An Executable, which loads on any device with an equal target.

    Raises:
        ProgramError: The program is invalid, uses an IPU that the target lacks, or does not fit in
            the machine's memory.
        TypeError: An argument has the wrong type.
        ValueError: JAX has no devices on the platform, or a name in `watch` does not identify
            exactly one tensor.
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
    pool = find_devices(ir, platform)
    capacity = memory_limit.capacity_of(pool.own)
    homes = [variable._home for variable in ir.main_graph.variables]
    probes = Probes(tuple(watched.values()), debug_nans, replica_checks.resolve(ir, check_replicas))
    used = {ExecutionContext.Normal, *(op.phase for op in ir.main_graph.ops)}
    with Progress("checking", ir.options.show_progress) as progress:
        memory_limit.check_declared(ir, homes, capacity)
        signatures = tracing.check(ir, sorted(used), probes)
        usage = (main := signatures[ExecutionContext.Normal]).usage
        memory_limit.check_recordings(ir, main.recordings.values(), capacity)
        arguments = (key for signature in signatures.values() for key in signature.arguments)
        types = {key: type_of(key) for key in (*homes, *filter(_is_kept, arguments))}
        with tracing.neutral_config(main.uses_float64, pool.precision):
            replicas = arrange(ir, usage, types, pool)
            functions = Functions(ir, signatures, probes, replicas, pool.precision, progress)
            phases = {
                which: _compile_phase(ir, signatures[which], functions) for which in signatures
            }
    for phase in phases.values():
        memory_limit.check_compiled(phase, types, replicas, capacity)

    derived: dict[Key, frozenset[Variable]] = {}
    if upload := phases.get(ExecutionContext.WeightsFromHostFragment):
        sources = derived_from(usage.schedules)
        derived = {key: sources.get(key, frozenset()) for key in upload.kept}
    changed = {key for phase in phases.values() for key in phase.kept}
    ir._prepared = True
    return Executable(
        ir=ir,
        target=target,
        inputs=_by_name(ir.get_all_h2d_streams()),
        outputs=_by_name(ir.get_all_d2h_streams()),
        replicas=replicas,
        num_host_transfers=ir.num_host_transfers,
        phases=phases,
        layouts=usage.layouts,
        state_types=types,
        updated=frozenset(variable for variable in usage.layouts if variable._home in changed),
        derived=derived,
        watched=watched,
    )


def _compile_phase(ir: Ir, program: tracing.Signature, functions: Functions) -> Phase:
    kept = restored = tuple(filter(_is_kept, program.results))
    may_fault, calls_out = (signal in program.results for signal in (Signal.FAULT, Signal.TURN))
    entries: dict[RemoteBuffer, list[int]] = {}
    # All old state is kept for uploads and downloads, as a partial upload puts some of it back, and
    # for programs with host callbacks, which can fail at any point.
    if program.phase is ExecutionContext.Normal and not calls_out:
        # A buffer without variables is not put back: the program stops storing after a fault.
        at_risk = set(kept) if may_fault else set()
        for variable in ir.main_graph.variables:
            if (slot := variable.remote_slot) is not None and slot.buffer in at_risk:
                entries.setdefault(slot.buffer, []).append(slot.offset)
        unlogged = entries.keys() - program.usage.logs.keys()
        restored = tuple(key for key in at_risk if isinstance(key, Tensor) or key in unlogged)
    program, entry = functions.get(program.phase, donated=set(kept) - set(restored))
    function, temporaries, _ = entry
    return Phase(program, function, temporaries, kept, may_fault, calls_out, restored, entries)


def _by_name(streams: Iterable[S]) -> Collection[S]:
    return dict.fromkeys(sorted(streams, key=lambda stream: stream.tensor_id)).keys()


def _is_kept(key: Key) -> bool:
    return isinstance(key, Tensor | RemoteBuffer) or key in (Signal.LIVE, Signal.TRUSTED)
