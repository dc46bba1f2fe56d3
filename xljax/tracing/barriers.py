"""Choosing the tensors that XLA is to compute once and keep in memory.

On a CPU, XLA copies a chain of cheap ops into every kernel that uses its result. Along the residual
path of a deep model the chain never ends, so the kernels grow with the square of the depth, and
each has to be compiled by itself. Barriers keep them short, and make those of equal layers equal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax
from jax.interpreters import batching, mlir

from xljax import primitives
from xljax.dataflow.parts import Part
from xljax.ir.op import Op
from xljax.ir.operator import Operator, View
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Elementwise
from xljax.ops.copies import Init, Move
from xljax.ops.exchange import Exchange
from xljax.ops.products import Product
from xljax.ops.reductions import Reduction
from xljax.transforms.gradients.operators import Grad

_LONGEST_COPIED = 2
"""The most elementwise ops that XLA may repeat. For so few, that is faster than reading memory."""
_SMALLEST = 32
"""Tensors with fewer elements get no barrier, as a loop over them is fastest as one kernel."""


def kept_in_memory(ops: Sequence[Op]) -> Iterator[Tensor]:
    """Yield the results that end a long chain of cheap ops and are read more than once."""
    lengths: dict[Tensor, int] = {}
    outputs = set(ops[0].graph.outputs) if ops else set()
    for op in ops:
        operator = _forward(op.operator)
        if operator.callees or operator.collective or isinstance(operator, _OWN_KERNEL):
            continue
        length = sum(lengths.get(t, 0) for t in set(op.operands))
        if not isinstance(operator, View | Move):
            length += 1 if isinstance(operator, Elementwise) else _LONGEST_COPIED + 1
        largest = max((t.nelms for t in op.operands), default=0)
        for t in op.results:
            if t.nelms < largest and not isinstance(operator, View):
                continue  # a reduction, which ends the chain
            reads = (t in outputs) * 2 + sum(map(_passes, t.consumers))
            if length > _LONGEST_COPIED and reads > 1 and _may_keep(t) and not op.operator.in_place:
                yield t
            else:
                lengths[t] = length


_OWN_KERNEL = (Product, Reduction, Exchange, Init, Part)
"""The operators that end a chain. A Part is among them, as XLA is left to fuse custom ops."""


def _may_keep(t: Tensor) -> bool:
    """Exclude small tensors, and images: a barrier would keep XLA from choosing their layout."""
    return t.nelms >= _SMALLEST and t.rank < 4


def _forward(operator: Operator) -> Operator:
    if isinstance(operator, Part) and operator.original:
        operator = operator.original.operator
    return operator.forward if isinstance(operator, Grad) else operator


def _passes(op: Op) -> int:
    """Return how many kernels of an op may read an operand, as several of a normalisation's do."""
    return 1 if isinstance(_forward(op.operator), (Elementwise, View, Move, *_OWN_KERNEL)) else 2


def _batched(operands: Any, axes: Any) -> tuple[Any, int]:
    return keep_p.bind(*operands), axes[0]


keep_p = primitives.identity("keep_in_memory")
batching.primitive_batchers[keep_p] = _batched
mlir.register_lowering(keep_p, mlir.lower_fun(lax.optimization_barrier, False), platform="cpu")
