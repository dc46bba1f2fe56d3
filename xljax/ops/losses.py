"""Loss functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import Array

from xljax.ir import dtypes
from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ir.variables import constant
from xljax.ops.bases import Factor, widened

__all__ = ["nll_loss_with_softmax_grad"]

LossReduction: TypeAlias = Literal["mean", "sum", "none"]


@dataclass(frozen=True)
class NllLossWithSoftmaxGrad(Operator):
    ignore_index: int | None
    reduction: LossReduction
    operands = ("probs", "labels", "loss_grad")
    differentiable = ()

    def infer(self, probs: TensorSpec, labels: TensorSpec, _: TensorSpec) -> list[TensorSpec]:
        if self.reduction not in get_args(LossReduction):
            raise ValueError(f"`reduction` is one of {get_args(LossReduction)}.")
        return [TensorSpec(labels.shape if self.reduction == "none" else (), probs.dtype), probs]

    def apply(self, probs: Array, labels: Array, loss_grad: Array) -> tuple[Array, Array]:
        probs = widened(probs)
        counted = jnp.ones_like(labels, bool)
        if self.ignore_index is not None:
            counted = labels.astype(jnp.int32) != self.ignore_index
        hot = jax.nn.one_hot(labels, probs.shape[-1], dtype=bool)
        losses = jnp.where(counted, -jnp.log(jnp.where(hot, probs, 0).sum(-1) + 1e-7), 0)
        count = jnp.maximum(1, counted.sum()) if self.reduction == "mean" else 1
        scale = jnp.where(counted, loss_grad / count, 0)
        loss = losses if self.reduction == "none" else losses.sum() / count
        return loss, (probs - hot) * scale[..., None]


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: Factor = 1,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the negative log-likelihood of softmax outputs, and its gradient for their logits."""
    if not isinstance(loss_grad, Tensor):
        loss_grad = constant(loss_grad, dtypes.float32)
    operator = NllLossWithSoftmaxGrad(ignore_index, reduction)
    loss, dx = operator.emit(probs, labels, loss_grad, names=("loss", "dx")).results
    return loss, dx
