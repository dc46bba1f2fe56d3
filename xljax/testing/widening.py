"""Evaluating a jaxpr in 64 bits, so that finite differences are not lost in rounding."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from xljax.primitives import REPLICA_AXIS

_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "jit": "jaxpr"}
_TIED_TO_TYPES = {"bitcast_convert_type", "ffi_call", "io_callback", "pure_callback"}


def wide_type(dtype: Any) -> Any:
    """Return the 64-bit type of a floating-point or complex one, and any other as it is."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def evaluate_widened(jaxpr: ClosedJaxpr, *arguments: Any) -> list[Array]:
    """Return a jaxpr's results with no rounding to narrow floats. JAX must have 64 bits enabled."""
    variables = [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]
    values = dict(zip(variables, map(_widened, [*jaxpr.consts, *arguments]), strict=True))

    def read(atom: Any) -> Array:
        return (
            _widened(np.asarray(atom.val, _type(atom)))
            if isinstance(atom, Literal)
            else values[atom]
        )

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _run(equation, [*map(read, equation.invars)])))
    return [*map(read, jaxpr.jaxpr.outvars)]


def _run(equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return evaluate_widened(params[_CALLS[primitive.name]], *inputs)
    if primitive.name == "reduce_precision" and _keeps_every_bit(equation):
        return inputs
    if params.get("axis_index_groups") is not None:
        return _within_groups(equation, inputs)
    if primitive.name in _TIED_TO_TYPES:
        inputs = [x.astype(_type(atom)) for x, atom in zip(inputs, equation.invars)]
    else:
        params = {name: _widened_param(param) for name, param in params.items()}
    result = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return [*map(_widened, result if primitive.multiple_results else [result])]


def _keeps_every_bit(equation: JaxprEqn) -> bool:
    """Return whether a `reduce_precision` merely rounds to its operand's own type."""
    own, params = jnp.finfo(_type(equation.invars[0])), equation.params
    return (params["exponent_bits"], params["mantissa_bits"]) == (own.nexp, own.nmant)


def _within_groups(equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
    """Run a collective separately in each of its `axis_index_groups`, which `jax.vmap` lacks."""
    members = np.array(equation.params["axis_index_groups"])
    ungrouped = equation.replace(params=equation.params | {"axis_index_groups": None})
    in_group = jax.vmap(lambda *xs: _run(ungrouped, [*xs]), axis_name=REPLICA_AXIS)
    results = jax.vmap(in_group)(*(lax.all_gather(x, REPLICA_AXIS)[members] for x in inputs))
    place = jnp.asarray(members.argsort(None))[lax.axis_index(REPLICA_AXIS)]
    return [y.reshape(members.size, *y.shape[2:])[place] for y in results]


def _type(atom: Any) -> Any:
    return atom.aval.dtype


def _widened(x: Any) -> Array:
    wide = wide_type(x.dtype)
    return jnp.asarray(x) if wide == x.dtype else jnp.asarray(x, wide)


def _widened_param(param: Any) -> Any:
    if isinstance(param, np.dtype):
        return wide_type(param)
    if isinstance(param, ClosedJaxpr):
        types = (jax.ShapeDtypeStruct(a.shape, wide_type(a.dtype)) for a in param.in_avals)
        # The `jit` encloses any constants, as JAX expects none in the jaxprs of control flow.
        return jax.make_jaxpr(jax.jit(lambda *xs: evaluate_widened(param, *xs)))(*types)
    if isinstance(param, Jaxpr):
        return _widened_param(ClosedJaxpr(param, [])).jaxpr
    if isinstance(param, tuple):
        items = [*map(_widened_param, param)]
        if any(new is not old for new, old in zip(items, param)):
            return type(param)(*items) if hasattr(param, "_fields") else tuple(items)
    return param
