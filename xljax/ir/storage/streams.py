"""Streams between the host and the replicas."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.spec import Shape, TensorSpec, declared_spec
from xljax.ir.storage.splits import Split
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.ir import Ir


class Stream:
    """A channel that carries up to `ir.num_host_transfers` values in each run, on each replica."""

    tensor: Tensor
    """The placeholder that stands for the stream in the main graph."""
    _split: Split | None = None
    """If set, the host's arrays are whole and have no axis for replicas."""

    def __init__(self) -> None:
        raise NotImplementedError("A stream cannot be constructed. Use `h2d_stream`, `d2h_stream`.")

    @classmethod
    def _create(cls, spec: TensorSpec, name: str) -> Self:
        context = get_current_context()
        main = context.graph.main_graph
        self = object.__new__(cls)
        tensor_id = main.fresh_tensor_id(name, context.scope)
        self.tensor = main.add_tensor(Tensor, tensor_id, spec, context.source())
        main.ir._journal.put(main.ir._streams, self.tensor, self)
        return self

    @property
    def ir(self) -> Ir:
        """The Ir that the stream belongs to."""
        return self.tensor.ir

    @property
    def tensor_id(self) -> str:
        """The stream's name, which is unique in the Ir."""
        return self.tensor.id

    @property
    def spec(self) -> TensorSpec:
        """The type of one transfer."""
        return self.tensor.spec

    @property
    def shape(self) -> Shape:
        """The shape of one transfer on one replica."""
        return self.tensor.shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The type of the elements."""
        return self.tensor.dtype

    def describe(self) -> str:
        """Return the name, type and source line, as error messages give them."""
        whole = (
            f", which is a block of {self._split.whole(self.shape)}"
            if self._split and self._split.cuts
            else ""
        )
        return f"stream {self.tensor.describe()}{whole}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype} {self.shape}]"


class HostToDeviceStream(Stream):
    """A stream that `ops.host_load` reads and `Session.run` feeds. `h2d_stream` makes one."""


class DeviceToHostStream(Stream):
    """A stream that `ops.host_store` writes and `Session.run` returns. `d2h_stream` makes one."""


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    """Return a new stream from the host, which any graph of the Ir can read with `ops.host_load`.

    `Session.run` takes its data, with leading axes for `ir.num_host_transfers` and for the replicas
    where there are several.

    Args:
        shape: The shape of one transfer on one replica.
        dtype: The type of the elements.
        name: The stream's name, which is made unique.

    Raises:
        TypeError: The shape is not a sequence of integers.
        ValueError: A size is negative, or the dtype is unknown.

    Examples:
        >>> ir = xljax.Ir()
        >>> ir.num_host_transfers = 2
        >>> with ir.main_graph, xljax.in_sequence():
        ...     numbers = xljax.h2d_stream((), xljax.int32)
        ...     difference = ops.host_load(numbers) - ops.host_load(numbers)
        >>> with xljax.Session(ir, watch=[difference]) as session:
        ...     _ = session.run({numbers: [10, 3]})
        >>> session.watched[difference].item()
        7
    """
    return HostToDeviceStream._create(declared_spec(shape, dtype), name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    """Return a new stream to the host, which any graph of the Ir can write with `ops.host_store`.

    `Session.run` returns its data, with leading axes for `ir.num_host_transfers` and for the
    replicas where there are several.

    Args:
        shape: The shape of one transfer on one replica.
        dtype: The type of the elements.
        name: The stream's name, which is made unique.

    Raises:
        TypeError: The shape is not a sequence of integers.
        ValueError: A size is negative, or the dtype is unknown.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     result = xljax.d2h_stream((2,), xljax.float32)
        ...     ops.host_store(result, xljax.variable([1.0, 2.0]) / 2.0)
        >>> with xljax.Session(ir) as session:
        ...     session.run()[result].tolist()
        [0.5, 1.0]
    """
    return DeviceToHostStream._create(declared_spec(shape, dtype), name or "d2h_stream")
