"""Tracing host and remote transfers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import RunError
from xljax.ir.op import Op
from xljax.ir.operator import Check
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ops.exchange import MultiExchange, Transfer, transfers_of
from xljax.primitives import assume_equal_p
from xljax.tracing import accesses
from xljax.tracing.accesses import Access
from xljax.tracing.state import Cursor, Signal, State, UndoLog, UndoOffsets

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame

_NOWHERE = 2**32 - 1


def exchange(frame: Frame, op: Op) -> list[Array]:
    """Trace all of an op's transfers as one equation, and return what they load."""
    members = [
        (transfer, resource)
        for transfer in transfers_of(op)
        for resource in transfer.operator.resources
    ]
    if not members:
        return []
    planned = [_plan(frame, op, transfer, resource) for transfer, resource in members]
    tables = list(dict.fromkeys(resource for _, resource in members))
    operands = [frame.state[table] for table in tables]
    operands += [operand for _, own in planned for operand in own]
    merged = isinstance(op.operator, MultiExchange)
    results = accesses.bind([access for access, _ in planned], merged, operands)

    changed = {r for (_, r), (a, _) in zip(members, planned) if a.rewrites or not a.loads}
    new_tables = results[len(op.outputs) :]
    frame.state.update(zip((table for table in tables if table in changed), new_tables))
    rows = (_as_type(row, t.dtype.as_jax()) for row, t in zip(results, op.results))
    sources = (resource for transfer, resource in members if transfer.operator.loads)
    # A stream that is not cut into blocks arrives as equal copies, which packing can hold once.
    return [assume_equal_p.bind(x) if _is_whole(r) else x for x, r in zip(rows, sources)]


def _is_whole(resource: Stream | RemoteBuffer) -> bool:
    split = resource._split if isinstance(resource, Stream) else None
    return bool(split and not split.cuts and split.grouping.num_replicas > 1)


def _plan(
    frame: Frame, op: Op, transfer: Transfer, resource: Stream | RemoteBuffer
) -> tuple[Access, list[Array]]:
    """Return a transfer's access and operands. Also advance its cursor and check its index."""
    state, usage, inputs = frame.state, frame.tracer.usage, transfer.inputs(op)
    loads, checked = transfer.operator.loads, usage.may_overrun(resource, inputs)
    ipu, tile_set = transfer.placement
    access = Access(loads, ipu=ipu, tile_set=tile_set, checked=checked)
    if isinstance(resource, Stream):
        access = access._replace(stream=resource.tensor_id)
        position = state[Cursor(resource)]
        state[Cursor(resource)] = position + 1
        problem = (
            f"{transfer.describe()} needs row {{value}} of the {resource.describe()}, but "
            f"`ir.num_host_transfers` is {len(state[resource])}. Raise it to the number of "
            "transfers in one run."
        )
    else:
        rewrites = loads and resource in usage.in_place
        access = access._replace(buffer=resource.remote_buffer_id, rewrites=rewrites)
        position = frame.storage.read(inputs[1]).reshape(())
        problem = (
            f"{transfer.describe()} got the offset {{value}} from {inputs[1].describe()}, which "
            f"is out of range for the {resource.describe()}."
        )

    index = position.astype(jnp.uint32)  # a negative offset becomes too large
    if checked:
        frame.check(Check(index < len(state[resource]), position, problem, RunError))
    if not loads and isinstance(resource, RemoteBuffer) and Signal.FAULT in state:
        # After a fault, stores are dropped by giving them an index that is out of range.
        access = access._replace(checked=True)
        index = jnp.where(state[Signal.FAULT][0] == 0, index, jnp.uint32(_NOWHERE))
        if (log := usage.logs.get(resource)) is not None:
            _log_entry(state, log, access, index)
    if loads:
        return access, [index]
    return access, [index, _as_type(frame.storage.read(inputs[0]), state[resource].dtype)]


def _log_entry(state: State, log: UndoLog, store: Access, index: Array) -> None:
    """Copy the entry that a store is about to overwrite into the undo log."""
    load, row = store._replace(loads=True, checked=False, rewrites=True), state[Cursor(log)]
    entry, state[log.buffer] = accesses.bind([load], False, [state[log.buffer], index])
    state[log] = lax.dynamic_update_index_in_dim(state[log], entry, row, 0)
    state[UndoOffsets(log)] = lax.dynamic_update_index_in_dim(
        state[UndoOffsets(log)], index + 1, row, 0
    )
    state[Cursor(log)] = row + 1


def _as_type(row: Array, dtype: jnp.dtype) -> Array:
    return row if row.dtype == dtype else lax.bitcast_convert_type(row, dtype)
