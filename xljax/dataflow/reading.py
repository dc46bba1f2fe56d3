"""Reading graphs into blocks.

Each op is traced to a jaxpr, whose equations become nodes. Transfers, collectives, copies between
IPUs, prints and ops with run-time checks stay whole, as one node each. Aliasing is removed on the
way: a view is computed from its parents when it is read, and an in-place write gives a new value to
the tensors that own the storage.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from xljax.analysis.checks.validation import validate
from xljax.dataflow.building import NO_GRAPH, Builder, Reader, by_line
from xljax.dataflow.lines import Line
from xljax.dataflow.nodes import Block, Origin, Type, Value
from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, fold, is_view, targets_of, view_operator
from xljax.ir.building.inference import describe_use
from xljax.ir.graph import Graph
from xljax.ir.host.data import to_device_type
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.operator import Operator, View, as_values
from xljax.ir.placement import placement_of
from xljax.ir.schedule import reachable_graphs, schedule
from xljax.ir.settings import Placement
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.control_flow.operators import LOOP_HEADER, Call, Conditional, Repeat
from xljax.ops.copies import Identity, Move
from xljax.ops.custom import Custom, OpenedCall
from xljax.ops.exchange import Exchange, transfers_of
from xljax.ops.float8 import CheckLog2Scale, ScaledCast
from xljax.ops.printing import PrintTensor
from xljax.ops.products import Pow2Scaled


def type_of_tensor(t: Tensor | TensorSpec) -> Type:
    """Return the type of a tensor's value on the device."""
    return Type(t.shape, t.dtype.as_jax())


class ProgramReader(Reader):
    """Reads the graphs of an Ir into blocks. Calls that use a graph alike share its block.

    Args:
        ir: The program.
        maker: If xljax generated the program from blocks, as a Trainer does, the reader that made
            those. Its caches are then reused, the program is not validated, and all plain calls are
            inlined.
    """

    def __init__(self, ir: Ir, maker: Reader | None = None) -> None:
        super().__init__(ir.replication_factor)
        if maker:
            self.steps, self._equations, self._jaxprs = maker.steps, maker._equations, maker._jaxprs
        graphs = reachable_graphs(ir.main_graph)
        self.schedules = {graph: schedule(graph) for graph in graphs} if maker else validate(ir)
        self.aliases = Aliases()
        self._placed: dict[Tensor, Placement] | None = {} if len(ir._placements) > 1 else None
        self._blocks: dict[tuple[Any, ...], Block] = {}
        self._tensors: dict[Tensor, Value] = {}
        customs = (_custom_of(op) for ops in self.schedules.values() for op in ops)
        gradients = [custom for custom in customs if custom and custom.forward]
        self._repeated = {id(gradient.forward): gradient.repeated for gradient in gradients}
        self.paired = {*self._repeated, *map(id, gradients)}
        """The ids of custom ops' gradient operators, and of their forward operators.

        A gradient repeats its forward function, so the steps that the two share are merged.
        """
        self.inlined = set(self.schedules) if maker else self._holding(self.paired)
        """The graphs whose calls are inlined, so that a gradient can reuse forward values."""

    def _holding(self, paired: Collection[int]) -> set[Graph]:
        """Return the graphs that contain a `paired` operator, directly or through plain calls."""
        found: set[Graph] = set()
        for graph, ops in self.schedules.items():
            for op in ops if paired else ():
                is_plain = type(op.operator) is Call and not op.operator.isolated
                if id(_custom_of(op)) in paired or (
                    is_plain and op.operator.callees[0][0] in found
                ):
                    found.add(graph)
        return found

    def jaxpr_of(self, custom: Custom) -> ClosedJaxpr:
        """Return the jaxpr to read for a custom op.

        If the op has a gradient, this is the gradient's copy of the forward function.
        """
        repeated = self._repeated.get(id(custom))
        # A gradient's loops also save residuals, so the op's own would not merge with them. A copy
        # with effects is not used, because those may belong to the backward pass.
        return custom.jaxpr if repeated is None or repeated.effects else repeated

    def value_for(self, t: Tensor) -> Value:
        """Return a new value with a tensor's type, name and placement."""
        return self.name_after(Value(type_of_tensor(t)), t)

    def name_after(self, value: Value, t: Tensor) -> Value:
        """Give an unnamed value a tensor's name and placement, and return it. Skip constants."""
        if value.name is None and value.data is None:
            value.name = t.name
            value.placement = None if self._placed is None else placement_of(t, self._placed)
        return value

    def value_of(self, t: Constant) -> Value:
        """Return the value of a constant."""
        if t not in self._tensors:
            data = to_device_type(t.host_data, t.dtype)
            is_array = bool(t.shape)
            self._tensors[t] = (
                Value(type_of_tensor(t), t.name, data) if is_array else self.constant(data)
            )
        return self._tensors[t]

    def block_of(self, ops: Sequence[Op], state: Sequence[Tensor]) -> Block:
        """Return a block that runs `ops`, with an input for each tensor of `state`.

        Its outputs are the new values of those tensors that the ops overwrite.
        """
        inputs = [*map(self.value_for, state)]
        frame = _Frame(Builder(self), self, dict(zip(state, inputs)))
        frame.run(ops)
        finals = {i: new for i, t in enumerate(state) if (new := frame.read(t)) is not inputs[i]}
        return Block("", inputs, frame.builder.nodes, [*finals.values()], dict(enumerate(finals)))

    def called(self, graph: Graph, modified: tuple[int, ...]) -> Block:
        """Return the block of a call. The final values of the `modified` inputs come last."""
        if (key := (graph, modified)) not in self._blocks:
            builder, inputs = Builder(self), [*map(self.value_for, graph.inputs)]
            outputs, finals = self.inline(builder, graph, inputs)
            updates = dict(enumerate(modified, len(outputs)))
            outputs += (finals[index] for index in modified)
            self._blocks[key] = Block(graph.id, inputs, builder.nodes, outputs, updates)
        return self._blocks[key]

    def repeated(self, loop: Repeat) -> Block:
        """Return the block of a loop's body. The final values of modified inputs come last.

        An input that is both carried and modified in place has two values to pass on, so the block
        gets an extra input for the modified one.
        """
        if (key := (loop.graph, loop.modified, loop.carried)) not in self._blocks:
            builder, tensors = Builder(self), loop.graph.inputs
            counter, _, *inputs = map(self.value_for, tensors)
            header = [counter, self.constant(True)]
            (_, *outputs), finals = self.inline(builder, loop.graph, header + inputs)
            updates = {}
            for index in loop.modified:
                updates[len(outputs)] = (
                    len(inputs) if loop.feeds_back(index) else index - LOOP_HEADER
                )
                inputs += [self.value_for(tensors[index])] * loop.feeds_back(index)
                outputs.append(finals[index])
            self._blocks[key] = Block(
                loop.graph.id, [*inputs, counter], builder.nodes, outputs, updates
            )
        return self._blocks[key]

    def inline(
        self, builder: Builder, graph: Graph, arguments: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        """Add a graph's nodes. Return its outputs and the final values of its inputs."""
        frame = _Frame(builder, self, {t: v.stand_for(t) for t, v in zip(graph.inputs, arguments)})
        # A backward pass may compute a named value again, but the name is the forward one's.
        kept, self.keeps_names = self.keeps_names, self.keeps_names and not graph._is_gradient
        frame.run(self.schedules[graph])
        self.keeps_names = kept
        return [*map(frame.read, graph.outputs)], [*map(frame.read, graph.inputs)]


def _custom_of(op: Op) -> Custom | None:
    """Return the custom operator that an op runs, directly or as an `OpenedCall`, if any."""
    operator = op.operator.custom if isinstance(op.operator, OpenedCall) else op.operator
    return operator if isinstance(operator, Custom) else None


def _is_default(name: str | None) -> bool:
    """Return whether a tensor's name looks generated, and not chosen by the user."""
    return bool(name and re.search(r"_out(__t\d+)?$", name))


def _is_kept(operator: Operator) -> bool:
    """Return whether an operator stays one node, and is not traced into primitives."""
    return bool(operator.collective) or isinstance(operator, Move | AllReduce | PrintTensor)


def _origin(op: Op) -> Origin:
    return Origin(op.operator.name.rstrip("_"), op.settings, op)


class _Frame:
    """Reads one execution of a graph, and tracks the current value of each tensor.

    Args:
        builder: Where the nodes are added.
        program: The reader of the whole program.
        initial: The values of the tensors that exist before the first op, such as the inputs.
    """

    def __init__(
        self, builder: Builder, program: ProgramReader, initial: Mapping[Tensor, Value]
    ) -> None:
        self.builder, self._program, self._aliases = builder, program, program.aliases
        self._values = dict(initial)
        self._fresh_views: set[Tensor] = set()
        """The views that are still as their ops left them, as nothing was overwritten since."""
        self._views: dict[Tensor, list[Tensor]] = {}
        """The views of each tensor whose values are cached. A write to it makes them stale."""

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if is_view(op):
                self._fresh_views.update(op.results)
                continue
            outputs = op.graph._outputs
            for t, value in zip(targets_of(op), self._evaluate(op), strict=True):
                if t.producer is op:
                    value.stand_for(t)
                    is_unused = not (t.consumers or op.operator.callees or t in outputs)
                    value.is_wanted |= is_unused and op.graph.is_main
                if isinstance(op.operator, Identity) and _is_default(value.name) > _is_default(
                    t.name
                ):
                    value.name = t.name  # prefer the user's name to a generated one
                self.write(t, self._program.name_after(value, self._aliases.base(t)), op)

    def read(self, t: Tensor) -> Value:
        """Return a tensor's current value. A view is computed from its parents if necessary."""
        return fold(self._aliases.base(t), self._values, self._aliases.parents, self._derive)

    def write(self, t: Tensor, value: Value, op: Op) -> None:
        """Give a tensor a new value. For a view, write it back to the tensors that it views."""
        pending, aliases = [(self._aliases.base(t), value)], self._aliases
        while pending:
            base, value = pending.pop()
            if self._values.get(base) is value:
                continue
            if (view := view_operator(base)) is None:
                self._set(base, value)
                continue
            origin = Origin(f"write_{view.name.rstrip('_')}", op.settings)
            if not aliases.is_tangled(base):
                operands = [value, *map(self.read, parents := aliases.parents(base))]
                pending += zip(parents, self.builder.apply(_write_back, operands, origin, view))
                continue
            for root in aliases.roots(base):
                # An element that the view holds twice takes the later value.
                indices = aliases.elements(base, root).ravel()
                targets, from_end = np.unique(indices[::-1], return_index=True)
                pairs = np.array([targets, len(indices) - 1 - from_end], np.int32)[:, targets >= 0]
                operands = [self.read(root), value, self._program.constant(pairs)]
                self._set(root, self.builder.apply(_write_elements, operands, origin)[0])

    def _set(self, root: Tensor, value: Value) -> None:
        """Set the value of a tensor that owns storage, and forget the values of its views."""
        if root in self._values:
            self._fresh_views.clear()
        if not isinstance(root, Constant):
            self._values[root], stale = value, self._views.pop(root, [])
            while stale:
                self._values.pop(view := stale.pop(), None)
                stale += self._views.pop(view, [])

    def _derive(self, base: Tensor, parents: list[Value]) -> Value:
        """Return the value of a constant, or that of a view given the values of its parents."""
        if isinstance(base, Constant):
            return self._program.value_of(base)
        assert base.producer is not None
        for parent in self._aliases.parents(base):
            self._views.setdefault(parent, []).append(base)
        value = self._opened(base.producer, parents)[0]
        if base in self._fresh_views:
            value.stand_for(base)
        return self._program.name_after(value, base)

    def _evaluate(self, op: Op) -> Sequence[Value]:
        """Add the nodes of an op, and return a value for each tensor in `targets_of(op)`."""
        operator, builder = op.operator, self.builder
        types = [*map(type_of_tensor, targets_of(op))]
        if isinstance(operator, Exchange):
            operands = (t for m in transfers_of(op) for t in m.inputs(op)[m.operator.loads :])
            return builder.add(operator, [*map(self.read, operands)], types, _origin(op))
        if isinstance(operator, Conditional):
            return self._conditional(op, operator)
        inputs = [*map(self.read, op.operands)]
        if custom := _custom_of(op):
            if not custom.can_be_opened:
                return builder.add(custom, inputs, types, _origin(op))
            jaxpr = self._program.jaxpr_of(custom)
            builder.merges = id(custom) in self._program.paired
            return builder.read(jaxpr, inputs, by_line(custom.title, op.settings), Line())
        if isinstance(operator, Call | Repeat):
            return self._call(op, operator, inputs)
        if isinstance(operator, Pow2Scaled | ScaledCast):
            builder.add(CheckLog2Scale(operator.name), inputs[-1:], [], _origin(op))
        elif type(operator).checks is not Operator.checks or _is_kept(operator):
            kept = dataclasses.replace(operator, in_place=False)
            return builder.add(kept, inputs, types, _origin(op))
        return self._opened(op, inputs)

    def _opened(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        """Trace an op's `apply`, add its primitives as nodes, and return the results."""
        operator, origin = op.operator, _origin(op)
        gaps, results = tuple(t is None for t in op.inputs), (*map(type_of_tensor, targets_of(op)),)

        def apply(*xs: Array) -> list[Array]:
            given = iter(xs)
            ys = as_values(operator.apply(*(None if is_gap else next(given) for is_gap in gaps)))
            return [jnp.asarray(y).astype(t.dtype) for y, t in zip(ys, results, strict=True)]

        wide = operator.needs_float64 or any(
            t.dtype in (np.float64, np.complex128) for t in results
        )
        try:
            hash(key := (operator, gaps, results))
        except TypeError:  # a user's operator may be unhashable
            key = (op, gaps, results)  # type: ignore[assignment]
        try:
            jaxpr = self._program.traced(key, apply, [v.type for v in inputs], wide)
        except Exception as error:
            use, reason = (
                describe_use(operator, op.inputs, op.source),
                str(error).partition("\n")[0],
            )
            raise ProgramError(f"An op cannot be traced. {use} {reason}") from error
        return self.builder.read(jaxpr, inputs, lambda *_: origin)

    def _call(self, op: Op, operator: Call | Repeat, inputs: list[Value]) -> Sequence[Value]:
        """Add a call or a loop, or inline it. Return its results and then its modified inputs."""
        program, modified = self._program, operator.modified
        if type(operator) is Call and not operator.isolated and operator.graph in program.inlined:
            outputs, finals = program.inline(self.builder, operator.graph, inputs)
            return outputs[: len(op.outputs)] + [finals[index] for index in modified]
        if isinstance(operator, Call):
            block = program.called(operator.graph, modified)
        else:
            block = program.repeated(operator)
            inputs += (self.read(op.operand(i)) for i in modified if operator.feeds_back(i))
        types = [v.type for v in block.outputs]
        if isinstance(operator, Repeat):
            for index in range(operator.carried, len(types) - len(modified)):
                types[index] = Type((operator.count, *types[index].shape), types[index].dtype)
        action = dataclasses.replace(operator, graph=NO_GRAPH, modified=())
        outputs = self.builder.add(action, inputs, types, _origin(op), block)
        return outputs[: len(op.outputs)] + outputs[len(outputs) - len(modified) :]

    def _conditional(self, op: Op, operator: Conditional) -> Sequence[Value]:
        """Add the node of a conditional. Return its results, and then its modified inputs.

        The operands of the two branches may be views that overlap in any way. So both blocks take
        the tensors that own the storage of all operands, and compute the views themselves.
        """
        program, origin = self._program, _origin(op)
        roots = self._roots(op.operands[1:])
        written = self._roots(map(op.operand, operator.modified))
        updates = {k: roots[root] for k, root in enumerate(written, len(op.outputs))}
        blocks = []
        for callee in operator.callees:
            inputs = [*map(program.value_for, roots)]
            inner = _Frame(Builder(program), program, dict(zip(roots, inputs)))
            arguments = op.operands[callee.first_input :][: len(callee.graph.inputs)]
            outputs, finals = program.inline(
                inner.builder, callee.graph, [*map(inner.read, arguments)]
            )
            for outer, index in operator.copied_back(callee).items():
                inner.write(op.operand(outer), finals[index], op)
            outputs = [*outputs[: len(op.outputs)], *map(inner.read, written)]
            blocks.append(Block(callee.graph.id, inputs, inner.builder.nodes, outputs, updates))
        inputs = [*map(self.read, roots), self.read(op.operand(0))]
        action, types = Conditional(NO_GRAPH, NO_GRAPH, 0), [v.type for v in blocks[0].outputs]
        results = self.builder.add(action, inputs, types, origin, *blocks)
        for root, value in zip(written, results[len(op.outputs) :]):
            self._set(root, program.name_after(value, root))
        return [*results[: len(op.outputs)], *(self.read(op.operand(i)) for i in operator.modified)]

    def _roots(self, tensors: Iterable[Tensor]) -> dict[Tensor, int]:
        """Number the tensors that own the storage of `tensors`, apart from constants."""
        roots: Collection[Tensor] = dict.fromkeys(
            root for t in tensors for root in self._aliases.roots(t)
        )
        return {root: i for i, root in enumerate(r for r in roots if not isinstance(r, Constant))}


def _write_back(view: View, new: Array, *old: Array) -> Sequence[Array]:
    return view.write_back(new, *old)


def _write_elements(root: Array, new: Array, pairs: Array) -> Array:
    """Return `root` with its flat elements `pairs[0]` set to the elements `pairs[1]` of `new`."""
    return root.ravel().at[pairs[0]].set(new.ravel()[pairs[1]]).reshape(root.shape)
