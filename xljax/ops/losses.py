"""Loss functions. The class axis is the last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_operand, check_choice, warn_unless_fit
from xljax.ops.extrema import larger
from xljax.ops.factors import Factor
from xljax.ops.precision import widened

__all__ = ["nll_loss", "nll_loss_with_softmax_grad"]

LossReduction: TypeAlias = Literal["mean", "sum", "none"]

_SMALLEST_NORMAL_FLOAT16 = 6.104e-5
_LEAST_DIVISOR = 1e-10
_LABELS_SHAPE = "The labels must have the shape of `probs` without its last axis."


@dataclass(frozen=True)
class LabelledLoss(Operator):
    """An operator that computes a loss for each labelled item, and then reduces those losses."""

    ignore_index: int | None
    reduction: LossReduction
    operands = ("probs", "labels", "loss_grad")

    def loss_spec(self, probs: TensorSpec, labels: TensorSpec) -> TensorSpec:
        """Return the spec of the reduced loss."""
        check_choice("reduction", self.reduction, LossReduction)
        return TensorSpec(labels.shape if self.reduction == "none" else (), probs.dtype)

    def counted(self, labels: Array) -> Array:
        """Return a mask of the items whose label is not `ignore_index`."""
        if self.ignore_index is None:
            return jnp.ones(labels.shape, bool)
        # In 32 signed bits, -1 also matches the largest unsigned label.
        return labels.astype(jnp.int32) != np.asarray(self.ignore_index).astype(np.int32)

    def shares(self, values: Array, labels: Array) -> Array:
        """Return each item's term of the sum: 0 if ignored, and divided by the count for a mean."""
        counted = self.counted(labels)
        if self.reduction == "mean":
            values = values / jnp.maximum(1, counted.sum())
        return jnp.where(counted, values, 0)

    def reduce(self, losses: Array, labels: Array) -> Array:
        """Apply the reduction to the losses of the items."""
        shares = self.shares(losses, labels)
        return shares if self.reduction == "none" else shares.sum()

    def logits_grad(self, loss_grad: Array, probs: Array, labels: Array) -> Array:
        """Return the gradient of the loss for the logits whose softmax is `probs`."""
        errors = widened(probs) - _one_hot(labels, probs)
        loss_grad = loss_grad.reshape(() if loss_grad.size == 1 else labels.shape)
        scales = self.shares(loss_grad.astype(errors.dtype), labels)
        return jnp.where(self.counted(labels)[..., None], errors * scales[..., None], 0)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return ("loss", "dx")[index]


def _at_labels(probs: Array, labels: Array) -> Array:
    """Return each item's entry for its label, or zero for a label that is no class."""
    indices = labels.astype(jnp.int32)
    picked = jnp.take_along_axis(probs, indices[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where((indices >= 0) & (indices < probs.shape[-1]), widened(picked), 0)


def _one_hot(labels: Array, probs: Array) -> Array:
    return jax.nn.one_hot(labels.astype(jnp.int32), probs.shape[-1], dtype=bool)


def _clamped_at_labels(probs: Array, labels: Array, least: float) -> Array:
    least = _SMALLEST_NORMAL_FLOAT16 if probs.dtype == jnp.float16 else least
    return larger(_at_labels(probs, labels), least)


@dataclass(frozen=True)
class NllLoss(LabelledLoss):
    log_prob: bool
    differentiable = (0,)

    def infer(self, probs: TensorSpec, labels: TensorSpec) -> TensorSpec:
        loss = self.loss_spec(probs, labels)
        if not labels.dtype.is_int:
            raise ProgramError(f"The labels must be integers, but are {labels.dtype.name}.")
        if not probs.rank or labels.shape != probs.shape[:-1]:
            raise ProgramError(_LABELS_SHAPE)
        return loss

    def apply(self, probs: Array, labels: Array) -> Array:
        if self.log_prob:
            return self.reduce(-_at_labels(probs, labels), labels)
        return self.reduce(-jnp.log(_clamped_at_labels(probs, labels, 1e-7)), labels)

    def grad(self, dy: Array, probs: Array, labels: Array) -> Array:
        slopes = -widened(dy)
        if not self.log_prob:
            slopes /= _clamped_at_labels(probs, labels, _LEAST_DIVISOR)
        # Unlike a scatter, this fuses into whatever reads the gradient.
        return jnp.where(_one_hot(labels, probs), self.shares(slopes, labels)[..., None], 0)

    def grad_through_softmax(self, dy: Array, probs: Array, labels: Array) -> Array:
        """Return the gradient for the softmax's logits, scaled down where `probs` is clamped."""
        kept = _at_labels(probs, labels) / _clamped_at_labels(probs, labels, _LEAST_DIVISOR)
        return self.logits_grad(dy, probs, labels) * kept[..., None]


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
    log_prob: bool = False,
) -> Tensor:
    """Return the negative log-likelihood loss, which is `-log(probs[..., label])` for each item.

    For the cross-entropy of logits, pass `log_softmax(logits, -1)` with `log_prob=True`.

    Args:
        probs: Probabilities, with the classes on the last axis. They are clamped from below, so
            that the loss and its gradient are finite.
        labels: The integer class of each item, in the shape of `probs` without its last axis. For a
            label that is out of range, the entry of `probs` counts as 0.
        ignore_index: A label whose items add nothing to the loss or its gradient. The mean does not
            count them.
        reduction: `"mean"` or `"sum"` of the items' losses, or `"none"` to keep them all.
        log_prob: Whether `probs` holds the logarithms of probabilities, which are not clamped.

    Returns:
        The loss, in the dtype of `probs`. It is a scalar or, for `"none"`, has the shape of
        `labels`.

    Raises:
        ValueError: If `reduction` is unknown.
        ProgramError: If `labels` has the wrong shape or does not hold integers.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     probs = xljax.constant([[0.5, 0.5], [0.9, 0.1]])
        ...     loss = ops.nll_loss(probs, xljax.constant([1, -100]), ignore_index=-100)
        >>> with xljax.Session(ir, watch=[loss]) as session:
        ...     _ = session.run()
        >>> round(session.watched[loss].item(), 3)  # -log(0.5)
        0.693
    """
    _check_ignore_index(ignore_index)
    return NllLoss(ignore_index, reduction, log_prob)(probs, labels)


class NllLossWithSoftmaxGrad(LabelledLoss):
    differentiable = ()

    def infer(self, probs: TensorSpec, labels: TensorSpec, _: TensorSpec) -> list[TensorSpec]:
        return [self.loss_spec(probs, labels), probs]

    def validate(self, op: Op) -> None:
        probs, labels, loss_grad = op.operands
        if not probs.rank or labels.nelms != math.prod(probs.shape[:-1]):
            raise ProgramError(_LABELS_SHAPE)
        if loss_grad.nelms not in (1, labels.nelms):
            raise ProgramError("`loss_grad` must be a scalar, or have an element for each label.")

    def apply(self, probs: Array, labels: Array, loss_grad: Array) -> tuple[Array, Array]:
        items = labels.reshape(probs.shape[:-1])
        losses = -jnp.log(_at_labels(probs, items) + 1e-7).reshape(labels.shape)
        return self.reduce(losses, labels), self.logits_grad(loss_grad, probs, items)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: Factor = 1,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the negative log-likelihood loss of a softmax, and its gradient for the logits.

    An item's loss is `-log(probs[..., label] + 1e-7)`, and its gradient is
    `(probs - onehot(label)) * loss_grad`. A mean divides both by the number of items that count.

    This starts a backward pass without `autodiff`. No gradient flows through the op itself.

    Args:
        probs: The softmax of the logits, with the classes on the last axis.
        labels: The class of each item, in the shape of `probs` without its last axis.
        loss_grad: A factor for the gradient, such as a loss scale, which leaves the loss as it is.
            It is a number, a scalar tensor or a tensor with one element for each item.
        ignore_index: A label whose items add nothing to the loss or its gradient. The mean does not
            count them.
        reduction: `"mean"` or `"sum"` of the items' losses, or `"none"` to keep them all.

    Returns:
        The loss and the gradient, both in the dtype of `probs`. The loss is a scalar or, for
        `"none"`, has the shape of `labels`. The gradient has the shape of `probs`.

    Raises:
        ValueError: If `reduction` is unknown.
        ProgramError: At compile, if `labels` or `loss_grad` has the wrong number of elements.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     probs = ops.softmax(xljax.constant([[0.0, 0.0]]), axis=-1)
        ...     loss, dlogits = ops.nll_loss_with_softmax_grad(probs, xljax.constant([1]))
        >>> with xljax.Session(ir, watch=[dlogits]) as session:
        ...     _ = session.run()
        >>> session.watched[dlogits].tolist()
        [[0.5, -0.5]]
    """
    _check_ignore_index(ignore_index)
    with as_operand(loss_grad, dtypes.float32) as factor:
        op = NllLossWithSoftmaxGrad(ignore_index, reduction).emit(probs, labels, factor)
    loss, dx = op.results
    return loss, dx


def _check_ignore_index(index: int | None) -> None:
    """Warn unless the index fits in 32 bits. Labels are compared bitwise, so either sign works."""
    if index is not None:
        warn_unless_fit(dtypes.int32 if index < 0 else dtypes.uint32, ignore_index=index)
