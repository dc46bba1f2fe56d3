"""Orders of nodes that keep few values alive, and remote entries on an IPU only briefly."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from xljax.dataflow.nodes import Block, Node, Step, Value, nodes_in
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.exchange import MultiExchange, RemoteExchange, RemoteLoad, RemoteStore, Transfer

_MOST_KEPT = 6
"""How many loaded entries are reused: enough for a weight, its gradient and their state."""
_EXCHANGE_SIZE = 1.5
"""The most that a merged exchange loads, or stores, as a multiple of the largest entry."""


def needs_first(
    roots: Iterable[Node], needs: Callable[[Node], Iterable[Node | None]], done: set[Node]
) -> Iterator[Node]:
    """Yield each root that is not `done` right after what it needs, and mark them all as done."""
    for root in roots:
        path = [] if root in done else [(root, iter(needs(root)))]
        while path:
            node, rest = path[-1]
            if need := next((n for n in rest if n and n not in done), None):
                path.append((need, iter(needs(need))))
            else:
                done.add(path.pop()[0])
                yield node


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    """Return the node that makes each value."""
    return {v: node for node in nodes for v in node.outputs}


def one_result_at_a_time(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """Return nodes in the order that finishes each store or output before it starts the next."""
    made_by, earlier = producers(nodes), dict[Node, list[Node]]()
    last: dict[Any, list[Node]] = defaultdict(list)
    for node in filter(lambda node: node.has_effects, nodes):
        uses = last[_buffer(node) if _is_remote(node) else None]
        earlier[node] = uses[-1:]
        uses.append(node)
    effects = (node for node in earlier if not isinstance(node.action, RemoteLoad))
    roots = [*effects, *filter(None, map(made_by.get, outputs)), *nodes]

    def needs(node: Node) -> Iterable[Node | None]:
        return (*map(made_by.get, node.inputs), *earlier.get(node, ()))

    return [*needs_first(roots, needs, set())]


def stream_remote_entries(root: Block) -> None:
    """Load each entry anew just before its uses, store results at once, and merge the transfers.

    Each remote buffer must have one entry.
    """
    nodes = [*nodes_in([root])]
    sizes = (v.type.nbytes for n in nodes if _is_remote(n) for v in (*n.inputs, *n.outputs))
    budget = _EXCHANGE_SIZE * max(sizes, default=0)
    for block in dict.fromkeys([root, *(inner for node in nodes for inner in node.blocks)]):
        uses = Counter([*block.outputs, *(v for node in block.nodes for v in node.inputs)])
        regions = (_Region(region, uses).streamed() for region in _regions(block.nodes))
        block.nodes = [node for region in regions for node in _merged(region, budget)]


def _is_remote(node: Node) -> bool:
    return isinstance(node.action, RemoteExchange)


def _buffer(node: Node) -> Any:
    return node.action.resources[0]  # type: ignore[union-attr]


def _regions(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield runs of nodes in which no buffer is used after it is stored, or in a called block."""
    region, stored = list[Node](), set[Any]()
    for node in nodes:
        is_barrier = any(map(_is_remote, nodes_in(node.blocks)))
        if is_barrier or (_is_remote(node) and _buffer(node) in stored):
            yield region
            region, stored = [], set()
        if is_barrier:
            yield [node]
            continue
        region.append(node)
        if isinstance(node.action, RemoteStore):
            stored.add(_buffer(node))
    yield region


def _is_cheap(node: Node) -> bool:
    is_step = isinstance(step := node.action, Step) and not (step.is_product or step.has_effects)
    return len(node.outputs) == 1 and (is_step or isinstance(node.action, ReplicaCollective))


class _Region:
    """Nodes among which loads and stores may move.

    A load, and what cheaply follows from it alone, is repeated where it is used. What leads only
    to a store runs with that store, as soon as it can.
    """

    def __init__(self, nodes: Sequence[Node], uses: Mapping[Value, int]) -> None:
        self._nodes, self._made_by = nodes, producers(nodes)
        inside = Counter(v for node in nodes for v in node.inputs)
        self._loaded: dict[Value, Any] = {}
        """The buffer behind each value that is repeated."""
        for node in nodes:
            arrays = [v for v in node.inputs if v.type.shape or v in self._loaded]
            if any(inside[v] < uses.get(v, 0) or v.is_wanted for v in node.outputs):
                continue
            if isinstance(node.action, RemoteLoad):
                self._loaded[node.outputs[0]] = _buffer(node)
            elif _is_cheap(node) and len(arrays) == 1 and arrays[0] in self._loaded:
                is_reduced = node.outputs[0].type.size < arrays[0].type.size
                self._loaded |= {} if is_reduced else {node.outputs[0]: self._loaded[arrays[0]]}
        self._tails: dict[Node, list[Node]] = {}
        """For each store, the nodes that lead only to it, and then itself."""

        def serving_only(node: Node) -> Iterable[Node]:
            own = (v for v in node.inputs if uses[v] == 1 and v not in self._loaded)
            return filter(_is_cheap, filter(None, map(self._made_by.get, own)))

        for store in (node for node in nodes if isinstance(node.action, RemoteStore)):
            self._tails[store] = [*needs_first([store], serving_only, set())]
        self._kept: dict[Any, dict[Value, Value]] = {}
        self._result: list[Node] = []

    def streamed(self) -> list[Node]:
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
        # Stores that wait for each other's loads come after all of those.
        stores = [self._with_operands(store) for *_, store in self._run_tails()]
        return self._result + stores

    def _run_tails(self) -> Iterator[list[Node]]:
        for tail in self._tails.values():
            for node in tail[:-1]:
                self._add(node)
            yield tail

    def _waits(self, fixed: Sequence[Node]) -> dict[Node, set[Node]]:
        """Return what each store follows: the makers of its operands, and the entry's readers."""
        readers, is_fixed = defaultdict(set), set(fixed)
        for owner, nodes in (*((node, [node]) for node in fixed), *self._tails.items()):
            for v in (v for node in nodes for v in node.inputs if v in self._loaded):
                readers[self._loaded[v]].add(owner)
            if isinstance(owner.action, RemoteLoad):
                readers[_buffer(owner)].add(owner)

        def makers(node: Node) -> Iterable[Node | None]:
            return () if node in is_fixed else map(self._made_by.get, node.inputs)

        return {
            store: is_fixed.intersection(needs_first([store], makers, set()))
            | (readers[_buffer(store)] - {store})
            for store in self._tails
        }

    def _add(self, node: Node) -> None:
        self._result.append(self._with_operands(node))
        if node.blocks or (isinstance(node.action, Step) and node.action.is_product):
            self._kept.clear()

    def _with_operands(self, node: Node) -> Node:
        node.inputs = [self._fetch(v) if v in self._loaded else v for v in node.inputs]
        return node

    def _fetch(self, v: Value) -> Value:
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
    """Let loads join the last exchange while there is room, and stores wait for the next."""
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
