"""Evaluating a jaxpr as one flat list of steps, so that a rewrite can see across its calls."""

from __future__ import annotations

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
    primitives,
)

from xljax.ops.collectives.base import COLLECTIVES
from xljax.tracing.outlining import is_outlined

_SCALINGS = (primitives.mul_p, primitives.div_p)
_LINEAR = (
    primitives.add_p,
    primitives.add_jaxvals_p,
    *_SCALINGS,
    primitives.convert_element_type_p,
    primitives.reshape_p,
    primitives.transpose_p,
)


@dataclass(eq=False, slots=True)
class Value:
    """An input or output of a step. It has its array once that step has run."""

    dtype: Any
    array: Any = None
    producer: Step | None = None
    is_literal: bool = False

    @property
    def is_wide_float(self) -> bool:
        """Whether it is float32 or float64, which an all-reduce sums without widening."""
        return self.dtype in (jnp.float32, jnp.float64)


def linear_operands(value: Value) -> list[Value]:
    """Return the operands in which a value is linear, so that they can be summed in its place.

    A cast to another type does not count, as each replica has to round or widen its own part.
    """
    if (step := value.producer) is None or step.equation.primitive not in _LINEAR:
        return []
    if not value.is_wide_float or any(operand.dtype != value.dtype for operand in step.inputs):
        return []
    if step.equation.primitive not in _SCALINGS:
        return step.inputs
    first, second = step.inputs
    if first.is_literal and step.equation.primitive is primitives.mul_p:
        return [second]
    return [first] if second.is_literal else []


class Step(NamedTuple):
    """One equation, at one of the places where its jaxpr is called."""

    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    scope: Any
    """The name stack, which holds the IPU, from the start of the jaxpr that is evaluated."""

    @property
    def arrays(self) -> list[Any]:
        """The inputs' arrays."""
        return [value.array for value in self.inputs]

    def in_place_of_original(self) -> AbstractContextManager[None]:
        """Return a context in which new equations get this step's name stack and source line."""
        scope = source_info_util.current_name_stack() + self.scope
        return source_info_util.user_context(self.equation.source_info.traceback, name_stack=scope)

    def finish(self, result: Any) -> None:
        """Store the primitive's result in the step's outputs."""
        arrays = result if self.equation.primitive.multiple_results else [result]
        for value, array in zip(self.outputs, arrays):
            value.array = array


class Flat(NamedTuple):
    """A jaxpr as the steps that its results and effects need."""

    inputs: list[Value]
    steps: list[Step]
    results: list[Value]


class _Contents(NamedTuple):
    """What the jaxprs inside an equation hold, at any depth."""

    changed: bool
    """Whether the rewrite changes any equation in them."""
    collective: bool


class Rewrite:
    """A jaxpr interpreter. A subclass rewrites steps by overriding `run` or `run_all`."""

    def __init__(self) -> None:
        # By the id of a jaxpr, which each entry keeps alive.
        self._contents: dict[int, tuple[Any, _Contents]] = {}
        self._done: dict[int, tuple[Any, ClosedJaxpr]] = {}

    def run_all(self, flat: Flat) -> None:
        """Run the steps in order."""
        for step in flat.steps:
            with step.in_place_of_original():
                self.run(step)

    def changes(self, equation: JaxprEqn) -> bool:
        """Return whether the rewrite replaces an equation, instead of binding it unchanged."""
        raise NotImplementedError

    def evaluate(self, jaxpr: ClosedJaxpr, *arguments: Any) -> list[Any]:
        """Return the results of a jaxpr."""
        flat = self.flatten(jaxpr)
        for value, argument in zip(flat.inputs, arguments):
            value.array = argument
        self.run_all(flat)
        return [jnp.asarray(value.array) for value in flat.results]

    def flatten(self, jaxpr: ClosedJaxpr, summed: Collection[int] = ()) -> Flat:
        """Return a jaxpr's steps. `summed` has the indices of results that a collective may sum."""
        steps: list[Step] = []
        inputs = [Value(_dtype(like)) for like in jaxpr.in_avals]
        results = self._flatten(jaxpr, inputs, steps, source_info_util.new_name_stack(), summed)
        return Flat(inputs, _live(steps, results), results)

    def run(self, step: Step) -> None:
        """Run a step as it stands, but with the rewrite applied to the jaxprs inside it."""
        primitive, params = step.equation.primitive, step.equation.params
        if self._holds(step.equation).changed:
            params = {name: self._rewritten(param) for name, param in params.items()}
        step.finish(primitive.bind(*step.arrays, **primitive.get_bind_params(params)))

    def _flatten(
        self,
        jaxpr: ClosedJaxpr,
        arguments: list[Value],
        steps: list[Step],
        outer: Any,
        summed: Collection[int],
    ) -> list[Value]:
        """Append a jaxpr's steps to `steps`, and return its results. `outer` is the name stack."""
        values: dict[Var, Value] = dict(zip(jaxpr.jaxpr.invars, arguments))
        values.update(zip(jaxpr.jaxpr.constvars, (Value(_dtype(c), c) for c in jaxpr.consts)))

        def read(atom: Var | Literal) -> Value:
            return (
                Value(_dtype(atom.aval), atom.val, is_literal=True)
                if isinstance(atom, Literal)
                else values[atom]
            )

        inlined = self._worth_inlining(jaxpr, summed)
        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            scope = outer + equation.source_info.name_stack
            if (own := inlined.get(id(equation))) is not None:
                outputs = self._flatten(equation.params["jaxpr"], inputs, steps, scope, own)
            else:
                steps.append(step := Step(equation, inputs, outputs := [], scope))
                outputs += (Value(_dtype(v.aval), producer=step) for v in equation.outvars)
            values.update(zip(equation.outvars, outputs))
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def _worth_inlining(self, jaxpr: ClosedJaxpr, summed: Collection[int]) -> dict[int, list[int]]:
        """Map the id of each call that holds or feeds a collective to its results that feed one.

        Any other call stays, so that its jaxpr is rewritten and batched once for all its uses.
        """
        wanted = {id(jaxpr.jaxpr.outvars[index]) for index in summed}
        inlined = {}
        for equation in reversed(jaxpr.eqns):
            own = [index for index, v in enumerate(equation.outvars) if id(v) in wanted]
            if equation.primitive is primitives.jit_p:
                if is_outlined(equation) or not (own or self._holds(equation).collective):
                    continue
                inlined[id(equation)] = own
            elif equation.primitive not in COLLECTIVES and not (
                own and equation.primitive in _LINEAR
            ):
                continue
            wanted.update(map(id, equation.invars))
        return inlined

    def _holds(self, equation: JaxprEqn) -> _Contents:
        found = _Contents(False, False)
        for jaxpr in jaxprs_in_params(equation.params):
            if id(jaxpr) not in self._contents:
                each = [*map(self._holds, jaxpr.eqns)]
                own = _Contents(
                    any(inner.changed for inner in each) or any(map(self.changes, jaxpr.eqns)),
                    any(inner.collective for inner in each)
                    or any(inner.primitive in COLLECTIVES for inner in jaxpr.eqns),
                )
                self._contents[id(jaxpr)] = jaxpr, own
            found = _Contents(*map(or_, found, self._contents[id(jaxpr)][1]))
        return found

    def _rewritten(self, param: Any) -> Any:
        """Rewrite each jaxpr in a parameter. Go by type, as JAX's versions differ in the names."""
        if type(param) is tuple:
            return tuple(map(self._rewritten, param))
        if not isinstance(param, ClosedJaxpr):
            return param
        if id(param) not in self._done:
            body = jax.make_jaxpr(functools.partial(self.evaluate, param))(*param.in_avals)
            if body.consts:  # JAX expects none in control flow, and a `jit` hides them
                body = jax.make_jaxpr(jax.jit(jaxpr_as_fun(body)))(*param.in_avals)
            self._done[id(param)] = param, body
        return self._done[id(param)][1]


def _dtype(aval: Any) -> Any:
    return getattr(aval, "dtype", None)  # a token has none


def _live(steps: list[Step], results: list[Value]) -> list[Step]:
    needed, live = set(results), []
    for step in reversed(steps):
        if step.equation.effects or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            live.append(step)
    return live[::-1]
