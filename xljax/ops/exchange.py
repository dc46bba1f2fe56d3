"""Transfers to and from the host and remote buffers."""

from __future__ import annotations

import bisect
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.builder import undone
from xljax.ir.building.context import get_current_context, get_current_graph, get_ir
from xljax.ir.building.promotion import fitted
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.settings import ExecutionContext, Placement
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream, Stream
from xljax.ir.storage.variables import Constant, constant
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.copies import Init

__all__ = [
    "host_load",
    "host_store",
    "remote_code_load",
    "remote_load",
    "remote_load_",
    "remote_store",
]


class Transfer(NamedTuple):
    """One load or store, as an op of its own or as a member of a merged exchange."""

    operator: Exchange
    placement: Placement
    source: Source
    first_input: int = 0
    first_output: int = 0

    def inputs(self, op: Op) -> list[Tensor]:
        """Return the tensor that is loaded into or stored, and a remote transfer's offset."""
        return [op.operand(self.first_input + i) for i in range(len(self.operator.operands))]

    def output(self, op: Op) -> Tensor | None:
        """Return the loaded tensor, if this is a load."""
        return op.results[self.first_output] if self.operator.loads else None

    def describe(self) -> str:
        """Return the name and source line, as error messages give them."""
        return f"`{self.operator.name}` ({self.source})"


class Exchange(Operator):
    """A data transfer. It has no `apply`: the tracer owns the streams and buffers, and runs it."""

    loads: ClassVar[bool] = False
    unplaced = ("t", "offset")
    has_effects = True
    differentiable = ()

    def transfers(self, op: Op) -> Sequence[Transfer]:
        """Return the op's loads and stores, in the order in which they run."""
        return [Transfer(self, op.placement, op.source)]

    def infer(self, *inputs: TensorSpec) -> Sequence[TensorSpec]:
        return inputs[:1] if self.loads else ()

    def validate(self, op: Op) -> None:
        for transfer in self.transfers(op):
            transfer.operator.validate_transfer(op, *transfer.inputs(op))

    def validate_transfer(self, op: Op, *args: Any, **kwargs: Any) -> None:
        """Raise ProgramError if this transfer of `op`, given its inputs, cannot be compiled."""


def transfers_of(op: Op) -> Sequence[Transfer]:
    """Return an op's own transfers, without those of graphs that it calls. Most ops have none."""
    return op.operator.transfers(op) if isinstance(op.operator, Exchange) else ()


@dataclass(frozen=True)
class HostExchange(Exchange):
    stream: Stream

    @property
    def resources(self) -> Sequence[Stream]:
        return (self.stream,)

    def validate_transfer(self, op: Op, t: Tensor) -> None:
        if op.phase is not ExecutionContext.Normal:
            raise ProgramError(f"Streams carry data only during a run, not in {op.phase.name}.")


class HostLoad(HostExchange):
    loads = True


class HostStore(HostExchange):
    pass


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """Read the next value that the host provides on a stream.

    Each time that a load runs, it takes the next row of the array that `Session.run` was given for
    the stream. The number of rows is `ir.num_host_transfers`.

    Args:
        h2d_stream: The stream, from `xljax.h2d_stream`.
        name: The start of the result's name. By default, it is the name of the stream.

    Returns:
        A tensor with the shape and dtype of the stream.

    Raises:
        TypeError: If `h2d_stream` is not a stream from the host.
        ValueError: If the stream belongs to another Ir.
        RunError: From `Session.run`, if the stream is read more often than it has rows.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     inputs = xljax.h2d_stream((2,), xljax.float32)
        ...     outputs = xljax.d2h_stream((2,), xljax.float32)
        ...     ops.host_store(outputs, ops.host_load(inputs) * 2)
        >>> with xljax.Session(ir) as session:
        ...     session.run({inputs: np.float32([1, 2])})[outputs].tolist()
        [2.0, 4.0]
    """
    _check_resource("h2d_stream", h2d_stream, HostToDeviceStream)
    name = name or h2d_stream.tensor_id
    destination = Init(h2d_stream.spec)(name=f"{name}_init")
    return HostLoad(h2d_stream)(destination, name=f"{name}_hostload")


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Send a tensor to the host on a stream.

    Each time that a store runs, it fills the next row of the array that `Session.run` returns for
    the stream. The number of rows is `ir.num_host_transfers`.

    Args:
        d2h_stream: The stream, from `xljax.d2h_stream`.
        t: The tensor to send, with the shape and dtype of the stream.

    Raises:
        TypeError: If `d2h_stream` is not a stream to the host.
        ValueError: If `t` does not fit the stream, or the stream belongs to another Ir.
        RunError: From `Session.run`, if the stream is written more often than it has rows.

    Examples:
        >>> ir = xljax.Ir()
        >>> ir.num_host_transfers = 2
        >>> with ir.main_graph, xljax.in_sequence():
        ...     outputs = xljax.d2h_stream((), xljax.int32)
        ...     ops.host_store(outputs, xljax.constant(7))
        ...     ops.host_store(outputs, xljax.constant(8))
        >>> with xljax.Session(ir) as session:
        ...     session.run()[outputs].tolist()
        [7, 8]
    """
    _check_resource("d2h_stream", d2h_stream, DeviceToHostStream)
    require(t=t)
    if t.shape == d2h_stream.shape:
        t = fitted(t, d2h_stream.dtype)
    if (t.shape, t.dtype) != (d2h_stream.shape, d2h_stream.dtype):
        what = "dtype" if t.shape == d2h_stream.shape else "shape"
        raise ValueError(
            f"`host_store` ({get_current_context().source()}) needs the {what} of the stream, "
            f"{getattr(d2h_stream, what)}, but got {getattr(t, what)}: "
            f"{t.describe()} does not fit the {d2h_stream.describe()}."
        )
    HostStore(d2h_stream).emit(t)


@dataclass(frozen=True)
class RemoteExchange(Exchange):
    buffer: RemoteBuffer
    operands = ("t", "offset")

    @property
    def resources(self) -> Sequence[RemoteBuffer]:
        return (self.buffer,)

    def validate_transfer(self, op: Op, t: Tensor, offset: Tensor) -> None:
        if (t.shape, t.dtype) != (self.buffer.tensor_shape, self.buffer.tensor_dtype):
            raise ProgramError(f"{t.describe()} no longer fits the {self.buffer.describe()}.")
        if offset.nelms != 1 or not offset.dtype.is_int:
            raise ProgramError(f"An offset is one integer, unlike {offset.describe()}.")
        if isinstance(offset, Constant) and not 0 <= offset.host_data.item() < self.buffer.entries:
            raise ProgramError(
                f"The offset {offset.host_data.item()} is out of range "
                f"for the {self.buffer.describe()}."
            )


class RemoteLoad(RemoteExchange):
    loads = True


class RemoteStore(RemoteExchange):
    pass


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    """Read one entry of a remote buffer into a new tensor.

    Args:
        remote_buffer: The buffer to read from.
        offset: The index of the entry: an int, or an integer tensor with one element, which may
            differ between runs and between replicas.
        name: The start of the result's name.

    Returns:
        A copy of the entry, with the shape, dtype and meta shape of the buffer's entries.

    Raises:
        TypeError: If `remote_buffer` is not a `RemoteBuffer`.
        ValueError: If the buffer belongs to another Ir.
        ProgramError: At compile time, if `offset` is not one integer, or is a constant that is out
            of range.
        RunError: From `Session.run`, if any other `offset` is out of range.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph, xljax.in_sequence():
        ...     buffer = xljax.remote_buffer((2,), xljax.int32, entries=4)
        ...     ops.remote_store(buffer, 3, xljax.constant([7, 8]))
        ...     entry = ops.remote_load(buffer, 3)
        >>> with xljax.Session(ir, watch=[entry]) as session:
        ...     _ = session.run()
        >>> session.watched[entry].tolist()
        [7, 8]
    """
    offset = _offset_into(remote_buffer, offset)
    name = name or f"id_{remote_buffer.remote_buffer_id}_offset_{offset.name}"
    destination = Init(remote_buffer.spec)(name=f"{name}_init")
    return RemoteLoad(remote_buffer)(destination, offset, name=f"{name}_remote_loaded")


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite `t` with one entry of a remote buffer, and return an alias of `t`.

    `t` must have the shape and dtype of an entry, or ValueError is raised. It takes on the buffer's
    meta shape. See `remote_load` for the other arguments and errors.
    """
    offset = _offset_into(remote_buffer, offset, t)
    t.graph.amend(t, spec=remote_buffer.spec)
    return RemoteLoad(remote_buffer, in_place=True)(t, offset, name=f"{t.name}_remote_loaded")


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Overwrite one entry of a remote buffer. The entry keeps its value from run to run.

    To order a store and a load of the same entry, add them under `xljax.in_sequence`, as the
    example of `remote_load` does.

    Args:
        remote_buffer: The buffer to write to.
        offset: The index of the entry: an int, or an integer tensor with one element, which may
            differ between runs and between replicas.
        t: The tensor to store, with the shape and dtype of an entry.

    Raises:
        TypeError: If `remote_buffer` is not a `RemoteBuffer`.
        ValueError: If `t` does not fit an entry, or the buffer belongs to another Ir.
        ProgramError: At compile time, if `offset` is not one integer, or is a constant that is out
            of range.
        RunError: From `Session.run`, if any other `offset` is out of range.
    """
    _check_resource("remote_buffer", remote_buffer, RemoteBuffer)
    require(t=t)
    if t.shape == remote_buffer.tensor_shape:
        t = fitted(t, remote_buffer.tensor_dtype)
    RemoteStore(remote_buffer).emit(t, _offset_into(remote_buffer, offset, t))


def _offset_into(buffer: RemoteBuffer, offset: Any, *data: Tensor) -> Tensor:
    """Check the arguments of a remote transfer, and return its offset as a tensor."""
    _check_resource("remote_buffer", buffer, RemoteBuffer)
    for t in data:
        require(t=t)
        buffer.validate_tensor_matches_buffer(t)
    if isinstance(offset, numbers.Integral):
        # An offset outside uint32 is kept as int64, so that the compile-time error can quote it.
        return constant(
            offset, dtypes.uint32 if 0 <= int(offset) < 2**32 else dtypes.int64, "offset"
        )
    require(offset=offset)
    return offset


def _check_resource(parameter: str, resource: Any, kind: type[Stream | RemoteBuffer]) -> None:
    if not isinstance(resource, kind):
        raise TypeError(
            f"`{parameter}` ({get_current_context().source()}) must be a {kind.__name__}, "
            f"but got {resource!r}."
        )
    if resource.ir is not get_ir():
        raise ValueError(
            f"The {resource.describe()} belongs to another Ir ({get_current_context().source()})."
        )
    ir = resource.ir
    if isinstance(resource, Stream):
        is_present = resource.tensor in ir._streams
    else:
        is_present = ir._buffers.get(resource.remote_buffer_id) is resource
    if not is_present:
        raise undone(f"The {resource.describe()}")


@dataclass(frozen=True)
class RemoteCodeLoad(Exchange):
    graph: Graph
    operands = ()


def remote_code_load(graph: Graph, destination: Literal["executable"]) -> None:
    """Mark where an IPU would fetch a graph's code. This is a hint with no effect on results.

    Args:
        graph: The graph whose code would be fetched from remote memory.
        destination: The kind of memory to load it into, which must be `"executable"`.

    Raises:
        TypeError: If `graph` is not a `Graph`.
        ValueError: If `graph` is the current graph.
        NotImplementedError: For any other `destination`.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph ({get_current_context().source()}), but got {graph!r}.")
    if graph is get_current_graph():
        raise ValueError(
            f"The remote_code_load op cannot load the code for the graph that it is in, "
            f"{graph.describe()} ({get_current_context().source()})."
        )
    if destination != "executable":
        raise NotImplementedError(f'The only destination is "executable", not {destination!r}.')
    RemoteCodeLoad(graph).emit()


@dataclass(frozen=True)
class MultiExchange(Exchange):
    """Several transfers as one op, which act as if they ran one by one."""

    members: tuple[Transfer, ...]

    def transfers(self, op: Op) -> Sequence[Transfer]:
        return self.members

    def infer(self, *inputs: TensorSpec) -> Sequence[TensorSpec]:
        return [inputs[load.first_input] for load in self._loads()]

    @property
    def resources(self) -> Sequence[Stream | RemoteBuffer]:
        return [resource for member in self.members for resource in member.operator.resources]

    @property
    def writes(self) -> Sequence[int]:
        return list(self.aliases.values())

    @functools.cached_property
    def aliases(self) -> Mapping[int, int]:
        return {m.first_output: m.first_input for m in self._loads() if m.operator.in_place}

    def input_placement(self, op: Op, index: int) -> Placement:
        following = bisect.bisect(self.members, index, key=lambda member: member.first_input)
        return self.members[following - 1].placement

    def output_placement(self, op: Op, index: int) -> Placement:
        following = bisect.bisect(self.members, index, key=lambda member: member.first_output)
        return self.members[following - 1].placement

    def _loads(self) -> Iterator[Transfer]:
        return (member for member in self.members if member.operator.loads)
