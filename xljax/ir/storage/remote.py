"""Remote buffers: memory beside the IPUs, private to each replica."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.spec import Shape, TensorSpec, declared_spec
from xljax.ir.tensor import Tensor


class RemoteBuffer:
    """`entries` slots of one shape and dtype, which any graph of the Ir can load and store.

    Each replica has its own. Make one with `remote_buffer` or `replica_sharded_buffer`. Each entry
    has `tensor_shape` and `tensor_dtype`. Use it with `ops.remote_load` and `ops.remote_store`.
    """

    spec: TensorSpec
    """The type of one entry."""
    _entries = 0
    shard_count: int | None = None
    """For a buffer from `replica_sharded_buffer`, the number of shards that make a whole."""

    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int
    ) -> None:
        context = get_current_context()
        self.ir = context.graph.ir
        """The Ir that the buffer belongs to."""
        self.source = context.source()
        """The line that made the buffer."""
        self.spec = declared_spec(tensor_shape, tensor_dtype)
        self._residents: dict[int, Tensor] = {}
        self._id = len(self.ir._buffers) + 1
        self.entries = entries
        self.ir._journal.put(self.ir._buffers, self._id, self)

    @property
    def remote_buffer_id(self) -> int:
        """The buffer's number in its Ir, counting from 1."""
        return self._id

    @property
    def tensor_shape(self) -> Shape:
        """The shape of one entry."""
        return self.spec.shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def entries(self) -> int:
        """The number of slots. It can be changed until the program is compiled."""
        return self._entries

    @entries.setter
    def entries(self, entries: int) -> None:
        if not isinstance(entries, numbers.Integral) or entries < 1:
            raise ValueError(f"Entries must be a non-zero, positive integer, but got {entries!r}.")
        self.ir._journal.save(self)
        self._entries = int(entries)

    @property
    def meta_shape(self) -> Shape:
        """If the entries are shards, the shape of the whole. Otherwise `()`."""
        return self.spec.meta_shape

    @meta_shape.setter
    def meta_shape(self, meta_shape: Iterable[int]) -> None:
        self.ir._journal.save(self)
        self.spec = declared_spec(self.tensor_shape, self.tensor_dtype, meta_shape)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        """Redefine the buffer to hold `entries` slots of `tensor_dtype` and `tensor_shape`.

        The meta shape stays as it is. The errors are those of `remote_buffer`.
        """
        spec = declared_spec(tensor_shape, tensor_dtype, self.meta_shape)
        self.entries, self.spec = entries, spec

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        """Raise ValueError unless `t` has the dtype and shape of an entry.

        If `num_shards` is not 1, `t` must have the buffer's meta shape instead.
        """
        shape = self.tensor_shape if num_shards == 1 else self.meta_shape
        if (t.shape, t.dtype) != (shape, self.tensor_dtype):
            raise ValueError(
                f"Tensor {t.id} does not match buffer. {t.describe()} was given "
                f"({get_current_context().source()}) to the {self.describe()}."
            )

    def describe(self) -> str:
        """Return the id, type and source line, as error messages give them."""
        return f"remote buffer {self._id} ({self.entries} entries of {self.spec}, {self.source})"

    def __repr__(self) -> str:
        return f"RemoteBuffer[{self._id} {self.entries} x {self.tensor_dtype} {self.tensor_shape}]"


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    """Return a new remote buffer. Its entries start as zeros and persist from run to run.

    Each replica has its own. Any graph of the Ir can use it in `ops.remote_load` and
    `ops.remote_store`.

    Args:
        tensor_shape: The shape of one entry.
        tensor_dtype: The type of the elements.
        entries: The number of entries.

    Raises:
        TypeError: The shape is not a sequence of integers.
        ValueError: A size is negative, the dtype is unknown, or `entries` is not positive.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph, xljax.in_sequence():
        ...     buffer = xljax.remote_buffer((2,), xljax.int32, entries=3)
        ...     ops.remote_store(buffer, 1, xljax.constant([7, 8]))
        ...     loaded = ops.remote_load(buffer, 1)
        >>> with xljax.Session(ir, watch=[loaded]) as session:
        ...     _ = session.run()
        >>> session.watched[loaded].tolist()
        [7, 8]
    """
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
