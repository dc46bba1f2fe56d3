"""The steps of Adam, LAMB and AdaMax that follow the update of their moments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.factors import Factor, check_given, join_factor, split_factor
from xljax.ops.precision import as_float, matched
from xljax.ops.var_updates.base import Update


@dataclass(frozen=True)
class AdamUpdater(Update):
    weight_decay: float | None
    beta1: float | None
    beta2: float | None
    epsilon: float | None
    counts_steps: bool
    is_adamax: bool

    aligned = ("weight", "acc_first_order", "acc_second_order")
    scalars = ("time_step", "weight_decay", "beta1", "beta2", "epsilon")
    operands = (*aligned, *scalars)
    optional = ("weight", *scalars)

    @property
    def writes(self) -> Sequence[int]:
        return (self.operands.index("time_step"),) if self.counts_steps else ()

    def infer(self, *specs: Any) -> TensorSpec:
        weight, m, _, step, _, beta1, beta2, epsilon = specs
        if self.weight_decay != 0 and weight is None:
            raise ValueError("Weight decay requires weight to not be None.")
        if self.is_adamax:
            if step is None:
                raise ValueError("AdaMax requires time_step to not be None.")
            check_given("beta1", self.beta1, beta1)
        elif step is not None and (None, None) in ((self.beta1, beta1), (self.beta2, beta2)):
            raise ValueError("Bias correction requires both beta1 and beta2 to not be None.")
        check_given("epsilon", self.epsilon, epsilon)
        return m if weight is None else weight

    def apply(self, weight: Array | None, m: Array, v: Array, *scalars: Array | None) -> Any:
        step, decay, beta1, beta2, epsilon = scalars
        m, v = as_float(m), as_float(v).reshape(m.shape)
        if step is not None:
            step = step + 1
            m = m / _correction(join_factor(self.beta1, beta1, m), step)
            if not self.is_adamax:
                v = v / _correction(join_factor(self.beta2, beta2, v), step)
        u = m / ((v if self.is_adamax else jnp.sqrt(v)) + join_factor(self.epsilon, epsilon, v))
        if weight is not None:
            weight = as_float(weight)
            u = matched(u, weight) + join_factor(self.weight_decay, decay, weight) * weight
        return u if step is None else (u, step)


def _correction(beta: Array, step: Array) -> Array:
    """Return how much of a moving average that started at zero is made of real values."""
    return 1 - beta ** matched(step, beta)


def _updater(
    m: Tensor,
    v: Tensor,
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor | None,
    beta1: Factor | None,
    beta2: Factor | None,
    epsilon: Factor,
    is_adamax: bool = False,
) -> Tensor:
    factors = (0 if weight_decay is None else weight_decay, beta1, beta2, epsilon)
    (decay, b1, b2, eps), tensors = zip(*map(split_factor, factors))
    operator = AdamUpdater(decay, b1, b2, eps, time_step is not None, is_adamax)
    return operator(None if decay == 0 else weight, m, v, time_step, *tensors)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """Return Adam's step `m / (sqrt(v) + epsilon) + weight_decay * weight` from its two moments.

    A `time_step` is first incremented in place. Then each moment is divided by its
    `1 - beta**time_step`; the betas have no other use. The result has the shape and dtype of
    `weight` if there is decay, and otherwise those of the first moment.
    """
    return _updater(
        acc_first_order, acc_second_order, weight, time_step, weight_decay, beta1, beta2, epsilon
    )


def lamb_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """Return LAMB's step, which is that of `adam_updater`. `adam_var_update` then scales it."""
    return _updater(
        acc_first_order, acc_second_order, weight, time_step, weight_decay, beta1, beta2, epsilon
    )


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """Return AdaMax's step `m / (1 - beta1**time_step) / (v + epsilon) + weight_decay * weight`.

    `time_step` is required, and is first incremented in place.
    """
    moments = acc_first_order, acc_second_order
    return _updater(*moments, weight, time_step, weight_decay, beta1, None, epsilon, is_adamax=True)


@dataclass(frozen=True)
class AdamVarUpdate(Update):
    learning_rate: float | None
    max_weight_norm: float | None

    aligned = ("t", "x")
    scalars = ("r1", "r2", "learning_rate", "max_weight_norm")
    operands = unplaced = (*aligned, *scalars)
    optional = ("learning_rate", "max_weight_norm")

    def validate(self, op: Op) -> None:
        super().validate(op)
        if self.learning_rate is None and op.input_at(self.operands.index("learning_rate")) is None:
            raise ProgramError("`learning_rate` must be a number or a Tensor, but is None.")

    def apply(
        self, t: Array, x: Array, r1: Array, r2: Array, rate: Array | None, limit: Array | None
    ) -> Array:
        t = as_float(t)
        rate = join_factor(self.learning_rate, rate, t)
        limit = join_factor(self.max_weight_norm, limit, t)
        r1, r2 = matched(r1, rate), matched(r2, rate)
        is_off = (r1 == 0) | (r2 == 0) | (limit == 0)
        ratio = jnp.where(is_off, 1, jnp.minimum(jnp.sqrt(r1), limit) / jnp.sqrt(r2))
        return t - rate * ratio * matched(x, t)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """Subtract `learning_rate * ratio * x` from `t`. It is in place, despite the name.

    `r1` and `r2` are the squared norms of `t` and `x`, from `lamb_square`. LAMB's trust ratio is
    `min(sqrt(r1), max_weight_norm) / sqrt(r2)`, or 1 if any of the three is 0, as the last is
    by default.
    """
    rate, rate_tensor = split_factor(learning_rate)
    limit, limit_tensor = split_factor(0 if max_weight_norm is None else max_weight_norm)
    return AdamVarUpdate(rate, limit, in_place=True)(t, x, r1, r2, rate_tensor, limit_tensor)
