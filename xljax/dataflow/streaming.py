"""Moving remote loads and stores, so that an entry is on an IPU only while it is used.

A Trainer with `offload` is first built to load all weights at the start and store them at the end,
which saves no memory. `stream_remote_entries` then makes three changes:

1. It moves the transfers around a call or a loop into the called block (`_move_inside`).
2. It repeats each load just before each use, and runs each store as early as it can (`_Region`).
3. It merges neighbouring transfers into exchanges of a limited size (`_merged`).
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from xljax.dataflow.nodes import Block, Node, Origin, Step, Value, blocks_in, nodes_in
from xljax.dataflow.scheduling import buffer_of, is_remote, needs_first, producers
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.exchange import MultiExchange, RemoteLoad, RemoteStore, Transfer

_MOST_KEPT = 6
"""How many recently loaded entries are reused: enough for a weight, its gradient and state."""
_EXCHANGE_SIZE = 1.5
"""The most that a merged exchange loads, or stores, as a multiple of the largest entry."""


def spill(block: Block, buffer_for: Callable[[Value], Any], offset: Value) -> None:
    """Keep values that loops update, such as sums of gradients, in remote buffers.

    This adds a store and a load both before and after the loop. `stream_remote_entries` then moves
    the inner load and store into the loop's body.

    Args:
        block: The block with the loops, which is edited in place.
        buffer_for: Returns a new buffer for an operand that a loop updates, or None to skip it.
        offset: The offset of the entry in each buffer.
    """
    nodes: list[Node] = []
    for node in block.nodes:
        inputs, outputs, later = [*node.inputs], [*node.outputs], list[Node]()
        for output, index in node.blocks[0].updates.items() if node.fed_back else ():
            if buffer := buffer_for(old := inputs[index]):
                settings = node.origin.settings
                origin = Origin(
                    "", settings._replace(placement=old.placement or settings.placement)
                )
                inputs[index], outputs[output] = Value(old.type, old.name), Value(old.type)
                for each, start, end in (
                    (nodes, old, inputs[index]),
                    (later, outputs[output], node.outputs[output]),
                ):
                    each.append(Node(RemoteStore(buffer), [start, offset], [], origin))
                    each.append(Node(RemoteLoad(buffer), [offset], [end], origin))
        node.inputs, node.outputs = inputs, outputs
        nodes += [node, *later]
    block.nodes = nodes


def stream_remote_entries(root: Block) -> None:
    """Edit a block and those that it calls, to load entries late and to store them early.

    Each remote buffer must have exactly one entry, since offsets are not compared.
    """
    callers = Counter(inner for node in nodes_in([root]) for inner in node.blocks)
    for block in (pending := [root]):
        pending += _move_inside(block, callers)
    transfers = filter(is_remote, nodes_in([root]))
    sizes = (v.type.nbytes for node in transfers for v in (*node.inputs, *node.outputs))
    budget = _EXCHANGE_SIZE * max(sizes, default=0)
    for block in blocks_in([root]):
        uses = block.count_uses()
        regions = (_Region(region, uses).streamed() for region in _regions(block.nodes))
        block.nodes = [node for region in regions for node in _merged(region, budget)]


def _move_inside(block: Block, callers: Mapping[Block, int]) -> list[Block]:
    """Move the loads of calls' operands, and the stores of their updates, into the called blocks.

    Only blocks with a single caller are changed. They are returned, to be treated in the same way.
    """
    made_by, called, moved = producers(block.nodes), list[Block](), set[Node]()
    stores = {n.inputs[0]: n for n in block.nodes if isinstance(n.action, RemoteStore)}
    for node in (n for n in block.nodes if n.blocks and all(callers[b] == 1 for b in n.blocks)):
        called += node.blocks
        updated = {index: output for output, index in node.blocks[0].updates.items()}
        loads, own_stores = {}, {}
        for index, v in enumerate(node.inputs[: len(node.blocks[0].inputs)]):
            if (load := made_by.get(v)) and isinstance(load.action, RemoteLoad):
                store = stores.get(node.outputs[updated[index]]) if index in updated else None
                if store and buffer_of(store) is buffer_of(load):
                    loads[index], own_stores[updated[index]] = load, store
                elif index not in updated and index not in node.fed_back.values():
                    loads[index] = load
        for inner in node.blocks:
            before = (dataclasses.replace(n, outputs=[inner.inputs[i]]) for i, n in loads.items())
            after = (
                dataclasses.replace(n, inputs=[inner.outputs[k], n.inputs[1]])
                for k, n in own_stores.items()
            )
            inner.nodes = [*before, *inner.nodes, *after]
            pairs = [(inner.inputs[i], k) for k, i in inner.updates.items() if k not in own_stores]
            inner.inputs = _without(inner.inputs, loads)
            inner.outputs = _without(inner.outputs, own_stores)
            inner.updates = {
                k - sum(gone < k for gone in own_stores): inner.inputs.index(v) for v, k in pairs
            }
        node.inputs, node.outputs = _without(node.inputs, loads), _without(node.outputs, own_stores)
        moved.update(own_stores.values())
    used = block.count_uses()
    moved.update(n for n in block.nodes if is_remote(n) and n.outputs and n.outputs[0] not in used)
    block.nodes = [node for node in block.nodes if node not in moved]
    return called


def _without(values: Sequence[Value], indices: Mapping[int, Any]) -> list[Value]:
    return [v for index, v in enumerate(values) if index not in indices]


def _regions(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield the runs of nodes within which transfers can be reordered safely.

    A run ends before a node that uses a buffer which the run has stored to. A call that contains a
    store is a run by itself.
    """
    region, stored = list[Node](), set[Any]()
    for node in nodes:
        is_barrier = any(isinstance(n.action, RemoteStore) for n in nodes_in(node.blocks))
        if is_barrier or not stored.isdisjoint(_buffers_used_by(node)):
            yield region
            region, stored = [], set()
        if is_barrier:
            yield [node]
            continue
        region.append(node)
        if isinstance(node.action, RemoteStore):
            stored.add(buffer_of(node))
    yield region


def _buffers_used_by(node: Node) -> Iterator[Any]:
    return map(buffer_of, filter(is_remote, (node, *nodes_in(node.blocks))))


def _is_cheap(node: Node) -> bool:
    """Return whether a node may be repeated or moved: a collective, or a step but no product."""
    is_step = isinstance(step := node.action, Step) and not (step.is_product or step.has_effects)
    return len(node.outputs) == 1 and (is_step or isinstance(node.action, ReplicaCollective))


class _Region:
    """Reorders one run of nodes from `_regions`. The nodes are of three kinds:

    - Loads, and cheap nodes such as casts and all-gathers whose only array comes from a load, are
      repeated where their results are used.
    - A store and the cheap nodes that lead only to it form a tail. It runs as soon as its operands
      exist and the buffer's old value has been read for the last time.
    - All other nodes are fixed, and keep their order.

    `uses` counts the uses of each value in the whole block.
    """

    def __init__(self, nodes: Sequence[Node], uses: Mapping[Value, int]) -> None:
        self._nodes, self._made_by = nodes, producers(nodes)
        inside = Counter(v for node in nodes for v in node.inputs)
        self._loaded: dict[Value, Any] = {}
        """For each value that is recomputed where it is used, the buffer that it comes from."""
        for node in nodes:
            arrays = [v for v in node.inputs if v.type.shape or v in self._loaded]
            if any(inside[v] < uses.get(v, 0) or v.is_wanted for v in node.outputs):
                continue
            if isinstance(node.action, RemoteLoad):
                self._loaded[node.outputs[0]] = buffer_of(node)
            elif _is_cheap(node) and len(arrays) == 1 and arrays[0] in self._loaded:
                is_reduced = node.outputs[0].type.size < arrays[0].type.size
                self._loaded |= {} if is_reduced else {node.outputs[0]: self._loaded[arrays[0]]}
        self._tails: dict[Node, list[Node]] = {}
        """For each store that has yet to run, the nodes that lead only to it, and then itself."""

        def serving_only(node: Node) -> Iterable[Node]:
            own = (v for v in node.inputs if uses[v] == 1 and v not in self._loaded)
            return filter(_is_cheap, filter(None, map(self._made_by.get, own)))

        for store in (node for node in nodes if isinstance(node.action, RemoteStore)):
            self._tails[store] = [*needs_first([store], serving_only, set())]
        self._kept: dict[Any, dict[Value, Value]] = {}
        """The recently used buffers, oldest first, each with the live copies of its values."""
        self._result: list[Node] = []

    def streamed(self) -> list[Node]:
        """Return the nodes in their new order."""
        deferred = {node for tail in self._tails.values() for node in tail}
        fixed = [
            node
            for node in self._nodes
            if node not in deferred and not any(v in self._loaded for v in node.outputs)
        ]
        waits_for = self._waits(fixed)
        waiting = defaultdict(list)
        for store, nodes in waits_for.items():
            for node in nodes:
                waiting[node].append(store)
        for first in (*(store for store, nodes in waits_for.items() if not nodes), *fixed):
            for node in (ready := [first]):
                for each in self._tails.pop(node, [node]):
                    self._add(each)
                for store in waiting[node]:
                    waits_for[store].remove(node)
                    ready += [store] * (not waits_for[store])
        # The remaining stores each wait for another's loads, so all those loads go first.
        stores = [self._with_operands(store) for *_, store in self._run_tails()]
        return self._result + stores

    def _run_tails(self) -> Iterator[list[Node]]:
        """Add each remaining tail apart from its store, and yield it."""
        for tail in self._tails.values():
            for node in tail[:-1]:
                self._add(node)
            yield tail

    def _waits(self, fixed: Sequence[Node]) -> dict[Node, set[Node]]:
        """Return the nodes that each store waits for: its producers, and its buffer's readers."""
        readers, is_fixed = defaultdict(set), set(fixed)
        for owner, nodes in (*((node, [node]) for node in fixed), *self._tails.items()):
            for v in (v for node in nodes for v in node.inputs if v in self._loaded):
                readers[self._loaded[v]].add(owner)
            for buffer in _buffers_used_by(owner):
                readers[buffer].add(owner)

        def makers(node: Node) -> Iterable[Node | None]:
            return () if node in is_fixed else map(self._made_by.get, node.inputs)

        return {
            store: is_fixed.intersection(needs_first([store], makers, set()))
            | (readers[buffer_of(store)] - {store})
            for store in self._tails
        }

    def _add(self, node: Node) -> None:
        """Append a node. After a product or a call, loaded values are not reused, to free them."""
        self._result.append(self._with_operands(node))
        if node.blocks or (isinstance(node.action, Step) and node.action.is_product):
            self._kept.clear()

    def _with_operands(self, node: Node) -> Node:
        node.inputs = [self._fetch(v) if v in self._loaded else v for v in node.inputs]
        return node

    def _fetch(self, v: Value) -> Value:
        """Return a recent copy of a loaded value, or add nodes that load and compute it anew."""
        buffer = self._loaded[v]
        kept = self._kept[buffer] = self._kept.pop(buffer, {})
        for old in [*self._kept][:-_MOST_KEPT]:
            del self._kept[old]

        def missing(node: Node) -> Iterable[Node]:
            return (self._made_by[x] for x in node.inputs if x in self._loaded and x not in kept)

        for node in () if v in kept else needs_first([self._made_by[v]], missing, set()):
            (old,), inputs = node.outputs, [kept.get(x, x) for x in node.inputs]
            kept[old] = Value(old.type, old.name, placement=old.placement)
            self._result.append(Node(node.action, inputs, [kept[old]], node.origin))
        return kept[v]


def _merged(nodes: Sequence[Node], budget: float) -> Iterator[Node]:
    """Yield the nodes, with their remote transfers merged into exchanges.

    A load moves up into the previous exchange if that then loads at most `budget` bytes. Stores are
    delayed until the next exchange, or until together they exceed the budget.
    """
    order: list[Node | list[Node]] = []
    exchange: list[Node] = []
    stores: list[Node] = []

    def size(members: Iterable[Node]) -> int:
        return sum(v.type.nbytes for node in members for v in node.outputs or node.inputs)

    for node in nodes:
        if isinstance(node.action, RemoteStore):
            stores.append(node)
            if size(stores) > budget:
                order.append(exchange := stores)
                stores = []
        elif isinstance(node.action, RemoteLoad):
            loads = [member for member in exchange if member.outputs]
            if not exchange or size([*loads, node]) > budget:
                order.append(exchange := stores)
                stores = []
            exchange.append(node)
        else:
            order.append(node)
    for item in filter(None, (*order, stores)):
        yield _exchange_of(item) if isinstance(item, list) else item


def _exchange_of(members: Sequence[Node]) -> Node:
    if len(members) == 1:
        return members[0]
    first_outputs = itertools.accumulate((len(node.outputs) for node in members), initial=0)
    transfers = (
        Transfer(node.action, settings.placement, settings.source, 2 * index, first)  # type: ignore
        for index, (node, first) in enumerate(zip(members, first_outputs))
        for settings in [node.origin.settings]
    )
    inputs = [v for node in members for v in node.inputs]
    return Node(MultiExchange((*transfers,)), inputs, [*producers(members)], members[-1].origin)
