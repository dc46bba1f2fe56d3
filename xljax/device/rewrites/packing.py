"""Several replicas as one program for one device, through `jax.vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import batching

from xljax import primitives
from xljax.device.boundary import Boundary
from xljax.device.rewrites.collectives_on_one_device import Rules
from xljax.device.rewrites.interpreter import Rewrite, Step
from xljax.device.rewrites.products import dot_general
from xljax.primitives import DEFINITIONS, REPLICA_AXIS
from xljax.tracing import Program
from xljax.tracing.state import Key

_ATTEMPTS = 3
"""How often to trace before giving up on sharing any state that changes."""


def pack(
    programs: Sequence[Program], boundary: Boundary, rules: Rules
) -> tuple[Boundary, list[ClosedJaxpr]]:
    """Return each program's jaxpr for a device's replicas at once, and what those really share.

    `boundary` offers the state that starts out equal on all replicas. It is shared if no program
    gives it a value that depends on the replica.
    """
    for _ in range(_ATTEMPTS):
        traces = [_vectorise(program, boundary, rules) for program in programs]
        if not (diverging := {key for _, keys in traces for key in keys}):
            return boundary, [jaxpr for jaxpr, _ in traces]
        boundary = boundary._replace(shared={*boundary.shared} - diverging)
    unchanged = {*boundary.shared}.difference(*(program.results for program in programs))
    return pack(programs, boundary._replace(shared=unchanged), rules)


def _vectorise(program: Program, boundary: Boundary, rules: Rules) -> tuple[ClosedJaxpr, list[Key]]:
    """Return the jaxpr for all replicas, and the shared results that turn out to differ."""
    # Indices, since JAX caches the equations, in which a key would keep the whole Ir alive.
    diverging: set[int] = set()

    def one_replica(*arguments: Array) -> list[Array]:
        results = _SpellingOut(rules).evaluate(program.jaxpr, *arguments)
        return [
            _expect_shared_p.bind(result, otherwise=functools.partial(diverging.add, index))
            if key in boundary.shared
            else result
            for index, (key, result) in enumerate(zip(program.results, results))
        ]

    all_replicas = jax.vmap(
        boundary.adapt(program, one_replica),
        in_axes=tuple(boundary.axes(program.arguments)),
        out_axes=boundary.axes(program.results),
        axis_name=REPLICA_AXIS,
        axis_size=boundary.replicas,
    )
    jaxpr = jax.make_jaxpr(all_replicas)(*boundary.types(program.arguments))
    return jaxpr, [program.results[index] for index in diverging]


class _SpellingOut(Rewrite):
    """Replaces our primitives by plain JAX, so that `vmap` sees what depends on what."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def run_all(self, steps: list[Step]) -> None:
        for step in steps:
            primitive, params = step.equation.primitive, step.equation.params
            if primitive in self._rules:
                step.finish(self._rules[primitive](*step.inputs, **params))
            elif primitive in DEFINITIONS:
                step.finish(DEFINITIONS[primitive](*map(jnp.asarray, step.arrays), **params))
            elif primitive is lax.dot_general_p:
                step.finish(dot_general(*map(jnp.asarray, step.arrays), **params))
            else:
                self.run(step)


def _not_shared(operands: Any, axes: Any, *, otherwise: Callable[[], None]) -> tuple[Array, None]:
    """Report a value that `vmap` holds for each replica, and let the discarded trace finish."""
    otherwise()
    return lax.index_in_dim(operands[0], 0, axes[0], keepdims=False), None


_expect_shared_p = primitives.define("expect_shared", lambda x, **_: x)
batching.primitive_batchers[_expect_shared_p] = _not_shared
