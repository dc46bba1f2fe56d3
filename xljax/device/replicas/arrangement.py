"""Choosing how a program's replicas are laid out on XLA devices."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, get_args

from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from xljax.device.boundary import Boundary, Function
from xljax.device.replicas.block_placement import ReplicasInBlocks
from xljax.device.replicas.placement import Replicas
from xljax.device.replicas.platforms import Pool
from xljax.device.rewrites import packing
from xljax.device.rewrites.all_reduce_buckets import Bucketing
from xljax.device.rewrites.collectives_across_devices import AcrossDevices
from xljax.device.rewrites.collectives_on_one_device import ON_ONE_DEVICE
from xljax.device.variable_layout import Layout
from xljax.errors import ProgramError
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.options import ReplicaLayout
from xljax.ir.schedule import reachable_graphs
from xljax.ops.control_flow.operators import Conditional, Repeat
from xljax.ops.convolution import Convolution
from xljax.ops.custom import Custom
from xljax.tracing import Program
from xljax.tracing.agreement import Agreements
from xljax.tracing.state import Key, Signal

_BRIEF = 10**8
"""A run that computes fewer elements than this is over before anyone would press Ctrl-C."""


class Arrangement(NamedTuple):
    """The replicas' devices, and for each program the function that one device runs."""

    replicas: Replicas
    boundary: Boundary
    functions: Sequence[Function]


def arrange(
    ir: Ir,
    programs: Sequence[Program],
    state: Collection[Key],
    layouts: Iterable[Layout],
    pool: Pool,
) -> Arrangement:
    """Lay out the replicas of traced programs, which keep `state` between them."""
    count, transfers = ir.replication_factor, ir.num_host_transfers
    graphs = reachable_graphs(ir.main_graph)
    per_device = _per_device(ir, graphs, programs, pool)
    if count == 1:
        everything = {*state, *(key for p in programs for key in p.arguments + p.results)}
        boundary = Boundary(count, transfers, everything)
        functions = [boundary.adapt(p, jaxpr_as_fun(p.jaxpr)) for p in programs]
    elif per_device == 1:
        boundary = Boundary(count, transfers, ())
        functions = [boundary.adapt(p, _bucketed(p.jaxpr)) for p in programs]
    else:
        unequal = {layout.home for layout in layouts if not layout.is_uniform}
        offered = Boundary(per_device, transfers, {*state} - unequal)
        rules = (
            ON_ONE_DEVICE
            if per_device == count
            else AcrossDevices(per_device, count // per_device).rules
        )
        boundary, jaxprs = packing.pack(programs, offered, rules)
        functions = [*map(jaxpr_as_fun if per_device == count else _bucketed, jaxprs)]

    local = ir.instance_replication_factor
    devices = pool.take(local // per_device)
    if devices is not None and (local < count or 1 < per_device < count):
        replicas: Replicas = ReplicasInBlocks(local, per_device, boundary.shared, devices)
    else:
        brief = count * _elements(graphs) < _BRIEF
        replicas = Replicas(count, per_device < count, boundary.shared, brief, devices)
    return Arrangement(replicas, boundary, functions)


def _bucketed(jaxpr: ClosedJaxpr) -> Function:
    return functools.partial(Bucketing().evaluate, jaxpr)


def _per_device(ir: Ir, graphs: Sequence[Graph], programs: Sequence[Program], pool: Pool) -> int:
    """Return how many replicas to put on each device."""
    layout, count = ir.options.replica_layout, ir.instance_replication_factor
    if layout not in get_args(ReplicaLayout):
        raise ValueError(f"`replica_layout` is one of {get_args(ReplicaLayout)}, not {layout!r}.")
    ops = [op for graph in graphs for op in graph.ops]
    branches = [op for op in ops if isinstance(op.operator, Conditional)]
    # Packed, both branches run if the replicas may differ, and a convolution's weight gradient
    # becomes a grouped convolution, at which XLA is slow.
    awkward = branches or any(isinstance(op.operator, Convolution) for op in ops)
    if layout == "packed" or (layout == "auto" and pool.platform is None and not awkward):
        devices, reason = 1, 'Set `ir.options.replica_layout` to "auto".'
    else:
        devices = max(n for n in range(1, min(count, pool.size) + 1) if count % n == 0)
        reason = f"Each of the {count} replicas here needs a device, but there are {pool.size}."
        if devices == count:
            return 1
        if layout == "spread":
            raise ProgramError(f'The `replica_layout` cannot be "spread". {reason}')

    calls_out = any(isinstance(op.operator, Custom) and op.operator.has_effects for op in ops)
    if branches and (calls_out or any(Signal.PRINTS in p.results for p in programs)):
        raise ProgramError(
            f"Replicas that print or call the host, and have a {branches[0].describe()}, cannot "
            f"be packed, as they would call or print in both branches. {reason}"
        )
    if 1 < count // devices < ir.replication_factor:
        agreements = Agreements({graph: graph.ops for graph in graphs})
        if branch := next(filter(agreements.needed_by, branches), None):
            if count == ir.replication_factor:
                return count
            raise ProgramError(
                f"The replicas of several instances cannot be packed, as {branch.describe()} "
                f"holds a collective, which some devices might skip. {reason}"
            )
    return count // devices


def _elements(graphs: Sequence[Graph]) -> int:
    """Return the most elements that the last graph computes, given its callees before it."""
    totals: dict[Graph, int] = {}
    for graph in graphs:
        totals[graph] = 1
        for op in graph.ops:
            times = op.operator.count if isinstance(op.operator, Repeat) else 1
            inner = [totals[callee.graph] for callee in op.operator.callees]
            totals[graph] += times * max(inner, default=sum(t.nelms for t in op.results))
    return totals[graphs[-1]]
