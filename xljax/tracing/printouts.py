"""How `print_tensor` reaches the host.

XLA runs callbacks in any order, and one that raises takes the run's state or the process with it.
So a program only numbers its prints and hands them to a Printer, which writes after the run.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.ops.printing import PrintTensor
from xljax.primitives import REPLICA_AXIS

_ADDRESSES = itertools.count(1)
_PRINTERS: weakref.WeakValueDictionary[int, Printer] = weakref.WeakValueDictionary()


class Template(NamedTuple):
    """What is known of a print before the run."""

    operator: PrintTensor
    like: jax.ShapeDtypeStruct
    summarised: bool
    labelled: bool

    def text(self, replica: int, data: bytes) -> str:
        """Return the lines to print, given the bytes of the value."""
        values = np.frombuffer(data, self.like.dtype).reshape(self.like.shape)
        if values.itemsize == 1 and jnp.issubdtype(values.dtype, jnp.floating):
            values = values.astype(np.float32)
        body = self.operator.style.text(values, self.summarised)
        label = f" (replica {replica})" * self.labelled
        space = "\n" if "\n" in body else " "
        return f"{self.operator.title}{label}:{space}{body}"


class Printer:
    """Collects the prints of one engine, whose programs carry its address."""

    def __init__(self) -> None:
        self.address = next(_ADDRESSES)
        self.pending: list[tuple[int, int, Template, bytes]] = []
        _PRINTERS[self.address] = self

    def queue(self, replicas: int) -> np.ndarray:
        """Return the state with which each replica starts: our address and a count of prints."""
        return np.array([[self.address, 0]] * replicas, np.uint32)

    def flush(self) -> None:
        """Write what a finished run printed, by replica and then in program order."""
        pending, self.pending = sorted(self.pending, key=lambda item: item[:2]), []
        if pending:
            lines = (template.text(replica, data) for replica, _, template, data in pending)
            print("".join(f"{line}\n" for line in lines), end="", flush=True)


def send(operator: PrintTensor, x: Array, queue: Array) -> Array:
    """Trace a print, and return the queue with it counted."""
    if summarised := operator.style.summarises(x.size):
        x = _edges(x, operator.style.edge_items)
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    template = Template(operator, like, summarised, lax.axis_size(REPLICA_AXIS) > 1)
    # As bytes, since a callback would narrow float64.
    data = [x.ravel().view(np.uint8)] if x.size else []
    receive = functools.partial(_receive, template)
    jax.debug.callback(receive, lax.axis_index(REPLICA_AXIS), queue, *data)
    return queue + np.array([0, 1], np.uint32)


def _edges(x: Array, count: int) -> Array:
    """Keep the ends of each long axis, and one item between them for the summary to leave out."""
    for axis, size in enumerate(x.shape):
        if size > 2 * count + 1:
            x = jnp.take(x, np.r_[: count + 1, size - count : size], axis)
    return x


def _receive(template: Template, replica: Array, queue: Array, *data: Array) -> None:
    address, number = np.asarray(queue).tolist()
    if printer := _PRINTERS.get(address):
        copy = b"".join(np.asarray(part).tobytes() for part in data)
        printer.pending.append((int(replica), number, template, copy))
