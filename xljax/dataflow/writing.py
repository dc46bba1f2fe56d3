"""Writing blocks as graphs.

Consecutive steps with one origin become one op, a `Part`, and any other node becomes its own op.

A block never overwrites anything, so the writer has to restore the in-place writes. The tensor of a
block's input is called a home, and the value that it holds at the moment is its occupant. An update
is written to its home as soon as the occupant has had its last use. If the op that computes the
update is that last use, it writes in place. Otherwise a copy is added.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from xljax.dataflow.nodes import Block, Node, Step, Value
from xljax.dataflow.parts import Parts, is_held_as_is, spec_of
from xljax.ir.graph import Graph
from xljax.ir.host.data import to_host_type
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.settings import ExecutionContext, Settings
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.loops import add_loop_header
from xljax.ops.control_flow.operators import LOOP_HEADER, Call, Conditional, Repeat
from xljax.ops.copies import Init, Move
from xljax.ops.exchange import Exchange, MultiExchange, RemoteExchange
from xljax.ops.var_updates.copy import CopyVarUpdate

_MOVES = ReplicaCollective, Move
"""The operators that move a value between replicas or IPUs."""


class ProgramWriter:
    """Adds graphs to an Ir, one for each block.

    Args:
        ir: The program to add the graphs to.
        resources: If the blocks were read from another program, a map from its streams and remote
            buffers to those of `ir`.
    """

    def __init__(self, ir: Ir, resources: Mapping[Any, Any] | None = None) -> None:
        self.ir, self.resources, self.parts = ir, resources or {}, Parts()
        self._graphs: dict[Block, Graph] = {}
        self.counterparts: dict[Tensor, list[Tensor]] = {}
        """For each tensor of the program that was read, the new tensors that have its value."""

    def note(self, v: Value, t: Tensor) -> None:
        """Record that a new tensor holds a value."""
        for original in dict.fromkeys(v.stands_for):
            self.counterparts.setdefault(original, []).append(t)

    def graph_of(
        self,
        block: Block,
        settings: Settings,
        is_loop: bool = False,
        specs: Sequence[Sequence[TensorSpec]] = (),
    ) -> Graph:
        """Return the graph of a block. An input that the block updates is passed by reference.

        Args:
            block: The block, which is written only the first time.
            settings: The settings of ops that come from no node, such as copies.
            is_loop: Whether the block is a loop's body, whose last input is the iteration number.
            specs: The specs of the inputs and those of the outputs. By default they follow from the
                values' types.
        """
        if block not in self._graphs:
            names = itertools.chain([block.name], (f"{block.name}_{n}" for n in itertools.count(2)))
            graph = self.ir.add_graph(next(name for name in names if name not in self.ir._graphs))
            settings, tensors = settings._replace(phase=ExecutionContext.Normal), {}
            if is_loop:
                tensors[block.inputs[-1]] = add_loop_header(graph, settings.source)
            for index, v in enumerate(block.inputs[: len(block.inputs) - is_loop]):
                spec = specs[0][index] if specs else spec_of(v.type)
                tensors[v] = graph.add_input(v.name or "x", spec, settings.source)
                self.note(v, tensors[v])
            writer = GraphWriter(self, graph, settings, tensors)
            graph._by_ref_inputs.update(tensors[block.inputs[i]] for i in block.updates.values())
            for t in writer.write(block, specs[1] if specs else ()):
                graph.add_output(t)
            self._graphs[block] = graph
        return self._graphs[block]


class GraphWriter:
    """Adds the ops of one block to a graph, ordered so that they run in sequence.

    Args:
        program: The writer of the whole Ir.
        graph: The graph to add the ops to.
        settings: The settings of ops that come from no node, such as copies.
        tensors: The tensor for each of the block's inputs.
        results: For some values, an existing tensor without a producer that is to hold them.
    """

    def __init__(
        self,
        program: ProgramWriter,
        graph: Graph,
        settings: Settings,
        tensors: Mapping[Value, Tensor],
        results: Mapping[Value, Tensor] | None = None,
    ) -> None:
        self._program, self._graph, self._settings = program, graph, settings
        self._tensors, self._results = dict(tensors), dict(results or {})
        self.ops: list[Op] = []
        self._names: set[str | None] = set()
        """The names of the block's values, which an unnamed value must not take first."""
        self._now = 0
        """The index of the unit that is being written. A unit is the nodes of one op."""
        self._last_use: dict[Value, int] = {}
        self._homes: dict[Value, Tensor] = {}
        """For each value that is held in the tensor of an input, that tensor."""
        self._occupants: dict[Tensor, Value] = {}
        """The value that each home holds now."""
        self._finals: dict[Tensor, Value] = {}
        """The value that each home must end up with. It is removed once it has been written."""
        self._waiting: dict[Value, list[Tensor]] = {}
        """For each update, the homes that it is to be written to."""

    def write(self, block: Block, specs: Sequence[TensorSpec] = ()) -> list[Tensor]:
        """Add the ops, and return the tensors of those outputs that are not updates."""
        units = [*_units(block.nodes)]
        outputs = [v for index, v in enumerate(block.outputs) if index not in block.updates]
        for now, unit in enumerate(units):
            self._last_use.update((v, now) for node in unit for v in node.inputs)
        self._last_use |= dict.fromkeys(block.outputs, len(units))
        self._names = {v.name for node in block.nodes for v in node.outputs}
        for v in block.inputs:
            self._hold(v, self._tensors[v])
        for output, index in block.updates.items():
            if (final := block.outputs[output]) is not block.inputs[index]:
                self._finals[home := self._tensors[block.inputs[index]]] = final
                self._waiting.setdefault(final, []).append(home)

        for self._now, unit in enumerate(units):
            self._settings = unit[0].origin.settings
            freed = [self._homes[v] for node in unit for v in node.inputs if v in self._homes]
            self._add_unit(unit)
            ready = [t for node in unit for v in node.outputs for t in self._waiting.get(v, ())]
            for home in (*freed, *ready):
                if self._finals.get(home) in self._tensors and self._is_dead(self._occupants[home]):
                    self._update(home)
        # The remaining updates may overwrite values that are still needed, as in a swap.
        for v in dict.fromkeys((*outputs, *self._finals.values())):
            if self._finals.get(self._homes.get(v), v) is not v:  # type: ignore[arg-type]
                self._tensors[v] = self.copy(v)
                del self._homes[v]
        for home in list(self._finals):
            self._update(home)
        return [*map(self._tensor, outputs, specs or (spec_of(v.type) for v in outputs))]

    def copy(self, v: Value, spec: TensorSpec | None = None, into: Tensor | None = None) -> Tensor:
        """Add an op that copies a value, and return its result, which is `into` if that is given.

        The result may have any `spec` whose type on the device is that of the value.
        """
        inputs = [v] * (not _is_literal(v))
        part = self._program.parts.get("identity", [], inputs, [v])
        part = dataclasses.replace(part, output_specs=(spec or spec_of(v.type),))
        op = self._add(part, [*map(self._tensor, inputs)], self._settings_for(v))
        return self._result(op, v.name, part.output_specs[0], into)

    def _settings_for(self, v: Value) -> Settings:
        return self._settings._replace(placement=v.placement or self._settings.placement)

    def _hold(self, v: Value, home: Tensor) -> None:
        """Record that `home` now holds `v`."""
        self._homes[v], self._occupants[home] = home, v
        if self._finals.get(home) is v:
            del self._finals[home]

    def _is_dead(self, v: Value) -> bool:
        """Return whether no unit after the current one uses a value."""
        return self._last_use.get(v, -1) <= self._now

    def _update(self, home: Tensor) -> None:
        """Add an op that copies a home's final value into it."""
        v = self._finals[home]
        settings = self._settings_for(self._occupants[home])
        op = self._add(CopyVarUpdate(in_place=True), [home, self._tensor(v, home.spec)], settings)
        self._graph.infer(op)
        if v in self._homes or v.data is not None:
            del self._finals[home]
        else:
            self._tensors[v] = home  # later uses read the home, so the source can be freed
            self._hold(v, home)

    def _tensor(self, v: Value, spec: TensorSpec | None = None) -> Tensor:
        """Return the tensor of a value, in `spec` if given. Constants are made at first use."""
        if v not in self._tensors:
            assert v.data is not None
            if is_held_as_is(v.type.dtype):
                self._tensors[v] = self._constant(v.name, v.data, spec_of(v.type))
            else:
                part = self._program.parts.get("constant", [], [], [v])
                self._tensors[v] = self._result(self._add(part, []), v.name, spec_of(v.type))
        t = self._tensors[v]
        return t if spec is None or t.spec == spec else self.copy(v, spec)

    def _constant(self, name: str | None, data: np.ndarray, spec: TensorSpec) -> Constant:
        tensor_id = self._graph.fresh_tensor_id(name or "constant")
        t = self._graph.add_tensor(Constant, tensor_id, spec, self._settings.source)
        t.host_data = to_host_type(data, spec.dtype)
        return t

    def _add(
        self, operator: Operator, inputs: Sequence[Tensor | None], settings: Settings | None = None
    ) -> Op:
        settings = settings or self._settings
        if not self._graph.is_main:
            settings = settings._replace(phase=ExecutionContext.Normal)
        op = self._graph.add_op(operator, settings, inputs)
        if self.ops:
            self._graph.order(self.ops[-1], op)
        self.ops.append(op)
        return op

    def _result(
        self, op: Op, name: str | None, spec: TensorSpec, into: Tensor | None = None
    ) -> Tensor:
        """Connect the next output of an op to `into` or to a new tensor, and return the tensor."""
        graph = self._graph
        if into is None:
            # A call would name its results after tensors inside it, which a user may watch by name.
            default = Operator.output_name if op.operator.callees else type(op.operator).output_name
            own = name or default(op.operator, len(op.outputs), op.inputs)
            if not name and "/".join((*op.scope, own)) in self._names:
                own += "_inner"
            tensor_id = graph.fresh_tensor_id(own, () if name else op.scope)
            into = graph.add_tensor(Tensor, tensor_id, spec, op.source)
        graph.connect_output(op, len(op.outputs), into)
        return into

    def _give(self, op: Op, values: Iterable[Value], specs: Iterable[TensorSpec]) -> None:
        """Give an op an output for each of some values."""
        for v, spec in zip(values, specs):
            self._tensors[v] = self._result(op, v.name, spec, self._results.pop(v, None))
            self._program.note(v, self._tensors[v])

    def _add_unit(self, unit: Sequence[Node]) -> None:
        action, node = unit[0].action, unit[0]
        if isinstance(action, Step):
            self._add_part(unit)
        elif isinstance(action, Exchange):
            self._add_exchange(node, action)
        elif node.blocks:
            self._add_call(node)
        else:
            op = self._add(action, [*map(self._tensor, node.inputs)])
            self._give(op, node.outputs, (spec_of(v.type) for v in node.outputs))

    def _add_part(self, unit: Sequence[Node]) -> None:
        """Add one op for a run of steps. It writes an update in place if the old value is dead."""
        made, origin = dict.fromkeys(v for node in unit for v in node.outputs), unit[0].origin
        operands = (v for node in unit for v in node.inputs if v not in made and not _is_literal(v))
        inputs = [*dict.fromkeys(operands)]
        outputs = [v for v in made if v.is_wanted or not self._is_dead(v)]
        part = self._program.parts.get(origin.title, unit, inputs, outputs)
        overwrites = {
            k: inputs.index(old)
            for k, v in enumerate(outputs)
            for home in self._waiting.get(v, ())[:1]
            if (old := self._occupants[home]) in inputs and self._is_dead(old)
            if home.spec == part.output_specs[k]
        }
        if overwrites or origin.op:
            work = sum(node.action.work for node in unit if isinstance(node.action, Step))
            share = Fraction(work, origin.work or 1)
            part = dataclasses.replace(
                part, overwrites=(*overwrites.items(),), original=origin.op, share=share
            )
        self._give(self._add(part, [*map(self._tensor, inputs)]), outputs, part.output_specs)
        for k, index in overwrites.items():
            self._hold(outputs[k], self._homes[inputs[index]])

    def _add_exchange(self, node: Node, exchange: Exchange) -> None:
        """Add a transfer or a merged exchange, with a new tensor for each load to write into."""
        is_merged, operands = isinstance(exchange, MultiExchange), iter(node.inputs)
        members = exchange.members if isinstance(exchange, MultiExchange) else ()
        operators, inputs, loaded = [], list[Tensor](), []
        for index, old in enumerate([m.operator for m in members] if is_merged else [exchange]):
            if not old.resources:
                return  # a hint to load code, whose graph may no longer exist
            resource = self._program.resources.get(old.resources[0], old.resources[0])
            operators.append(type(old)(resource))  # type: ignore[call-arg]
            if old.loads:
                placement = members[index].placement if is_merged else self._settings.placement
                init = self._add(
                    Init(resource.spec), [], self._settings._replace(placement=placement)
                )
                inputs.append(self._result(init, "init", resource.spec))
                loaded.append(resource.spec)
            else:
                inputs.append(self._tensor(next(operands), resource.spec))
            if isinstance(old, RemoteExchange):
                inputs.append(self._tensor(next(operands)))
        merged = tuple(m._replace(operator=o) for m, o in zip(members, operators))
        op = self._add(MultiExchange(merged) if is_merged else operators[0], inputs)
        self._give(op, node.outputs, loaded)

    def _add_call(self, node: Node) -> None:
        """Add a call, loop or conditional. An operand that it updates is copied if necessary."""
        action, updates = node.action, node.blocks[0].updates
        is_loop, count = isinstance(action, Repeat), len(node.inputs)
        graphs = [self._program.graph_of(b, self._settings, is_loop) for b in node.blocks]
        inputs: list[Any] = [self._tensor(v, spec_of(v.type)) for v in node.inputs]
        for index in updates.values():
            if not self._may_overwrite(v := node.inputs[index], node.inputs):
                inputs[index] = self.copy(v)
            elif inputs[index] is self._tensors[v] and v in self._homes:
                output = next(k for k, i in updates.items() if i == index)
                self._hold(node.outputs[output], self._homes[v])
        self._tensors.update((node.outputs[k], inputs[index]) for k, index in updates.items())

        modified = tuple(updates.values())
        operator: Operator
        if isinstance(action, Conditional):
            modified = tuple(first + index for first in (1, count) for index in modified)
            operator = Conditional(graphs[0], graphs[1], count - 1, modified=modified)
            inputs = [inputs[-1], *inputs[:-1], *inputs[:-1]]
        elif isinstance(action, Repeat):
            # A pipeline's loop may hold only calls. With any other op, it becomes a plain loop.
            is_of_calls = all(isinstance(op.operator, Call) for op in graphs[0].ops)
            kind = type(action) if is_of_calls else Repeat
            modified = tuple(LOOP_HEADER + index for index in modified)
            operator = kind(graphs[0], action.count, action.carried, modified=modified)
            inputs = [*[None] * LOOP_HEADER, *inputs]
        else:
            operator = dataclasses.replace(action, graph=graphs[0], modified=modified)  # type: ignore
        results = [v for index, v in enumerate(node.outputs) if index not in updates]
        self._give(self._add(operator, inputs), results, (spec_of(v.type) for v in results))

    def _may_overwrite(self, v: Value, operands: Collection[Value]) -> bool:
        """Return whether a call with these `operands` may modify the tensor of `v` in place."""
        is_free = v not in self._homes or self._homes[v] in self._finals
        is_own = v.data is None and sum(other is v for other in operands) == 1
        return is_free and is_own and self._is_dead(v)


def _is_literal(v: Value) -> bool:
    """Return whether a value is a scalar constant, which a `Part` embeds in its jaxpr."""
    return v.data is not None and not v.type.shape


def _units(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Yield the nodes of each op: a run of steps of one origin, or any other node by itself.

    A collective or a copy between IPUs does not end a run unless it uses one of the run's results.
    It is yielded ahead of the run, so that the op stays in one piece.
    """
    run: list[Node] = []
    made: set[Value] = set()
    for node in nodes:
        is_step, is_move = isinstance(node.action, Step), isinstance(node.action, _MOVES)
        goes_on = is_step and run and node.origin is run[-1].origin
        if run and not goes_on and not (is_move and made.isdisjoint(node.inputs)):
            yield run
            run, made = [], set()
        if is_step:
            run.append(node)
            made.update(node.outputs)
        else:
            yield [node]
    if run:
        yield run
