"""Ordered callbacks on several devices.

JAX refuses them, as it would have to order them across the devices. Each replica needs only its
own in order, so its function is hidden in a primitive that starts a chain of tokens of its own.
"""

from __future__ import annotations

from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from xljax.device.boundary import Function


def ordered_effects(jaxpr: ClosedJaxpr) -> list[Any]:
    """Return the effects of a jaxpr that JAX keeps in order."""
    return [effect for effect in jaxpr.effects if "Ordered" in type(effect).__name__]


def ordered_by_device(function: Function) -> Function:
    """Hide a function's effects from JAX, which then drops the call unless a result is used."""

    def hidden(*arguments: Array) -> list[Array]:
        return _own_order_p.bind(*arguments, jaxpr=jax.make_jaxpr(function)(*arguments))

    return hidden


def _lower(context: Any, *operands: Any, jaxpr: ClosedJaxpr) -> Any:
    new_token = stablehlo.create_token  # type: ignore[attr-defined]
    tokens = mlir.TokenSet({effect: new_token() for effect in ordered_effects(jaxpr)})
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context.replace(tokens_in=tokens), *operands)


_own_order_p = Primitive("own_order")
_own_order_p.multiple_results = True
_own_order_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_own_order_p, _lower, cacheable=False)
