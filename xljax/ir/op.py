"""Ops: the nodes of a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from xljax.ir.settings import Settings

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.operator import Operator
    from xljax.ir.tensor import Tensor


class Op:
    """One use of an operator. Edit its connections only through the graph's methods."""

    def __init__(self, graph: Graph, op_id: int, operator: Operator, settings: Settings) -> None:
        self.graph = graph
        self.id = op_id
        """A number that is unique in the Ir, and higher for ops that were made later."""
        self.operator = operator
        self.placement, self.phase, self.scope, self.source = settings
        self.position: tuple[int, ...] = (op_id,)
        """The op's place in program order. An op that replaces another takes over its position."""
        self.inputs: list[Tensor | None] = []
        self.outputs: list[Tensor | None] = []
        self.after: dict[Op, None] = {}
        """The ops that must run first although no tensor says so."""
        self.before: dict[Op, None] = {}
        """The ops that have this one in `after`."""
        self.in_sequence = False
        """Whether the op has joined an `in_sequence` block."""
        self.is_clone = False
        """Whether the op is a clone. It may lack ordering edges, so it is never ambiguous."""
        self.announced = False
        """Whether the graph's hooks have been called with this op."""
        self._indices: dict[Tensor, dict[int, None]] = {}

    @property
    def settings(self) -> Settings:
        """The op's placement, phase, name scope and source line, to give to a related op."""
        return Settings(self.placement, self.phase, self.scope, self.source)

    @property
    def operands(self) -> list[Tensor]:
        """The input tensors, without the Nones of inputs that are not connected."""
        return [t for t in self.inputs if t is not None]

    @property
    def results(self) -> list[Tensor]:
        """The output tensors. This is `outputs`, typed for a valid op, where none is None."""
        return cast("list[Tensor]", self.outputs)

    def input_at(self, index: int) -> Tensor | None:
        """Return an input, or None for a gap or an index out of range."""
        return self.inputs[index] if 0 <= index < len(self.inputs) else None

    def output_at(self, index: int) -> Tensor | None:
        """Return an output, or None for a gap or an index out of range."""
        return self.outputs[index] if 0 <= index < len(self.outputs) else None

    def operand(self, index: int) -> Tensor:
        """Return the input at `index`. Raises IndexError if it is not connected."""
        if (tensor := self.input_at(index)) is None:
            raise IndexError(f"{self.describe()} has no input {index}.")
        return tensor

    def indices_of(self, tensor: Tensor) -> list[int]:
        """Return the indices at which a tensor is an input."""
        return sorted(self._indices.get(tensor, ()))

    def parameter_at(self, index: int) -> Tensor | None:
        """Return the input of a called graph that an input of the op feeds, if any."""
        for graph, first_input, _ in reversed(self.operator.callees):
            if index >= first_input:
                return graph.input_at(index - first_input)
        return None

    def predecessors(self) -> list[Op]:
        """Return the ops that are guaranteed to run directly before this one."""
        return [*(t.producer for t in self.operands if t.producer is not None), *self.after]

    def describe(self) -> str:
        """Return the op's name and source line, as error messages give them."""
        return f"`{self.operator.name}` ({self.source})"

    def __repr__(self) -> str:
        return f"Op[{self.id} {self.operator.name} {self.source}]"
