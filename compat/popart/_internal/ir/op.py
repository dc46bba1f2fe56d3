"""PopART's op classes. Those with methods of their own are written out; the rest are generated."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from popart._internal.ir.graph import Graph
from popart._internal.ir.op_base import CLASSES, Op
from popart._internal.ir.op_names import GRADIENT_NAMES, NAMES


class SubgraphOp(Op):
    def getCalledGraph(self) -> Graph:
        return Graph.of(self.operator.callees[0].graph)


class CallOp(SubgraphOp):
    pass


class LoopOp(SubgraphOp):
    def getTripCountValue(self: Any) -> int:
        return self.operator.count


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
