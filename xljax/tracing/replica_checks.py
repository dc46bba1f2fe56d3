"""Comparing, bit for bit, the values that `check_replicas` cannot prove to be equal.

A comparison is a collective, even if the op that it guards does not communicate. So a group
compares nothing inside a conditional at which its members take different branches.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from xljax.analysis.assumptions import Holding
from xljax.analysis.equality import Labels, classes_of
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.source import user_source
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import define
from xljax.ops.collectives.transport import Groups, Transport
from xljax.ops.precision import widened
from xljax.primitives import assume_equal_p
from xljax.tracing import faults
from xljax.tracing.state import Apart, Key, Signal

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame

_SMALL = 2**12
"""Variables with fewer elements are compared together, as a copy costs less than a collective."""


def resolve(ir: Ir, wanted: Any) -> tuple[Variable, ...] | None:
    """Return the variables that the user's `check_replicas` names, or None to check nothing."""
    if wanted is None or isinstance(wanted, bool | np.bool_):
        return tuple(ir.main_graph.variables) if wanted else None
    is_single = isinstance(wanted, Tensor | str) or not isinstance(wanted, Iterable)
    variables = [wanted] if is_single else list(wanted)
    variables = [ir._handles.get(t, t) if isinstance(t, Tensor) else t for t in variables]
    for variable in variables:
        if not isinstance(variable, Variable):
            given = variable.describe() if isinstance(variable, Tensor) else f"{variable!r:.60}"
            raise TypeError(
                f"`check_replicas` ({user_source()}) takes True, False or a list of variables, "
                f"but got {given}."
            )
        if variable.ir is not ir:
            raise ValueError(
                f"{variable.describe()} in `check_replicas` ({user_source()}) belongs to "
                "another Ir."
            )
    return tuple(dict.fromkeys(variables))


def compare_operand(frame: Frame, op: Op) -> None:
    """Record a fault if the members of an op's group give it different operands."""
    groups = frame.tracer.usage.assumptions.operands[op]
    x = frame.storage.read(op.operand(0))

    def compare() -> Array:
        return _compare_p.bind(x, group=groups)

    def compare_if_together() -> Array:
        return _unless(frame.state[Apart(groups)], compare)

    is_forked = op.graph in frame.tracer.usage.forked
    distance = _unless(_trusted(frame.state), compare_if_together if is_forked else compare)
    frame.record(faults.Comparison(op.id), distance == 0, distance)


@contextlib.contextmanager
def forking(frame: Frame, op: Op) -> Iterator[None]:
    """Note in the state, while a conditional is traced, which groups take different branches."""
    keys = [*map(Apart, frame.tracer.usage.assumptions.forks.get(op, ()))]
    before = {key: frame.state[key] for key in keys}
    for key in keys:
        condition = frame.storage.read(op.operand(0)).astype(bool)
        poll = functools.partial(_disagree_p.bind, group=key.groups)
        frame.state[key] = lax.cond(before[key], lambda _: jnp.bool_(True), poll, condition)
    yield
    frame.state.update(before.items())


def compare_variables(
    known: list[faults.AnyFault], holdings: Iterable[Holding], state: Mapping[Key, Array]
) -> Array:
    """Compare the variables at the end of a run, and return the new record of faults.

    The record does not say which variable differs. The host finds that out afterwards.
    """
    distance = _unless(_trusted(state), lambda: _compare_all(holdings, state))
    return faults.record(
        known, state[Signal.FAULT], faults.Comparison(None), distance == 0, distance
    )


def _compare_all(holdings: Iterable[Holding], state: Mapping[Key, Array]) -> Array:
    batches: dict[Any, list[Array]] = defaultdict(list)
    for number, (holder, offset, labels) in enumerate(holdings):
        x = _bits(state[holder] if offset is None else state[holder][offset])
        batches[labels, x.dtype, -1 if x.size < _SMALL else number].append(x)
    distance = jnp.uint32(0)
    for (labels, *_), xs in batches.items():
        x = xs[0] if len(xs) == 1 else jnp.concatenate([x.ravel() for x in xs])
        groups = _as_groups(labels)
        distance |= _compare_p.bind(x, group=groups) if groups else _sift_p.bind(x, labels=labels)
    return distance


def _trusted(state: Mapping[Key, Array]) -> Array:
    return assume_equal_p.bind(state[Signal.TRUSTED])


def _unless(is_skipped: Array, compare: Callable[[], Array]) -> Array:
    return lax.cond(is_skipped, lambda: jnp.uint32(0), compare)


def _as_groups(labels: Labels) -> Groups | None:
    classes = classes_of(labels)
    groups = Groups(len(labels), classes[0][1] - classes[0][0], len(classes[0]))
    fits = len(labels) % (groups.stride * groups.size) == 0
    return groups if fits and groups.members().tolist() == classes else None


def _bits(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    return x.astype(jnp.uint8) if x.dtype == bool else x.view(f"u{x.dtype.itemsize}")


def _distance(dtype: np.dtype, these: Array, those: Array) -> Array:
    """Return 0 if two values' bits are equal, and otherwise the largest difference, or at least 1.

    For floats the result is the bits of a float32, so that a NaN compares as the largest.
    """
    if jnp.issubdtype(dtype, jnp.inexact):
        x, y = (widened(bits.view(jnp.finfo(dtype).dtype)) for bits in (these, those))
        gaps = (x - y).astype(jnp.float32).view(jnp.uint32) & np.uint32(2**31 - 1)
        gaps = lax.select(these != those, gaps, jnp.zeros_like(gaps))
    else:
        x, y = (bits if dtype.kind == "b" else bits.view(dtype) for bits in (these, those))
        gaps = (lax.max(x, y) - lax.min(x, y)).view(these.dtype).astype(jnp.uint32)
    # On a CPU, XLA computes this two-operand reduction in one pass over the data. It needs several
    # passes for a one-operand reduction, with `abs`, or if both came from `these != those`.
    largest, flipped = lax.reduce(
        (gaps, these ^ those),
        (np.uint32(0), these.dtype.type(0)),
        lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1]),
        range(these.ndim),
    )
    return lax.max(largest, (flipped != 0).astype(jnp.uint32))


def _compare(transport: Transport, x: Array, *, group: Groups) -> Array:
    return transport.compare(functools.partial(_distance, x.dtype), _bits(x), group)


def _sift(transport: Transport, x: Array, *, labels: Labels) -> Array:
    """Return each replica's distance from its group's first, for groups with no constant stride."""
    replica, bits = transport.replica(), _bits(x)
    is_first = jnp.asarray(labels, jnp.int32)[replica] == replica
    first = transport.add_within(jnp.where(is_first, bits, 0), classes_of(labels))
    return _distance(x.dtype, bits, first)


def _disagree(transport: Transport, condition: Array, *, group: Groups) -> Array:
    votes = transport.gather(condition.astype(jnp.int32), group)
    return votes.min() != votes.max()


def _scalar(dtype: type) -> Any:
    return lambda *_, **__: ShapedArray((), np.dtype(dtype))


_compare_p = define("replicated_compare", _compare, _scalar(np.uint32))
_sift_p = define("replicated_compare_within", _sift, _scalar(np.uint32))
_disagree_p = define("replicated_disagree", _disagree, _scalar(np.bool_))
