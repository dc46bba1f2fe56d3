"""Patterns that combine an op with those that feed it."""

from __future__ import annotations

from typing import NamedTuple

from xljax.ir.op import Op
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arithmetic import Add
from xljax.ops.assembly import Pad
from xljax.ops.bases import resized
from xljax.ops.casts import Cast
from xljax.ops.copies import Identity, Init
from xljax.ops.shapes import BroadcastTo, Reshape, Transpose
from xljax.ops.slicing import Slice
from xljax.transforms.gradients.operators import AddN, Grad
from xljax.transforms.patterns.copies import keeps_order
from xljax.transforms.patterns.editor import Editor, Step
from xljax.transforms.patterns.substitutions import concatenate


def cast_before_broadcast(editor: Editor, op: Op) -> bool:
    """Cast a tensor before it is broadcast, while it is small."""
    if type(op.operator) is not Cast or not (feeder := editor.feeder(op, 0)):
        return False
    if type(feeder.operator) is not BroadcastTo or not editor.is_private(op.operand(0)):
        return False
    cast = Step(op.operator, feeder.operands)
    return editor.replace(op, cast, Step(feeder.operator, [cast], op.results))


def transposes_to_reshape(editor: Editor, op: Op) -> bool:
    """Replace one or two transposes that leave the elements in order with a reshape or identity."""
    if type(op.operator) is not Transpose:
        return False
    source, (result,), is_view = op.operand(0), op.results, op.operator.in_place
    axes = op.operator.axes(source.rank)
    if not keeps_order(axes, source.shape):
        if not (feeder := editor.feeder(op, 0)) or type(feeder.operator) is not Transpose:
            return False
        source, is_view = feeder.operand(0), is_view and feeder.operator.in_place
        first = feeder.operator.axes(source.rank)
        if not keeps_order(tuple(first[axis] for axis in axes), source.shape):
            return False
    if source.spec == result.spec:
        return editor.rewrite(op, Identity(in_place=is_view), source)
    return editor.rewrite(op, Reshape(result.shape, in_place=is_view), source)


class _Window(NamedTuple):
    """A tensor that is padded with zeros, and the indices that it occupies on each axis."""

    content: Tensor
    ranges: list[range]


def padded_sum_to_concat(editor: Editor, op: Op) -> bool:
    """Replace a sum of zero pads or slices' gradients with a concatenation, if none overlap."""
    if type(op.operator) not in (AddN, Add) or len(op.inputs) < 2:
        return False
    (total,) = op.results
    windows = []
    for index, term in enumerate(op.operands):
        if term.spec != total.spec or not (window := _window(editor.feeder(op, index))):
            return False
        windows.append(window)
    axes = {a for w in windows for a, taken in enumerate(w.ranges) if len(taken) < total.shape[a]}
    if len(axes) != 1 or any(taken.step != 1 or not taken for w in windows for taken in w.ranges):
        return False
    (axis,) = axes

    def zeros(length: int) -> list[Step]:
        spec = TensorSpec(resized(total.shape, axis, length), total.dtype)
        return [Step(Init(spec))] * (length > 0)

    parts: list[Tensor | Step] = []
    end = 0
    for content, ranges in sorted(windows, key=lambda window: window.ranges[axis].start):
        if ranges[axis].start < end:
            return False
        parts += [*zeros(ranges[axis].start - end), content]
        end = ranges[axis].stop
    return concatenate(editor, op, [*parts, *zeros(total.shape[axis] - end)], axis)


def _window(op: Op | None) -> _Window | None:
    if op is None:
        return None
    operator, content = op.operator, op.operand(0)
    if type(operator) is Grad and type(operator.forward) is Slice:
        return _Window(content, operator.forward.ranges(op.results[0].shape))
    if type(operator) is Pad and operator.mode == "constant" and not operator.value:
        pairs = zip(operator.widths(content.rank), content.shape)
        return _Window(content, [range(before, before + size) for (before, _), size in pairs])
    return None
