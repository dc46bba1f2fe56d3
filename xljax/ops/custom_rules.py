"""Eager tracing of the `custom_jvp` and `custom_vjp` rules in a jaxpr.

JAX runs a rule's Python code only when it differentiates, by which time the state that the rule
reads may have changed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, primitives
from jax.extend.source_info_util import user_context

from xljax.ir.building.pytrees import is_key
from xljax.jaxprs import map_equations, map_inside
from xljax.primitives import REPLICA_AXIS


def traced(function: Callable[..., Any], types: Sequence[Any], replicas: int) -> ClosedJaxpr:
    """Return a function's jaxpr. Its constants are copied, so the caller cannot change them."""
    jaxpr = jax.make_jaxpr(function, axis_env=[(REPLICA_AXIS, replicas)])(*types)
    return ClosedJaxpr(jaxpr.jaxpr, [c if is_key(c) else np.array(c) for c in jaxpr.consts])


def with_rules_traced(jaxpr: ClosedJaxpr, replicas: int) -> ClosedJaxpr:
    """Return a jaxpr whose custom derivative rules no longer depend on Python state."""
    return map_equations(functools.partial(_settled, replicas), jaxpr)


def _settled(replicas: int, equation: JaxprEqn) -> JaxprEqn:
    """Return an equation with its custom rule traced, or with those of its inner jaxprs traced."""
    if equation.primitive not in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        return map_inside(functools.partial(_settled, replicas), equation)
    with contextlib.suppress(Exception):  # `autodiff` reports the error if it needs the rule
        return _with_own_rule(equation, replicas)
    return equation


def _with_own_rule(equation: JaxprEqn, replicas: int) -> JaxprEqn:
    """Trace the rule of a `custom_jvp` or `custom_vjp` call, and return a call that uses it."""
    primitive, params = equation.primitive, equation.params
    inputs, outputs = [v.aval for v in equation.invars], [v.aval for v in equation.outvars]
    captured, given = params["num_consts"], _inexact(outputs)
    wrt = [index for index in _inexact(inputs) if index >= captured]

    def call(*xs: Array) -> list[Array]:
        return primitive.bind(*xs, **primitive.get_bind_params(params))

    def linearised(xs: Sequence[Array]) -> tuple[Any, Callable[..., Any], list[Array]]:
        def of_varied(varied: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            ys = call(*(varied.get(index, x) for index, x in enumerate(xs)))
            return [ys[index] for index in given], ys

        return jax.vjp(of_varied, {index: xs[index] for index in wrt}, has_aux=True)

    forward = jaxpr_as_fun(traced(lambda xs: linearised(xs)[2], [inputs], replicas))
    if primitive is primitives.custom_jvp_call_p:
        return equation  # JAX keeps this kind of rule once it has been traced
    types = [inputs, [outputs[index] for index in given]]
    with user_context(equation.source_info.traceback):  # JAX gives a rule the line of its call
        backward = jaxpr_as_fun(traced(lambda xs, dys: linearised(xs)[1](dys), types, replicas))

    def run_forward(*primals: CustomVJPPrimal) -> tuple[list[Array], list[Array]]:
        if any(primal.perturbed for primal in primals[:captured]):
            raise TypeError("A `custom_vjp` has no gradient for a value that it closes over.")
        xs = [primal.value for primal in primals]
        return forward(*xs), xs

    def pull_back(xs: Sequence[Array], dys: Sequence[Any]) -> tuple[Array | None, ...]:
        dys = [dys[index] for index in given]
        dys = [jnp.zeros(dy.shape, dy.dtype) if isinstance(dy, SymbolicZero) else dy for dy in dys]
        dxs = dict(zip(wrt, backward(*xs, *dys)))
        return tuple(map(dxs.get, range(len(xs))))

    settled = jax.custom_vjp(call)
    settled.defvjp(run_forward, pull_back, symbolic_zeros=True)
    (new,) = traced(settled, inputs, replicas).eqns
    return equation.replace(params=new.params)


def _inexact(types: Sequence[Any]) -> list[int]:
    return [index for index, t in enumerate(types) if jnp.issubdtype(t.dtype, jnp.inexact)]
