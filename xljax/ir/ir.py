"""The Ir: a whole program."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from xljax.errors import ProgramError, ProgramWarning
from xljax.ir.building.context import get_current_context
from xljax.ir.building.from_functions import build_graph
from xljax.ir.building.module import Module
from xljax.ir.editing.journal import Journal
from xljax.ir.graph import Graph
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.host.copies import HostCopies
from xljax.ir.options import Options, check_replica_count, share_replicas
from xljax.ir.placement import Arguments
from xljax.ir.schedule import reachable_graphs
from xljax.ir.settings import ExecutionContext, Placement
from xljax.ir.source import Source
from xljax.ir.storage.streams import DeviceToHostStream, HostToDeviceStream, Stream
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr

    from xljax.ir.storage.remote import RemoteBuffer

S = TypeVar("S", bound=Stream)


class Ir:
    """A program: a main graph and the graphs that it calls, run on each replica.

    Add ops inside `with ir.main_graph:`, and run the program with a `Session`. `print(ir)` lists
    its ops, and `ir.options` holds the settings for compiling it.

    Args:
        replication: The number of replicas. `"popdist"` means those that `xljax run` shares out
            among its instances, or one replica without that launcher.

    Raises:
        ValueError: The number is not an integer from 1 to 512.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     y = xljax.variable([1.0, 2.0]) * 3.0
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [3.0, 6.0]
    """

    _ids = itertools.count()
    _ir_cache: ClassVar[weakref.WeakValueDictionary[int, Ir]] = weakref.WeakValueDictionary()

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._id = next(self._ids)
        self._ir_cache[self._id] = self
        self.options = Options()
        """The settings that a Session compiles the program with."""
        self._graphs: dict[str, Graph] = {}
        self._streams: dict[Tensor, Stream] = {}
        self._buffers: dict[int, RemoteBuffer] = {}
        self._mixes_bfloat16 = False  # see `building.promotion`
        self._journal = Journal()
        self._graph_numbers = self._tensor_suffixes = 0
        self._last_op_id = 99
        # The placements in use. With only one, new ops need not check where their operands are.
        self._placements: set[Placement] = set()
        # The cache of `placement._arguments_for`. Any edit that removes something must clear it.
        self._arguments: dict[Tensor, Arguments] = {}
        self._prepared = False
        self._warned: set[Source] = set()
        self._host_copies = HostCopies()
        # In a partitioned program, maps the original's variables and streams to this one's.
        self._handles: dict[Any, Any] = {}
        # It also maps the original's other tensors to those that have their values, for `watch`.
        self._counterparts: dict[Tensor, list[Tensor]] = {}
        self._main_graph = self.add_graph("")
        self.num_host_transfers = 1
        if replication == "popdist":
            share_replicas(self.options)
        else:
            self.replication_factor = replication

    @property
    def id(self) -> int:
        """A number that no other Ir in this process has."""
        return self._id

    @property
    def main_graph(self) -> Graph:
        """The graph that a run executes, once."""
        return self._main_graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """All graphs, in order of creation."""
        return tuple(self._graphs.values())

    @property
    def num_host_transfers(self) -> int:
        """How many values each stream can carry in one run. It is not a loop count."""
        return self._num_host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, count: int) -> None:
        self._num_host_transfers = _positive("num_host_transfers", count)

    @property
    def replication_factor(self) -> int:
        """The number of replicas, in all instances. It is fixed once a Session exists."""
        if self.options.distributed:
            return self.options.global_replica_count
        return self.instance_replication_factor

    @replication_factor.setter
    def replication_factor(self, count: int) -> None:
        if self._prepared:
            raise RuntimeError(
                "The replication factor cannot change: a Session has already prepared this Ir."
            )
        check_replica_count(count := _positive("replication_factor", count))
        self.options.replica_count = count
        self.options.replicated |= count > 1

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas in this process."""
        return self.options.replica_count if self.options.replicated else 1

    def create_graph(self, fn: Callable[..., Any] | Module, *args: Any, **kwargs: Any) -> Graph:
        """Run a function once inside a new graph, which `ops.call` and `ops.repeat` can then run.

        Tensors and TensorSpecs among the arguments, alone or in a list, tuple, `*args` or
        `**kwargs`, become the inputs, in the order of the signature. Other arguments pass through.
        Inputs are copies, unless their parameter is annotated with `TensorByRef`. If `fn` raises,
        the Ir is left as it was.

        Args:
            fn: A function or a `Module`. It returns None, a tensor or a flat iterable of tensors,
                which become the outputs.
            *args: The positional arguments for `fn`. Of a tensor, only the spec is used.
            **kwargs: Its keyword arguments.

        Returns:
            The new graph.

        Raises:
            TypeError: `fn` is not a function or a Module, or a list mixes tensors and other values.
            ValueError: The arguments do not fit the signature, or a result is not a tensor.

        Examples:
            >>> ir = xljax.Ir()
            >>> with ir.main_graph:
            ...     x = xljax.variable([1, 2])
            ...     scale = ir.create_graph(lambda t, factor: t * factor, x, factor=5)
            ...     (y,) = ops.call(scale, x)
            >>> with xljax.Session(ir, watch=[y]) as session:
            ...     _ = session.run()
            >>> session.watched[y].tolist()
            [5, 10]
        """
        return build_graph(self, fn, args, kwargs)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Return a context manager that undoes its block's edits of the program if that raises.

        That covers new graphs, ops, tensors, streams and buffers, and changes to those that were
        there, in any graph. What an undone block made cannot be used. Transactions can nest.
        The variables' values, the options and the graphs' hooks are not restored.

        Examples:
            >>> ir = xljax.Ir()
            >>> try:
            ...     with ir.main_graph, ir.transaction():
            ...         y = xljax.variable(1.0) + 1.0
            ...         raise KeyError
            ... except KeyError:
            ...     print(ir.main_graph.ops, ir.main_graph.tensors)
            () ()
        """
        self._journal.begin()
        self._journal.save(self)
        try:
            yield
        except BaseException:
            self._journal.roll_back()
            self._arguments.clear()
            for graph in self.graphs:
                for t in graph._tensors.values():
                    t._uses = None
            raise
        self._journal.commit()

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """Return a new graph, whose id is `name` with a suffix that makes it unique.

        Fill it inside `with graph:`, using `graph_input`, ops and `graph_output`.
        """
        self._graph_numbers += 1
        return self.add_graph(f"{name or 'graph'}_subgraph({self._graph_numbers - 1})")

    def add_graph(self, graph_id: str) -> Graph:
        """Return a new graph with the id `graph_id`, or raise ProgramError if that is taken."""
        if graph_id in self._graphs:
            raise ProgramError(f"There is already a graph with the id {graph_id!r}.")
        self._journal.put(self._graphs, graph_id, graph := Graph._create(self, graph_id))
        return graph

    def add_derived_graph(self, graph: Graph, suffix: str, *, glue: bool = False) -> Graph:
        """Return a new, empty graph that is named after another, as a transform's result is.

        Args:
            graph: The graph whose id the new one starts with.
            suffix: What follows that id and an underscore. A number is added if the id is taken.
            glue: Whether the new graph only wraps calls of others. If so, it does not count towards
                the limit on nesting.
        """
        wanted = f"{graph.id}_{suffix}"
        ids = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count()))
        derived = self.add_graph(next(i for i in ids if i not in self._graphs))
        derived._is_glue = glue
        return derived

    def remove_graph(self, graph: Graph) -> None:
        """Remove `graph` and erase its ops. The caller must make sure that nothing calls it."""
        for op in graph.ops:
            graph.erase(op)
        self._journal.pop(self._graphs, graph.id)

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Return a division of the replicas into equal groups, for variables and collectives.

        Args:
            stride: The distance between successive members of a group.
            group_size: The number of replicas in a group. By default it is the largest possible,
                `replication_factor // stride`.

        Raises:
            ValueError: `stride * group_size` does not divide the number of replicas.
            TypeError: One of the two is not an integer.

        Examples:
            >>> ir = xljax.Ir(replication=4)
            >>> ir.replica_grouping(group_size=2).groups
            ((0, 1), (2, 3))
            >>> ir.replica_grouping(stride=2).groups
            ((0, 2), (1, 3))
        """
        return ReplicaGrouping._strided(self, self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Iterable[int]) -> ReplicaGrouping:
        """Return the grouping that puts replica `r` in group `assignment[r]`.

        Raises:
            ValueError: There is not one entry for each replica, the groups differ in size, or they
                do not first appear in the order 0, 1, 2 and so on.

        Examples:
            >>> xljax.Ir(replication=4).replica_grouping_from_assignments([0, 1, 1, 0]).groups
            ((0, 3), (1, 2))
        """
        assignment = list(assignment)
        if len(assignment) != self.replication_factor:
            raise ValueError(
                f"The assignment {assignment} must have one entry for each of "
                f"the {self.replication_factor} replicas."
            )
        return ReplicaGrouping._assigned(self, assignment)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """Return the streams that some op loads from.

        Once a Session exists, ops in graphs that the main graph never calls do not count.
        """
        return self._used_streams(HostToDeviceStream)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """Return the streams that some op stores to.

        Once a Session exists, ops in graphs that the main graph never calls do not count.
        """
        return self._used_streams(DeviceToHostStream)

    def _used_streams(self, kind: type[S]) -> set[S]:
        graphs = reachable_graphs(self.main_graph) if self._prepared else self.graphs
        used = (r for graph in graphs for op in graph.ops for r in op.operator.resources)
        return {resource for resource in used if isinstance(resource, kind)}

    def to_jaxpr(self, phase: ExecutionContext = ExecutionContext.Normal) -> ClosedJaxpr:
        """Return the jaxpr that a Session runs on each replica.

        It takes the variables and remote buffers that it uses, then the input streams' rows. It
        returns the variables and buffers that it changes, then the output streams' rows.

        Args:
            phase: The part of the main graph to trace. By default it is that of `Session.run`.

        Raises:
            ProgramError: The program cannot be compiled as it is written.
        """
        from xljax import tracing

        phase = ExecutionContext(phase)
        return tracing.trace(self, [phase])[phase].jaxpr

    def dot_checkpoint(self, check: str, save_dir: str | os.PathLike[str] | None = None) -> None:
        """Write all graphs for Graphviz, as `<check>_r0.dot`. See also `report.draw`.

        Args:
            check: The start of the file's name.
            save_dir: The folder, which is made if it is missing. The default is the current one.
        """
        from xljax.report.picture import write_checkpoint

        write_checkpoint(self, check, save_dir)

    def _warn(self, message: str, source: Source | None = None) -> None:
        """Give a ProgramWarning at `source` or else the user's current line, once for each line."""
        if (source := source or get_current_context().source()) not in self._warned:
            warnings.warn_explicit(message, ProgramWarning, *source)
            self._warned.add(source)

    def _new_op_id(self) -> int:
        self._last_op_id += 1
        return self._last_op_id

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"

    def __str__(self) -> str:
        from xljax.report.text import format_ir

        return format_ir(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from xljax.report.picture import draw

        return draw(self)._repr_mimebundle_()


def _positive(name: str, count: Any) -> int:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(
            f"`{name}` must be a positive integer, but got {count!r} "
            f"({get_current_context().source()})."
        )
    return int(count)
