"""Rewriting a backward pass so that it takes only the saved values, and recomputes the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from xljax.dataflow.nodes import Block, Node, Value
from xljax.ops.control_flow.operators import Repeat
from xljax.report.inside.choice import Choice, scaled_products
from xljax.report.inside.kinds import is_small


class Residuals:
    """Separates the saved values from the recomputed ones, and knows the saved values' sizes."""

    def __init__(self) -> None:
        self.sizes: dict[Value, int] = {}
        """The stored size of each value for which that differs from the size of its type."""

    def size_of(self, v: Value) -> int:
        """Return the bytes of a value that is stored."""
        return self.sizes.get(v, v.type.nbytes)

    def separate(
        self,
        nodes: Sequence[Node],
        backward: Collection[Node],
        inputs: Collection[Value],
        results: Collection[Value],
    ) -> tuple[dict[Node, list[Node]], dict[Node, list[Value]]]:
        """Return the replacement of each backward node, and the saved values that it needs.

        A replacement is a list of nodes that recompute the values which are not saved, followed by
        a copy of the node. `results` are the values that the forward nodes store anyway.
        """
        forward = [node for node in nodes if node not in backward]
        made = {v for node in forward for v in node.outputs}
        needed = {v for node in backward for v in node.inputs if v in made}
        derived = self._derived(forward, needed, inputs, results)
        copies: dict[Value, Value] = {}
        replacements, saved = {}, {}
        scalings, waiting = scaled_products(forward, needed), list[Value]()
        for node in nodes:
            if node not in backward:
                waiting += scalings.get(node, ())
                continue
            own = []
            for old in (*_repeated(node.inputs, derived, copies), node):
                operands = [copies.get(v, v) for v in old.inputs]
                outputs = old.outputs if old is node else [copies[v] for v in old.outputs]
                own.append(Node(old.action, operands, outputs, node.origin, old.blocks))
            replacements[node] = own
            saved[node] = [v for new in own for v in new.inputs if v in made] + waiting
            waiting = []
        return replacements, saved

    def sources(self, block: Block, residuals: Collection[Value]) -> dict[Value, set[Value]]:
        """Return the `residuals` that need not be saved, each with the values it follows from."""
        kept = [v for v in block.outputs if v not in residuals]
        derived = self._derived(block.nodes, residuals, block.inputs, kept)
        known, found = {*block.inputs, *block.outputs}, {}
        for v in (v for v in residuals if v in derived):
            leaves = {u for node in _repeated([v], derived, {}) for u in node.inputs}
            leaves = {u for u in leaves if u not in derived}
            # A mask is better kept than the operand that it was made from.
            is_larger = any(
                u.type.nbytes > v.type.nbytes for u in leaves.intersection(block.inputs)
            )
            if not is_larger and all(u in known or is_small(u, v) for u in leaves):
                found[v] = leaves & known
        return found

    def _derived(
        self,
        forward: Sequence[Node],
        needed: Collection[Value],
        inputs: Collection[Value],
        results: Collection[Value],
    ) -> dict[Value, Node]:
        """Return the values that follow from the inputs or from saved ones, with their nodes."""
        used = {*results, *(v for node in forward for v in node.inputs)}
        choice = Choice(forward, needed, inputs, results)
        for node in (node for node in forward if node.blocks):
            self._thin(node, choice.needed, used)
        return choice.derived

    def _thin(self, node: Node, needed: Collection[Value], used: Collection[Value]) -> None:
        """Replace the residuals that JAX has a loop or a branch return with the saved values."""
        loop = node.action if isinstance(node.action, Repeat) else None
        carried = loop.carried if loop else 0
        spare = {k: v for k, v in enumerate(node.outputs) if k >= carried and v not in used}
        residuals = [k for k, v in spare.items() if v in needed]
        if not residuals:
            return
        size = 0
        for block in node.blocks:
            kept = [v for k, v in enumerate(block.outputs) if k not in spare]
            wanted, fixed = [block.outputs[k] for k in residuals], set(block.inputs[carried:])
            derived = self._derived(block.nodes, wanted, fixed, [] if loop else kept)
            sources = (v for each in _repeated(wanted, derived, {}) for v in each.inputs)
            scaled = (v for pair in scaled_products(block.nodes, wanted).values() for v in pair)
            saved = [
                v
                for v in dict.fromkeys((*wanted, *sources, *scaled))
                if v not in derived and v not in fixed and v.data is None
            ]
            size = max(size, sum(map(self.size_of, saved)))
            block.outputs = [*kept, *saved]
            block.nodes = Block(block.name, block.inputs, block.nodes, block.outputs).nodes
        self.sizes |= dict.fromkeys(spare.values(), 0)
        self.sizes[spare[residuals[0]]] = size * (loop.count if loop else 1)


def _repeated(
    values: Iterable[Value], derived: Mapping[Value, Node], copies: dict[Value, Value]
) -> list[Node]:
    """Return the nodes that recompute `values`, in order, and add their results to `copies`."""
    nodes, pending = [], [(v, False) for v in values]
    while pending:
        v, is_ready = pending.pop()
        if is_ready:
            nodes.append(derived[v])
            copies[v] = Value(v.type)
        elif v in derived and v not in copies:
            pending += [(v, True), *((u, False) for u in derived[v].inputs)]
    return nodes
