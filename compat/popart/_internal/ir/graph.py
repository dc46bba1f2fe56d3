"""Low-level graphs."""

from __future__ import annotations

import builtins

import xljax
from popart._internal.ir.tensor import Tensor
from popart._internal.ir.views import View
from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.schedule import schedule


class GraphId(str):
    def str(self) -> builtins.str:
        return builtins.str(self)


class Graph(View[xljax.Graph]):
    @property
    def id(self) -> GraphId:
        return GraphId(self.target.id)

    def getOps(self) -> list[Op]:
        return list(self.target.ops)

    def getOpSchedule(self, optimal: bool = True) -> list[Op]:
        """There is one schedule, whatever `optimal` says."""
        return schedule(self.target)

    def getTensor(self, tensor_id: str) -> Tensor:
        return Tensor.of(self.target.get_tensor(tensor_id))

    def getInputIds(self) -> list[str]:
        return [t.id for t in self.target.inputs]

    def getOutputIds(self) -> list[str]:
        return [t.id for t in self.target.outputs]

    def setCanBeRecursivelyAutodiffed(self, value: bool) -> None:
        self.target.safe_to_differentiate = value

    def __contains__(self, tensor_id: str) -> bool:
        try:
            self.target.get_tensor(tensor_id)
        except ProgramError:
            return False
        return True
