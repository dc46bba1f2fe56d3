"""Fitting the jaxpr of a custom op, which was traced when the op was made, into a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from xljax.ir.building.inference import describe_use
from xljax.ir.op import Op
from xljax.jaxprs import equations_in, map_equations, map_inside, with_params
from xljax.ops.custom import Custom
from xljax.primitives import REPLICA_AXIS
from xljax.tracing.callbacks import Mailbox, guarded


def evaluate(op: Op, operator: Custom, inputs: Sequence[Any], mailbox: Mailbox) -> list[Array]:
    """Return a custom op's results, with the program's precision and its callbacks guarded."""
    jaxpr = operator.jaxpr
    if (precision := jax.config.values["jax_default_matmul_precision"]) is not None:
        jaxpr = _with_precision(jaxpr, lax.Precision(precision))
    if operator.leaves_jax:
        jaxpr = guarded(jaxpr, mailbox, describe_use(operator, op.inputs, op.source))

    def function(replica: Array | None, xs: Sequence[Array]) -> list[Array]:
        return [*map(jnp.asarray, jaxpr_as_fun(jaxpr)(*xs))]

    if op.graph.ir.replication_factor == 1 or not (operator.leaves_jax or _has_rbg_keys(jaxpr)):
        return function(None, inputs)
    # Packed replicas take turns. Each has the effects, even if all have the same operands.
    replica = lax.axis_index(REPLICA_AXIS) if operator.has_effects else None
    in_turns: Callable[..., list[Array]] = sequential_vmap(function)
    return in_turns(replica, inputs)


def _with_precision(jaxpr: ClosedJaxpr, precision: lax.Precision) -> ClosedJaxpr:
    """Give a precision to the matmuls and convolutions for which the user has chosen none."""

    def edit(equation: JaxprEqn) -> JaxprEqn:
        if equation.params.get("precision", ...) is None:
            return with_params(equation, precision=(precision, precision))
        return map_inside(edit, equation)

    return map_equations(edit, jaxpr)


def _has_rbg_keys(jaxpr: ClosedJaxpr) -> bool:
    """Of "rbg" keys, `vmap` would use only the first replica's."""
    return any(
        equation.primitive.name == "rng_bit_generator"
        or any("rbg" in str(getattr(v.aval, "dtype", "")) for v in equation.invars)
        for equation in equations_in(jaxpr)
    )
