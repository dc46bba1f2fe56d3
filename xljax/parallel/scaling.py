"""Loss scaling, and the optimiser's step on gradients that are scaled or may have overflowed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xljax import ops, trees
from xljax.dataflow.custom_ops import custom_op
from xljax.ir import dtypes
from xljax.ir.building.context import ipu
from xljax.ir.building.pytrees import is_array
from xljax.ir.storage.variables import Variable, constant, variable
from xljax.ir.tensor import Tensor
from xljax.parallel.plan import Plan
from xljax.transforms.pipelining.cycles import move

NAMES = ("loss_scale.value", "loss_scale.good_steps")
"""The names of a dynamic scale's variables."""
FIRST = (2.0**15, 0)
"""The initial values of those variables. The scale is the largest power of two in float16."""
_PATIENCE = 2000
"""The scale doubles after this many consecutive steps without an overflow."""


def variables(plan: Plan) -> list[Variable]:
    """Add the variables of a dynamic scale, if the plan has one."""
    named = zip(FIRST, (dtypes.float32, dtypes.int32), NAMES)
    return [variable(*each) for each in named] if plan.loss_scale == "dynamic" else []


def current(plan: Plan, scale: Sequence[Variable]) -> Tensor | None:
    """Return the scale for this step, or None without loss scaling. `scale` is from `variables`."""
    if plan.loss_scale is None:
        return None
    return ops.identity(scale[0] if scale else constant(float(plan.loss_scale), dtypes.float32))


def adjust(scale: Sequence[Variable], grads: Mapping[int, Sequence[Tensor]]) -> Tensor:
    """Update a dynamic scale, and return whether all gradients are finite.

    `grads` lists the gradients on each IPU. The result is on IPU 0.
    """
    verdicts = []
    for number, own in grads.items():
        with ipu(number):
            verdicts.append(move(custom_op(_are_finite)(own), number, 0))
    is_finite = functools.reduce(ops.logical_and, verdicts)
    trees.assign_(scale, custom_op(_next_scale)(*scale, is_finite))
    return is_finite


def _are_finite(grads: Sequence[Array]) -> Array:
    # Counts can stay partial sums and share one all-reduce. Booleans would need one each.
    return jnp.asarray(sum((~jnp.isfinite(grad)).sum(dtype=jnp.float32) for grad in grads)) == 0


def _next_scale(scale: Array, good_steps: Array, is_finite: Array) -> list[Array]:
    good_steps = jnp.where(is_finite, good_steps + 1, 0)
    factor = jnp.where(is_finite, jnp.where(good_steps == _PATIENCE, 2.0, 1.0), 0.5)
    return [jnp.clip(scale * factor, 1, 2.0**100), good_steps % _PATIENCE]


def varied(params: Any) -> Any:
    """Return the part of a pytree like the parameters for which optax takes gradients.

    That is all of it, except that `optax.lookahead` takes only those of its fast parameters.
    """
    return params.fast if type(params).__name__ == "LookaheadParams" else params


class Guarded:
    """An optax transformation that unscales the gradients first, and can skip a step."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._jitted = jax.jit(inner.update)  # so that one trace serves several plans
        parameters = inspect.signature(inner.update).parameters.values()
        self._takes_value = any(p.name == "value" or p.kind is p.VAR_KEYWORD for p in parameters)

    def init(self, params: Any) -> Any:
        """Return the initial state of the wrapped transformation."""
        return self._inner.init(params)

    def update(
        self, grads: Any, state: Any, params: Any, *, divisor: Any, is_taken: Any, value: Array
    ) -> Any:
        """Return the updates and the new state, as optax's `update` does.

        Args:
            grads: The gradients.
            state: The state of the wrapped transformation.
            params: The parameters.
            divisor: What the gradients are divided by first, or None.
            is_taken: A boolean scalar, or None. If false, the updates are zero and the state stays.
            value: The loss, which is passed on if the transformation accepts it.
        """
        if divisor is not None:
            grads = jax.tree.map(lambda grad: grad / divisor, grads)
        grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, varied(params))
        update = self._jitted if all(map(is_array, jax.tree.leaves(state))) else self._inner.update
        updates, new = update(grads, state, params, **{"value": value} if self._takes_value else {})
        if is_taken is None:
            return updates, new
        chosen = functools.partial(jnp.where, is_taken)
        return jax.tree.map(lambda x: chosen(x, 0), updates), jax.tree.map(chosen, new, state)
