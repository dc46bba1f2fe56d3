"""Which forward values a gradient saves. JAX lists many that follow from others by arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from xljax.dataflow.nodes import Block, Node, Step, Value
from xljax.ops.control_flow.operators import Repeat
from xljax.report.inside.kinds import Kind, is_small, kind_of


class Residuals:
    """Separates what is saved from what is computed again, and knows the size of the former."""

    def __init__(self) -> None:
        self.sizes: dict[Value, int] = {}
        """The bytes of those values that do not take what their type says."""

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
        """Return for each backward node those that stand in for it, and the values that they save.

        The nodes that stand in for one compute again what is not saved, and then do as it does.
        `results` are the values that the forward nodes store anyway.
        """
        forward = [node for node in nodes if node not in backward]
        made = {v for node in forward for v in node.outputs}
        needed = {v for node in backward for v in node.inputs if v in made}
        derived = self._derived(forward, needed, inputs, results)
        copies: dict[Value, Value] = {}
        replacements, saved = {}, {}
        scalings, waiting = _scalings(forward, needed), list[Value]()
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
        """Return those of some outputs that need not be saved, with what they follow from."""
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
        needed, results, kinds = set(needed), set(results), [*map(kind_of, forward)]
        used = {*results, *(v for node in forward for v in node.inputs)}
        for node, kind in zip(reversed(forward), reversed(kinds)):
            for group in (needed, results) if kind is Kind.VIEW else ():
                if node.outputs[0] in group:
                    group.update(node.inputs)
        direct, known, derived = set(inputs), set(inputs), {}
        # An activation's result, if it is kept, stands for the function that JAX would save too.
        last_steps = _leading_to(results, forward)
        for node, kind in zip(forward, kinds):
            if node.blocks:
                self._thin(node, needed, used)
            known.update(v for v in node.outputs if v in needed or v in results)
            if not (kind.is_elementwise or kind is Kind.VIEW):
                continue
            (v,) = node.outputs
            large = [u for u in node.inputs if not is_small(u, v)]
            if direct.issuperset(large) and kind is not Kind.COSTLY:
                direct.add(v)
            if (direct if kind is Kind.COSTLY and v not in last_steps else known).issuperset(large):
                known.add(v)
                if v not in results or kind is Kind.VIEW:
                    derived[v] = node
        return derived

    def _thin(self, node: Node, needed: Collection[Value], used: Collection[Value]) -> None:
        """Let a loop or a branch give only what is saved, in place of JAX's residuals."""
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
            scaled = (v for pair in _scalings(block.nodes, wanted).values() for v in pair)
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


def _leading_to(values: Iterable[Value], nodes: Sequence[Node]) -> set[Value]:
    """Return some values, and all from which elementwise steps and views give them."""
    found = set(values)
    for node in reversed(nodes):
        if kind_of(node) not in (Kind.REDUCTION, Kind.OTHER) and node.outputs[0] in found:
            found.update(node.inputs)
    return found


def _scalings(nodes: Sequence[Node], needed: Iterable[Value]) -> dict[Node, tuple[Value, Value]]:
    """Return the nodes that scale a product, such as attention's scores, with both their values.

    The native `mul` and `div` save these, as in PopXL, and they are often a model's largest.
    """
    uses = Counter(v for node in nodes for v in node.inputs)
    relevant, products, scalings = _leading_to(needed, nodes), set[Value](), {}
    for node in nodes:
        if not isinstance(step := node.action, Step):
            continue
        own = [v for v in node.inputs if v in products and uses[v] == 1]
        if step.is_product or (own and step.name in ("reshape", "transpose")):
            products.update(node.outputs)
        has_scalar = any(v.type.size == 1 for v in node.inputs)
        if own and has_scalar and step.name in ("mul", "div") and node.outputs[0] in relevant:
            scalings[node] = own[0], node.outputs[0]
    return scalings


def _repeated(
    values: Iterable[Value], derived: Mapping[Value, Node], copies: dict[Value, Value]
) -> list[Node]:
    """Return in order the nodes that derive some values, and give their results `copies`."""
    nodes, pending = [], [(v, False) for v in values]
    while pending:
        v, is_ready = pending.pop()
        if is_ready:
            nodes.append(derived[v])
            copies[v] = Value(v.type)
        elif v in derived and v not in copies:
            pending += [(v, True), *((u, False) for u in derived[v].inputs)]
    return nodes
