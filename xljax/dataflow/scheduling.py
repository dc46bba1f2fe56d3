"""Ordering nodes so that few values are alive at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from xljax.dataflow.nodes import Node, Value
from xljax.ops.exchange import RemoteExchange, RemoteLoad


def needs_first(
    roots: Iterable[Node], needs: Callable[[Node], Iterable[Node | None]], done: set[Node]
) -> Iterator[Node]:
    """Yield the roots and all that they need, depth first, with each node after its `needs`.

    Nodes that are in `done` are skipped, and each node that is yielded is added to it.
    """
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
    """Return the nodes in an order that finishes each store or output before it starts the next.

    The transfers of each remote buffer keep their order, and so do all other nodes with effects.
    """
    made_by, earlier = producers(nodes), dict[Node, list[Node]]()
    last: dict[Any, list[Node]] = defaultdict(list)
    for node in filter(lambda node: node.has_effects, nodes):
        uses = last[buffer_of(node) if is_remote(node) else None]
        earlier[node] = uses[-1:]
        uses.append(node)
    effects = (node for node in earlier if not isinstance(node.action, RemoteLoad))
    roots = [*effects, *filter(None, map(made_by.get, outputs)), *nodes]

    def needs(node: Node) -> Iterable[Node | None]:
        return (*map(made_by.get, node.inputs), *earlier.get(node, ()))

    return [*needs_first(roots, needs, set())]


def is_remote(node: Node) -> bool:
    """Return whether a node loads from or stores to a remote buffer."""
    return isinstance(node.action, RemoteExchange)


def buffer_of(node: Node) -> Any:
    """Return the remote buffer that a node loads from or stores to."""
    return node.action.resources[0]  # type: ignore[union-attr]
