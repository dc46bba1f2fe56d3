"""From a program for one replica to one for a mesh of them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from xljax.dataflow.nodes import Block, Step, nodes_in
from xljax.dataflow.reading import ProgramReader
from xljax.dataflow.writing import GraphWriter, ProgramWriter
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.ir import Ir
from xljax.ir.options import check_replica_count, share_replicas
from xljax.ir.schedule import by_phase
from xljax.ir.settings import ExecutionContext, Placement, Settings
from xljax.ir.source import user_source
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.splits import Cut, Split
from xljax.ir.storage.streams import DeviceToHostStream, Stream
from xljax.ir.storage.variables import Placeholder, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.collectives.transport import Groups
from xljax.ops.copies import Init
from xljax.ops.marks import Spec
from xljax.parallel.specs import check_fit, checked_mesh, parsed
from xljax.runtime.checkpoints.format import by_name
from xljax.transforms.partitioning.layouts import Axis
from xljax.transforms.partitioning.program import partition_blocks, split_on_mesh
from xljax_launcher.instances import this_instance


def partition(ir: Ir, mesh: Mapping[str, int], specs: Mapping[Any, PartitionSpec]) -> Ir:
    """Return a program that divides the work of another among a mesh of replicas.

    Its results are those of the original, up to rounding. It is an ordinary Ir with explicit
    collectives, each of which shows the line that needs it and why. Its Session takes the
    original's streams and variables, with whole arrays. It starts from a copy of the original's
    host values, and the original stays as it is.

    Args:
        ir: A program for one replica.
        mesh: The size of each axis, such as `{"data": 2, "tensor": 4}`. There is a replica for
            each point of this grid. They are numbered with the last axis changing fastest.
        specs: How some streams, variables and remote buffers are split, each as a
            `jax.sharding.PartitionSpec`. Other input streams are whole on each replica. Other
            variables, buffers and output streams are split if all their uses are, so an
            optimiser's state is split like its weight.

    Raises:
        TypeError: If `specs` has a key of another kind, or a value that is not a PartitionSpec.
        ValueError: If a spec does not fit its tensor or the mesh, or `ir` has several replicas.
        ProgramError: If the program could not be compiled as it is.

    Examples:
        >>> from jax.sharding import PartitionSpec as P
        >>> with xljax.Ir().main_graph as main:
        ...     xs = xljax.h2d_stream((4,), xljax.float32)
        ...     total = xljax.d2h_stream((), xljax.float32)
        ...     ops.host_store(total, ops.sum(ops.host_load(xs)))
        >>> wide = parallel.partition(main.ir, {"data": 2}, {xs: P("data")})
        >>> "all_reduce" in str(wide)
        True
        >>> with xljax.Session(wide, "ipu_model") as session:
        ...     float(session.run({xs: [1.0, 2.0, 3.0, 4.0]})[total])
        10.0
    """
    with without_collecting():
        partitioner = Partitioner(ir, mesh, specs)
        partitioner.divide()
        return partitioner.write()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause Python's garbage collector, which would visit each new node many times over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Partitioner:
    """`partition` in three steps: the constructor reads the program, then `divide`, then `write`.

    A caller may edit `blocks`, the program as dataflow, between the steps.
    """

    def __init__(
        self,
        ir: Ir,
        mesh: Mapping[str, int],
        specs: Mapping[Any, PartitionSpec],
        reader: ProgramReader | None = None,
    ) -> None:
        if not isinstance(ir, Ir):
            raise TypeError(f"`partition` ({user_source()}) takes an Ir, but got {ir!r:.60}.")
        if ir.replication_factor > 1:
            raise ValueError(
                f"`partition` ({user_source()}) takes a program for one replica, but this one has "
                f"{ir.replication_factor}."
            )
        self._ir, self.mesh = ir, checked_mesh(mesh)
        self.wide = _empty_like(ir, math.prod(self.mesh.values()))
        self.copies_values = True
        """If false, the new variables take over the original's host values."""
        self._specs = self._checked(specs)
        self.settings = Settings(Placement(), ExecutionContext.Normal, (), user_source())
        self.reader = reader = reader or ProgramReader(ir)
        phases = by_phase(reader.schedules[ir.main_graph])
        lasting = {
            root: None
            for phase, ops in phases.items()
            for op in ops
            for t in op.operands
            for root in reader.aliases.roots(t)
            if root.producer is not None and root.producer.phase < phase
        }
        self._specs |= dict.fromkeys(lasting, ())
        self.state = [*(v for v in ir.main_graph.variables if not v.remote_slot), *lasting]
        self._phases = [*phases]
        self.blocks: Sequence[Block] = [reader.block_of(ops, self.state) for ops in phases.values()]

    def divide(self, sharding_axes: Collection[str] = ()) -> None:
        """Replace the blocks by one replica's part of them. See `partition_blocks`."""
        self._prepare_nodes()
        arguments = self.reader, self.blocks, self.state, self.mesh, self._specs, self.settings
        self.blocks, cuts = partition_blocks(*arguments, sharding_axes=sharding_axes)
        self._declare(cuts)

    def write(self) -> Ir:
        """Return the program that runs the divided blocks."""
        wide = self.wide
        writer, main = ProgramWriter(wide, wide._handles), wide.main_graph
        homes = [
            wide._handles[t] if isinstance(t, Variable) else self._lasting(t) for t in self.state
        ]
        for phase, block in zip(self._phases, self.blocks):
            settings = self.settings._replace(phase=phase)
            GraphWriter(writer, main, settings, dict(zip(block.inputs, homes))).write(block)
        wide._counterparts = writer.counterparts
        if not main.ops and self._ir.main_graph.ops:  # a Session needs one
            main.append(Init(TensorSpec((), dtypes.int32)), [], self.settings)
        return wide

    def _checked(self, specs: Mapping[Any, PartitionSpec]) -> dict[Any, Spec]:
        """Check the user's specs. The spec of a remote variable is filed under its buffer."""
        where, checked, owners = f"`specs` ({user_source()})", dict[Any, Spec](), dict[Any, str]()
        if not isinstance(specs, Mapping):
            raise TypeError(f"{where} must be a dict from streams and variables to their specs.")
        for key, given in specs.items():
            if not isinstance(key, Variable | Stream | RemoteBuffer):
                name = key.describe() if isinstance(key, Tensor) else repr(key)
                raise TypeError(
                    f"{where} takes streams, variables and remote buffers, but has {name}. To "
                    "split any other tensor, use `parallel.constrain`."
                )
            if key.ir is not self._ir:
                raise ValueError(f"{where} has {key.describe()}, which belongs to another Ir.")
            spec = parsed(given, key.spec.shape, what := key.describe())
            check_fit(spec, key.spec.shape, self.mesh, f"{what[0].upper()}{what[1:]} in {where}")
            home = key._home if isinstance(key, Variable) else key
            if checked.setdefault(home, spec) != spec:
                raise ValueError(
                    f"{where} splits {what} unlike {owners[home]}, though they share their storage."
                )
            owners[home] = what
        for v in self._ir.main_graph.variables:
            if v.shape != v._home.spec.shape and any(checked.setdefault(v._home, ())):
                raise ValueError(f"{where} splits the buffer of {v.describe()}, of another shape.")
        for stream in self._ir._streams.values():
            if not isinstance(stream, DeviceToHostStream):
                checked.setdefault(stream, ())
            elif self.wide.options.distributed:
                checked[stream] = ()  # each process gets the whole
        return checked

    def _prepare_nodes(self) -> None:
        """Check the constraints, and give the original's collectives groups of one replica."""
        alone = Groups(self.wide.replication_factor, 1, 1)
        for node in nodes_in(self.blocks):
            match action := node.action:
                case Step(name="constrain"):
                    (v,), line = node.inputs, node.origin.settings.source
                    name = f"`{v.name}`" if v.name else f"An array of shape {v.type.shape}"
                    check_fit(action.params["spec"], v.type.shape, self.mesh, f"{name} ({line})")
                case ReplicaCollective():
                    node.action = dataclasses.replace(action, group=alone)

    def _declare(self, cuts: Mapping[Any, Mapping[Axis, Cut]]) -> None:
        """Give the new program a variable, buffer and stream for each of the original's."""
        ir, wide = self._ir, self.wide
        main, handles = wide.main_graph, wide._handles

        def split_of(key: Any) -> tuple[Split, TensorSpec]:
            split = split_on_mesh(wide, cuts.get(key, {}))
            return split, TensorSpec(split.local(key.spec.shape), key.spec.dtype)

        with get_current_context().override(graphs=[main], scope=()):
            for buffer in ir._buffers.values():
                spec = split_of(buffer)[1]
                handles[buffer] = RemoteBuffer(spec.shape, spec.dtype, buffer.entries)
                handles[buffer].source = buffer.source
            for name, old in by_name(ir).items():
                split = split_of(old._home)[0]
                spec = TensorSpec(split.local(old.shape), old.dtype)
                new = handles[old] = main.add_tensor(Variable, name, spec, old.source)
                data = old.host_data
                is_copied = self.copies_values and not isinstance(data, Placeholder)
                new.host_data = np.array(data) if is_copied else data
                if split.cuts:
                    new._split, new._grouping = split, split.grouping
                if slot := old.remote_slot:
                    new.remote_slot = slot._replace(buffer=handles[slot.buffer])
                    new.remote_slot.buffer._residents[slot.offset] = new
            for stream in ir._streams.values():
                split, spec = split_of(stream)
                own = handles[stream] = type(stream)._create(spec, stream.tensor_id)
                own._split, own.tensor.source = split, stream.tensor.source

    def _lasting(self, t: Tensor) -> Tensor:
        """Return storage for a tensor that outlives the phase which makes it."""
        assert t.producer is not None
        settings = t.producer.settings._replace(phase=ExecutionContext.WeightsFromHostFragment)
        spec = TensorSpec(t.shape, t.dtype)
        return self.wide.main_graph.append(Init(spec), [], settings, [t.name]).results[0]


def _empty_like(ir: Ir, replicas: int) -> Ir:
    """Return an empty program with the same options, shared by the processes of `xljax run`."""
    check_replica_count(replicas)
    wide, instance = Ir(), this_instance()
    wide.options, wide.num_host_transfers = copy.deepcopy(ir.options), ir.num_host_transfers
    wide.replication_factor = replicas
    if instance.total > 1 and replicas > 1:
        if replicas % instance.total:
            raise ValueError(
                f"The mesh ({user_source()}) has {replicas} replicas, which {instance.total} "
                "processes cannot share equally."
            )
        share_replicas(wide.options, instance._replace(replicas=replicas // instance.total))
    return wide
