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
    """Return the divisor that corrects the bias of a moving average that started at zero."""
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
    """Return Adam's update, `m / (sqrt(v) + epsilon) + weight_decay * weight`.

    The op changes neither the moments nor the weight. Update the moments before it, and subtract
    its result times the learning rate after it. Each factor is a number or a scalar tensor.

    Args:
        acc_first_order: `m`, the moving average of the gradient.
        acc_second_order: `v`, the moving average of the squared gradient.
        weight: The weight, which is needed only for weight decay.
        time_step: A scalar tensor that counts the steps so far, and turns on bias correction. It is
            incremented in place, and then each moment is divided by its `1 - beta**time_step`.
        weight_decay: The factor of the decoupled weight decay, by default 0.
        beta1: The decay rate of `m`, which is used only for bias correction.
        beta2: The decay rate of `v`, which is used only for bias correction.
        epsilon: What is added to the divisor, to keep it above zero.

    Returns:
        A new tensor, with the shape and dtype of `weight` if there is decay, and else those of `m`.

    Raises:
        ValueError: If there is decay without `weight`, or a `time_step` without both betas.
        ProgramError: At compile, if the tensors differ in size or a factor is not a scalar.

    Examples:
        >>> updates = ops.var_updates
        >>> with xljax.Ir().main_graph as main, xljax.in_sequence():
        ...     w, gradient = xljax.variable([1.0, 1.0]), xljax.constant([3.0, -0.2])
        ...     m, v = xljax.variable([0.0, 0.0]), xljax.variable([0.0, 0.0])
        ...     step = xljax.variable(0)
        ...     m = updates.accumulate_moving_average_(m, gradient, 0.9)
        ...     v = updates.accumulate_moving_average_square_(v, gradient, 0.999)
        ...     update = updates.adam_updater(m, v, time_step=step, beta1=0.9, beta2=0.999)
        ...     _ = updates.accumulate_(w, update, f=-0.25)
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> session.get_tensor_data(w).round(3).tolist()
        [0.75, 1.25]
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
    """Return LAMB's update before its trust ratio, which is the same as that of `adam_updater`.

    Pass the result to `adam_var_update`, which scales it and subtracts it from the weight. Each
    factor is a number or a scalar tensor.

    Args:
        acc_first_order: `m`, the moving average of the gradient.
        acc_second_order: `v`, the moving average of the squared gradient.
        weight: The weight, which is needed only for weight decay.
        time_step: A scalar tensor that counts the steps so far, and turns on bias correction. It is
            incremented in place first.
        weight_decay: The factor of the decoupled weight decay, by default 0.
        beta1: The decay rate of `m`, which is used only for bias correction.
        beta2: The decay rate of `v`, which is used only for bias correction.
        epsilon: What is added to the divisor, to keep it above zero.

    Returns:
        A new tensor, `m / (sqrt(v) + epsilon) + weight_decay * weight`.

    Raises:
        ValueError: If there is decay without `weight`, or a `time_step` without both betas.
        ProgramError: At compile, if the tensors differ in size or a factor is not a scalar.
    """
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
    """Return AdaMax's update, `m / (1 - beta1**time_step) / (v + epsilon) + weight_decay * weight`.

    The op changes neither the moments nor the weight. Each factor is a number or a scalar tensor.

    Args:
        acc_first_order: `m`, the moving average of the gradient.
        acc_second_order: `v`, the decaying maximum of the gradient's absolute value.
        weight: The weight, which is needed only for weight decay.
        time_step: A scalar tensor that counts the steps so far. It is required, and is incremented
            in place first.
        weight_decay: The factor of the decoupled weight decay, by default 0.
        beta1: The decay rate of `m`, for its bias correction.
        epsilon: What is added to the divisor, to keep it above zero.

    Returns:
        A new tensor, with the shape and dtype of `weight` if there is decay, and else those of `m`.

    Raises:
        ValueError: If there is no `time_step`, or there is decay without `weight`.
        ProgramError: At compile, if the tensors differ in size or a factor is not a scalar.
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
    """Subtract `learning_rate * ratio * x` from `t` in place, although the name has no final `_`.

    `ratio` is LAMB's trust ratio, `min(sqrt(r1), max_weight_norm) / sqrt(r2)`. It is 1 if any of
    those three is 0.

    Args:
        t: The weight to update.
        x: The update, from `lamb_updater` or `adam_updater`.
        r1: The squared norm of `t`, from `ops.lamb_square`.
        r2: The squared norm of `x`.
        learning_rate: A number or a scalar tensor. It is required.
        max_weight_norm: The limit on the norm of `t`, as a number or a scalar tensor. The default
            counts as 0, which turns the trust ratio off.

    Returns:
        An alias of the updated `t`.

    Raises:
        ProgramError: At compile, if `learning_rate` is None, `x` and `t` differ in size, or another
            operand is not a scalar.
    """
    rate, rate_tensor = split_factor(learning_rate)
    limit, limit_tensor = split_factor(0 if max_weight_norm is None else max_weight_norm)
    return AdamVarUpdate(rate, limit, in_place=True)(t, x, r1, r2, rate_tensor, limit_tensor)
