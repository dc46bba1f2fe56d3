"""Choosing the forward values that a custom op's gradient saves, as xljax's own ops would.

JAX lists many more residuals than those ops save, and most follow from others by cheap arithmetic.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from xljax.dataflow.nodes import Node, Step, Value
from xljax.report.inside.kinds import Kind, is_small, kind_of


class Choice:
    """Decides for each forward value whether it is saved, or recomputed from inputs and saved ones.

    Args:
        forward: The nodes of the forward pass.
        needed: The values that the backward pass uses.
        inputs: The values that the backward pass has anyway.
        results: The values that the forward pass stores anyway.
    """

    def __init__(
        self,
        forward: Sequence[Node],
        needed: Iterable[Value],
        inputs: Iterable[Value],
        results: Iterable[Value],
    ) -> None:
        self.needed, self._results = set(needed), set(results)
        self._factors = {v for node in forward if _is_product(node) for v in node.inputs}
        for node in reversed(forward):
            self._pass_back(node)
        self._useful = _leading_to(self.needed, forward)
        operands = (v for node in forward if not _is_local(node) for v in node.inputs)
        self._interior = _leading_to(operands, forward) - _leading_to(self._results, forward)
        self._known = set(inputs)
        self._direct = set(inputs)
        """The values that cheap arithmetic gives from the inputs alone."""
        self._after_saved, self._after_repeated = set[Value](), set[Value]()
        """The values that follow from a costly function that is saved, or that is recomputed."""
        self.derived: dict[Value, Node] = {}
        """The values that are computed again, with their nodes."""
        for node in forward:
            self._known.update(v for v in node.outputs if v in self.needed or v in self._results)
            if _is_local(node):
                self._decide(node, kind_of(node), node.outputs[0])

    def _pass_back(self, node: Node) -> None:
        """Mark the operand of a view or a scaling like its result, which can be derived from it."""
        if kind_of(node) is Kind.VIEW:
            for group in (self.needed, self._results, self._factors):
                if node.outputs[0] in group:
                    group.update(node.inputs)
        elif _is_scaling(node) and (v := node.outputs[0]) in self.needed and v not in self._factors:
            self.needed.update(node.inputs)

    def _decide(self, node: Node, kind: Kind, v: Value) -> None:
        large = {u for u in node.inputs if not is_small(u, v)}
        if kind is Kind.COSTLY:
            # An activation counts twice: its operand, and either its result or this function.
            basis = self._direct if v in self._interior else self._known
            if not (large <= basis and large.isdisjoint(self._after_repeated)):
                self._after_saved.add(v)
                self._known.update({v} & self._useful)
                return
            self._after_repeated.add(v)
        elif not large <= self._known:
            return
        elif large <= self._direct:
            self._direct.add(v)
        self._known.add(v)
        for group in (self._after_saved, self._after_repeated):
            if not large.isdisjoint(group):
                group.add(v)
        is_factor = v in self._factors and v in self.needed and v not in self._after_saved
        if kind is Kind.VIEW or not (is_factor or v in self._results):
            self.derived[v] = node


def _is_local(node: Node) -> bool:
    return kind_of(node) not in (Kind.REDUCTION, Kind.OTHER)


def _is_product(node: Node) -> bool:
    return isinstance(node.action, Step) and node.action.is_product


def _is_scaling(node: Node) -> bool:
    is_arithmetic = isinstance(node.action, Step) and node.action.name in ("mul", "div")
    return is_arithmetic and any(v.type.size == 1 for v in node.inputs)


def _leading_to(values: Iterable[Value], nodes: Sequence[Node]) -> set[Value]:
    """Return `values`, and all that they are computed from by elementwise steps and views."""
    found = set(values)
    for node in reversed(nodes):
        if _is_local(node) and node.outputs[0] in found:
            found.update(node.inputs)
    return found


def scaled_products(
    nodes: Sequence[Node], needed: Iterable[Value]
) -> dict[Node, tuple[Value, Value]]:
    """Return the nodes that scale a product, such as attention's scores, with operand and result.

    Native ops save both values, as in PopXL, and they are often a model's largest activations.
    """
    uses = Counter(v for node in nodes for v in node.inputs)
    relevant, products, scalings = _leading_to(needed, nodes), set[Value](), {}
    for node in nodes:
        own = [v for v in node.inputs if v in products and uses[v] == 1]
        if _is_product(node) or (own and kind_of(node) is Kind.VIEW):
            products.update(node.outputs)
        elif own and _is_scaling(node) and node.outputs[0] in relevant:
            scalings[node] = own[0], node.outputs[0]
    return scalings
