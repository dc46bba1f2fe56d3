"""Choosing how many of a program's replicas share an XLA device."""

from __future__ import annotations

from collections.abc import Collection
from typing import get_args

from xljax.analysis import Tally
from xljax.device.platforms import Pool
from xljax.device.replicas import Replicas, cpu_devices
from xljax.errors import ProgramError
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.options import ReplicaLayout
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Conditional
from xljax.ops.custom import Custom
from xljax.ops.printing import PrintTensor
from xljax.tracing.state import Key, Signal
from xljax.tracing.usage import Usage

_BRIEF = 10**8
"""A run that computes fewer elements than this is over before anyone would press Ctrl-C."""


def arrange(ir: Ir, usage: Usage, state: Collection[Key], pool: Pool) -> Replicas:
    """Return the replicas of a program that keeps `state` between its runs."""
    per_device = _per_device(ir, usage, pool)
    shared: set[Key] = set()
    if usage.equality is not None and per_device > 1:
        held = (key for key in state if isinstance(key, Tensor | RemoteBuffer))
        shared = {k for k in held if usage.equality.between_runs(k).everywhere}
        shared |= {Signal.LIVE, Signal.TRUSTED}
    count = ir.instance_replication_factor // per_device
    if (devices := pool.take(count)) is not None:
        return Replicas(ir, devices, per_device, shared)
    if count > 1:
        # A client and its threads are never freed, so similar counts share one.
        return Replicas(ir, cpu_devices(1 << (count - 1).bit_length())[:count], per_device, shared)
    elements = Tally(usage.schedules, _elements).of_graphs[ir.main_graph]["elements"]
    is_brief = per_device * elements < _BRIEF
    return Replicas(ir, cpu_devices(1, not is_brief), per_device, shared, runs_in_caller=is_brief)


def _per_device(ir: Ir, usage: Usage, pool: Pool) -> int:
    layout, count = ir.options.replica_layout, ir.instance_replication_factor
    if layout not in get_args(ReplicaLayout):
        raise ValueError(f"`replica_layout` is one of {get_args(ReplicaLayout)}, not {layout!r}.")
    ops = [op for each in usage.schedules.values() for op in each]
    conditionals = (op for op in ops if isinstance(op.operator, Conditional))
    branches = [op for op in conditionals if not usage.agreements.is_unanimous(op)]
    # Packed replicas run both branches of a conditional if they may disagree on its condition.
    awkward = branches or any(map(_is_ordered_io, ops))
    if layout == "packed" or (layout == "auto" and pool.platform is None and not awkward):
        devices, reason = 1, 'Set `ir.options.replica_layout` to "auto".'
    else:
        devices = max(n for n in range(1, min(count, pool.size) + 1) if count % n == 0)
        reason = f"Each of the {count} replicas here needs a device, but there are {pool.size}."
        if devices < count and layout == "spread":
            raise ProgramError(f'The `replica_layout` cannot be "spread". {reason}')
    if devices == count:
        return 1

    has_while = usage.in_place and Signal.LIVE in usage.footprint(ir.main_graph).keys
    if has_while and (op := next(filter(_is_ordered_io, ops), None)):
        raise ProgramError(
            f"Replicas that store to remote buffers cannot be packed, as {op.describe()} has an "
            f"ordered `io_callback`. {reason}"
        )
    if branches and any(map(_tells_host, ops)):
        raise ProgramError(
            f"Replicas that print or call the host, and may disagree at {branches[0].describe()}, "
            f"cannot be packed, as they would call or print in both branches. {reason}"
        )
    forks = usage.assumptions.forks  # the conditionals to which `check_replicas` adds a collective
    branch = next((op for op in branches if usage.agreements.needed_by(op) or op in forks), None)
    if branch is None or count // devices == ir.replication_factor:
        return count // devices
    if count < ir.replication_factor:
        raise ProgramError(
            f"The replicas of several instances cannot be packed, as {branch.describe()} "
            f"holds a collective, which some devices might skip. {reason}"
        )
    return count


def _is_ordered_io(op: Op) -> bool:
    """Return whether an op has an ordered `io_callback`, which `vmap` refuses in some loops."""
    effects = op.operator.jaxpr.effects if isinstance(op.operator, Custom) else ()
    return any("OrderedIO" in type(effect).__name__ for effect in effects)


def _tells_host(op: Op) -> bool:
    match op.operator:
        case PrintTensor(print_self=True) | Custom(has_effects=True):
            return True
    return False


def _elements(op: Op) -> dict[str, int]:
    return {"elements": 1 if op.operator.callees else sum(t.nelms for t in op.results)}
