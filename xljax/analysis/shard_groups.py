"""Finding the shards that must share one assignment of elements to replicas."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xljax.errors import InternalError
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.spec import Shape
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Elementwise
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.operators import LOOP_HEADER, Repeat
from xljax.ops.exchange import Exchange, RemoteExchange, transfers_of


def elementwise_operands(op: Op) -> list[Tensor]:
    """Return the operands whose element `i` goes into element `i` of output 0, and nowhere else."""
    operator = op.operator
    if not isinstance(operator, Elementwise) or not op.outputs or (result := op.outputs[0]) is None:
        return []
    aligned = (t for i, t in enumerate(op.inputs) if operator.operand_name(i) in operator.aligned)
    return [t for t in aligned if t is not None and t.shape == result.shape]


class Ports(NamedTuple):
    """Some of an op's inputs and outputs.

    Attributes:
        inputs: The indices of the inputs.
        outputs: The indices of the outputs.
    """

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()

    def union(self, other: Ports) -> Ports:
        """Return the ports that are among these or among `other`."""
        return Ports(self.inputs | other.inputs, self.outputs | other.outputs)


@dataclass(eq=False)
class ShardGroup:
    """Connected shards, which must all divide their elements among the replicas in the same way.

    A `ShardTracer` finds them.

    Attributes:
        id: The group's number. It counts from 0, in the order in which the tracer finds groups.
        shape: The shape of each shard.
        meta_shape: The shape of the whole tensors that the shards are parts of.
        shards: The tensors, of any graph.
        remote_variables: The variables in the remote buffers that the shards are loaded from or
            stored to.
        collectives: The collectives across replicas that take or give the shards, each with the
            ports at which it does.
        exchanges: The loads and stores of the shards, each with its ports. A merged exchange can be
            in several groups.
    """

    id: int
    shape: Shape
    meta_shape: Shape
    shards: list[Tensor] = field(default_factory=list)
    remote_variables: list[Variable] = field(default_factory=list)
    collectives: dict[Op, Ports] = field(default_factory=dict)
    exchanges: dict[Op, Ports] = field(default_factory=dict)


class ShardTracer:
    """Sorts the shards of replicated tensor sharding into groups of connected ones.

    Shards are connected through elementwise ops, updates, all-reduces, calls, loops, branches and
    shared remote buffers. Gathers, scatters and all other ops end a group, and the members of a
    merged exchange stay apart.

    Args:
        ir: The program. Later changes to it are not seen.

    Attributes:
        groups: The groups that have been traced so far, by id.

    Examples:
        >>> ir = xljax.Ir(replication=4)
        >>> with ir.main_graph:
        ...     w, shard = xljax.replica_sharded_variable(np.zeros((2, 4), np.float32))
        ...     doubled = shard * 2.0
        >>> group = transforms.ShardTracer(ir).trace(doubled)
        >>> group.shape, group.meta_shape, shard in group.shards
        ((2,), (2, 4), True)
    """

    def __init__(self, ir: Ir) -> None:
        self.groups: list[ShardGroup] = []
        self._group_of: dict[Tensor, ShardGroup] = {}
        self._links: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._edges: dict[Tensor, list[tuple[Op, Ports]]] = defaultdict(list)
        self._buffers: dict[Tensor, list[RemoteBuffer]] = defaultdict(list)
        self._exchanged: dict[RemoteBuffer, list[Tensor]] = defaultdict(list)
        self._residents: dict[RemoteBuffer, list[Variable]] = defaultdict(list)
        for variable in ir.main_graph.variables:
            if variable.remote_slot is not None:
                self._residents[variable.remote_slot.buffer].append(variable)
        for graph in ir.graphs:
            for op in graph.ops:
                self._read(op)

    def trace(self, *starts: Tensor) -> ShardGroup | None:
        """Return the group of some tensors, and add it to `groups` if it is new.

        Args:
            starts: The tensors to search from. They are put in one group, even if nothing connects
                them.

        Returns:
            The group, or None if none of the tensors is a shard.

        Raises:
            InternalError: If they are shards of different shapes, or if earlier calls have put
                them in different groups, or only some of them in a group.
        """
        known = {self._group_of.get(t) for t in starts}
        shapes = {(t.shape, t.meta_shape) for t in starts if t.meta_shape}
        if len(known) > 1 or len(shapes) > 1:
            problem = "are shards of different shapes"
            if len(known) > 1:
                problem = "are only partly in a group" if None in known else "are in several groups"
            raise InternalError(f"{', '.join(t.describe() for t in starts)} {problem}.")
        if (group := next(iter(known), None)) is None and shapes:
            self.groups.append(group := ShardGroup(len(self.groups), *shapes.pop()))
            self._fill(group, starts)
        return group

    def trace_buffer(self, buffer: RemoteBuffer) -> ShardGroup | None:
        """Return the group of the shards that `buffer` loads or stores, or None if it has none."""
        exchanged = self._exchanged[buffer]
        shards = (t for t in exchanged if t.meta_shape and t.meta_shape == buffer.meta_shape)
        return self.trace(*itertools.islice(shards, 1))

    def group_of(self, t: Tensor) -> ShardGroup | None:
        """Return the traced group of `t`, a shard or a remote variable, or None if it has none."""
        return self._group_of.get(t)

    def group_at(self, op: Op, ports: Ports) -> ShardGroup | None:
        """Return the traced group that `op` takes or gives at all of `ports`, or else None.

        The op is a collective, a load or a store.
        """
        tensors = (t for t in (*op.inputs, *op.outputs) if t is not None)
        for group in filter(None, map(self.group_of, tensors)):
            met = group.collectives.get(op) or group.exchanges.get(op)
            if met is not None and met.union(ports) == met:
                return group
        return None

    def _read(self, op: Op) -> None:
        for this, that in _links(op):
            if this is not None and that is not None:
                self._links[this].append(that)
                self._links[that].append(this)
        if isinstance(op.operator, ReplicaCollective | Exchange):
            for index, t in enumerate(op.inputs):
                if t is not None:
                    self._edges[t].append((op, Ports(inputs=frozenset({index}))))
            for index, t in enumerate(op.results):
                self._edges[t].append((op, Ports(outputs=frozenset({index}))))
        for transfer in transfers_of(op):
            if isinstance(transfer.operator, RemoteExchange):
                for t in (op.input_at(transfer.first_input), transfer.output(op)):
                    if t is not None:
                        self._buffers[t].append(transfer.operator.buffer)
                        self._exchanged[transfer.operator.buffer].append(t)

    def _fill(self, group: ShardGroup, starts: tuple[Tensor, ...]) -> None:
        def fits(t: Tensor) -> bool:
            return bool(t.meta_shape) and (t.shape, t.meta_shape) == (group.shape, group.meta_shape)

        pending = list(dict.fromkeys(starts))
        seen: set[Tensor | RemoteBuffer] = set(pending)
        met: dict[Op, list[Ports]] = defaultdict(list)
        for t in pending:  # a queue, which grows in the loop
            neighbours = list(self._links[t])
            if fits(t):
                group.shards.append(t)
                for op, ports in self._edges[t]:
                    met[op].append(ports)
                for buffer in self._buffers[t]:
                    if buffer not in seen:
                        seen.add(buffer)
                        group.remote_variables += self._residents[buffer]
                        neighbours += filter(fits, self._exchanged[buffer])
            elif t.meta_shape:
                logging.getLogger("xljax").warning(
                    "%s is connected to shards of the meta shape %s.",
                    t.describe(),
                    group.meta_shape,
                )
            pending += (new := [u for u in dict.fromkeys(neighbours) if u not in seen])
            seen.update(new)
        for op, each in met.items():
            ops = group.exchanges if isinstance(op.operator, Exchange) else group.collectives
            ops[op] = Ports(*(frozenset().union(*indices) for indices in zip(*each)))
        self._group_of.update(dict.fromkeys([*group.shards, *group.remote_variables], group))


def _links(op: Op) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    """Yield the pairs of tensors, in the op's graph or its callees, whose elements line up."""
    operator = op.operator
    for t in elementwise_operands(op):
        yield t, op.outputs[0]
    for transfer in transfers_of(op):
        if isinstance(transfer.operator, RemoteExchange):
            yield op.input_at(transfer.first_input), transfer.output(op)
    for graph, first_input, first_output in operator.callees:
        results = graph.outputs[first_output:]
        yield from zip(op.inputs[first_input:], graph.inputs)
        yield from zip(op.outputs, results)
        if isinstance(operator, Repeat):
            yield from zip(graph.inputs[LOOP_HEADER:], results[: operator.carried])
