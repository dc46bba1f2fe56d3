"""Assigning the nodes of a block to IPUs, so that only scalars are copied between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xljax.dataflow.nodes import Block, Node, Origin, Value, blocks_in, nodes_in
from xljax.ir.settings import Placement, Settings
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.copies import IpuCopy


def place(block: Block, placements: Sequence[Placement | None], settings: Settings) -> None:
    """Give each node of a block a placement, and add the copies between IPUs, in place.

    Arrays that meet in a node form a group, found by union-find, and a group runs where its inputs
    are. This suits an optimiser's step, in which parameters share only scalars such as a norm.

    Args:
        block: The block. Output `i` is the new value of input `i`, and ends up on the same IPU.
        placements: Where each input is, or None if that is not known.
        settings: Their placement is used for nodes on scalars, and for groups with no known input.
    """
    known = {v: placement for v, placement in zip(block.inputs, placements) if placement}
    leaders: dict[Value, Value] = {}

    def leader(v: Value) -> Value:
        while (above := leaders.get(v, v)) is not v:
            leaders[v] = leaders.get(above, above)
            v = above
        return v

    def unite(*values: Value) -> None:
        for v in (arrays := [v for v in values if v.type.shape and v.data is None]):
            leaders[leader(v)] = leader(arrays[0])

    for old, new in zip(block.inputs, block.outputs):
        unite(old, new)
    for node in nodes_in([block]):
        if not node.blocks:
            unite(*node.inputs, *node.outputs)
        for inner in node.blocks:
            for pair in (*zip(node.inputs, inner.inputs), *zip(node.outputs, inner.outputs)):
                unite(*pair)
    homes = {leader(v): placement for v, placement in known.items() if v.type.shape}
    origins: dict[tuple[Origin, Placement], Origin] = {}

    def home_of(v: Value) -> Placement:
        return homes.get(leader(v), settings.placement)

    def at(origin: Origin, placement: Placement) -> Origin:
        moved = dataclasses.replace(origin, settings=origin.settings._replace(placement=placement))
        return origins.setdefault((origin, placement), moved)

    def spread(own: Block) -> None:
        """Place the nodes of one block, and copy each operand that is on another IPU."""
        placed: list[Node] = []

        def moved(v: Value, to: Placement) -> Value:
            if v.data is not None or v.placement is None or v.placement.ipu == to.ipu:
                return v
            copy, origin = (
                Value(v.type, placement=to),
                Origin("", settings._replace(placement=v.placement)),
            )
            placed.append(Node(IpuCopy(v.placement, to), [v], [copy], origin))
            return copy

        for v in own.inputs:
            v.placement = known.get(v) or home_of(v)
        for node in own.nodes:
            if not node.blocks:
                largest = max(
                    (*node.inputs, *node.outputs),
                    key=lambda v: (v.data is None, len(v.type.shape) > 0),
                )
                node.origin = at(node.origin, here := home_of(largest))
                node.inputs = [moved(v, here) for v in node.inputs]
                if isinstance(node.action, ReplicaCollective):
                    node.action = dataclasses.replace(node.action, ipu=here.ipu)
            else:
                node.inputs = [moved(v, home_of(v)) for v in node.inputs]
            for v in node.outputs:
                v.placement = home_of(v) if node.blocks else here
            placed.append(node)
        beside = own.inputs if own is block else own.outputs
        own.outputs = [moved(v, known.get(w) or home_of(w)) for v, w in zip(own.outputs, beside)]
        own.nodes = placed

    for each in blocks_in([block]):
        spread(each)
