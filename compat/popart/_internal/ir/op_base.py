"""What all low-level ops offer.

A low-level op is xljax's own `Op`, so that hooks and lists hand out the same object. PopART's
classes are never instantiated: `isinstance` asks which of them stands for the op's operator, and
the op borrows that class's methods.
"""

from __future__ import annotations

from types import FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import xljax.ir.op
from popart._internal.ir import raw_ops
from popart._internal.ir.graph import Graph
from popart._internal.ir.op_names import name_of
from popart._internal.ir.tensor import Tensor
from xljax import TileSet
from xljax.errors import ProgramError
from xljax.ir.aliasing import is_written
from xljax.ops.control_flow.operators import Repeat

CLASSES: dict[str, type[Op]] = {}
"""PopART's op classes, by their paths from `popart._internal.ir.op`."""

if TYPE_CHECKING:
    _Self = xljax.ir.op.Op
else:
    _Self = object


def class_of(op: xljax.ir.op.Op) -> type[Op]:
    return CLASSES.get(name_of(op.operator).path, Op)


class _ByOperator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, xljax.ir.op.Op) and issubclass(class_of(instance), cls)


class Op(_Self, metaclass=_ByOperator):
    def opType(self) -> str:
        return raw_ops.type_of(self)

    def connectInTensor(self, index: int, tensorId: str) -> None:
        raw_ops.connect_input(self, index, tensorId)

    def connectOutTensor(self, index: int, tensorId: str) -> None:
        raw_ops.connect_output(self, index, tensorId)

    def createAndConnectOutTensor(self, index: int, tensorId: str) -> None:
        raw_ops.create_output(self, index, tensorId)

    def disconnectInTensor(self, inIndex: int) -> None:
        self.graph.disconnect(self, inIndex)

    def disconnectAllInputs(self) -> None:
        for index in range(len(self.inputs)):
            self.graph.disconnect(self, index)

    def disconnectAllOutputs(self) -> None:
        self.graph.disconnect_outputs(self)

    def setup(self) -> None:
        raw_ops.set_up(self)

    def cloneIntoGraph(self, graph: Graph) -> xljax.ir.op.Op:
        return raw_ops.clone(self, Graph.unwrap(graph))

    def getGraph(self) -> Graph:
        return Graph.of(self.graph)

    def getCalledGraphs(self) -> list[Graph]:
        return [Graph.of(callee.graph) for callee in self.operator.callees]

    def hasInput(self, index: int) -> bool:
        return self.input_at(index) is not None

    def hasOutput(self, index: int) -> bool:
        return self.output_at(index) is not None

    def hasInputTensor(self, tensor: Tensor) -> bool:
        return self in Tensor.unwrap(tensor).consumers

    def inIndex(self, tensor: Tensor) -> int:
        return _index_among(self, self.inputs, tensor, "input")

    def outIndex(self, tensor: Tensor) -> int:
        return _index_among(self, self.outputs, tensor, "output")

    def inTensor(self, index: int) -> Tensor:
        return Tensor.of(self.operand(index))

    def outTensor(self, index: int) -> Tensor:
        if (tensor := self.output_at(index)) is None:
            raise IndexError(f"{self.describe()} has no output {index}.")
        return Tensor.of(tensor)

    def inId(self, index: int) -> str:
        return self.inTensor(index).id

    def outId(self, index: int) -> str:
        return self.outTensor(index).id

    def getInputIndexMap(self) -> dict[int, Tensor]:
        return {index: Tensor.of(t) for index, t in enumerate(self.inputs) if t is not None}

    def getOutputIndexMap(self) -> dict[int, Tensor]:
        return {index: Tensor.of(t) for index, t in enumerate(self.outputs) if t is not None}

    def getInputTensors(self) -> list[Tensor]:
        return list(self.getInputIndexMap().values())

    def getOutputTensors(self) -> list[Tensor]:
        return list(self.getOutputIndexMap().values())

    def hasVirtualGraphId(self) -> bool:
        return self.placement.ipu is not None

    def getVirtualGraphId(self) -> int | None:
        return self.placement.ipu

    def getSettings(self) -> SimpleNamespace:
        tile_set = TileSet(self.placement.tile_set)
        return SimpleNamespace(tileSet=tile_set, executionContext=self.phase)

    def modifiesIndex(self, index: int) -> bool:
        operator = self.operator
        if isinstance(operator, Repeat) and index in operator.writes:
            # A loop reports an input that is passed by reference only if it really changes.
            return operator.feeds_back(index) or is_written(operator.graph.inputs[index])
        return index in operator.writes


def _index_among(op: Op, tensors: list[xljax.Tensor | None], tensor: Tensor, what: str) -> int:
    if (target := Tensor.unwrap(tensor)) not in tensors:
        raise ProgramError(f"{target.describe()} is no {what} of {op.describe()}.")
    return tensors.index(target)


def _borrow(op: xljax.ir.op.Op, name: str) -> Any:
    if "operator" not in vars(op):  # an op that `copy` has yet to fill
        raise AttributeError(name)
    method = getattr(class_of(op), name, None)
    if not isinstance(method, FunctionType) or name.startswith("__"):
        raise AttributeError(f"{op!r} has no attribute {name!r}.")
    return MethodType(method, op)


xljax.ir.op.Op.__getattr__ = _borrow  # type: ignore[attr-defined]
