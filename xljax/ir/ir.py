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

    Args:
        replication: The number of replicas. `"popdist"` means those that `xljax run` shares out
            among its instances, and one without that launcher.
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
        # While all ops share one placement, none needs to compare those of its operands.
        self._placements: set[Placement] = set()
        # What placement has learnt of the graphs' inputs. Any edit that only adds keeps it true.
        self._arguments: dict[Tensor, Arguments] = {}
        self._prepared = False
        self._warned: set[Source] = set()
        self._host_copies = HostCopies()
        # For a partitioned program, its variable or stream for each of the original's.
        self._handles: dict[Any, Any] = {}
        self._main_graph = self.add_graph("")
        self.num_host_transfers = 1
        if replication == "popdist":
            share_replicas(self.options)
        else:
            self.replication_factor = replication

    @property
    def id(self) -> int:
        """Unique in the process."""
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
        check_replica_count(_positive("replication_factor", count))
        self.options.replica_count = int(count)
        self.options.replicated |= count > 1

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas in this process."""
        return self.options.replica_count if self.options.replicated else 1

    def create_graph(self, fn: Callable[..., Any] | Module, *args: Any, **kwargs: Any) -> Graph:
        """Run `fn` once, inside a new graph, and return that graph.

        Tensors and TensorSpecs among the arguments, alone or in a list, tuple, `*args` or
        `**kwargs`, become the inputs, in the order of the signature. Other arguments pass through.
        Inputs are copies, unless their parameter is annotated with `TensorByRef`. The tensors that
        `fn` returns become the outputs.
        """
        return build_graph(self, fn, args, kwargs)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Give a block whose edits of the program are all undone if it raises.

        That covers new graphs, ops, tensors, streams and buffers, and changes to those that were
        there, in any graph. What the block made cannot be used afterwards. Transactions can nest.
        The variables' values, the options and the graphs' hooks are not part of it.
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
        """Return a new graph, to be filled inside `with graph:`."""
        self._graph_numbers += 1
        return self.add_graph(f"{name or 'graph'}_subgraph({self._graph_numbers - 1})")

    def add_graph(self, graph_id: str) -> Graph:
        """Return a new graph with exactly this id."""
        if graph_id in self._graphs:
            raise ProgramError(f"There is already a graph with the id {graph_id!r}.")
        self._journal.put(self._graphs, graph_id, graph := Graph._create(self, graph_id))
        return graph

    def add_derived_graph(self, graph: Graph, suffix: str, *, glue: bool = False) -> Graph:
        """Return a new graph named after another, with a number added if that id is taken.

        A graph that is only `glue` around another does not count towards the limit on nesting.
        """
        wanted = f"{graph.id}_{suffix}"
        ids = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count()))
        derived = self.add_graph(next(i for i in ids if i not in self._graphs))
        derived._is_glue = glue
        return derived

    def remove_graph(self, graph: Graph) -> None:
        """Remove a graph that nothing calls."""
        for op in graph.ops:
            graph.erase(op)
        self._journal.pop(self._graphs, graph.id)

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Return groups of `group_size` replicas, `stride` apart. By default they are largest."""
        return ReplicaGrouping._strided(self, self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Iterable[int]) -> ReplicaGrouping:
        """Return the grouping that puts replica `r` in group `assignment[r]`."""
        assignment = list(assignment)
        if len(assignment) != self.replication_factor:
            raise ValueError(
                f"The assignment {assignment} must have one entry for each of "
                f"the {self.replication_factor} replicas."
            )
        return ReplicaGrouping._assigned(self, assignment)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """Return the streams that some op loads from."""
        return self._used_streams(HostToDeviceStream)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """Return the streams that some op stores to."""
        return self._used_streams(DeviceToHostStream)

    def _used_streams(self, kind: type[S]) -> set[S]:
        graphs = reachable_graphs(self.main_graph) if self._prepared else self.graphs
        used = (r for graph in graphs for op in graph.ops for r in op.operator.resources)
        return {resource for resource in used if isinstance(resource, kind)}

    def to_jaxpr(self, phase: ExecutionContext = ExecutionContext.Normal) -> ClosedJaxpr:
        """Return the jaxpr that a Session runs on each replica.

        It takes the variables and remote buffers that it uses, then the input streams' rows. It
        returns those of the former that it changes, then the output streams' rows.
        """
        from xljax import tracing

        return tracing.trace(self, [phase])[phase].jaxpr

    def dot_checkpoint(self, check: str, save_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the program for Graphviz, as `<check>_r0.dot` in `save_dir` or the working one."""
        from xljax.report.picture import write_checkpoint

        write_checkpoint(self, check, save_dir)

    def _warn(self, message: str, source: Source | None = None) -> None:
        """Warn of a line of the program, by default the running one, unless that was done."""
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
