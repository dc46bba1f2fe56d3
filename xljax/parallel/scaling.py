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
"""Those of a dynamic scale's variables."""
FIRST = (2.0**15, 0)
"""Their first values. The scale is the largest power of two that float16 has."""
_PATIENCE = 2000
"""After so many steps without an overflow, the scale doubles."""


def variables(plan: Plan) -> list[Variable]:
    """Add the variables of a dynamic scale, if the plan has one."""
    named = zip(FIRST, (dtypes.float32, dtypes.int32), NAMES)
    return [variable(*each) for each in named] if plan.loss_scale == "dynamic" else []


def current(plan: Plan, scale: Sequence[Variable]) -> Tensor | None:
    """Return the scale for this step, if there is any."""
    if plan.loss_scale is None:
        return None
    return ops.identity(scale[0] if scale else constant(float(plan.loss_scale), dtypes.float32))


def adjust(scale: Sequence[Variable], grads: Mapping[int, Sequence[Tensor]]) -> Tensor:
    """Return whether the gradients on all IPUs are finite, and move a dynamic scale to suit."""
    verdicts = []
    for number, own in grads.items():
        with ipu(number):
            verdicts.append(move(custom_op(_are_finite)(own), number, 0))
    is_finite = functools.reduce(ops.logical_and, verdicts)
    trees.assign_(scale, custom_op(_next_scale)(*scale, is_finite))
    return is_finite


def _are_finite(grads: Sequence[Array]) -> Array:
    # Sums, unlike verdicts, are added up on each replica before they are exchanged.
    return jnp.asarray(sum((~jnp.isfinite(grad)).sum(dtype=jnp.float32) for grad in grads)) == 0


def _next_scale(scale: Array, good_steps: Array, is_finite: Array) -> list[Array]:
    good_steps = jnp.where(is_finite, good_steps + 1, 0)
    factor = jnp.where(is_finite, jnp.where(good_steps == _PATIENCE, 2.0, 1.0), 0.5)
    return [jnp.clip(scale * factor, 1, 2.0**100), good_steps % _PATIENCE]


def varied(params: Any) -> Any:
    """Return the part of a pytree like the parameters that optax wants the gradients of."""
    return params.fast if type(params).__name__ == "LookaheadParams" else params


class Guarded:
    """An optax transformation that first divides the gradients, and whose step can be skipped."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._jitted = jax.jit(inner.update)  # so that one trace serves several plans
        parameters = inspect.signature(inner.update).parameters.values()
        self._takes_value = any(p.name == "value" or p.kind is p.VAR_KEYWORD for p in parameters)

    def init(self, params: Any) -> Any:
        """Return the first state, which is just that of the transformation."""
        return self._inner.init(params)

    def update(
        self, grads: Any, state: Any, params: Any, *, divisor: Any, is_taken: Any, value: Array
    ) -> Any:
        """Return the updates and the new state. Optax may be told the `value` of the loss."""
        if divisor is not None:
            grads = jax.tree.map(lambda grad: grad / divisor, grads)
        grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, varied(params))
        update = self._jitted if all(map(is_array, jax.tree.leaves(state))) else self._inner.update
        updates, new = update(grads, state, params, **{"value": value} if self._takes_value else {})
        if is_taken is None:
            return updates, new
        chosen = functools.partial(jnp.where, is_taken)
        return jax.tree.map(lambda x: chosen(x, 0), updates), jax.tree.map(chosen, new, state)
