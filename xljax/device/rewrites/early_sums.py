"""Averaging packed replicas' gradients inside the loop or branch that makes them.

A value that only goes on to be summed over the replicas can be replaced by its mean over a pack.
Where that is done next to the matmul that makes it, no replica ever holds a gradient of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, primitives

from xljax.device.rewrites.interpreter import Flat, Step, Value, linear_operands
from xljax.device.rewrites.matmuls import PRODUCTS
from xljax.ops.collectives.reducing import all_reduce_p
from xljax.ops.collectives.scattering import reduce_scatter_p
from xljax.ops.collectives.transport import Groups
from xljax.primitives import assume_equal_p


class EarlySums:
    """Finds the results of loops and branches that can be averaged inside, and rewrites those.

    Args:
        packs: The replicas that share a device.
        flatten: Returns a jaxpr's steps, after inlining the calls that make the given results.
    """

    def __init__(
        self, packs: Groups, flatten: Callable[[ClosedJaxpr, Collection[int]], Flat]
    ) -> None:
        self._packs, self._flatten = packs, flatten
        # By the id of a jaxpr, which each entry keeps alive.
        self._bodies: dict[int, tuple[ClosedJaxpr, Flat, Counter[Value]]] = {}

    def plan(self, flat: Flat) -> dict[int, list[int]]:
        """Return the results to average, by the id of their step."""
        uses, plan = _uses(flat), defaultdict(list)
        for step in filter(self._sums_packs, flat.steps):
            for term in _terms(step.inputs[0], uses):
                if (producer := term.producer) is not None and self._gains(producer, term):
                    plan[id(producer)].append(producer.outputs.index(term))
        return plan

    def averaged(self, step: Step, results: Sequence[int]) -> Iterator[Step]:
        """Yield the steps for a loop or a branch that averages some of its results."""
        inputs = list(step.inputs)
        for result in results if step.equation.primitive is primitives.scan_p else ():
            # A loop has to start from a mean too, or `vmap` would carry one for each replica.
            if (start := _carried_from(step, result)) is not None:
                (mean,) = jax.make_jaxpr(self._mean)(step.equation.invars[start].aval).eqns
                own, inputs[start] = inputs[start], Value(inputs[start].dtype)
                yield Step(mean, [own], [inputs[start]], step.scope)

        def extended(param: Any) -> Any:
            if type(param) is tuple:
                return tuple(map(extended, param))
            if not isinstance(param, ClosedJaxpr):
                return param

            def function(*xs: Array) -> list[Array]:
                ys = enumerate(jaxpr_as_fun(param)(*xs))
                return [self._mean(y) if index in results else y for index, y in ys]

            return jax.make_jaxpr(function)(*param.in_avals)

        params = {name: extended(param) for name, param in step.equation.params.items()}
        yield step._replace(inputs=inputs, equation=step.equation.replace(params=params))

    def _mean(self, x: Array) -> Array:
        return all_reduce_p.bind(x, op="mean", group=self._packs)

    def _sums_packs(self, step: Step) -> bool:
        if step.equation.primitive not in (all_reduce_p, reduce_scatter_p):
            return False
        op, group = step.equation.params["op"], step.equation.params["group"]
        return op in ("add", "mean") and group.stride == 1 and group.size % self._packs.size == 0

    def _gains(self, step: Step, result: Value) -> bool:
        """Return whether a loop's or branch's result sums products that can be averaged inside."""
        index, primitive = step.outputs.index(result), step.equation.primitive
        if primitive is primitives.cond_p and _is_unanimous(step.inputs[0]):
            return any(self._inside(body, index, None) for body in step.equation.params["branches"])
        if primitive is primitives.scan_p and (start := _carried_from(step, index)) is not None:
            return self._inside(step.equation.params["jaxpr"], index, start)
        return False

    def _inside(self, body: ClosedJaxpr, index: int, start: int | None) -> bool:
        """Return whether a body's result is such a sum. A loop carries it in input `start`."""
        if id(body) not in self._bodies:  # once for all results, as there is one for each weight
            flat = self._flatten(body, range(len(body.out_avals)))
            self._bodies[id(body)] = body, flat, _uses(flat)
        _, flat, uses = self._bodies[id(body)]
        terms = [*_terms(flat.results[index], uses)]
        if start is not None and uses[flat.inputs[start]] and flat.inputs[start] not in terms:
            return False  # the loop also uses the carried value for something else
        made = [(term.producer, term) for term in terms if term.producer is not None]
        return any(step.equation.primitive in PRODUCTS or self._gains(step, t) for step, t in made)


def _carried_from(step: Step, result: int) -> int | None:
    """Return the input of a loop that a result is carried from, or None if it is stacked."""
    body = step.equation.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(v.aval.shape == like.shape for v, like in zip(outer, inner))

    carried = unstacked(step.equation.outvars, body.out_avals)
    last = unstacked(step.equation.invars, body.in_avals)
    return last - carried + result if result < carried else None


def _uses(flat: Flat) -> Counter[Value]:
    return Counter([*flat.results, *(value for step in flat.steps for value in step.inputs)])


def _terms(total: Value, uses: Counter[Value]) -> Iterator[Value]:
    """Yield the terms that add up to `total`, if neither they nor a partial sum has another use."""
    pending = [total]
    while pending:
        if uses[value := pending.pop()] == 1:
            if operands := linear_operands(value):
                pending += operands
            elif value.is_wide_float:
                yield value


def _is_unanimous(index: Value) -> bool:
    """Return whether a branch index comes from a condition that is equal on all replicas."""
    while (step := index.producer) is not None and step.equation.primitive is not assume_equal_p:
        varying = [value for value in step.inputs if not value.is_literal]
        if len(varying) != 1 or step.equation.primitive not in _FROM_CONDITION:
            return False
        (index,) = varying
    return step is not None


_FROM_CONDITION = (primitives.convert_element_type_p, primitives.clamp_p)
