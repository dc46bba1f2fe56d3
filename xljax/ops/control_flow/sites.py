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
    """One call of a graph, which relates the caller's tensors to those of the called graph.

    `call_with_info` and `repeat_with_info` return it. The "parent" is the graph that holds the
    call. The object is a live view, so it shows later changes, such as outputs that `autodiff`
    adds.
    """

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
        """Return the caller's tensor at the op's input index `idx`, or raise IndexError.

        A loop's input indices start at 2.
        """
        return self._op.operand(idx)

    def parent_output(self, idx: int) -> Tensor:
        """Return the caller's tensor at the output index `idx`, or raise IndexError."""
        return self.outputs[self._within(idx, len(self.outputs), "output")]

    def graph_to_parent_input_index(self, idx: int) -> int:
        """Return the op's input index for the called graph's input `idx`, which is the same."""
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the called graph's input index for the op's input `idx`, which is the same."""
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        """Return the op's output index for the called graph's output `idx`.

        It is the same for a call, and one less for a loop, whose graph returns a condition first.
        """
        return idx - self._op.operator.callees[0].first_output

    def parent_to_graph_output_index(self, idx: int) -> int:
        """Return the called graph's output index for the op's output `idx`.

        It is the same for a call, and one more for a loop, whose graph returns a condition first.
        """
        return idx + self._op.operator.callees[0].first_output

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """Return the caller's tensor for `graph_tensor`, an input or output of the called graph.

        For a tensor that is both, the result is the caller's input.

        Raises:
            ValueError: If `graph_tensor` is neither.
        """
        return self._parents_of([graph_tensor])[0]

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """Return the first input of the called graph that `parent_tensor` is passed to.

        Raises:
            ValueError: If this call does not pass `parent_tensor`.
        """
        for index in self._op.indices_of(parent_tensor):
            if (parameter := self._op.parameter_at(index)) is not None:
                return parameter
        raise ValueError(f"{parent_tensor!r} is not passed to a graph by {self._op.describe()}.")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Pass a tensor by reference at this site, so that it is copied back when the call ends.

        Args:
            parent_tensor: One of the caller's tensors that this call passes in.
            infer_modified_regions: Whether to do so only if the graph writes to that input, or a
                loop carries it.

        Raises:
            ValueError: If this call does not pass `parent_tensor`.
            ProgramError: If it passes it twice.

        Examples:
            >>> with xljax.Ir().main_graph as main:
            ...     x = xljax.variable(1)
            ...     site = ops.call_with_info(main.ir.create_graph(lambda t: ops.add_(t, t), x), x)
            ...     site.set_parent_input_modified(x)
            >>> with xljax.Session(main.ir) as session:
            ...     _ = session.run()
            >>> int(session.get_tensor_data(x))
            2
        """
        op = self._op
        passed = parent_tensor if op.indices_of(parent_tensor) else self._cast_of(parent_tensor)
        self._set_modified(passed, infer_modified_regions)
        if passed is not parent_tensor and {*op.indices_of(passed)} & {*op.operator.writes}:
            with op.graph:
                op.graph.order(op, copy_back(passed, parent_tensor))

    def _cast_of(self, t: Tensor) -> Tensor:
        """Return the cast that `building.promotion` passed in place of `t`, or else `t` itself."""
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
    """The call site of a loop. Its `called_graph` wraps the body, and has two extra inputs."""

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
    """The call site of a conditional, as `conditional_with_info` returns it.

    The op's inputs are the condition, then those of the then-branch, then those of the else-branch.
    The methods that convert an index raise IndexError if it is out of range.
    """

    @property
    def called_graph(self) -> tuple[Graph, Graph]:
        """The then-branch and the else-branch."""
        first, second = self._op.operator.callees
        return first.graph, second.graph

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Return True if the op's input `idx` goes to the then-branch, and False for the other.

        Raises:
            IndexError: If `idx` is out of range or is 0, which is the condition.
        """
        if self._within(idx, len(self._op.inputs), "input") == 0:
            raise IndexError(f"Input 0 of {self._op.describe()} is the condition, in no branch.")
        return idx < self._op.operator.callees[1].first_input

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the op's input index for input `idx` of the branch that `then_branch` selects."""
        branch, first_input, _ = self._op.operator.callees[not then_branch]
        return first_input + self._within(idx, len(branch.inputs), "branch input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the index that the op's input `idx` has in the branch that it goes to."""
        in_else_branch = not self.is_parent_index_in_then_branch(idx)
        return idx - self._op.operator.callees[in_else_branch].first_input

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the op's index for a branch's output `idx`: the same, for any `then_branch`."""
        return self._within(idx, len(self.outputs), "output")

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return a branch's index for the op's output `idx`: the same, for any `then_branch`."""
        return self._within(idx, len(self.outputs), "output")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = True
    ) -> None:
        """Pass a tensor by reference at this site, to each branch that takes it.

        Args:
            parent_tensor: One of the caller's tensors that is passed to a branch.
            infer_modified_regions: Whether to do so only for a branch that writes to that input.

        Raises:
            ValueError: If `parent_tensor` is passed to neither branch.
            ProgramError: If it is passed twice to one branch.
        """
        super().set_parent_input_modified(parent_tensor, infer_modified_regions)
