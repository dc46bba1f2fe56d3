"""Looking into jaxprs and editing them, without reading parameters that differ between versions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from operator import or_
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params


def equations_in(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of a jaxpr, and those of all jaxprs inside it."""
    pending: list[Any] = [jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            pending += jaxprs_in_params(equation.params)


def sources_of(jaxpr: Jaxpr) -> list[list[int] | None]:
    """Return, for each output, the inputs that it depends on, or None if an effect decides it."""

    @functools.cache
    def of_jaxpr(own: Jaxpr) -> list[list[int] | None]:
        # Each variable gets a bitmask of inputs. The highest bit stands for effects.
        outside = 1 << len(own.invars)
        masks: dict[Any, int] = {variable: 1 << i for i, variable in enumerate(own.invars)}

        def mask_of(atom: Any) -> int:
            return masks.get(atom, 0) if isinstance(atom, Var) else 0

        for equation in own.eqns:
            given = [*map(mask_of, equation.invars)]
            if equation.effects or equation.primitive.name not in ("jit", "pjit", "cond"):
                mask = functools.reduce(or_, given, outside * bool(equation.effects))
                masks |= dict.fromkeys(equation.outvars, mask)
                continue
            first = int(equation.primitive.name == "cond")  # a cond's operand 0 is the branch
            inner = map(of_jaxpr, jaxprs_in_params(equation.params))
            for variable, *branches in zip(equation.outvars, *inner):
                used = [*given[:first], *(given[first + i] for each in branches for i in each)]
                masks[variable] = functools.reduce(or_, used, 0)
        return [
            None if mask & outside else [i for i in range(mask.bit_length()) if mask >> i & 1]
            for mask in map(mask_of, own.outvars)
        ]

    return of_jaxpr(jaxpr)


def map_equations(edit: Callable[[JaxprEqn], JaxprEqn], item: Any) -> Any:
    """Apply `edit` to each equation of a jaxpr, or of a tuple of jaxprs, and return the result.

    Any other item, and a jaxpr in which nothing changes, is returned as it is. `edit` must keep the
    types and the effects. To reach inner jaxprs, it calls `map_inside`.
    """
    if isinstance(item, Jaxpr | ClosedJaxpr):
        equations = [*map(edit, item.eqns)]
        if all(new is old for new, old in zip(equations, item.eqns)):
            return item
        if isinstance(item, Jaxpr):
            return item.replace(eqns=equations)
        return ClosedJaxpr(item.jaxpr.replace(eqns=equations), item.consts)
    if type(item) is tuple:
        items = tuple(map_equations(edit, part) for part in item)
        return item if all(new is old for new, old in zip(items, item)) else items
    return item


def map_inside(edit: Callable[[JaxprEqn], JaxprEqn], equation: JaxprEqn) -> JaxprEqn:
    """Return an equation with `edit` applied to each equation of its inner jaxprs."""
    values = tuple(equation.params.values())
    new = map_equations(edit, values)
    return equation if new is values else equation.replace(params=dict(zip(equation.params, new)))


def with_params(equation: JaxprEqn, **params: Any) -> JaxprEqn:
    """Return an equation with some of its parameters replaced."""
    return equation.replace(params=equation.params | params)


def part_of(closed: ClosedJaxpr, inputs: slice, outputs: slice) -> ClosedJaxpr:
    """Return a jaxpr cut to some inputs and outputs, without equations that need other inputs."""
    jaxpr, equations = closed.jaxpr, []
    missing = set(jaxpr.invars) - set(jaxpr.invars[inputs])
    for equation in jaxpr.eqns:
        if missing and any(isinstance(v, Var) and v in missing for v in equation.invars):
            missing.update(equation.outvars)
        else:
            equations.append(equation)
    own = {"invars": jaxpr.invars[inputs], "outvars": jaxpr.outvars[outputs], "eqns": equations}
    return ClosedJaxpr(jaxpr.replace(**own), closed.consts)
