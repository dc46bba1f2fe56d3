"""Fitting the jaxpr of a custom op, which was traced when the op was made, into a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from xljax.dataflow.parts import Part
from xljax.ir.building.inference import describe_use
from xljax.ir.op import Op
from xljax.jaxprs import equations_in, map_equations, map_inside, with_params
from xljax.ops.custom import Custom
from xljax.primitives import REPLICA_AXIS
from xljax.tracing.callbacks import Mailbox, guarded
from xljax.tracing.culprits import Culprits
from xljax.tracing.non_finite import Suspects


def evaluate(
    op: Op, operator: Custom, inputs: Sequence[Any], mailbox: Mailbox, suspects: Suspects | None
) -> list[Array]:
    """Return a custom op's results, with the program's precision and its callbacks guarded.

    Under `debug_nans`, `suspects` is told which line inside made a result that is not finite.
    """
    jaxpr = operator.jaxpr
    if (precision := jax.config.values["jax_default_matmul_precision"]) is not None:
        jaxpr = _with_precision(jaxpr, lax.Precision(precision))
    if operator.leaves_jax:
        jaxpr = guarded(jaxpr, mailbox, describe_use(operator, op.inputs, op.source))

    # A Part comes from a single line, so there is nothing to search for inside it.
    has_lines = suspects is not None and not isinstance(operator, Part) and operator.can_be_opened
    culprits = Culprits(operator.title, op.settings) if has_lines else None

    def function(replica: Array | None, xs: Sequence[Array]) -> tuple[list[Array], Array | None]:
        if culprits:
            return culprits.evaluate(jaxpr, xs)
        return [*map(jnp.asarray, jaxpr_as_fun(jaxpr)(*xs))], None

    if op.graph.ir.replication_factor == 1 or not (operator.leaves_jax or _defies_vmap(jaxpr)):
        results, culprit = function(None, inputs)
    else:
        # Packed replicas run the op one by one. Passing the index makes each have its effects, even
        # if all have the same operands.
        replica = lax.axis_index(REPLICA_AXIS) if operator.has_effects else None
        in_turns: Callable[..., Any] = sequential_vmap(function)
        results, culprit = in_turns(replica, inputs)
    if suspects and culprits and culprit is not None:
        suspects.explain(op, culprit, culprits.details)
    return results


def _with_precision(jaxpr: ClosedJaxpr, precision: lax.Precision) -> ClosedJaxpr:
    """Give a precision to the matmuls and convolutions for which the user has chosen none."""

    def edit(equation: JaxprEqn) -> JaxprEqn:
        if equation.params.get("precision", ...) is None:
            return with_params(equation, precision=(precision, precision))
        return map_inside(edit, equation)

    return map_equations(edit, jaxpr)


def _defies_vmap(jaxpr: ClosedJaxpr) -> bool:
    """Return whether a jaxpr has to run on packed replicas one by one.

    Of "rbg" keys, `vmap` would use only the first replica's. Most ragged products it refuses.
    """
    return any(
        equation.primitive.name in ("rng_bit_generator", "ragged_dot_general")
        or any("rbg" in str(getattr(v.aval, "dtype", "")) for v in equation.invars)
        for equation in equations_in(jaxpr)
    )
