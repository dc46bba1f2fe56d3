"""The operators that run other graphs. They have no `apply`: `xljax.tracing` runs them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Callee, Operator
from xljax.ir.schedule import ops_called_by
from xljax.ir.settings import ExecutionContext
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.streams import Stream
from xljax.ir.tensor import Tensor

LOOP_HEADER = 2
"""A loop's graph takes the iteration number and a condition before the user's inputs."""


@dataclass(frozen=True)
class Calling(Operator):
    """An operator that copies its inputs into a graph, runs it and copies the outputs out."""

    modified: tuple[int, ...] = field(default=(), kw_only=True)
    """The inputs that are copied back afterwards."""
    operands: ClassVar[tuple[str, ...]] = ("input",)
    unplaced = ("input", "cond")

    @property
    def writes(self) -> Sequence[int]:
        return self.modified

    def copied_back(self, callee: Callee) -> dict[int, int]:
        """Map the op's index of each input that `callee` copies back to its index in that graph."""
        first, count = callee.first_input, len(callee.graph.inputs)
        return {index: index - first for index in self.modified if 0 <= index - first < count}

    def validate(self, op: Op) -> None:
        if op.phase is ExecutionContext.Normal:
            return
        for inner in ops_called_by(op):
            if any(isinstance(resource, Stream) for resource in inner.operator.resources):
                raise ProgramError(
                    f"Streams carry data only during a run, but {inner.describe()} "
                    f"is reached in {op.phase.name}."
                )

    def result_spec(self, index: int) -> TensorSpec | None:
        result = self._result(self.callees[0], index)
        return None if result is None else result.spec

    def output_name(self, index: int, inputs: Sequence[Any]) -> str:
        results = (self._result(callee, index) for callee in self.callees)
        return "_or_".join(t.name for t in results if t is not None)

    def _result(self, callee: Callee, index: int) -> Tensor | None:
        return callee.graph.output_at(callee.first_output + index)

    def result_specs(self) -> list[TensorSpec]:
        """Return the specs of all outputs, which follow from the called graphs alone."""
        specs: list[TensorSpec] = []
        while (spec := self.result_spec(len(specs))) is not None:
            specs.append(spec)
        return specs


@dataclass(frozen=True)
class Call(Calling):
    graph: Graph
    isolated: bool = False
    """Whether XLA must run the graph at this point, and share no work with the caller."""

    @property
    def callees(self) -> Sequence[Callee]:
        return (Callee(self.graph),)

    def infer(self, *arguments: TensorSpec | None) -> list[TensorSpec]:
        check_arguments(self.graph, self.graph.inputs, arguments)
        return self.result_specs()


@dataclass(frozen=True)
class Repeat(Calling):
    """Runs a graph `count` times.

    The graph's inputs are the `LOOP_HEADER`, the `carried` values and then the others. The op's
    inputs have the same indices, so its first two are unconnected. The graph's outputs are the
    condition, the next carried values, and any that are to be stacked over all iterations.
    """

    graph: Graph
    count: int
    carried: int
    optional = ("input",)

    @property
    def callees(self) -> Sequence[Callee]:
        return (Callee(self.graph, first_output=1),)

    def feeds_back(self, index: int) -> bool:
        return LOOP_HEADER <= index < LOOP_HEADER + self.carried

    def result_spec(self, index: int) -> TensorSpec | None:
        spec = super().result_spec(index)
        if spec is None or index < self.carried:
            return spec
        return TensorSpec((self.count, *spec.shape), spec.dtype)

    def infer(self, *arguments: TensorSpec | None) -> list[TensorSpec]:
        parameters = self.graph.inputs[LOOP_HEADER:]
        check_arguments(self.graph, parameters, arguments[LOOP_HEADER:])
        check_carried(parameters, self.graph.outputs[1 : 1 + self.carried])
        return self.result_specs()


@dataclass(frozen=True)
class Conditional(Calling):
    """Runs one of two graphs. The inputs are the condition, then those of each graph.

    Only the `modified` inputs of the graph that runs are copied back. They may share storage with
    those of the other.
    """

    then_branch: Graph
    else_branch: Graph
    then_count: int
    operands = ("cond", "input")

    @property
    def callees(self) -> Sequence[Callee]:
        return Callee(self.then_branch, 1), Callee(self.else_branch, 1 + self.then_count)

    def result_spec(self, index: int) -> TensorSpec | None:
        return None if self.else_branch.output_at(index) is None else super().result_spec(index)

    def infer(self, cond: TensorSpec, *arguments: TensorSpec | None) -> list[TensorSpec]:
        if cond.nelms != 1 or not (cond.dtype is dtypes.bool or cond.dtype.is_int):
            raise ProgramError("The condition must be one boolean.")
        first, second = self.then_branch, self.else_branch
        if len(first.outputs) != len(second.outputs):
            raise ValueError(
                f"The branches must have the same number of outputs, but {first.describe()} has "
                f"{len(first.outputs)} and {second.describe()} has {len(second.outputs)}."
            )
        check_arguments(first, first.inputs, arguments[: self.then_count])
        check_arguments(second, second.inputs, arguments[self.then_count :])
        _check_alike(first.outputs, second.outputs, "The branches' outputs must match, unlike")
        return self.result_specs()


def check_arguments(
    graph: Graph, parameters: Sequence[Tensor], arguments: Sequence[TensorSpec | None]
) -> None:
    """Raise unless the arguments have exactly the specs of a graph's inputs."""
    if len(arguments) > len(parameters):
        raise ProgramError(f"{graph.describe()} takes only {len(parameters)} inputs.")
    for parameter, argument in itertools.zip_longest(parameters, arguments):
        if argument != parameter.spec:
            raise ProgramError(
                f"The input {parameter.describe()} of {graph.describe()} is given "
                f"{argument or 'nothing'}. Arguments must match exactly: none is broadcast or cast."
            )


def check_carried(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Raise unless each output of a loop's body can be the next iteration's input."""
    _check_alike(
        outputs, inputs, "Output i of a loop feeds its input i, so they must match, unlike"
    )


def _check_alike(these: Sequence[Tensor], those: Sequence[Tensor], problem: str) -> None:
    for this, that in zip(these, those):
        if (this.shape, this.dtype) != (that.shape, that.dtype):
            raise ProgramError(f"{problem} {this.describe()} and {that.describe()}.")
