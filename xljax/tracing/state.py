"""The state that enters and leaves a jaxpr."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.transport import Groups


class Recording(NamedTuple):
    """The values of a watched tensor, with a row for each time that its graph can run."""

    tensor: Tensor
    rows: int
    is_filled: bool
    """Whether every run fills all rows, because no conditional can skip the tensor."""


class UndoLog(NamedTuple):
    """The entries that a run overwrites in a buffer, with a row for each store that it can make."""

    buffer: RemoteBuffer
    rows: int


class UndoOffsets(NamedTuple):
    """For each row of a log, 1 more than the offset that it came from, or 0 if it is unused."""

    log: UndoLog
    kind: str = "offsets"  # without this field, the tuple would equal `Cursor(log)`


class Cursor(NamedTuple):
    """The number of rows of a stream, recording or log that have been used."""

    table: Stream | Recording | UndoLog


class Apart(NamedTuple):
    """A flag for whether the members of this replica's group are in different branches."""

    groups: Groups


class Signal(enum.Enum):
    """The state that belongs to no tensor, stream or buffer."""

    FAULT = enum.auto()
    """The fault record: the number of the first failed check, from 1, and the value it saw."""
    TURN = enum.auto()
    """A token that orders the prints. Every program with a print or a host callback has it."""
    LIVE = enum.auto()
    """Always true. XLA cannot know that, so it does not move, merge or fuse what this guards."""
    TRUSTED = enum.auto()
    """Whether the host has proved that the comparisons of `check_replicas` would all pass."""


Key: TypeAlias = (
    Tensor | RemoteBuffer | Stream | Recording | UndoLog | UndoOffsets | Cursor | Apart | Signal
)
State: TypeAlias = dict[Key, jax.Array]


def type_of(key: Key) -> jax.ShapeDtypeStruct:
    """Return the type of a piece of state on one replica."""
    match key:
        case Tensor():
            return key.spec.as_jax()
        case RemoteBuffer():
            like = key.spec.as_jax(key.entries)
            return jax.ShapeDtypeStruct(like.shape, row_type(like.dtype))
        case Stream():
            return key.spec.as_jax(key.ir.num_host_transfers)
        case Recording():
            return key.tensor.spec.as_jax(key.rows)
        case UndoLog():
            like = type_of(key.buffer)
            return jax.ShapeDtypeStruct((key.rows, *like.shape[1:]), like.dtype)
        case UndoOffsets():
            return jax.ShapeDtypeStruct((key.log.rows,), np.uint32)
        case Signal.LIVE | Signal.TRUSTED | Apart():
            return jax.ShapeDtypeStruct((), np.bool_)
    return jax.ShapeDtypeStruct((2,) if key is Signal.FAULT else (), np.uint32)


def row_type(dtype: np.dtype) -> np.dtype:
    """Return the type in which to update one row of an array: for float8 and bfloat16, the bits.

    On a CPU, XLA would convert the whole of such an array to a wider type and back.
    """
    is_emulated = jnp.issubdtype(dtype, jnp.floating) and not issubclass(dtype.type, np.floating)
    return np.dtype(f"u{dtype.itemsize}") if is_emulated else dtype


def with_row(table: jax.Array, row: jax.Array, index: jax.Array) -> jax.Array:
    """Return an array with one row replaced, at a cost that does not depend on the others."""
    bits = row_type(table.dtype)
    if bits == table.dtype:
        return lax.dynamic_update_index_in_dim(table, row, index, 0)
    return with_row(table.view(bits), row.view(bits), index).view(table.dtype)
