"""Low-level graphs."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable

import xljax
from popart._internal.ir import raw_ops
from popart._internal.ir.constructors import constructors
from popart._internal.ir.tensor import Tensor, TensorInfo
from popart._internal.ir.views import View
from xljax.errors import ProgramError
from xljax.ir.host_data import HostTensor, to_numpy
from xljax.ir.op import Op
from xljax.ir.schedule import schedule
from xljax.ir.source import user_source
from xljax.ir.variables import DataTensor

_FACTORIES = {"createOp": raw_ops.create, "createConnectedOp": raw_ops.create_connected}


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

    def addActGrad(self, tensorId: str) -> None:
        raw_ops.add_unset_tensor(self.target, tensorId)

    def addVarInit(
        self, tensorId: str, tensorInfo: TensorInfo, data: HostTensor, debugContext: str = ""
    ) -> None:
        """`debugContext` is a hint. Messages give the caller's line."""
        self._add_data(xljax.Variable, tensorId, tensorInfo, data)

    def addConstInit(
        self, tensorId: str, tensorInfo: TensorInfo, data: HostTensor, debugContext: str = ""
    ) -> None:
        """`debugContext` is a hint. Messages give the caller's line."""
        self._add_data(xljax.Constant, tensorId, tensorInfo, data)

    def _add_data(
        self, kind: type[DataTensor], tensor_id: str, info: TensorInfo, data: HostTensor
    ) -> None:
        array = to_numpy(data, info.spec.dtype)
        if not info.isSet() or array.size != info.nelms():
            raise ProgramError(
                f"The {array.size} values for `{tensor_id}` ({user_source()}) do not fit its info, "
                f"{info.dataType().name} {info.shape()}."
            )
        tensor = self.target.add_tensor(kind, tensor_id, info.spec, user_source())
        tensor.host_data = array.reshape(info.spec.shape)

    def __getattr__(self, name: str) -> Callable[..., Op]:
        """Offer `createOp_<Class>` and `createConnectedOp_<Class>`."""
        verb, _, class_name = name.partition("_")
        if verb not in _FACTORIES or class_name not in constructors():
            raise AttributeError(f"A low-level graph has no attribute {name!r}.")
        return functools.partial(_FACTORIES[verb], self.target, class_name)

    def __contains__(self, tensor_id: str) -> bool:
        try:
            self.target.get_tensor(tensor_id)
        except ProgramError:
            return False
        return True
