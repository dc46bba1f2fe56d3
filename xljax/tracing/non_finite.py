"""Finding the first op that makes a NaN or an infinity."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from xljax.ir.aliasing import targets_of
from xljax.ir.building.inference import describe_use
from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.op import Op
from xljax.ir.operator import Check
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.exchange import Exchange, RemoteLoad, transfers_of

Values: TypeAlias = Sequence[tuple[Tensor, Array]]


def is_suspect(op: Op) -> bool:
    """Return whether an op gives values of its own that may be other than finite."""
    return not op.operator.callees and any(map(is_inexact_tensor, targets_of(op)))


def checks(op: Op, before: Values, after: Values) -> Iterator[Check]:
    """Yield what must hold of the values that an op gave, given those that it took.

    An infinity that is passed on is allowed, since masks are made of them.
    """
    where = "" if op.graph.is_main else f" That op is in the graph {op.graph.describe()}."
    use = describe_use(op.operator, op.inputs, op.source) + where
    relayed = isinstance(op.operator, ReplicaCollective)

    def check(fails: Array, problem: str) -> Check:
        return Check(~fails, jnp.uint32(0), f"{problem} {use}", FloatingPointError, relayed)

    if isinstance(op.operator, Exchange):
        before = ()  # a load overwrites its operand unread
    stored = {t.output(op) for t in transfers_of(op) if isinstance(t.operator, RemoteLoad)}
    has_nan = _any(jnp.isnan, after)
    yield check(has_nan & _any(jnp.isnan, before), "An op passed on a NaN that it was given.")
    yield check(has_nan, "An op gave NaN.")
    has_infinity = _any(jnp.isinf, [(t, value) for t, value in after if t not in stored])
    yield check(has_infinity & ~_any(jnp.isinf, before), "An op gave infinity.")


def _any(test: Callable[[Array], Array], values: Values) -> Array:
    found = (test(value).any() for t, value in values if is_inexact_tensor(t))
    return functools.reduce(jnp.logical_or, found, jnp.bool_(False))
