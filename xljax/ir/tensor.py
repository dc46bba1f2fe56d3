"""Tensors: names for storage in a graph."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, Self

from xljax.errors import UndefinedValue
from xljax.ir import dtypes
from xljax.ir.building.tensor_misuse import TensorMisuse
from xljax.ir.building.tensor_syntax import TensorSyntax
from xljax.ir.placement import Uses, placement_of
from xljax.ir.settings import Placement
from xljax.ir.source import Source
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.storage.location import TensorLocation

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.ir import Ir
    from xljax.ir.op import Op


class Tensor(TensorSyntax, TensorMisuse):
    """A name for storage in a graph. Ops, `variable`, `constant` and `graph_input` make them.

    A tensor has a shape and a dtype, but a value only during a run. To see that, give the tensor to
    a Session's `watch`, or send it to the host with `ops.host_store`.

    The operators `+ - * / % ** @ & | ~` and indexing add ops to the current graph. An operand that
    is not a tensor becomes a constant of this one's dtype. `&`, `|` and `~` are logical, not
    bitwise, and `%` has the sign of the dividend. Only `+=` updates in place.

    Tensors compare and hash by identity, never element by element.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     x = xljax.variable(np.ones((4, 3)))
        ...     y = (x.T @ x + 1)[:2]
        >>> y.shape, y.dtype.name
        ((2, 3), 'float32')
    """

    id: str
    """A string that is unique in the Ir: `<graph id>/<name>`, or in the main graph the name."""
    graph: Graph
    """The graph whose ops can take the tensor."""
    spec: TensorSpec
    """The shape, dtype and meta shape together."""
    source: Source
    """The line that made the tensor."""
    producer: Op | None
    """The op that makes the tensor. A variable, a constant or a graph's input has none."""
    output_index: int
    """Which of its producer's outputs the tensor is."""
    consumers: dict[Op, int]
    """The ops that take the tensor, each with the number of times that it does."""
    _uses: Uses | None = None

    def __init__(self) -> None:
        raise RuntimeError("A Tensor cannot be constructed. Use `variable`, `constant` or an op.")

    @classmethod
    def _create(cls, graph: Graph, tensor_id: str, spec: TensorSpec, source: Source) -> Self:
        self = object.__new__(cls)
        self.id, self.graph, self.spec, self.source = tensor_id, graph, spec, source
        self.producer, self.output_index, self.consumers = None, 0, {}
        return self

    @property
    def name(self) -> str:
        """The id without the graph's id. It includes the name scopes."""
        return self.id.removeprefix(f"{self.scope}/") if self.scope else self.id

    @property
    def scope(self) -> str:
        """The id of the tensor's graph."""
        return self.graph.id

    @property
    def ir(self) -> Ir:
        """The Ir that the tensor belongs to."""
        return self.graph.ir

    @property
    def dtype(self) -> dtypes.dtype:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        """The shape on one replica."""
        return self.spec.shape

    @property
    def meta_shape(self) -> Shape:
        """For a shard, the shape of the whole. Otherwise `()`.

        `bool(t.meta_shape)` tells whether `t` is a shard. That holds even for a shard of a scalar,
        whose meta shape equals `()`.
        """
        return self.spec.meta_shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self.spec.rank

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return self.spec.nelms

    @property
    def location_info(self) -> TensorLocation:
        """The memory that holds the tensor, and whether it is sharded."""
        return TensorLocation()

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host's copy is current. Only a variable's can go stale."""
        return True

    @property
    def ipu(self) -> int:
        """The IPU that holds the tensor. Raises `UndefinedValue` if no op places it yet."""
        ipu = self._placement().ipu
        assert ipu is not None
        return ipu

    @property
    def tile_set(self) -> Literal["compute", "io"]:
        """The tile set that holds the tensor. Raises `UndefinedValue` if no op places it yet."""
        return self._placement().tile_set

    @property
    def _keeps_writes(self) -> bool:
        """Whether writes to the tensor are still seen after its graph has ended."""
        return self in self.graph._by_ref_inputs

    def _placement(self) -> Placement:
        if (placement := placement_of(self)) is None:
            raise UndefinedValue(f"No op places {self.describe()} on an IPU and tile set yet.")
        return placement

    def strides(self, shape: Shape | None = None) -> Shape:
        """Return the row-major strides, in bytes, of `shape` or else the tensor's own."""
        shape = self.shape if shape is None else shape
        itemsize = self.dtype.as_numpy().itemsize
        return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def describe(self) -> str:
        """Return the name, type and source line, as error messages give them."""
        return f"`{self.name}` ({self.spec}, {self.source})"

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"The scalar {self.describe()} has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"


class TensorByRef(Tensor):
    """The annotation for a parameter that `Ir.create_graph` is to pass by reference.

    In-place ops on such an input change the caller's tensor, and not a copy of it.

    Examples:
        >>> def increment(counter: xljax.TensorByRef):
        ...     counter += 1
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     steps = xljax.variable(41)
        ...     _ = ops.call(ir.create_graph(increment, steps), steps)
        >>> with xljax.Session(ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(steps).item()
        42
    """
