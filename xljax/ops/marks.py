"""Sharding constraints and stage boundaries. They are identities that transforms look for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from xljax import primitives
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ops.bases import Unary

Spec: TypeAlias = tuple[tuple[str, ...] | None, ...]
"""For each dimension, the axes of the mesh that it is split along, or None if that is left open."""


def _mark(name: str, batched: Any) -> Primitive:
    """Return an identity primitive whose gradient is the same primitive.

    Under `vmap`, `batched` takes the batch axis and the parameters, and returns new parameters.
    """
    primitive = primitives.define(name, lambda x, **_: x)
    del primitives.DEFINITIONS[primitive]  # so that it is never inlined
    ad.deflinear2(primitive, lambda dy, _, **params: [primitive.bind(dy, **params)])
    batching.primitive_batchers[primitive] = lambda xs, axes, **params: (
        primitive.bind(*xs, **batched(*axes, **params)),
        *axes,
    )
    return primitive


constrain_p = _mark("constrain", lambda axis, spec: {"spec": (*spec[:axis], None, *spec[axis:])})
stage_boundary_p = _mark("stage_boundary", lambda axis, **params: params)


@dataclass(frozen=True)
class Constrain(Unary):
    spec: Spec
    saves = Saves.NOTHING

    def apply(self, x: Array) -> Array:
        return constrain_p.bind(x, spec=self.spec)

    def adjoint(self, op: Op) -> Operator:
        return self

    def output_name(self, index: int, inputs: Any) -> str:
        return f"{inputs[0].name}_constrained"
