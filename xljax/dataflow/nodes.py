"""Values, the nodes that compute them, and blocks of nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.settings import Placement, Settings
from xljax.ir.spec import Shape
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
    """The result of a node, the input of a block, or a constant, which any block may use."""

    type: Type
    name: str | None = None
    data: np.ndarray | None = None
    """For a constant, its value."""
    placement: Placement | None = None
    """Where it is, if that is known and is not where its node runs."""
    is_wanted: bool = False
    """Whether it is computed even if nothing uses it, as someone may watch it."""


@dataclass(eq=False, frozen=True)
class Step:
    """A primitive with its parameters and types. Equal steps of one program are one object."""

    primitive: Primitive
    params: Mapping[str, Any]
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]
    has_effects: bool = False
    uses_replicas: bool = False
    """Whether it is, or holds, a collective over the axis of replicas."""

    @property
    def name(self) -> str:
        """The primitive's."""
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
    """The steps of one program, so that what is worked out for one layer serves all."""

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
        """Return the step with these fields."""
        step = Step(primitive, params, tuple(inputs), tuple(outputs), *flags)
        try:
            return self._steps.setdefault((primitive, step.inputs, *params.items()), step)
        except TypeError:  # a foreign primitive may have any parameters
            return step


@dataclass(eq=False)
class Origin:
    """The op, or the line inside a custom op, that some nodes come from. They become one op."""

    title: str
    settings: Settings
    op: Op | None = None
    """The op, if it is one of xljax's own."""
    work: int = 0
    """That of all its steps together when they were read."""

    def describe(self) -> str:
        """Return the name and source line, as messages give them."""
        return f"`{self.title}` ({self.settings.source})"


@dataclass(eq=False, slots=True)
class Node:
    """One use of a step, or of an operator that is not opened, such as a transfer or a call.

    The inputs of a call, a loop or a conditional line up with those of its blocks. A loop's block
    takes the number of the iteration last, and a conditional takes its condition last.
    """

    action: Step | Operator
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    origin: Origin
    blocks: tuple[Block, ...] = ()

    @property
    def has_effects(self) -> bool:
        """Whether the node matters even if its outputs do not."""
        return self.action.has_effects or any(block.has_effects for block in self.blocks)

    @property
    def fed_back(self) -> dict[int, int]:
        """For a loop, the input that each of some outputs replaces in the next iteration."""
        if not isinstance(self.action, Repeat):
            return {}
        return {index: index for index in range(self.action.carried)} | self.blocks[0].updates


@dataclass(eq=False)
class Block:
    """A pure function, apart from its nodes' effects. Several nodes may call it."""

    name: str
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    updates: dict[int, int] = field(default_factory=dict)
    """The outputs that are best written over inputs, each with that input."""

    def __post_init__(self) -> None:
        self.nodes = _needed(self.nodes, self.outputs)
        self.has_effects = any(node.has_effects for node in self.nodes)


def _needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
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
