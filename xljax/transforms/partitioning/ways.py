"""The ways in which the replicas along one axis can share a node, derived from its rule."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from xljax.dataflow.nodes import Node, Step, Type
from xljax.dataflow.parts import is_held_as_is
from xljax.transforms.partitioning.layouts import PARTIAL, SAME, Axis, Layout
from xljax.transforms.partitioning.rules import rule_of


class Way(NamedTuple):
    """One way to run a node: the layout that each operand must have, and that of each result."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    reduction: Any = None
    """The op of an all-reduce that must follow at once, such as "max". Only sums stay partial."""
    plans: tuple[Any, ...] = ()
    """For a call, a loop or a conditional, the `Plan` of each of its blocks."""

    @property
    def is_divided(self) -> bool:
        """Whether each replica does only a part of the work."""
        return any(layout.is_split for layout in (*self.inputs, *self.outputs))


class _Factor(NamedTuple):
    """Where a label occurs in one array: as a factor of `size` in the dimension `dim`."""

    dim: int
    before: int
    """The product of the dimension's earlier factors."""
    size: int


class Ways:
    """The ways to run one step or operator along an axis.

    Arrays are numbered by position: first the operands, and then the results.

    Attributes:
        whole: The way in which every replica computes everything. For `constrain`, it is instead
            the way with the layout that the user has asked for.
        divided: One way for each label that can be split evenly.
        narrows: Whether the node casts to a smaller dtype.
        is_opaque: Whether a split operand has to be gathered only because no rule applies.
    """

    def __init__(self, node: Node, axis: Axis) -> None:
        self.inputs, self.outputs = ([v.type for v in vs] for vs in (node.inputs, node.outputs))
        self.is_product = isinstance(node.action, Step) and node.action.is_product
        self.rule, self._size = rule_of(node), axis.size
        self.whole = Way((SAME,) * len(self.inputs), (SAME,) * len(self.outputs))
        self._factors: dict[Hashable, dict[int, _Factor]] = {}
        """For each label, its factor in the array at each position that has it."""
        types = [*self.inputs, *self.outputs]
        for position, dims in enumerate(self.rule.labels if self.rule else ()):
            for d, dim in enumerate(dims):
                before = 1
                for label, size in dim if isinstance(dim, list) else [(dim, types[position][0][d])]:
                    if label is not None and before:
                        self._factors.setdefault(label, {})[position] = _Factor(d, before, size)
                    before *= size
        self.divided = [*filter(None, (self._splitting(label, 1) for label in self._factors))]
        step = node.action
        self.narrows = step.name == "convert_element_type" and types[0].nbytes > types[1].nbytes
        self.is_opaque = not step.has_effects and (
            not self.rule or (self.is_product and not self.divided)
        )
        self._open: set[int] | None = None
        """For `constrain`, the dimensions that the user has left free to be split."""
        if isinstance(node.action, Step) and node.action.name == "constrain":
            self._constrain(node.action.params["spec"], axis)

    def _constrain(self, spec: Any, axis: Axis) -> None:
        layout = axis.layout_of(spec)
        self.whole = Way((layout,), (layout,))
        self._open = set() if layout.is_split else {d for d, x in enumerate(spec) if x is None}
        self.divided = [way for way in self.divided if way.inputs[0].dim in self._open]

    def keeping(self, position: int, layout: Layout) -> Way | None:
        """Return the way that gives the array at `position` this split layout, if there is one."""
        if self._open is None or layout.dim in self._open:
            for label, places in self._factors.items():
                if (factor := places.get(position)) and factor.dim == layout.dim:
                    outer, rest = divmod(layout.outer, factor.before)
                    if outer and not rest and (way := self._splitting(label, outer)):
                        return way
        return None

    def linear(self, layouts: Sequence[Layout]) -> Way | None:
        """Return the way that takes the partial operands as they are and gives partial results.

        Return None if the node is not linear in those operands.
        """
        partial = {index for index, layout in enumerate(layouts) if layout == PARTIAL}
        for chosen in self.rule.linear if self.rule and all(map(_adds_up, self.outputs)) else ():
            if partial <= (terms := set(range(len(layouts))[chosen])):
                inputs = (PARTIAL if index in terms else SAME for index in range(len(layouts)))
                return Way(tuple(inputs), (PARTIAL,) * len(self.outputs))
        return None

    def _splitting(self, label: Hashable, outer: int) -> Way | None:
        """Return the way that splits a label in `outer` stretches, if that is possible."""
        assert self.rule is not None
        places, count, reduction = self._factors[label], len(self.inputs), self.rule.reduction
        if any(not f.size or f.size % (outer * self._size) for f in places.values()):
            return None
        layouts = [SAME] * (count + len(self.outputs))
        for position, factor in places.items():
            layouts[position] = Layout(factor.dim, factor.before * outer)
        inputs, outputs = layouts[:count], tuple(layouts[count:])
        if SAME not in outputs:
            return Way(tuple(inputs), outputs)
        if not all(_can_reduce(reduction, t) for t in self.outputs):
            return None
        if reduction != "add":
            return Way(tuple(inputs), outputs, reduction)
        if self.rule.addend is not None:
            inputs[self.rule.addend] = PARTIAL
        return Way(tuple(inputs), (PARTIAL,) * len(outputs))


def _can_reduce(reduction: str, t: Type) -> bool:
    """Return whether an all-reduce can apply a reduction to a type.

    Its "and" and "or" are logical and not bitwise, and complex numbers have no order.
    """
    if reduction in ("and", "or"):
        return t.dtype == bool
    return _adds_up(t) and not (reduction in ("max", "min") and t.dtype.kind == "c")


def _adds_up(t: Type) -> bool:
    """Return whether an all-reduce can finish a sum of this type."""
    is_float8 = jnp.issubdtype(t.dtype, jnp.floating) and t.dtype.itemsize == 1
    return is_held_as_is(t.dtype) and t.dtype != bool and not is_float8
