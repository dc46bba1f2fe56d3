"""The pass that lets ops reuse the storage of their inputs."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from xljax.ir.aliasing import view_operator
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import View
from xljax.ir.tensor import Tensor
from xljax.ops.activations import Gelu, Geluerf, Relu, Swish
from xljax.ops.arithmetic import Add, IncrementMod, Mul, ScaledAdd, Sub
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.dynamic import DynamicUpdate
from xljax.ops.elementary import Exp
from xljax.transforms.patterns.editor import Editor

_MODIFYING = {
    *(Add, Sub, Mul, ScaledAdd, IncrementMod, Relu, Gelu, Geluerf, Swish, Exp),
    *(DynamicUpdate, ReplicatedAllReduce),
}


def apply_in_place(graph: Graph) -> int:
    """Turn ops into their in-place forms, wherever that changes no result.

    An op overwrites its first input if it is the last to use it, and a copying op becomes a view
    if neither side is written afterwards. Call `autodiff` first, as it refuses ops that overwrite.

    Args:
        graph: The graph to edit. Graphs that it calls are left alone.

    Returns:
        The number of ops that were changed.

    Raises:
        TypeError: If `graph` is not a Graph.

    Examples:
        >>> spec = xljax.TensorSpec((4,), xljax.float32)
        >>> graph = xljax.Ir().create_graph(lambda x: ops.relu(ops.exp(x)), spec)
        >>> transforms.apply_in_place(graph)
        1
        >>> [op.operator.name for op in graph.ops]
        ['exp', 'relu_']
    """
    return _overwrite(Editor(graph)) + _make_views(Editor(graph))


def _overwrite(editor: Editor) -> int:
    aliases = editor.aliases
    kept = {root for t in editor.outputs for root in aliases.roots(t)}
    users: dict[Tensor, list[Op]] = defaultdict(list)
    for op in editor.ops:
        for t in op.operands:
            for root in aliases.roots(t):
                users[root].append(op)

    def may_overwrite(op: Op) -> bool:
        if type(op.operator) not in _MODIFYING or not editor.may_edit(op):
            return False
        target = op.operand(0)
        # A view is never a key of `users`. Writing through one would cost more than it saves.
        owner = aliases.base(target)
        return (
            owner.producer is not None
            and owner.producer.phase is op.phase
            and owner not in kept
            and users[owner][-1:] == [op]
            and users[owner][-2:] != [op, op]
            and target.spec == op.results[0].spec
            and editor.is_local(target, op)
        )

    # An op takes over only storage that it is the last to use, so the choices are independent.
    chosen = list(filter(may_overwrite, editor.ops))
    for op in chosen:
        editor.order(users[aliases.base(op.operand(0))][:-1], op)
    for op in chosen:
        op.graph.amend(op, operator=dataclasses.replace(op.operator, in_place=True))
    return len(chosen)


def _make_views(editor: Editor) -> int:
    count = 0
    for op in editor.ops:
        if (
            isinstance(op.operator, View)
            and not op.operator.in_place
            and editor.may_edit(op)
            and editor.is_transparent(op)
            and all(editor.is_local(t, op) for t in op.operands)
            # Nested concatenations would each have to list all the storage that they span.
            and (len(op.inputs) == 1 or not any(map(view_operator, op.operands)))
        ):
            op.graph.amend(op, operator=dataclasses.replace(op.operator, in_place=True))
            count += 1
    return count
