"""The `with` blocks that say where new ops go. Each also works as a decorator."""

from __future__ import annotations

import contextlib
import functools
import numbers
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from xljax.ir.building.sequence import Chain
from xljax.ir.settings import ExecutionContext, Placement, Settings
from xljax.ir.source import Source, user_source
from xljax.ir.spec import as_integer

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.ir import Ir
    from xljax.ir.op import Op

P = ParamSpec("P")
T = TypeVar("T")


class Context(threading.local):
    """The entered graphs and the active settings. Each thread has its own."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.ipu_id: int | None = 0
        self.io_tile_set = False
        self.scope: tuple[str, ...] = ()
        self.phase = ExecutionContext.Normal
        self.sequence_mode: Any = None
        self.chains: dict[tuple[Graph, ExecutionContext], Chain] = {}
        self.frame_offset = 0
        self.pinned_source: Source | None = None

    @property
    def graph(self) -> Graph:
        """The innermost entered graph."""
        if not self.graphs:
            raise RuntimeError(
                f"No graph is entered ({self.source()}). "
                "Build the program inside a block such as `with ir.main_graph:`."
            )
        return self.graphs[-1]

    def source(self) -> Source:
        """Return the user's line that is running."""
        return self.pinned_source or user_source(self.frame_offset)

    def settings(self) -> Settings:
        """Return the settings for an op made now in the current graph."""
        if not isinstance(self.sequence_mode, bool) and self.sequence_mode not in (None, "pass"):
            raise ValueError(
                f'The mode of `in_sequence` is True, False or "pass", not {self.sequence_mode!r}.'
            )
        placement = Placement(self.ipu_id, "io" if self.io_tile_set else "compute")
        phase = self.phase if self.graph.is_main else ExecutionContext.Normal
        return Settings(placement, phase, self.scope, self.source())

    def chain_of(self, op: Op) -> Chain | None:
        """Return the `in_sequence` chain that a new op joins, if any."""
        if self.sequence_mode in (None, "pass"):
            return None
        return self.chains.setdefault((op.graph, op.phase), Chain())

    def sequence(self, op: Op) -> None:
        """Order an op as `in_sequence` asks, unless it is in a sequence already."""
        if not op.in_sequence and (chain := self.chain_of(op)):
            op.graph.amend(op, in_sequence=True)
            chain.add(op, ordered=self.sequence_mode)

    def announce(self, op: Op) -> None:
        """Put a new op in sequence, and run its graph's hooks. A second call does nothing."""
        if not op.announced:
            op.graph.amend(op, announced=True)
            self.sequence(op)
            op.graph.run_op_created_hooks(op)

    @contextlib.contextmanager
    def override(self, **values: Any) -> Iterator[None]:
        """Set attributes for the length of a block."""
        previous = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(previous)


_CONTEXT = Context()


def get_current_context() -> Context:
    """Return the entered graphs and the active settings."""
    return _CONTEXT


def get_current_graph() -> Graph:
    """Return the innermost entered graph, or raise RuntimeError if none is. `gcg` is an alias."""
    return _CONTEXT.graph


def get_main_graph() -> Graph:
    """Return the main graph of `get_ir()`. `gmg` is an alias."""
    return get_ir().main_graph


def get_ir() -> Ir:
    """Return the current graph's Ir, or raise RuntimeError outside a graph. `gir` is an alias."""
    return _CONTEXT.graph.ir


def in_transaction(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that, if it raises, the current graph's Ir is as it was."""

    @functools.wraps(function)
    def atomic(*args: P.args, **kwargs: P.kwargs) -> T:
        with get_ir().transaction():
            return function(*args, **kwargs)

    return atomic


@contextlib.contextmanager
def ipu(ipu: int | None) -> Iterator[None]:
    """Place the ops made in a `with` block on one IPU of each replica.

    Placement never changes a value. An op's operands must be on one IPU, so move a tensor with
    `Tensor.copy_to_ipu`.

    Args:
        ipu: The IPU's index within a replica. Outside any block it is 0. None names no IPU.

    Raises:
        TypeError: The index is not a whole number.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     x = xljax.variable(1.0) + 1.0
        ...     with xljax.ipu(1):
        ...         y = x.copy_to_ipu(1) * 2.0
        >>> x.ipu, y.ipu
        (0, 1)
    """
    if ipu is not None:
        is_whole = isinstance(ipu, numbers.Real) and ipu % 1 == 0
        ipu = int(ipu) if is_whole else as_integer("ipu", ipu)
    with _CONTEXT.override(ipu_id=ipu):
        yield


@contextlib.contextmanager
def io_tiles() -> Iterator[None]:
    """Place the ops made in a `with` block on the IO tiles of their IPU.

    This never changes a value. `ops.io_tile_copy` moves a tensor to or from the compute tiles.
    """
    with _CONTEXT.override(io_tile_set=True):
        yield


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names of the tensors made in a `with` block with `name/`.

    Scopes nest, and `as` gives the list of those that are active.

    Raises:
        TypeError: The name is not a string.

    Examples:
        >>> with xljax.Ir().main_graph, xljax.name_scope("encoder"), xljax.name_scope("layer0"):
        ...     xljax.variable(0.0, name="bias").name
        'encoder/layer0/bias'
    """
    if not isinstance(name, str | None):
        raise TypeError(f"A name scope ({_CONTEXT.source()}) must be a string, not {name!r}.")
    with _CONTEXT.override(scope=(*_CONTEXT.scope, name)):
        yield list(_CONTEXT.scope)


@contextlib.contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[None]:
    """Run the ops made in a `with` block in the order in which they are made.

    Otherwise only tensors order ops. An in-place op needs this when no tensor links it to another
    use of its target, as compiling refuses such a program as ambiguous.

    Args:
        mode: True puts each op after all those made since the outermost block began. False leaves
            ops unordered among themselves, as one step of an enclosing sequence. `"pass"` keeps
            them out of the sequence altogether. Two outermost blocks are not ordered against each
            other.

    Raises:
        TypeError: The mode is None. Any other wrong mode raises ValueError at the first op.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph, xljax.in_sequence():
        ...     x = xljax.variable(1)
        ...     before = x * 10
        ...     x += 1
        ...     after = x * 10
        >>> with xljax.Session(ir, watch=[before, after]) as session:
        ...     _ = session.run()
        >>> session.watched[before].item(), session.watched[after].item()
        (10, 20)
    """
    if mode is None:
        raise TypeError("`None` cannot be passed to `in_sequence`. Try `False` or `'pass'`.")
    chains = {} if _CONTEXT.sequence_mode is None else _CONTEXT.chains
    with _CONTEXT.override(sequence_mode=mode, chains=chains):
        yield


@contextlib.contextmanager
def execution_context(phase: ExecutionContext) -> Iterator[None]:
    """Choose when the ops that a `with` block adds to the main graph are executed.

    Args:
        phase: `ExecutionContext.Normal` for each run, `WeightsFromHostFragment` for each upload of
            the weights, or `WeightsToHostFragment` for each download. Other graphs ignore it.
    """
    with _CONTEXT.override(phase=ExecutionContext(phase)):
        yield


@contextlib.contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Attribute the ops and tensors made in a `with` block to the line `i` callers further out."""
    with _CONTEXT.override(frame_offset=_CONTEXT.frame_offset + i):
        yield


def op_debug_context(name: str | Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that its ops are attributed to the line that calls it.

    Use it bare, or with a name, which is a hint without effect.
    """
    if not callable(name):
        return op_debug_context

    @functools.wraps(name)
    def attributed(*args: Any, **kwargs: Any) -> Any:
        with _CONTEXT.override(pinned_source=_CONTEXT.source()):
            return name(*args, **kwargs)

    return attributed
