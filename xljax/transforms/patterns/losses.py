"""Patterns for the gradient of a softmax that feeds a negative log-likelihood."""

from __future__ import annotations

from dataclasses import dataclass

from jax import Array

from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec
from xljax.ops.activations import Softmax
from xljax.ops.casts import Cast
from xljax.ops.losses import NllLoss, NllLossWithSoftmaxGrad
from xljax.transforms.gradients.operators import Grad
from xljax.transforms.patterns.editor import Editor, Step, successors, time_of


@dataclass(frozen=True)
class SoftmaxGradDirect(Operator):
    """The gradient of a loss with respect to the logits, computed straight from the softmax."""

    loss: NllLoss
    operands = ("loss_grad", "probs", "labels")
    differentiable = (0, 1)

    def infer(self, dy: TensorSpec, probs: TensorSpec, labels: TensorSpec) -> list[TensorSpec]:
        return [probs]

    def apply(self, dy: Array, probs: Array, labels: Array) -> list[Array]:
        return [self.loss.grad_through_softmax(dy, probs, labels)]


class LossWithSoftmaxGradDirect(SoftmaxGradDirect):
    """The logits' gradient and the loss. Unlike `nll_loss_with_softmax_grad`, it keeps clamps."""

    def infer(self, dy: TensorSpec, probs: TensorSpec, labels: TensorSpec) -> list[TensorSpec]:
        return [probs, self.loss.infer(probs, labels)]

    def apply(self, dy: Array, probs: Array, labels: Array) -> list[Array]:
        return [*super().apply(dy, probs, labels), self.loss.apply(probs, labels)]


def _forward_of(op: Op) -> Operator | None:
    return op.operator.forward if type(op.operator) is Grad else None


def fuse_softmax_grad(editor: Editor, op: Op) -> bool:
    """Compute the gradients of a loss and of the softmax over its classes in one op."""
    if type(softmax := _forward_of(op)) is not Softmax or not (feeder := editor.feeder(op, 0)):
        return False
    if type(loss := _forward_of(feeder)) is not NllLoss or loss.log_prob:
        return False
    between, probs = op.operands
    is_over_classes = softmax.axis in (-1, probs.rank - 1)
    if not (is_over_classes and feeder.operand(1) is probs and editor.is_private(between)):
        return False
    return editor.rewrite(op, SoftmaxGradDirect(loss), *feeder.operands)


def fuse_loss_with_softmax_grad(editor: Editor, op: Op) -> bool:
    """Merge a fused softmax gradient with an op that computes the loss from the same tensors."""
    if type(op.operator) is not SoftmaxGradDirect:
        return False
    fused = LossWithSoftmaxGradDirect(op.operator.loss)
    for other in op.operand(1).consumers:
        if (
            other.operator == fused.loss
            and other.operands == op.operands[1:]
            and (other.placement, other.phase) == (op.placement, op.phase)
            and editor.may_edit(other)
            and (place := _meeting_place(editor, op, other))
        ):
            step = Step(fused, op.operands, [*op.results, *other.results])
            return editor.replace(place, step, absorbed=[other if place is op else op])
    return False


def _meeting_place(editor: Editor, *ops: Op) -> Op | None:
    """Return the one of two ops at whose position both could run, or None if there is none."""
    first, second = sorted(ops, key=time_of)
    if not all(editor.is_settled(t, first) for op in ops for t in op.operands):
        return None
    if all(time_of(earlier) < time_of(first) for earlier in second.predecessors()):
        return first
    return second if all(time_of(op) > time_of(second) for op in successors(first)) else None


def skip_loss_grad_cast(editor: Editor, op: Op) -> bool:
    """Give a 16-bit loss scale straight to a loss's gradient, which widens it itself."""
    if isinstance(op.operator, SoftmaxGradDirect) or type(_forward_of(op)) is NllLoss:
        index = 0
    elif type(op.operator) is NllLossWithSoftmaxGrad:
        index = 2
    else:
        return False
    if not (feeder := editor.feeder(op, index)) or feeder.operator != Cast(dtypes.float32):
        return False
    inputs = op.operands
    inputs[index] = feeder.operand(0)
    is_narrow = inputs[index].dtype in (dtypes.float16, dtypes.bfloat16)
    return is_narrow and editor.rewrite(op, op.operator, *inputs)
