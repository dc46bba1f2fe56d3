"""Live views of the ops that call graphs, which relate the caller's tensors to the callee's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from xljax.errors import ProgramError
from xljax.ir.aliasing import is_written
from xljax.ir.building.promotion import needs_cast
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.arguments import copy_back
from xljax.ops.control_flow.operators import Repeat
from xljax.ops.control_flow.rewiring import set_modified


class CallSiteInfo:
    """One call of a graph. It shows later changes, such as outputs that `autodiff` adds."""

    def __init__(self, op: Op) -> None:
        self._op = op

    @property
    def called_graph(self) -> Any:
        """The graph that is called."""
        return self._op.operator.callees[0].graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that are passed in."""
        return tuple(self._op.operands)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that receive the outputs."""
        return tuple(self._op.results)

    def parent_input(self, idx: int) -> Tensor:
        """Return the caller's tensor at an input index."""
        return self._op.operand(idx)

    def parent_output(self, idx: int) -> Tensor:
        """Return the caller's tensor at an output index."""
        return self.outputs[self._within(idx, len(self.outputs), "output")]

    def graph_to_parent_input_index(self, idx: int) -> int:
        """Return the op's input index for one of the graph's."""
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the graph's input index for one of the op's."""
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        """Return the op's output index for one of the graph's."""
        return idx - self._op.operator.callees[0].first_output

    def parent_to_graph_output_index(self, idx: int) -> int:
        """Return the graph's output index for one of the op's."""
        return idx + self._op.operator.callees[0].first_output

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """Return the caller's tensor for an input of the called graph, or else for an output."""
        return self._parents_of([graph_tensor])[0]

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """Return the first input of the called graph that a tensor is passed to."""
        for index in self._op.indices_of(parent_tensor):
            if (parameter := self._op.parameter_at(index)) is not None:
                return parameter
        raise ValueError(f"{parent_tensor!r} is not passed to a graph by {self._op.describe()}.")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Pass a tensor by reference at this site: copy it back when the call ends.

        With `infer_modified_regions`, do so only if the graph writes to that input.
        """
        op = self._op
        passed = parent_tensor if op.indices_of(parent_tensor) else self._cast_of(parent_tensor)
        self._set_modified(passed, infer_modified_regions)
        if passed is not parent_tensor and {*op.indices_of(passed)} & {*op.operator.writes}:
            with op.graph:
                op.graph.order(op, copy_back(passed, parent_tensor))

    def _cast_of(self, t: Tensor) -> Tensor:
        """Return the cast that `building.promotion` has passed in a tensor's place, or else it."""
        for passed in self.inputs:
            op = passed.producer
            if (
                op
                and op.operator.name == "cast"
                and op.operand(0) is t
                and needs_cast(t, passed.dtype)
            ):
                return passed
        return t

    def _set_modified(self, parent_tensor: Tensor, infer_modified_regions: bool) -> None:
        self.parent_to_graph(parent_tensor)  # which raises unless it is passed
        op, marked = self._op, []
        for graph, first, _ in op.operator.callees:
            own = [i for i in op.indices_of(parent_tensor) if 0 <= i - first < len(graph.inputs)]
            if own[1:]:
                raise ProgramError(
                    f"{parent_tensor.describe()} is passed twice to {op.describe()}, "
                    "so it cannot be marked as modified."
                )
            marked += [(index, graph.inputs[index - first]) for index in own]
        for index, parameter in marked:
            if not infer_modified_regions or op.operator.feeds_back(index) or is_written(parameter):
                set_modified(op, index)

    def _parents_of(self, graph_tensors: Iterable[Tensor]) -> list[Tensor]:
        parents = self._parents()
        try:
            return [parents[t] for t in graph_tensors]
        except KeyError as missing:
            raise ValueError(
                f"{missing} is not an input or output of the graph "
                f"that {self._op.describe()} calls."
            ) from None

    def _parents(self) -> dict[Tensor, Tensor]:
        """Return the caller's tensor for each input and output. The first match wins."""
        pairs: list[tuple[Tensor, Tensor | None]] = []
        for graph, first_input, _ in self._op.operator.callees:
            pairs += zip(graph.inputs, self._op.inputs[first_input:])
        for graph, _, first_output in self._op.operator.callees:
            pairs += zip(graph.outputs[first_output:], self.outputs)
        return {inner: outer for inner, outer in reversed(pairs) if outer is not None}

    def _within(self, index: int, count: int, what: str) -> int:
        if not 0 <= index < count:
            raise IndexError(f"{self._op.describe()} has no {what} {index}.")
        return index

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self._op.describe()} of {self.called_graph!r}]"


class LoopSiteInfo(CallSiteInfo):
    """One loop. Its `called_graph` wraps the body, and has two further leading inputs."""

    def __init__(self, op: Op, body_call: Op) -> None:
        super().__init__(op)
        self._body = CallSiteInfo(body_call)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        assert isinstance(self._op.operator, Repeat)
        return super().outputs[: self._op.operator.carried]

    def _set_modified(self, parent_tensor: Tensor, infer_modified_regions: bool) -> None:
        parameter = self.parent_to_graph(parent_tensor)
        if len(self._op.indices_of(parent_tensor)) == 1:
            self._body.set_parent_input_modified(parameter, infer_modified_regions)
        super()._set_modified(parent_tensor, infer_modified_regions)

    def _parents(self) -> dict[Tensor, Tensor]:
        parents = super()._parents()
        body = self._body._parents()
        return parents | {inner: parents[t] for inner, t in body.items() if t in parents}


class ConditionalSiteInfo(CallSiteInfo):
    """One conditional. Its inputs are the condition, the then-branch's and the else-branch's."""

    @property
    def called_graph(self) -> tuple[Graph, Graph]:
        """The then-branch and the else-branch."""
        first, second = self._op.operator.callees
        return first.graph, second.graph

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Return whether one of the op's inputs goes to the then-branch or the else-branch."""
        if self._within(idx, len(self._op.inputs), "input") == 0:
            raise IndexError(f"Input 0 of {self._op.describe()} is the condition, in no branch.")
        return idx < self._op.operator.callees[1].first_input

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the op's input index for one of a branch's."""
        branch, first_input, _ = self._op.operator.callees[not then_branch]
        return first_input + self._within(idx, len(branch.inputs), "branch input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the index that one of the op's inputs has in the branch that it goes to."""
        in_else_branch = not self.is_parent_index_in_then_branch(idx)
        return idx - self._op.operator.callees[in_else_branch].first_input

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the op's output index for one of a branch's, which is the same."""
        return self._within(idx, len(self.outputs), "output")

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return a branch's output index for one of the op's, which is the same."""
        return self._within(idx, len(self.outputs), "output")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = True
    ) -> None:
        """Pass a tensor by reference at this site, to each branch that takes it.

        With `infer_modified_regions`, do so only for a branch that writes to that input.
        """
        super().set_parent_input_modified(parent_tensor, infer_modified_regions)
