"""Choosing how a program's replicas are laid out on XLA devices."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, get_args

from jax.extend.core import jaxpr_as_fun

from xljax.device import packing
from xljax.device.boundary import Boundary, Function
from xljax.device.bucketing import Bucketing
from xljax.device.layout import Layout
from xljax.device.replicas import Replicas
from xljax.errors import ProgramError
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.options import ReplicaLayout
from xljax.ir.schedule import reachable_graphs
from xljax.ops.control_flow.operators import Conditional, Repeat
from xljax.ops.convolution import Convolution
from xljax.tracing import Program
from xljax.tracing.state import Key, Signal

_BRIEF = 10**8
"""A run that computes fewer elements than this is over before anyone would press Ctrl-C."""


class Arrangement(NamedTuple):
    """The replicas' devices, and for each program the function that one device runs."""

    replicas: Replicas
    boundary: Boundary
    functions: Sequence[Function]


def arrange(
    ir: Ir, programs: Sequence[Program], state: Collection[Key], layouts: Iterable[Layout]
) -> Arrangement:
    """Lay out the replicas of traced programs, which keep `state` between them."""
    count, transfers = ir.replication_factor, ir.num_host_transfers
    graphs = reachable_graphs(ir.main_graph)
    spread = _is_spread(ir, graphs, programs) and count > 1
    if count == 1:
        everything = {*state, *(key for p in programs for key in p.arguments + p.results)}
        boundary = Boundary(count, transfers, everything)
        functions = [boundary.adapt(p, jaxpr_as_fun(p.jaxpr)) for p in programs]
    elif spread:
        boundary = Boundary(count, transfers, ())
        functions = [
            boundary.adapt(p, functools.partial(Bucketing().evaluate, p.jaxpr)) for p in programs
        ]
    else:
        unequal = {layout.home for layout in layouts if not layout.is_uniform}
        boundary, functions = packing.pack(programs, Boundary(count, transfers, {*state} - unequal))
    replicas = Replicas(count, spread, boundary.shared, count * _elements(graphs) < _BRIEF)
    return Arrangement(replicas, boundary, functions)


def _is_spread(ir: Ir, graphs: Sequence[Graph], programs: Sequence[Program]) -> bool:
    layout = ir.options.replica_layout
    if layout not in get_args(ReplicaLayout):
        raise ValueError(f"`replica_layout` is one of {get_args(ReplicaLayout)}, not {layout!r}.")
    ops = [op for graph in graphs for op in graph.ops]
    branch = next((op for op in ops if isinstance(op.operator, Conditional)), None)
    if layout == "auto":
        # Packed, both branches run if the replicas may differ, and a convolution's weight
        # gradient becomes a grouped convolution, at which XLA is slow.
        return branch is not None or any(isinstance(op.operator, Convolution) for op in ops)
    if layout == "packed" and branch and any(Signal.PRINTS in p.results for p in programs):
        raise ProgramError(
            f"Replicas that print and have a {branch.describe()} cannot be packed, as they would "
            'print in both branches. Set `ir.options.replica_layout` to "auto".'
        )
    return layout == "spread"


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
