"""Ops that compute nothing: fresh tensors, and copies on one IPU or between IPUs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from jax import Array, lax

from xljax import primitives
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves, View
from xljax.ir.placement import placement_of
from xljax.ir.settings import Placement
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import known_ipu, require, require_choice
from xljax.ops.bases import Unary

__all__ = ["detach", "detach_", "identity", "init", "io_tile_copy", "ipu_copy", "rename"]

InitType: TypeAlias = Literal["zero", "undef"]


@dataclass(frozen=True)
class Init(Operator):
    spec: TensorSpec

    def infer(self) -> TensorSpec:
        return self.spec

    def apply(self) -> Array:
        return self.spec.zeros()

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return "t"


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: InitType = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Return a tensor of zeros. Unlike a variable, it is zero again each time the op runs.

    Args:
        shape: The shape of the tensor.
        dtype: The dtype of the tensor.
        name: A name for the tensor.
        init_type: `"zero"` or `"undef"`. It is a hint with no effect: both give zeros.
        meta_shape: If the tensor is a shard of one that is spread over replicas, the shape of that
            whole tensor.

    Raises:
        ValueError: If `init_type` is unknown.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     zeros = ops.init((2,), xljax.float32)
        >>> with xljax.Session(ir, watch=[zeros]) as session:
        ...     _ = session.run()
        >>> session.watched[zeros].tolist()
        [0.0, 0.0]
    """
    require_choice("init_type", init_type, InitType)
    return Init(TensorSpec(shape, dtype, () if meta_shape is None else meta_shape))(name=name)


class Identity(View, Unary):
    def select(self, x: Any) -> Any:
        return x

    def write_back(self, new: Array, x: Array) -> list[Array]:
        return [new]

    def grad(self, dy: Array) -> Array:
        return dy

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{self.name.rstrip('_')}_{inputs[0].name}"


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    """Return a copy of `t`, which is named `output_name` if that is given.

    Later in-place changes to `t` do not affect the copy. Gradients flow through it unchanged.
    """
    return Identity()(t, name=output_name)


rename = identity
"""Another name for `identity`."""


class Detach(Identity):
    differentiable = ()

    def apply(self, *values: Array) -> Array:
        return lax.stop_gradient(*values)


def detach(t: Tensor) -> Tensor:
    """Return a copy of `t` through which no gradient flows, like `jax.lax.stop_gradient`."""
    return Detach()(t)


def detach_(t: Tensor) -> Tensor:
    """Return a view of `t` through which no gradient flows. Unlike `detach`, it copies nothing."""
    return Detach(in_place=True)(t)


@dataclass(frozen=True)
class Move(Operator):
    """A copy from one placement to another. Its gradient is the copy back."""

    source: Placement
    destination: Placement
    saves = Saves.NOTHING

    def infer(self, t: TensorSpec) -> TensorSpec:
        return t

    def adjoint(self, op: Op) -> Operator:
        return type(self)(self.destination, self.source)

    def input_placement(self, op: Op, index: int) -> Placement:
        return self.source

    def output_placement(self, op: Op, index: int) -> Placement:
        return self.destination


_ipu_copy_p = primitives.define("ipu_copy", lambda x, **_: x)
_io_tile_copy_p = primitives.define("io_tile_copy", lambda x, **_: x)


class IpuCopy(Move):
    def apply(self, x: Array) -> Array:
        return _ipu_copy_p.bind(x, source=self.source.ipu, ipu=self.destination.ipu)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_c{self.destination.ipu}"


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """Copy a tensor to another IPU of the same replica. The gradient is copied back.

    Args:
        t: The tensor to copy.
        destination: The number of the IPU to copy to.
        source: The number of the IPU that holds `t`. By default, it is inferred from `t`.

    Returns:
        A tensor on `destination`, with the shape and dtype of `t`.

    Raises:
        ValueError: If `source` is not given and no op has placed `t` on an IPU yet.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     with xljax.ipu(0):
        ...         x = ops.init((2,), xljax.float32)
        ...     y = ops.ipu_copy(x, destination=1)
        >>> x.ipu, y.ipu
        (0, 1)
    """
    require(t=t)
    source = known_ipu(t, "source") if source is None else source
    tile_set = get_current_context().settings().placement.tile_set
    return IpuCopy(Placement(source, tile_set), Placement(destination, tile_set))(t)


class IoTileCopy(Move):
    def apply(self, x: Array) -> Array:
        return _io_tile_copy_p.bind(x, **self.destination._asdict())

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_iotilecopy"


def io_tile_copy(t: Tensor) -> Tensor:
    """Copy `t` from the IO tiles of its IPU to the compute tiles, or the other way round.

    The copy goes to the tile set that `t` is not on. If no op has placed `t` yet, it is taken to be
    on the current IPU and tile set. The gradient is copied back.
    """
    require(t=t)
    source = placement_of(t) or get_current_context().settings().placement
    destination = Placement(source.ipu, "compute" if source.tile_set == "io" else "io")
    return IoTileCopy(source, destination)(t)
