"""PopART's op classes. Those with methods of their own are written out; the rest are generated."""

from __future__ import annotations

import dataclasses
import enum
import sys
from types import ModuleType
from typing import Any

from popart._internal.ir import raw_ops
from popart._internal.ir.constructors import MultiConvOptions
from popart._internal.ir.op_base import CLASSES, Op
from popart._internal.ir.op_names import GRADIENT_NAMES, NAMES
from popart._internal.ir.subgraph_ops import CallOp, LoopOp, SubgraphOp  # noqa: F401
from xljax import float16, float32


def _set(op: Any, **attributes: Any) -> None:
    op.graph.amend(op, operator=dataclasses.replace(op.operator, **attributes))


class IpuCopyOp(Op):
    def connectInTensor(self: Any, index: int, tensorId: str, sourceIpu: int | None = None) -> None:
        raw_ops.connect_input(self, index, tensorId)
        if sourceIpu is not None:
            _set(self, source=self.operator.source._replace(ipu=sourceIpu))

    def getSourceIpu(self: Any, tensorId: str | None = None) -> int:
        """Return the IPU that is copied from. `tensorId` is ignored, as there is one input."""
        return self.operator.source.ipu

    def getDestIpu(self: Any) -> int:
        return self.operator.destination.ipu


class MatMulPartialsType(enum.Enum):
    HALF = float16
    FLOAT = float32


class _WithMemoryProportion(Op):
    def getAvailableMemoryProportion(self: Any) -> float | None:
        return self.operator.available_memory_proportion

    def setAvailableMemoryProportion(self, proportion: float | None) -> None:
        _set(self, available_memory_proportion=proportion)


class MatMulOp(_WithMemoryProportion):
    def getPartialsType(self: Any) -> MatMulPartialsType:
        return MatMulPartialsType(float32 if self.operator.partials_type is float32 else float16)


class GatherOp(_WithMemoryProportion):
    pass


class TiedGatherOp(GatherOp):
    pass


_CONV_HINTS = ("available_memory_proportions", "partials_types", "enable_conv_dithering")


class ConvOp(Op):
    def getConvOptions(self) -> MultiConvOptions:
        return MultiConvOptions(*(list(getattr(self.operator, hint)) for hint in _CONV_HINTS))

    def setConvOptions(self, options: MultiConvOptions) -> None:
        _set(self, **dict(zip(_CONV_HINTS, map(tuple, dataclasses.astuple(options)))))


@dataclasses.dataclass(frozen=True)
class OptimizerValue:
    number: float | None

    def val(self) -> float:
        return self.number or 0.0

    def isConst(self) -> bool:
        return self.number is not None


class _WithFactor(Op):
    def getFactor(self: Any) -> OptimizerValue:
        return OptimizerValue(self.operator.f)


class AccumulateOp(_WithFactor):
    pass


class AccumulatorScaleOp(_WithFactor):
    pass


class SparseAccumulateOp(_WithFactor):
    def getAxis(self: Any) -> int:
        return self.operator.axis


class AdamUpdaterOp(Op):
    def isOptimizerOp(self) -> bool:
        return True


def _register(path: str, base: type[Op]) -> None:
    module_name, _, class_name = f"{__name__}.{path}".rpartition(".")
    if module_name not in sys.modules:
        globals()[path.partition(".")[0]] = sys.modules[module_name] = ModuleType(module_name)
    namespace = vars(sys.modules[module_name])
    if class_name not in namespace:
        namespace[class_name] = type(class_name, (base,), {"__module__": module_name})
    CLASSES[path] = namespace[class_name]


for _name in sorted(NAMES):  # an in-place class derives from the other one, which sorts first
    _base = NAMES.get(_name[:-1]) if _name.endswith("_") else None
    _register(NAMES[_name].path, CLASSES[_base.path] if _base else Op)
for _gradient in GRADIENT_NAMES:
    _register(_gradient.path, Op)
