"""Values, the nodes that compute them, and blocks of nodes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.settings import Placement, Settings
from xljax.ir.spec import Shape
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Repeat


class Type(NamedTuple):
    """A shape and any dtype of JAX's, even one that no tensor has, such as that of a key."""

    shape: Shape
    dtype: Any

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in memory."""
        return self.size * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Value:
    """The result of a node, the input of a block, or a constant. Blocks may share a constant."""

    type: Type
    name: str | None = None
    data: np.ndarray | None = None
    """The array of a constant, or None for any other value."""
    placement: Placement | None = None
    """The IPU and tile set that hold it. If None, it is wherever its node runs."""
    is_wanted: bool = False
    """Whether it is computed even if nothing uses it, because the user may watch it."""
    stands_for: tuple[Tensor, ...] = ()
    """The tensors that had this value in the program that was read."""

    def stand_for(self, *tensors: Tensor) -> Value:
        """Add to `stands_for`, unless this is a constant, which blocks may share. Return `self`."""
        if self.data is None:
            self.stands_for += tensors
        return self


@dataclass(eq=False, frozen=True)
class Step:
    """A primitive with its parameters and types: an equation of a jaxpr without its variables.

    Steps compare by identity. `Steps` makes equal ones the same object.
    """

    primitive: Primitive
    params: Mapping[str, Any]
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]
    has_effects: bool = False
    uses_replicas: bool = False
    """Whether it is, or holds, a collective over the axis of replicas."""

    @property
    def name(self) -> str:
        """The name of the primitive."""
        return self.primitive.name

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product or a convolution, where a model's time goes."""
        return self.primitive.name in ("dot_general", "conv_general_dilated")

    @functools.cached_property
    def work(self) -> int:
        """A rough measure of its time: the elements of its largest operand or result."""
        return max((t.size for t in (*self.inputs, *self.outputs)), default=0)


class Steps:
    """Interns the steps of one program, so that equal layers share what is cached for them."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, Step] = {}

    def get(
        self,
        primitive: Primitive,
        params: Mapping[str, Any],
        inputs: Iterable[Type],
        outputs: Iterable[Type],
        *flags: bool,
    ) -> Step:
        """Return the one step with these fields. `flags` are `has_effects` and `uses_replicas`."""
        step = Step(primitive, params, tuple(inputs), tuple(outputs), *flags)
        try:
            return self._steps.setdefault((primitive, step.inputs, *params.items()), step)
        except TypeError:  # another library's primitive may have unhashable parameters
            return step


@dataclass(eq=False)
class Origin:
    """The op, or the line inside a custom op, that some nodes come from.

    When a block is written as a graph, consecutive steps with the same origin become one op.
    """

    title: str
    settings: Settings
    op: Op | None = None
    """The op, if it is one of xljax's own."""
    work: int = 0
    """The total `work` of its steps when they were read, before any partitioning."""

    def describe(self) -> str:
        """Return the name and source line, as messages give them."""
        return f"`{self.title}` ({self.settings.source})"


@dataclass(eq=False, slots=True)
class Node:
    """One use of a step, or of an operator that is kept whole, such as a transfer or a call.

    A call or a loop has one block in `blocks`, and a conditional has its then and else branches.
    The node's inputs line up with those of the blocks, with two exceptions. A loop's block has the
    iteration number as an extra last input, and a conditional node has the condition as one.
    """

    action: Step | Operator
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    origin: Origin
    blocks: tuple[Block, ...] = ()

    @property
    def has_effects(self) -> bool:
        """Whether the node has to run even if its outputs are unused."""
        return self.action.has_effects or any(block.has_effects for block in self.blocks)

    @property
    def fed_back(self) -> dict[int, int]:
        """For a loop, a map from each carried output's index to that of the input it replaces."""
        if not isinstance(self.action, Repeat):
            return {}
        return {index: index for index in range(self.action.carried)} | self.blocks[0].updates


@dataclass(eq=False)
class Block:
    """A function as a list of nodes in the order in which they run. Several nodes may call it.

    It is pure apart from its nodes' effects. Making a block drops the nodes that it does not need.
    """

    name: str
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    updates: dict[int, int] = field(default_factory=dict)
    """A map from the index of an output to that of the input whose new value it is.

    When the block is written as a graph, such an output overwrites its input in place.
    """

    def __post_init__(self) -> None:
        self.nodes = _needed(self.nodes, self.outputs)
        self.has_effects = any(node.has_effects for node in self.nodes)

    def count_uses(self) -> Counter[Value]:
        """Return how often each value is an operand of a node or an output of the block."""
        return Counter([*self.outputs, *(v for node in self.nodes for v in node.inputs)])


def _needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Return the nodes that have effects, or that lead to an output or a wanted value."""
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if any(v in live or v.is_wanted for v in node.outputs) or node.has_effects:
            live.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def nodes_in(blocks: Iterable[Block]) -> Iterator[Node]:
    """Yield the nodes of some blocks and of all that those call, each once."""
    pending = list(dict.fromkeys(blocks))
    seen = set(pending)
    while pending:
        for node in pending.pop().nodes:
            yield node
            for block in node.blocks:
                if block not in seen:
                    seen.add(block)
                    pending.append(block)


def blocks_in(blocks: Sequence[Block]) -> list[Block]:
    """Return some blocks and then all that those call, each once."""
    return [*dict.fromkeys([*blocks, *(b for node in nodes_in(blocks) for b in node.blocks)])]
