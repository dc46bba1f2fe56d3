"""The arithmetic of any JAX function, from the equations that its results need."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

_WITHOUT_ARITHMETIC = re.compile(
    "bitcast_convert_type|broadcast_in_dim|concatenate|convert_element_type|copy|device_put|"
    "dynamic_slice|dynamic_update_slice|gather|iota|name|optimization_barrier|pad|"
    "reduce_precision|reshape|rev|scatter|sharding_constraint|slice|split|squeeze|stack|"
    "stop_gradient|tile|transpose|unstack"
)


def count_flops(jaxpr: Jaxpr) -> int:
    """Return the operations of a jaxpr. A `while` counts once, as its length is unknown."""

    @functools.cache
    def count(jaxpr: Jaxpr, wanted: tuple[bool, ...] | None = None) -> tuple[int, set[Var]]:
        """Return the operations behind the wanted results, and the variables that they need."""
        results = (v for i, v in enumerate(jaxpr.outvars) if wanted is None or wanted[i])
        needed, total = {v for v in results if isinstance(v, Var)}, 0
        for equation in reversed(jaxpr.eqns):
            if not any(used := tuple(v in needed for v in equation.outvars)):
                continue
            name, operands = equation.primitive.name, equation.invars
            inner = list(jaxprs_in_params(equation.params))
            if (flops := _by_rule(equation)) is not None:
                total += flops
            elif name == "jit":
                flops, parameters = count(inner[0], used)
                operands = [v for v, p in zip(operands, inner[0].invars) if p in parameters]
                total += flops
            elif inner:
                each = [count(body)[0] for body in inner]
                times = equation.params["length"] if name == "scan" else 1
                total += max(each) if name == "cond" else times * sum(each)
            else:
                total += max(map(_size, (*operands, *equation.outvars)))
            needed.update(v for v in operands if isinstance(v, Var))
        return total, needed

    return count(jaxpr)[0]


def _by_rule(equation: JaxprEqn) -> int | None:
    name, params = equation.primitive.name, equation.params
    operands: list[Any] = list(equation.invars)
    if _WITHOUT_ARITHMETIC.fullmatch(name):
        return 0
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(operands[0].aval.shape[axis] for axis in contracted)
        return 2 * _size(equation.outvars[0]) * depth
    if name == "conv_general_dilated":
        features = operands[1].aval.shape[params["dimension_numbers"].rhs_spec[0]]
        products = _size(equation.outvars[0]) * _size(operands[1]) // max(features, 1)
        return 2 * products // math.prod(params["lhs_dilation"])  # the others multiply by zeros
    if name.startswith("reduce_window"):
        return _size(equation.outvars[0]) * math.prod(params["window_dimensions"])
    if name.startswith("scatter"):
        return _size(operands[2])
    if name == "reduce":  # its jaxpr is for one pair of elements
        return _size(operands[0])
    return None


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
