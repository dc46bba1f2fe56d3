"""What all low-level ops offer.

A low-level op is xljax's own `Op`, so that hooks and lists hand out the same object. PopART's
classes are never instantiated: `isinstance` asks which of them stands for the op's operator, and
the op borrows that class's methods.
"""

from __future__ import annotations

from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import xljax.ir.op
from popart._internal.ir import raw_ops
from popart._internal.ir.op_names import name_of
from popart._internal.ir.tensor import Tensor
from xljax import TileSet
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
        raw_ops.add_unset_tensor(self.graph, tensorId)
        raw_ops.connect_output(self, index, tensorId)

    def setup(self) -> None:
        raw_ops.set_up(self)

    def hasInput(self, index: int) -> bool:
        return self.input_at(index) is not None

    def inTensor(self, index: int) -> Tensor:
        return Tensor.of(self.operand(index))

    def outTensor(self, index: int) -> Tensor:
        return Tensor.of(self.results[index])

    def getInputTensors(self) -> list[Tensor]:
        return [Tensor.of(t) for t in self.operands]

    def getOutputTensors(self) -> list[Tensor]:
        return [Tensor.of(t) for t in self.results]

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


def _borrow(op: xljax.ir.op.Op, name: str) -> Any:
    method = None if name.startswith("__") else getattr(class_of(op), name, None)
    if method is None or name == "mro":
        raise AttributeError(f"{op!r} has no attribute {name!r}.")
    return MethodType(method, op)


xljax.ir.op.Op.__getattr__ = _borrow  # type: ignore[attr-defined]
