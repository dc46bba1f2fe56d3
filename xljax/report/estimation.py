"""Estimating what a program needs, from its graphs alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from xljax.analysis.checks.validation import ipus_of
from xljax.analysis.shard_groups import ShardTracer
from xljax.device.targets import Target
from xljax.errors import ProgramError
from xljax.ir.ir import Ir
from xljax.ir.schedule import Schedules, reachable_graphs, schedule
from xljax.ir.source import user_source
from xljax.ir.storage.remote import RemoteBuffer
from xljax.report.memory import Memory
from xljax.report.pairing import Pairing
from xljax.report.results import Estimate, IpuUsage, RemoteUsage, ShardingGroup
from xljax.report.tables import as_html, as_text
from xljax.report.text import buffer_name, implied_ops
from xljax.report.totals import Totals

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(Estimate):
    """The estimated memory, arithmetic and traffic of one run on one replica, from `estimate`.

    It prints as tables, and shows in a notebook as tables with a plot.

    Attributes:
        target: The hardware that gives each IPU's capacity.
        replicas: The program's replication factor.
        ipus: An `IpuUsage` for each IPU of a replica, in the order of their numbers.
        flops: The arithmetic operations on all IPUs of a replica.
        remote: A `RemoteUsage` for each remote buffer.
        traffic: A `Traffic` for each stream, remote buffer, copy and collective along each route.
        sharding: A `ShardingGroup` for each set of connected shards.
        steps: How many ops have run at the end of each stretch of the schedule. A stretch is one
            op unless the program is long. Calls are inlined, with a loop's body once and a
            conditional's branches one after the other.
    """

    def plot(self) -> Figure:
        """Return a Matplotlib figure of each IPU's live memory along the schedule."""
        from xljax.report.plot import plot_memory

        return plot_memory(self)

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self, self.plot())


def estimate(ir: Ir, target: Target | str | None = None) -> Report:
    """Return a `Report` of the memory, arithmetic and traffic of one run on one replica.

    It is an estimate from the graph, and knows nothing of tiles, code or exchange buffers. Nothing
    is compiled or allocated, so the program may be far too large to run.

    Args:
        ir: The program. Only the graphs that its main graph reaches count.
        target: What gives each IPU's capacity: a Target, or the name of a system such as `"ipu1"`.
            The default is `"ipu2"`.

    Raises:
        TypeError: If `ir` is not an Ir, or `target` is neither a Target nor a string.
        ProgramError: If no system has that name, or an op is on no IPU or cannot be traced.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     w = xljax.variable(np.ones((10, 10), np.float32))
        ...     y = w @ w
        >>> (usage,) = xljax.report.estimate(main.ir).ipus
        >>> usage.variable_bytes, usage.peak_bytes, usage.flops, usage.fits
        (400, 800, 2000, True)
    """
    if not isinstance(ir, Ir):
        raise TypeError(f"`estimate` ({user_source()}) takes an Ir, but got {ir!r}.")
    if not isinstance(target, Target | str | None):
        raise TypeError(
            f"`target` ({user_source()}) must be a Target or a system's name, but got {target!r}."
        )
    schedules = {graph: schedule(graph) for graph in reachable_graphs(ir.main_graph)}
    ipu_count = _count_ipus(schedules)
    if not isinstance(target, Target):
        system = "ipu2" if target is None else target
        target = Target.from_system(system, ipu_count * ir.replication_factor)

    pairing = Pairing(schedules)
    memory, totals = Memory(schedules, ipu_count, pairing), Totals(schedules, pairing)
    ipus = []
    for ipu, (peak, place) in enumerate(memory.peaks):
        always = memory.variables[ipu] + memory.constants[ipu]
        usage = IpuUsage(
            ipu=ipu,
            variable_bytes=memory.variables[ipu],
            constant_bytes=memory.constants[ipu],
            peak_bytes=always + peak,
            peak_op=None if place is None else str(place),
            capacity_bytes=target.bytes_per_ipu,
            flops=totals.flops(ipu),
            live_bytes=tuple(always + stretch.live[ipu] for stretch in memory.stretches),
        )
        ipus.append(usage)
    return Report(
        target=target,
        replicas=ir.replication_factor,
        ipus=tuple(ipus),
        flops=totals.flops(),
        remote=tuple(_remote_buffers(ir, schedules)),
        traffic=tuple(totals.traffic()),
        sharding=tuple(_sharding_groups(ir, schedules)),
        steps=tuple(accumulate(stretch.ops for stretch in memory.stretches)),
    )


def _count_ipus(schedules: Schedules) -> int:
    highest = 0
    for op in (op for ops in schedules.values() for op in ops):
        for ipu in ipus_of(op):
            if ipu is None or ipu < 0:
                raise ProgramError(f"{op.describe()} must be on an IPU, numbered from 0.")
            highest = max(highest, ipu)
    return highest + 1


def _remote_buffers(ir: Ir, schedules: Schedules) -> Iterator[RemoteUsage]:
    residents: dict[RemoteBuffer, list[str]] = defaultdict(list)
    for variable in ir.main_graph.variables:
        if variable.remote_slot is not None:
            residents[variable.remote_slot.buffer].append(variable.name)
    used = {r for ops in schedules.values() for op in ops for r in op.operator.resources}
    buffers = {*residents, *(r for r in used if isinstance(r, RemoteBuffer))}
    for buffer in sorted(buffers, key=lambda buffer: buffer.remote_buffer_id):
        size = buffer.entries * buffer.spec.nbytes
        yield RemoteUsage(buffer_name(buffer), buffer.entries, size, tuple(residents[buffer]))


def _sharding_groups(ir: Ir, schedules: Schedules) -> Iterator[ShardingGroup]:
    ops = [op for each in schedules.values() for op in each]
    tracer, implied = ShardTracer(ir), implied_ops(ops)
    for t in (t for op in ops for t in op.results if t.meta_shape):
        tracer.trace(t)
    for group in tracer.groups:
        yield ShardingGroup(
            shape=group.shape,
            meta_shape=group.meta_shape,
            shards=tuple(t.id for t in group.shards if t.producer not in implied),
            variables=tuple(t.name for t in group.remote_variables),
            collectives=tuple(op.operator.name for op in group.collectives),
        )
