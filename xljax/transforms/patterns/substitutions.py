"""Patterns that put simpler ops in the place of one op."""

from __future__ import annotations

import itertools

from xljax.ir.op import Op
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.arithmetic import Add, Mul, Negate
from xljax.ops.assembly import Concat, Split
from xljax.ops.copies import Init
from xljax.ops.slicing import Cut, Slice
from xljax.transforms.gradients.operators import AddN, Grad
from xljax.transforms.patterns.editor import Editor, Step


def minus_one_to_negate(editor: Editor, op: Op) -> bool:
    """Replace a product with the constant -1 by a negation."""
    if type(op.operator) is not Mul:
        return False
    for t, factor in itertools.permutations(op.operands):
        if _is_minus_one(factor) and t.spec == op.results[0].spec:
            return editor.rewrite(op, Negate(), t)
    return False


def _is_minus_one(t: Tensor) -> bool:
    is_real = t.dtype.is_signed and not (t.dtype.is_complex or t.dtype.is_float8)
    return isinstance(t, Constant) and is_real and t.nelms == 1 and t.host_data.item() == -1


def sum_to_add(editor: Editor, op: Op) -> bool:
    """Replace a sum of two gradients with an addition."""
    if type(op.operator) is not AddN or [t.spec for t in op.operands] != [op.operator.spec] * 2:
        return False
    return editor.rewrite(op, Add(), *op.operands)


def split_to_slices(editor: Editor, op: Op) -> bool:
    """Replace a split with a slice for each part."""
    if type(op.operator) is not Split:
        return False
    axis = op.operator.axis
    bounds = itertools.accumulate((part.shape[axis] for part in op.results), initial=0)
    steps = [
        Step(Slice((Cut(axis, start, stop, None),)), op.operands, [part])
        for part, (start, stop) in zip(op.results, itertools.pairwise(bounds))
    ]
    return editor.replace(op, *steps)


def split_grad_to_concat(editor: Editor, op: Op) -> bool:
    """Replace the gradient of a split with a concatenation, with zeros for parts that have none."""
    grad = op.operator
    if type(grad) is not Grad or type(grad.forward) is not Split:
        return False
    given = dict(zip(grad.given, op.operands))
    parts = [given[i] if i in given else Step(Init(s)) for i, s in enumerate(grad.output_specs)]
    return concatenate(editor, op, parts, grad.forward.axis)


def concatenate(editor: Editor, op: Op, parts: list[Tensor | Step], axis: int) -> bool:
    """Replace an op with the concatenation of `parts`, which are tensors or new ops."""
    steps = (part for part in parts if isinstance(part, Step))
    return editor.replace(op, *steps, Step(Concat(axis), parts, op.results))
