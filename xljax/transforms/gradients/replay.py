"""Computing forward values again, in another graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from xljax.errors import ProgramError
from xljax.ir.aliasing import fold
from xljax.ir.editing.copying import Copier
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import ops_called_by
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call


def check_not_modifying(graph: Graph) -> None:
    """Raise if an op overwrites a tensor. Gradients need each tensor to have just one value."""
    for op in graph.ops:
        for index in op.operator.writes:
            raise ProgramError(
                f"The graph {graph.id} contains a modifying op: {op.describe()} overwrites "
                f"{op.operand(index).describe()}, and in-place modifying ops cannot be "
                "differentiated. Use the form that returns a new tensor, and pass inputs by value."
            )


class Replay:
    """Copies into `graph`, on demand, just the ops that a forward tensor depends on.

    The forward tensors for which `is_given` holds are not computed, but taken from `given`.
    """

    def __init__(
        self, graph: Graph, is_given: Callable[[Tensor], bool], given: Callable[[Tensor], Tensor]
    ) -> None:
        self._graph, self._is_given, self._given = graph, is_given, given
        self._values: dict[Tensor, Tensor] = {}
        self._copies: dict[Op, Callable[[int], Tensor]] = {}

    def value(self, t: Tensor) -> Tensor:
        """Return the tensor of our graph that holds the value of a forward one."""
        return fold(t, self._values, self._needs, self._compute)

    def _needs(self, t: Tensor) -> list[Tensor]:
        return [] if self._is_given(t) or t.producer is None else t.producer.operands

    def _compute(self, t: Tensor, operands: list[Tensor]) -> Tensor:
        if isinstance(t, Constant):
            return Copier(self._graph).tensor(t)
        if self._is_given(t) or (op := t.producer) is None:
            return self._given(t)
        if op not in self._copies:
            self._copies[op] = self._copy(op, operands, t)
        return self._copies[op](t.output_index)

    def _copy(self, op: Op, operands: list[Tensor], wanted: Tensor) -> Callable[[int], Tensor]:
        if (transfer := next(transfers_in(op), None)) is None:
            copier = Copier(self._graph, dict(zip(op.operands, operands)))
            return copier.op(op, settings=op.settings._replace(scope=())).results.__getitem__
        if not isinstance(op.operator, Call):
            raise ProgramError(
                f"{wanted.describe()} cannot be recomputed for a gradient, as that would repeat "
                f"{transfer.describe()}. Make the transfer outside, and pass the value in."
            )
        # Inline only the callee's ops that are needed, since those may not include its transfers.
        callee = op.operator.graph
        check_not_modifying(callee)
        arguments = dict(zip(callee.inputs, operands))
        inner = Replay(self._graph, arguments.__contains__, arguments.__getitem__)
        return lambda index: inner.value(callee.outputs[index])


def transfers_in(op: Op) -> Iterator[Op]:
    """Yield the ops that use a stream or remote buffer when this one runs."""
    return (other for other in (op, *ops_called_by(op)) if other.operator.resources)
