"""Evaluating a jaxpr as one flat list of steps, so that a rewrite can see across its calls."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from xljax.jaxprs import equations_in
from xljax.primitives import DEFINITIONS


@dataclass(eq=False, slots=True)
class Value:
    """An input or output of a step. It has its array once that step has run."""

    array: Any = None
    producer: Step | None = None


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
        """Give a block whose equations get the original's name stack and line."""
        scope = source_info_util.current_name_stack() + self.scope
        return source_info_util.user_context(self.equation.source_info.traceback, name_stack=scope)

    def finish(self, result: Any) -> None:
        """Give the outputs what the primitive returned."""
        arrays = result if self.equation.primitive.multiple_results else [result]
        for value, array in zip(self.outputs, arrays):
            value.array = array


class Rewrite:
    """Evaluates jaxprs, and leaves it to a subclass to run their steps as it sees fit."""

    def run_all(self, steps: list[Step]) -> None:
        """Give all steps their outputs."""
        for step in steps:
            with step.in_place_of_original():
                self.run(step)

    def inlines(self, call: JaxprEqn) -> bool:
        """Return whether the steps of a call join those of its caller, or are left alone."""
        return True

    def evaluate(self, jaxpr: ClosedJaxpr, *arguments: Any) -> list[Any]:
        """Return the results of a jaxpr."""
        steps: list[Step] = []
        results = self._flatten(
            jaxpr,
            [Value(argument) for argument in arguments],
            steps,
            source_info_util.new_name_stack(),
        )
        self.run_all(_live(steps, results))
        return [jnp.asarray(value.array) for value in results]

    def run(self, step: Step) -> None:
        """Run a step as it stands, but with the rewrite applied inside its loops and branches."""
        primitive, params = step.equation.primitive, step.equation.params
        if primitive is not primitives.jit_p and _holds_our_primitives(params):
            params = {name: self._rewritten(param) for name, param in params.items()}
        step.finish(primitive.bind(*step.arrays, **primitive.get_bind_params(params)))

    def _flatten(
        self, jaxpr: ClosedJaxpr, arguments: list[Value], steps: list[Step], outer: Any
    ) -> list[Value]:
        """Append the steps of a jaxpr, and return its results."""
        values: dict[Var, Value] = dict(zip(jaxpr.jaxpr.invars, arguments))
        values.update(zip(jaxpr.jaxpr.constvars, map(Value, jaxpr.consts)))

        def read(atom: Var | Literal) -> Value:
            return Value(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            scope = outer + equation.source_info.name_stack
            if equation.primitive is primitives.jit_p and self.inlines(equation):
                outputs = self._flatten(equation.params["jaxpr"], inputs, steps, scope)
            else:
                steps.append(step := Step(equation, inputs, outputs := [], scope))
                outputs += (Value(producer=step) for _ in equation.outvars)
            values.update(zip(equation.outvars, outputs))
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def _rewritten(self, param: Any) -> Any:
        """Return a parameter with each jaxpr in it rewritten. Their names vary with the version."""
        if type(param) is tuple:
            return tuple(map(self._rewritten, param))
        if not isinstance(param, ClosedJaxpr):
            return param
        # The `jit` keeps constants to itself: JAX expects none in the jaxprs of control flow.
        body = jax.jit(lambda *arguments: self.evaluate(param, *arguments))
        return jax.make_jaxpr(body)(*param.in_avals)


def _live(steps: list[Step], results: list[Value]) -> list[Step]:
    needed, live = set(results), []
    for step in reversed(steps):
        if step.equation.effects or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            live.append(step)
    return live[::-1]


def _holds_our_primitives(params: dict[str, Any]) -> bool:
    return any(
        equation.primitive in DEFINITIONS or equation.primitive is jax.lax.axis_index_p
        for jaxpr in jaxprs_in_params(params)
        for equation in equations_in(jaxpr)
    )
