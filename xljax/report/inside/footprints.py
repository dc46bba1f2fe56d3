"""The memory that each custom op needs, worked out once for each jaxpr."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr

from xljax.dataflow.building import Builder, Reader, by_line, type_of
from xljax.dataflow.lines import Line
from xljax.dataflow.nodes import Block, Node, Origin, Step, Value, nodes_in
from xljax.dataflow.parts import Part
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext, Placement, Settings
from xljax.ir.source import Source
from xljax.ops.custom import Custom
from xljax.report.inside.liveness import Peak, highest, peak_of
from xljax.report.inside.residuals import Residuals

NO_LINE = Source("", 0)
"""The source of a node that no line of the user's code computes."""
_SETTINGS = Settings(Placement(), ExecutionContext.Normal, (), NO_LINE)
_RECOMPUTED = "rematted_computation"
"""JAX's scope for the forward pass that `jax.checkpoint` repeats."""


class Alone(NamedTuple):
    """The memory that an op needs if it shares no work with another."""

    peak: Peak = Peak()
    """The peak, including the op's results."""
    derived: Mapping[int, Sequence[int]] = {}
    """Results that are not stored, each with the operands and results that it follows from.

    Operands are numbered first.
    """
    constants: Collection[Value] = ()
    """The arrays that the function holds. Equal ones are one value."""


class Gradient(NamedTuple):
    """The memory that a gradient op and its forward op need if they share the forward work."""

    alone: Alone
    """What the gradient op needs instead if it has to repeat the forward function."""
    forward: Peak
    backward: Peak
    """The peak of the gradient op, without the saved values."""
    saved_bytes: int
    """The size of the saved values, other than the forward op's operands and results."""
    saved_results: tuple[int, ...]


class Footprints:
    """Works out and caches the memory that the custom ops of one program need."""

    def __init__(self, replicas: int) -> None:
        self._reader, self._residuals = Reader(replicas, keeps_names=False), Residuals()
        self._backward: set[Origin] = set()
        self._alone: dict[Hashable, Alone] = {}
        self._gradients: dict[int, Gradient] = {}

    def alone(self, op: Op, custom: Custom, dying: tuple[int, ...] = ()) -> Alone:
        """Return the memory that an op needs. `dying` lists the operands that it uses last."""
        if not custom.can_be_opened:
            return Alone()
        if custom.forward:
            return self.gradient(custom).alone
        residuals = _residuals_of(op)
        if (key := (id(custom.jaxpr), residuals, dying, *custom.aliases)) not in self._alone:
            self._alone[key] = self._function(custom, residuals, dying)
        return self._alone[key]

    def gradient(self, custom: Custom) -> Gradient:
        """Return the memory that a gradient operator needs, with and without its forward op."""
        if id(custom.jaxpr) not in self._gradients:
            self._gradients[id(custom.jaxpr)] = self._gradient(custom)
        return self._gradients[id(custom.jaxpr)]

    def _function(self, custom: Custom, residuals: Sequence[int], dying: Sequence[int]) -> Alone:
        builder, inputs = Builder(self._reader), _inputs_of(custom.jaxpr)
        outputs = self._read(builder, custom.jaxpr, inputs, custom.title)
        block, derived = Block("", inputs, builder.nodes, outputs), {}
        constants = _constants_in(block)
        if residuals:
            sources = self._residuals.sources(block, {outputs[k] for k in residuals})
            numbers = {v: number for number, v in enumerate((*inputs, *outputs))}
            derived = {
                k: [numbers[u] for u in sources[v]] for k, v in enumerate(outputs) if v in sources
            }
            block = Block("", inputs, block.nodes, [v for v in outputs if v not in sources])
        self._residuals.sizes |= {outputs[k]: 0 for k in custom.aliases}
        peak = self._peak_with_gradients(block, [inputs[index] for index in dying])
        # The source lines in a Part's jaxpr are not the user's, so its peak names none.
        return Alone(Peak(peak.bytes) if isinstance(custom, Part) else peak, derived, constants)

    def _gradient(self, custom: Custom) -> Gradient:
        assert custom.forward and custom.repeated
        builder, inputs = Builder(self._reader), _inputs_of(custom.jaxpr)
        given = len(inputs) - len(custom.forward.input_specs)
        operands = inputs[given:]
        outputs = self._read(builder, custom.jaxpr, inputs, custom.title)
        results = self._read(builder, custom.repeated, operands, custom.title)
        both = Block("", inputs, builder.nodes, outputs + results)
        constants = _constants_in(both)

        shared = set(Block("", operands, both.nodes, results).nodes)
        late, backward = set(inputs[:given]), set()
        for node in both.nodes:
            is_late = node.origin in self._backward and node not in shared
            if is_late or not late.isdisjoint(node.inputs):
                late.update(node.outputs)
                backward.add(node)
        forward = [node for node in both.nodes if node not in backward]
        replacements, used = self._residuals.separate(both.nodes, backward, operands, results)
        saved = dict.fromkeys(itertools.chain(*used.values()))
        backward_nodes = [*itertools.chain(*replacements.values())]

        owners = _owners(results, forward)
        needs = self._peak(Block("", [*inputs, *saved], backward_nodes, outputs))
        repeating = self._peak(Block("", operands, forward, [*saved]))
        size_of = self._residuals.size_of
        peak = highest([repeating, needs.above(sum(map(size_of, saved)))])
        return Gradient(
            alone=Alone(peak, constants=constants),
            forward=self._peak(Block("", operands, forward, [*results, *saved])),
            backward=needs,
            saved_bytes=sum(size_of(v) for v in saved if v not in owners),
            saved_results=tuple(index for v, index in owners.items() if v in saved),
        )

    def _read(self, builder: Builder, jaxpr: Any, inputs: list[Value], title: str) -> list[Value]:
        origins = by_line(title, _SETTINGS)

        def origin_of(line: Line, primitive: str) -> Origin:
            origin = origins(line, primitive)
            if line.is_gradient and _RECOMPUTED not in line.scope:
                self._backward.add(origin)
            return origin

        return builder.read(jaxpr, inputs, origin_of, Line())

    def _peak_with_gradients(self, block: Block, released: Collection[Value] = ()) -> Peak:
        """Return the peak of a block that may hold a backward pass too, as after `jax.grad`."""
        backward = {node for node in block.nodes if node.origin in self._backward}
        if len(backward) in (0, len(block.nodes)):
            return self._peak(block, released=released)
        inputs, outputs = block.inputs, block.outputs
        replacements, saved = self._residuals.separate(block.nodes, backward, inputs, outputs)
        held: dict[Value, Node] = {}
        for is_backward, group in itertools.groupby(block.nodes, backward.__contains__):
            if is_backward:  # saved values stay live until the end of their backward pass
                *_, last = stretch = [*group]
                held |= {v: replacements[last][-1] for node in stretch for v in saved[node]}
        nodes = [new for node in block.nodes for new in replacements.get(node, [node])]
        return self._peak(Block("", inputs, nodes, outputs), held)

    def _peak(
        self, block: Block, held: dict[Value, Node] | None = None, released: Collection[Value] = ()
    ) -> Peak:
        return peak_of(block, self._residuals.size_of, self._inner_peak, held or {}, released)

    def _inner_peak(self, node: Node) -> Peak:
        if node.blocks:
            return highest(map(self._peak_with_gradients, node.blocks))
        if not (isinstance(step := node.action, Step) and step.name == "while"):
            return Peak()
        builder, inputs = Builder(self._reader), _inputs_of(body := step.params["body_jaxpr"])
        outputs = self._read(builder, body, inputs, node.origin.title)
        peak = self._peak_with_gradients(Block("", inputs, builder.nodes, outputs))
        return peak.above(sum(t.nbytes for t in step.outputs))


def _residuals_of(op: Op) -> tuple[int, ...]:
    """Return the indices of a forward Part's results that only gradient Parts use."""

    def is_backward(op: Op) -> bool:
        return isinstance(op.operator, Part) and op.operator.title.endswith("_grad")

    if not isinstance(op.operator, Part) or op.operator.original or is_backward(op):
        return ()
    users = (() if t in op.graph._outputs else t.consumers for t in op.results)
    return tuple(k for k, each in enumerate(users) if each and all(map(is_backward, each)))


def _constants_in(block: Block) -> set[Value]:
    operands = (v for node in nodes_in([block]) for v in node.inputs)
    return {v for v in operands if v.data is not None and v.type.shape}


def _inputs_of(jaxpr: ClosedJaxpr) -> list[Value]:
    return [Value(type_of(variable)) for variable in jaxpr.jaxpr.invars]


def _owners(results: Sequence[Value], nodes: Sequence[Node]) -> dict[Value, int]:
    """Return the values whose storage is that of a result, each with the index of the result."""
    owners = {v: index for index, v in enumerate(results)}
    for node in reversed(nodes):
        if node.action.name in ("reshape", "transpose", "name") and node.outputs[0] in owners:
            owners[node.inputs[0]] = owners[node.outputs[0]]
    return owners
