"""Low-level graphs."""

from __future__ import annotations

import builtins
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import xljax
from popart._internal.ir import raw_ops
from popart._internal.ir.constructors import constructors
from popart._internal.ir.moving import withdraw
from popart._internal.ir.ordering import TopoCons
from popart._internal.ir.tensor import Tensor, TensorInfo
from popart._internal.ir.view_base import View
from xljax.errors import ProgramError
from xljax.ir.host.data import HostTensor, to_numpy
from xljax.ir.op import Op
from xljax.ir.schedule import schedule
from xljax.ir.source import user_source
from xljax.ir.storage.variables import DataTensor
from xljax.ops.control_flow.operators import Call, Repeat

T = TypeVar("T")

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
        """Return the ops in order of execution. `optimal` has no effect."""
        return schedule(self.target)

    def getTensor(self, tensor_id: str) -> Tensor:
        return Tensor.of(self.target.get_tensor(tensor_id))

    def getOp(self, opId: int) -> Op:
        return self.target._get_op(opId)

    def eraseOp(self, opid: int) -> None:
        """Erase the op with this id. The ops before and after it in a sequence stay ordered."""
        withdraw(self.getOp(opid))

    def topoCons(self) -> TopoCons:
        return TopoCons(self.target)

    def getCalledGraphs(self) -> list[Graph]:
        return [Graph.of(graph) for graph in self.target.called_graphs]

    def getInputIds(self) -> list[str]:
        return [t.id for t in self.target.inputs]

    def getInputTensor(self, idx: int) -> Tensor:
        return Tensor.of(self._present(self.target.input_at(idx), f"input {idx}"))

    def getInputId(self, idx: int) -> str:
        return self.getInputTensor(idx).id

    def getInputIndex(self, id: str) -> int:
        return self._index(self.getInputIds(), id, "input")

    def getOutputIds(self) -> list[str]:
        return [t.id for t in self.target.outputs]

    def getOutputTensor(self, idx: int) -> Tensor:
        return Tensor.of(self._present(self.target.output_at(idx), f"output {idx}"))

    def getOutputId(self, idx: int) -> str:
        return self.getOutputTensor(idx).id

    def getOutputIndex(self, id: str) -> int:
        return self._index(self.getOutputIds(), id, "output")

    def markAsOutput(self, tensorId: str) -> None:
        """Append an output. Loops over this graph carry it, and calls can connect to it."""
        graph, tensor = self.target, self.target.get_tensor(tensorId)
        for site in graph.call_sites:
            loop = site.operator
            if isinstance(loop, Repeat) and 1 + loop.carried == len(graph.outputs):
                site.graph.amend(site, operator=dataclasses.replace(loop, carried=loop.carried + 1))
        if all(isinstance(site.operator, Call) for site in graph.call_sites):
            graph._insert_output(tensor, len(graph.outputs))
        else:
            graph.add_output(tensor)

    def removeOutput(self, idx: int | str) -> None:
        """Remove an output by index or id. An index past the end stands for the last output."""
        last = len(self.target.outputs) - 1
        index = self.getOutputIndex(idx) if isinstance(idx, str) else min(idx, last)
        self._present(self.target.output_at(index), f"output {idx}")
        self.target.remove_output(index)

    def _index(self, ids: list[str], tensor_id: str, what: str) -> int:
        index = ids.index(tensor_id) if tensor_id in ids else None
        return self._present(index, f"{what} {tensor_id!r}")

    def _present(self, found: T | None, what: str) -> T:
        if found is None:
            raise ProgramError(f"{self.target.describe()} has no {what} ({user_source()}).")
        return found

    def setCanBeRecursivelyAutodiffed(self, value: bool) -> None:
        self.target.safe_to_differentiate = value

    def addActGrad(self, tensorId: str) -> None:
        raw_ops.add_unset_tensor(self.target, tensorId)

    def addVarInit(
        self, tensorId: str, tensorInfo: TensorInfo, data: HostTensor, debugContext: str = ""
    ) -> None:
        """Add a variable that starts with a copy of `data`. `debugContext` has no effect."""
        self._add_data(xljax.Variable, tensorId, tensorInfo, data)

    def addConstInit(
        self, tensorId: str, tensorInfo: TensorInfo, data: HostTensor, debugContext: str = ""
    ) -> None:
        """Add a constant that holds a copy of `data`. `debugContext` has no effect."""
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
