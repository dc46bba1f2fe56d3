"""Where weights, Adam's state and activations wait between their uses, and how they are updated."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

import xljax
from xljax import RemoteBuffer, Tensor, ops, transforms
from xljax.ops import collectives, var_updates

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

Storage: TypeAlias = Literal["on-chip", "remote", "sharded"]
"""Whole on each IPU, whole in each replica's remote buffers, or cut into shards there."""
Table: TypeAlias = Tensor | RemoteBuffer
"""Rows of one shape, such as one for each layer."""


class Parameter(NamedTuple):
    """A weight, and Adam's two moments for it."""

    value: Table
    mean: Table
    square: Table


def parameter(rows: list[np.ndarray], name: str, storage: Storage) -> Parameter:
    """Make the variables for the same weight of some layers."""

    def table(rows: list[np.ndarray], name: str) -> Table:
        if storage == "on-chip":
            return xljax.variable(np.stack(rows), xljax.float32, name)
        make_buffer, make_variable = xljax.remote_buffer, xljax.remote_variable
        if storage == "sharded" and xljax.gir().replication_factor > 1:
            make_buffer = xljax.replica_sharded_buffer
            make_variable = xljax.remote_replica_sharded_variable
        buffer = make_buffer(rows[0].shape, xljax.float32, entries=len(rows))
        for index, row in enumerate(rows):
            make_variable(row, buffer, index, xljax.float32, name)
        return buffer

    zeros = [np.zeros(rows[0].shape, np.float32)] * len(rows)
    return Parameter(*map(table, (rows, zeros, zeros), (name, f"{name}.mean", f"{name}.square")))


def scratch(rows: int, shape: tuple[int, ...], storage: Storage) -> Table:
    """Return a table for values that last one step."""
    if storage == "on-chip":
        return ops.init((rows, *shape), xljax.float32)
    return xljax.remote_buffer(shape, xljax.float32, rows)


def load(*places: tuple[Table, Tensor]) -> list[Tensor]:
    """Read a row of each of some tables, in one exchange."""
    with transforms.merge_exchange(), xljax.in_sequence(False):
        return [
            ops.gather(table, row) if isinstance(table, Tensor) else ops.remote_load(table, row)
            for table, row in places
        ]


def store(*places: tuple[Table, Tensor, Tensor]) -> None:
    """Overwrite a row of each of some tables, in one exchange."""
    with transforms.merge_exchange():
        for table, row, t in places:
            if isinstance(table, Tensor):
                ops.dynamic_update_(table, row, t, [0], [1], no_overlap=True)
            else:
                ops.remote_store(table, row, t)


def weights(parameters: list[Parameter], row: Tensor) -> list[Tensor]:
    """Return a layer's weights, each of them whole."""
    held = load(*((p.value, row) for p in parameters))
    return [collectives.replicated_all_gather(t) if t.meta_shape else t for t in held]


def zero_gradient(p: Parameter) -> Tensor:
    """Return a sum for the part of a weight's gradient that this replica needs."""
    if isinstance(p.value, Tensor):
        return ops.init(p.value.shape[1:], xljax.float32)
    return ops.init(**p.value.spec)


def accumulate(totals: list[Tensor], gradients: list[Tensor]) -> None:
    """Add to each total the mean of the replicas' gradients, or this replica's shard of that."""
    for total, gradient in zip(totals, gradients):
        if total.meta_shape:
            total += collectives.replicated_reduce_scatter(gradient, "mean", None, True)
        else:
            total += collectives.replicated_all_reduce(gradient, "mean")


def update(
    parameters: list[Parameter], row: Tensor, gradients: list[Tensor], steps: Tensor, rate: float
) -> None:
    """Take a step of Adam for a layer that has had `steps` so far."""
    tables = [table for p in parameters for table in p]
    held = load(*((table, row) for table in tables))
    for weight, mean, square, gradient in zip(held[::3], held[1::3], held[2::3], gradients):
        var_updates.accumulate_moving_average_(mean, gradient, BETA1)
        var_updates.accumulate_moving_average_square_(square, gradient, BETA2)
        counter = ops.identity(steps)  # a copy, as `adam_updater` increments it
        change = var_updates.adam_updater(mean, square, None, counter, None, BETA1, BETA2, EPSILON)
        var_updates.accumulate_(weight, change, -rate)
    store(*((table, row, t) for table, t in zip(tables, held)))
