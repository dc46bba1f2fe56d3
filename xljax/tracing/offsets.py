"""Following a program's counters before it runs, to find the remote offsets that need no check.

A program that has no check cannot fail, so it need not copy its variables to undo a run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from xljax.ir.aliasing import Aliases, is_view, targets_of
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator, View
from xljax.ir.remote import RemoteBuffer
from xljax.ir.tensor import Tensor
from xljax.ir.variables import Constant
from xljax.ops.arithmetic import Add, Div, Fmod, IncrementMod, Mul, Negate, Sub
from xljax.ops.casts import Cast
from xljax.ops.control_flow.operators import LOOP_HEADER, Call, Conditional, Repeat
from xljax.ops.copies import Init, Move
from xljax.ops.exchange import RemoteExchange, transfers_of

Known: TypeAlias = int | None
"""The value of a tensor that is one integer, if it is certain."""
Use: TypeAlias = tuple[RemoteBuffer, Tensor]

_BUDGET = 100_000
"""How many ops to follow. After that, all that a loop changes counts as unknown."""


def doubtful_offsets(schedules: Mapping[Graph, Sequence[Op]]) -> set[Use]:
    """Return the offsets that may be out of range, given all graphs with the main one last."""
    uses = (use for ops in schedules.values() for op in ops for use in _uses(op))
    if all(isinstance(offset, Constant) for _, offset in uses):
        return set()
    rehearsal = _Rehearsal(schedules)
    *_, main = rehearsal.schedules.values()
    for phase in {op.phase for op in main}:
        rehearsal.run([op for op in main if op.phase is phase], {})
    return rehearsal.doubtful


def _uses(op: Op) -> list[Use]:
    return [
        (transfer.operator.buffer, transfer.inputs(op)[1])
        for transfer in transfers_of(op)
        if isinstance(transfer.operator, RemoteExchange)
    ]


class _Rehearsal:
    """Runs what a program does to single integers, as the tracer would."""

    def __init__(self, schedules: Mapping[Graph, Sequence[Op]]) -> None:
        self.doubtful: set[Use] = set()
        self._aliases = Aliases()
        self.schedules = {g: [*filter(self._matters, ops)] for g, ops in schedules.items()}
        self._calls: dict[tuple[Graph, tuple[Known, ...]], tuple[list[Known], list[Known]]] = {}
        self._budget = _BUDGET

    def run(self, ops: Sequence[Op], values: dict[Tensor, Known]) -> None:
        """Follow ops, and update the values of the tensors that own storage."""
        self._budget -= 1 + len(ops)
        for op in ops:
            for buffer, offset in _uses(op):
                if (value := self._read(offset, values)) is None or not 0 <= value < buffer.entries:
                    self.doubtful.add((buffer, offset))
            new = self._evaluate(op.operator, [self._read(t, values) for t in op.inputs])
            targets = targets_of(op)
            for t, value in zip(targets, new or [None] * len(targets), strict=True):
                roots = self._aliases.roots(t)
                is_certain = len(roots) == 1 and _holds(t, value)
                values.update(dict.fromkeys(roots, value if is_certain else None))

    def _matters(self, op: Op) -> bool:
        if is_view(op):
            return False
        roots = (root for t in targets_of(op) for root in self._aliases.roots(t))
        return bool(op.operator.callees or _uses(op)) or any(map(_is_counter, roots))

    def _read(self, t: Tensor | None, values: Mapping[Tensor, Known]) -> Known:
        if t is None or not _is_counter(t):
            return None
        root, *others = self._aliases.roots(t)
        if others or not _is_counter(root):
            return None
        value = root.host_data.item() if isinstance(root, Constant) else values.get(root)
        return value if _holds(t, value) else None

    def _evaluate(self, operator: Operator, inputs: list[Known]) -> list[Known] | None:
        """Return the new values of an op's targets, or None if all are unknown."""
        match operator:
            case Call():
                outputs, final = self._call(operator.graph, inputs)
                return outputs + [final[index] for index in operator.modified]
            case Repeat():
                return self._repeat(operator, inputs)
            case Conditional():
                first, second = (
                    self._call(callee.graph, inputs[callee.first_input :])[0]
                    for callee in operator.callees
                )
                return [a if a == b else None for a, b in zip(first, second)]
        return None if (value := _compute(operator, inputs)) is None else [value]

    def _call(self, graph: Graph, arguments: list[Known]) -> tuple[list[Known], list[Known]]:
        """Return a graph's outputs and its inputs' final values."""
        values = dict(zip(graph.inputs, arguments))
        if (key := (graph, tuple(values.values()))) not in self._calls:
            self.run(self.schedules[graph], values)
            outputs = [self._read(t, values) for t in graph.outputs]
            self._calls[key] = outputs, [self._read(t, values) for t in graph.inputs]
        return self._calls[key]

    def _repeat(self, loop: Repeat, inputs: list[Known]) -> list[Known]:
        carried = slice(LOOP_HEADER, LOOP_HEADER + loop.carried)
        counts = bool(loop.graph.inputs[0].consumers)
        now, final = [0 if counts else None, *inputs[1:]], inputs
        for number in range(loop.count):
            self._budget -= 1
            outputs, final = self._call(loop.graph, now)
            after = [final[i] if i in loop.modified else value for i, value in enumerate(now)]
            after[0] = None if now[0] is None else number + 1
            after[carried] = outputs[1 : 1 + loop.carried]
            if self._budget < 0:
                after = [new if new == old else None for new, old in zip(after, now)]
            if after == now:
                break
            now = after
        stacked = [None] * (len(loop.graph.outputs) - 1 - loop.carried)
        return [*now[carried], *stacked, *(final[index] for index in loop.modified)]


def _compute(operator: Operator, inputs: list[Known]) -> Known:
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


def _holds(t: Tensor, value: Known) -> bool:
    """Return whether a tensor takes a value as it is, without wrapping around."""
    if value is None or not _is_counter(t):
        return False
    limits = np.iinfo(t.dtype.as_numpy())
    return max(limits.min, -(2**31)) <= value <= min(limits.max, 2**31 - 1)
