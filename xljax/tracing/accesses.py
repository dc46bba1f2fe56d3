"""The primitives for transfers. A stream or buffer is a table, and each transfer one row of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from xljax import primitives
from xljax.tracing.state import with_row


class Access(NamedTuple):
    """A load or store of one row, with the metadata that the jaxpr shows."""

    loads: bool
    stream: str | None = None
    buffer: int | None = None
    ipu: int | None = None
    tile_set: str | None = None
    checked: bool = False
    """Whether the index may be out of range. A load then gives zeros, and a store is lost."""
    rewrites: bool = False
    """Whether a load also returns its table, which orders it before a store without a copy."""

    @property
    def table(self) -> tuple[str | None, int | None]:
        """What identifies the stream or buffer."""
        return self.stream, self.buffer

    @property
    def params(self) -> dict[str, Any]:
        """The metadata that differs from the defaults."""
        defaults = self._field_defaults.items()
        return {k: getattr(self, k) for k, default in defaults if getattr(self, k) is not default}

    def __repr__(self) -> str:
        params = " ".join(f"{name}={value}" for name, value in self.params.items())
        return f"{'load' if self.loads else 'store'}[{params}]"


def bind(accesses: Sequence[Access], merged: bool, operands: Sequence[Array]) -> list[Array]:
    """Add one equation that makes the accesses in order.

    The operands are the tables in order of first use, then for each access its index and any
    row that it stores. The results are the loaded rows, then the tables that change.
    """
    if merged:
        return _multi_exchange_p.bind(*operands, members=tuple(accesses))
    (access,) = accesses
    return _SINGLE[access.stream is None, access.loads].bind(*operands, **access.params)


def switch_in_place(index: Array, branches: Sequence[Callable[..., Any]], state: Any) -> Any:
    """Choose a branch as `lax.switch` does. Each takes the state, and returns results and state.

    XLA may copy a table that a conditional changes, but updates it in place in a loop. So each
    branch is a loop that runs either once or not at all.
    """

    def trip(branch: Callable[..., Any], carry: Any) -> Any:
        _, (_, old) = carry
        return jnp.bool_(False), branch(old)

    results, _ = jax.eval_shape(branches[0], state)
    outcome = jax.tree.map(jnp.zeros_like, results), state
    for number, branch in enumerate(branches):
        body = functools.partial(trip, branch)
        _, outcome = lax.while_loop(lambda carry: carry[0], body, (index == number, outcome))
    return outcome


def _perform(step: Callable[..., Any], *operands: Any, members: Sequence[Access]) -> list[Any]:
    """Apply `step` to each access in order. It returns the loaded row, if any, and the table."""
    rest: Iterator[Any] = iter(operands)
    tables = {table: next(rest) for table in dict.fromkeys(access.table for access in members)}
    rows = []
    for access in members:
        index = next(rest)
        stored = None if access.loads else next(rest)
        row, tables[access.table] = step(access, tables[access.table], index, stored)
        rows += [row] * access.loads
    changed = {access.table for access in members if access.rewrites or not access.loads}
    return rows + [value for table, value in tables.items() if table in changed]


def _access(
    access: Access, table: Array, index: Array, stored: Array
) -> tuple[Array | None, Array]:
    def read() -> Array:
        return lax.dynamic_index_in_dim(table, index, keepdims=False)

    if not access.loads:
        row = jnp.where(index < len(table), stored, read()) if access.checked else stored
        return None, with_row(table, row, index)
    if access.rewrites:
        row, table = lax.optimization_barrier((read(), table))
    else:
        row = read()
    return jnp.where(index < len(table), row, jnp.zeros_like(row)) if access.checked else row, table


def _abstract_access(access: Access, table: Any, *_: Any) -> tuple[Any, Any]:
    return primitives.reshaped(table, table.shape[1:]), table


def _define(name: str, members_of: Callable[..., Sequence[Access]]) -> Any:
    def perform(step: Callable[..., Any], *operands: Any, **params: Any) -> list[Any]:
        return _perform(step, *operands, members=members_of(**params))

    concrete, abstract = (functools.partial(perform, step) for step in (_access, _abstract_access))
    return primitives.define(name, concrete, abstract, multiple_results=True)


def _define_single(name: str, loads: bool) -> Any:
    return _define(name, lambda **params: [Access(loads, **params)])


_multi_exchange_p = _define("multi_exchange", lambda members: members)
_SINGLE = {
    (False, True): _define_single("host_load", True),
    (False, False): _define_single("host_store", False),
    (True, True): _define_single("remote_load", True),
    (True, False): _define_single("remote_store", False),
}
