"""Following a program's counters before it runs, to find the remote offsets that need no check.

A program that has no check cannot fail, so it need not keep what it would take to undo a run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from xljax.analysis.interpreter import Analysis, remote_offsets
from xljax.ir.aliasing import Aliases, targets_of
from xljax.ir.op import Op
from xljax.ir.operator import Operator, View
from xljax.ir.schedule import Schedules, by_phase
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.arithmetic import Add, Div, Fmod, IncrementMod, Mul, Negate, Sub
from xljax.ops.casts import Cast
from xljax.ops.copies import Init, Move

Known: TypeAlias = int | None
"""The value of a tensor that is one integer, if it is certain."""


def doubtful_offsets(schedules: Schedules) -> set[tuple[RemoteBuffer, Tensor]]:
    """Return the offsets that may be out of range, each with its buffer."""
    uses = (use for ops in schedules.values() for op in ops for use in remote_offsets(op))
    if all(isinstance(offset, Constant) for _, offset in uses):
        return set()
    aliases = Aliases()

    def matters(op: Op) -> bool:
        # A larger tensor has a known value too if a call has joined equal counters into it.
        roots = (root for t in targets_of(op) for root in aliases.roots(t))
        acts = op.operator.callees or op.operator.writes or remote_offsets(op)
        return bool(acts) or any(map(_is_counter, roots))

    counters = _Counters({graph: [*filter(matters, ops)] for graph, ops in schedules.items()})
    for ops in by_phase(counters.schedules[counters.main]).values():
        counters.follow(ops, counters.start())
    return counters.doubtful


class _Counters(Analysis[Known]):
    fixed = unknown = None

    def __init__(self, schedules: Schedules) -> None:
        super().__init__(schedules)
        self.doubtful: set[tuple[RemoteBuffer, Tensor]] = set()

    def join(self, first: Known, second: Known) -> Known:
        return first if first == second else None

    def chosen(self, fact: Known, by: Known) -> Known:
        return fact

    def constant(self, t: Constant) -> Known:
        return _as_held(t, t.host_data.item()) if _is_counter(t) else None

    def counter(self, number: int) -> Known:
        return number

    def unrolls(self, number: int) -> bool:
        return self._budget > 0

    def compute(self, op: Op, inputs: Sequence[Known]) -> list[Known]:
        value = _arithmetic(op.operator, inputs)
        return [_as_held(t, value) for t in targets_of(op)]

    def observe(self, op: Op, inputs: Sequence[Known], targets: Sequence[Known]) -> None:
        for buffer, offset in remote_offsets(op):
            value = inputs[op.indices_of(offset)[0]]
            if value is None or not 0 <= value < buffer.entries:
                self.doubtful.add((buffer, offset))


def _arithmetic(operator: Operator, inputs: Sequence[Known]) -> Known:
    match operator, *inputs:
        case (Init(),):
            return 0
        case View() | Move() | Cast(), int(x):
            return x
        case Negate(), int(x):
            return -x
        case Add(), int(x), int(y):
            return x + y
        case Sub(), int(x), int(y):
            return x - y
        case Mul(), int(x), int(y):
            return x * y
        case Div(), int(x), int(y) if x >= 0 and y > 0:
            return x // y
        case Fmod(), int(x), int(y) if x >= 0 and y > 0:
            return x % y
        case IncrementMod(increment=y, modulus=modulus), int(x):
            is_plain = min(x, y) >= 0 and x + y < 2**31 and 1 <= modulus < 2**31
            return (x + int(y)) % int(modulus) if is_plain else None
    return None


def _is_counter(t: Tensor) -> bool:
    return t.nelms == 1 and t.dtype.is_int


def _as_held(t: Tensor, value: Known) -> Known:
    """Return `value` if `t` is a counter that holds it without overflow, and otherwise None."""
    if value is None or not _is_counter(t):
        return None
    limits = np.iinfo(t.dtype.as_numpy())
    return value if max(limits.min, -(2**31)) <= value <= min(limits.max, 2**31 - 1) else None
