"""The most that is live inside a block, where a chain of elementwise steps counts as one op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from xljax.dataflow.nodes import Block, Node, Origin, Value
from xljax.ops.control_flow.operators import Repeat
from xljax.report.inside.kinds import Kind, is_small, kind_of


class Peak(NamedTuple):
    """The most bytes that are live beside the inputs, and the first line that needs them."""

    bytes: int = 0
    origin: Origin | None = None

    def above(self, held: int) -> Peak:
        """Return this peak with `held` further bytes live."""
        return Peak(self.bytes + held, self.origin)


def highest(peaks: Iterable[Peak]) -> Peak:
    """Return the first of the highest peaks."""
    return max(peaks, key=lambda peak: peak.bytes, default=Peak())


class _Reads(NamedTuple):
    """The positions of the first and last nodes that read a value, after elementwise fusion."""

    first: int
    last: int
    needs_storage: bool


def peak_of(
    block: Block,
    size_of: Callable[[Value], int],
    inner_peak: Callable[[Node], Peak],
    held: Mapping[Value, Node],
    released: Collection[Value],
) -> Peak:
    """Return the peak of a block, whose outputs are live from when they are made.

    Args:
        block: The nodes, in the order in which they run.
        size_of: Gives the bytes that a value takes if it is stored.
        inner_peak: Gives the peak of what a node calls.
        held: Values that are stored until some node has run, whatever uses them.
        released: Inputs whose storage is free after their last use.
    """
    made, freed = _lifetimes(block, size_of, held, released)
    live, peak = 0, Peak()
    for position, node in enumerate(block.nodes):
        inner = inner_peak(node)
        # A loop holds what it carries and stacks while its body runs.
        during = live + inner.bytes + made[position] * isinstance(node.action, Repeat)
        live += made[position]
        if during > max(live, peak.bytes):
            peak = Peak(during, inner.origin)
        elif live > peak.bytes:
            peak = Peak(live, node.origin)
        live -= freed[position]
    return peak


def _lifetimes(
    block: Block,
    size_of: Callable[[Value], int],
    held: Mapping[Value, Node],
    released: Collection[Value],
) -> tuple[Counter[int], Counter[int]]:
    """Return the bytes that the node at each position allocates, and the bytes that it frees."""
    nodes, inputs, outputs = block.nodes, set(block.inputs), set(block.outputs)
    kinds = [*map(kind_of, nodes)]
    positions, lasting = {node: i for i, node in enumerate(nodes)}, _lasting(block, kinds)
    reads = {v: _Reads(positions[node], positions[node], True) for v, node in held.items()}
    reads |= dict.fromkeys(outputs, _Reads(len(nodes), len(nodes), True))
    made, freed = Counter[int](), Counter[int]()
    stored_from = [0] * (len(nodes) + 1)

    def is_stored(position: int, node: Node, kind: Kind) -> bool:
        if kind in (Kind.REDUCTION, Kind.OTHER) or node.outputs[0] not in reads:
            return True
        (v,) = node.outputs
        if kind is Kind.VIEW or (node.action.name == "dynamic_slice" and node.inputs[0] in inputs):
            return v in outputs and all(u.type.size != v.type.size for u in node.inputs)
        first, last, needs_storage = reads[v]
        if needs_storage or first != last:
            return needs_storage or not (kind is Kind.CHEAP and v in lasting)
        # Fusing it into its reader keeps its operands live, which matters if much is made between.
        return v not in lasting and stored_from[position + 1] - stored_from[last] >= v.type.nbytes

    for position in reversed(range(len(nodes))):
        node, kind = nodes[position], kinds[position]
        if is_stored(position, node, kind):
            own = _Reads(position, position, kind is Kind.OTHER)
            for v in node.outputs:
                made[position] += (size := size_of(v))
                freed[reads.get(v, own).last] += size
        else:
            own = reads[node.outputs[0]]
        stored_from[position] = stored_from[position + 1] + made[position]
        for v in node.inputs:
            first, last, needs_storage = reads.get(v, own)
            reads[v] = _Reads(
                min(first, own.first), max(last, own.last), needs_storage or own.needs_storage
            )
    for v in (v for v in released if v in reads):
        freed[reads[v].last] += size_of(v)
    return made, freed


def _lasting(block: Block, kinds: Iterable[Kind]) -> set[Value]:
    """Return the values that can be computed at any later time without keeping anything."""
    lasting = {*block.inputs, *block.outputs}
    for node, kind in zip(block.nodes, kinds):
        if kind.is_elementwise or kind is Kind.VIEW:
            (v,) = node.outputs
            if all(u in lasting or is_small(u, v) for u in node.inputs):
                lasting.add(v)
    return lasting
