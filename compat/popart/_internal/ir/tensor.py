"""Low-level tensors and their types."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import TYPE_CHECKING

import xljax
from popart._internal.ir.view import Region
from popart._internal.ir.view_base import View
from xljax.errors import ProgramError
from xljax.ir.aliasing import is_written_by, viewed
from xljax.ir.op import Op

if TYPE_CHECKING:
    from popart._internal.ir.graph import Graph


class DataType(enum.Enum):
    """PopART's names for dtypes. The `value` of each member is xljax's dtype."""

    UINT8 = xljax.uint8
    INT8 = xljax.int8
    UINT16 = xljax.uint16
    INT16 = xljax.int16
    INT32 = xljax.int32
    INT64 = xljax.int64
    UINT32 = xljax.uint32
    UINT64 = xljax.uint64
    BOOL = xljax.bool
    FLOAT = xljax.float32
    FLOAT16 = xljax.float16
    BFLOAT16 = xljax.bfloat16
    DOUBLE = xljax.float64
    FLOAT8_143 = xljax.float8_143
    FLOAT8_152 = xljax.float8_152
    COMPLEX64 = xljax.complex64
    COMPLEX128 = xljax.complex128
    UNDEFINED = None


UNSET = xljax.TensorSpec((), xljax.float32)
"""The spec of a tensor that has no info yet. It is told from a real scalar's by identity."""


class TensorType(enum.Enum):
    ActGrad = enum.auto()
    Const = enum.auto()
    Stream = enum.auto()
    Unknown = enum.auto()
    Variable = enum.auto()


class TensorInfo:
    def __init__(
        self,
        dataType: DataType = DataType.UNDEFINED,
        shape: Iterable[int] = (),
        metaShape: Iterable[int] = (),
    ) -> None:
        if not isinstance(dataType, DataType):
            raise TypeError(f"Expected a DataType, but got {dataType!r}.")
        self.spec = UNSET
        if dataType.value is not None:
            self.spec = xljax.TensorSpec(shape, dataType.value, metaShape)
        elif [*shape, *metaShape]:
            raise ProgramError("A TensorInfo with a shape needs a defined DataType.")

    def isSet(self) -> bool:
        return self.spec is not UNSET

    def dataType(self) -> DataType:
        return DataType(self.spec.dtype) if self.isSet() else DataType.UNDEFINED

    def data_type_lcase(self) -> str:
        return self.spec.dtype.name if self.isSet() else "undefined"

    def shape(self) -> list[int]:
        return list(self.spec.shape)

    def metaShape(self) -> list[int]:
        return list(self.spec.meta_shape)

    def dim(self, i: int) -> int:
        return self.spec.shape[i]

    def rank(self) -> int:
        return self.spec.rank

    def nelms(self) -> int:
        return self.spec.nelms

    def nbytes(self) -> int:
        return self.spec.nelms * self.spec.dtype.as_numpy().itemsize

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorInfo):
            return NotImplemented
        return (self.isSet(), self.spec) == (other.isSet(), other.spec)


class Consumers:
    def __init__(self, tensor: xljax.Tensor) -> None:
        self._tensor = tensor

    def getOps(self) -> list[Op]:
        return sorted(self._tensor.consumers, key=lambda op: op.id)


class Tensor(View[xljax.Tensor]):
    @property
    def id(self) -> str:
        return self.target.id

    @property
    def info(self) -> TensorInfo:
        info = TensorInfo()
        info.spec = self.target.spec
        return info

    @info.setter
    def info(self, info: TensorInfo) -> None:
        if self.hasTensorData() and info != self.info:
            raise ProgramError(f"The info of {self.target.describe()} is that of its data.")
        self.target.graph.amend(self.target, spec=info.spec)

    @property
    def consumers(self) -> Consumers:
        return Consumers(self.target)

    def getGraph(self) -> Graph:
        from popart._internal.ir.graph import Graph

        return Graph.of(self.target.graph)

    def hasProducer(self) -> bool:
        return self.target.producer is not None

    def getProducer(self) -> Op:
        if self.target.producer is None:
            raise ProgramError(f"No op produces {self.target.describe()}.")
        return self.target.producer

    def modifiedRegionsByOps(self, ops: Iterable[Op | int]) -> list[Region]:
        """Return the whole tensor if one of the ops, or op ids, writes to any of it."""
        graph = self.target.graph
        found = (op if isinstance(op, Op) else graph._get_op(op) for op in ops)
        return [Region.getFull(self.target.shape)] if is_written_by(self.target, found) else []

    def tensorType(self) -> TensorType:
        if isinstance(self.target, xljax.Variable):
            return TensorType.Variable
        if isinstance(self.target, xljax.Constant):
            return TensorType.Const
        return TensorType.Stream if self.target in self.target.ir._streams else TensorType.ActGrad

    def hasTensorData(self) -> bool:
        return isinstance(self.target, xljax.Variable | xljax.Constant)

    def isAliased(self) -> bool:
        results = (t for op in self.target.consumers for t in op.results)
        return any(self.target in viewed(t) for t in results)
