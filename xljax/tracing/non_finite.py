"""Finding the first op that makes a NaN or an infinity.

To keep the program small, values of one shape are stacked and tested together, and the record of
faults is updated once for many ops.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from xljax.dataflow.parts import Part
from xljax.ir.aliasing import targets_of
from xljax.ir.building.inference import describe_use
from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.jaxprs import equations_in
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.copies import Init
from xljax.ops.exchange import Exchange, RemoteLoad, transfers_of
from xljax.ops.precision import is_inexact, widened
from xljax.tracing.faults import AnyFault, Fault
from xljax.tracing.state import Signal, State

Values: TypeAlias = Sequence[tuple[Tensor, Array]]

_INFINITE, _NAN, _NONE = np.uint8(1), np.uint8(2), np.uint32(2**32 - 1)
_STACKED_BYTES, _MOST_STACKED = 2**20, 64
_PROBLEMS = ("An op passed on a NaN that it was given.", "An op gave NaN.", "An op gave infinity.")


def is_suspect(op: Op) -> bool:
    """Return whether an op computes or loads floating-point values, which have to be tested."""
    if op.operator.callees or isinstance(op.operator, Init):
        return False
    return any(map(is_inexact_tensor, targets_of(op)))


def excuse_if_finite(results: Sequence[Array], before: Array, state: State) -> None:
    """Forget the faults inside a custom op that ran as a graph, if its results are all finite."""
    are_finite = [jnp.isfinite(widened(y)).all() for y in results if is_inexact(y)]
    state[Signal.FAULT] = jnp.where(jnp.array(are_finite).all(), before, state[Signal.FAULT])


def _holds_infinity(op: Op) -> bool:
    """Return whether an op is part of a custom op and has an infinite constant, as a mask does."""
    if not isinstance(part := op.operator, Part):
        return False
    operands = (v for equation in equations_in(part.jaxpr) for v in equation.invars)
    constants = (np.asarray(v.val) for v in operands if isinstance(v, Literal))
    return any(np.isinf(c).any() for c in constants if jnp.issubdtype(c.dtype, jnp.inexact))


class Suspects:
    """The ops of one graph whose results have yet to be tested for NaN and infinity."""

    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self._rows: list[tuple[list[int], list[int], bool]] = []
        """The ids of the values that an op took and gave, and whether it may give infinity."""
        self._values: dict[int, Array] = {}
        self._explained: dict[Op, tuple[Array, Sequence[str]]] = {}
        self._culprits: dict[int, Array] = {}
        """For the rows of custom ops, the number of the detail that names a line."""

    def explain(self, op: Op, number: Array, details: Sequence[str]) -> None:
        """Have `details[number]` appended to the message about `op`. Call this before `add`."""
        self._explained[op] = number, details

    def add(self, op: Op, before: Values, after: Values) -> None:
        """Note the values that an op took and gave.

        An infinity that is passed on is allowed, since masks are made of them.
        """
        where = "" if op.graph.is_main else f" That op is in the graph {op.graph.describe()}."
        use = describe_use(op.operator, op.inputs, op.source) + where
        relayed = isinstance(op.operator, ReplicaCollective)
        # A load overwrites its operand unread, and may bring back an infinity that was stored.
        taken = self._note(() if isinstance(op.operator, Exchange) else before)
        stored = {t.output(op) for t in transfers_of(op) if isinstance(t.operator, RemoteLoad)}
        for is_stored in {t in stored for t, _ in after}:
            given = self._note([pair for pair in after if (pair[0] in stored) == is_stored])
            details: Sequence[str] = ()
            if op in self._explained:
                self._culprits[len(self._rows)], details = self._explained.pop(op)
            self._rows.append((taken, given, is_stored or _holds_infinity(op)))
            self._faults += (
                Fault(FloatingPointError, f"{problem} {use}", np.dtype(np.uint32), relayed, details)
                for problem in _PROBLEMS
            )

    def judge(self, faults: list[AnyFault], state: State) -> None:
        """Add the ops' checks to the program's faults, and record the first that failed."""
        if not self._rows:
            return
        alike: dict[Any, list[int]] = defaultdict(list)
        for key, value in self._values.items():
            alike[value.shape, value.dtype].append(key)
        places, severities = {0: 0}, [jnp.zeros(1, jnp.uint8)]  # the 0 pads short rows
        for keys in alike.values():
            like = self._values[keys[0]]
            count = (
                min(_STACKED_BYTES // max(like.size * like.dtype.itemsize, 1), _MOST_STACKED) or 1
            )
            places |= {key: place for place, key in enumerate(keys, len(places))}
            for first in range(0, len(keys), count):
                severities.append(
                    _severities(*(self._values[k] for k in keys[first : first + count]))
                )

        def table(rows: Sequence[list[int]]) -> np.ndarray:
            columns = itertools.zip_longest(*rows, fillvalue=0)
            return np.array(
                [[0] * len(rows), *([places[key] for key in c] for c in columns)], np.int32
            )

        taken, given, is_stored = zip(*self._rows)
        known = jnp.concatenate(severities), table(taken), table(given), np.array(is_stored)
        culprits: Any = np.zeros(len(self._rows), np.uint32)
        if self._culprits:
            rows, numbers = np.array([*self._culprits]), jnp.stack([*self._culprits.values()])
            culprits = jnp.asarray(culprits).at[rows].set(numbers)
        state[Signal.FAULT] = _record(state[Signal.FAULT], np.uint32(len(faults)), culprits, *known)
        faults += self._faults
        self._faults, self._rows, self._values, self._culprits = [], [], {}, {}

    def _note(self, values: Values) -> list[int]:
        own = {id(value): value for t, value in values if is_inexact_tensor(t)}
        self._values |= own
        return list(own)


@jax.jit
def _severities(*values: Array) -> Array:
    """Return for each value the bit `_NAN` if it has a NaN, and `_INFINITE` if an infinity."""
    rows = widened(lax.concatenate([x.reshape(1, x.size) for x in values], 0))
    return lax.reduce_or(jnp.where(rows != rows, _NAN, jnp.isinf(rows)), [1])


@jax.jit
def _record(
    so_far: Array, count: Array, culprits: Array, severities: Array, *tables: Array
) -> Array:
    taken, given = (
        lax.reduce_or(severities.at[table].get(mode="promise_in_bounds"), [0])
        for table in tables[:2]
    )
    has_nan, is_new_infinity = given >= _NAN, ((given & ~taken & _INFINITE) != 0) & ~tables[2]
    problem = jnp.where(has_nan, jnp.where(taken >= _NAN, 0, 1), 2)
    numbers = (
        count + 1 + len(_PROBLEMS) * lax.iota(jnp.uint32, len(given)) + problem.astype(jnp.uint32)
    )
    first = jnp.where(has_nan | is_new_infinity, numbers, _NONE).min()
    record = jnp.stack([first, jnp.where(numbers == first, culprits, np.uint32(0)).max()])
    return jnp.where((first == _NONE) | (so_far[0] != 0), so_far, record)
