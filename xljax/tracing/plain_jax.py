"""Operators as plain JAX, which JAX differentiates as `transforms.autodiff` would."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal

from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.op import Op
from xljax.ir.operator import Operator, as_values
from xljax.jax_config import neutral_arithmetic
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.copies import Move
from xljax.ops.custom import OpenedCall
from xljax.primitives import DEFINITIONS, REPLICA_AXIS
from xljax.transforms.gradients.operators import Grad
from xljax.transforms.gradients.rules import differentiable_inputs, gradient_operator


@dataclass(frozen=True)
class Plain(Operator):
    """Stands in for an op's operator. It has no checks, no prints and none of our primitives."""

    op: Op

    @property
    def name(self) -> str:
        return self.op.operator.name

    @property
    def writes(self) -> Sequence[int]:
        return self.op.operator.writes

    @property
    def aliases(self) -> Mapping[int, int]:
        return self.op.operator.aliases

    def operand_name(self, index: int) -> str:
        return self.op.operator.operand_name(index)

    def apply(self, *xs: Array) -> Sequence[Array]:
        op, operator = self.op, self.op.operator
        if isinstance(operator, ReplicaCollective | Grad) and operator.collective:
            return _collective(operator, op.graph.ir.replication_factor, xs)
        if isinstance(operator, OpenedCall):
            return _collective(operator.custom, op.graph.ir.replication_factor, xs)
        if isinstance(operator, Move):
            return xs
        if isinstance(operator, AllReduce):
            return _all_reduce(op, xs)
        if operator.writes and operator.differentiable == ():
            return as_values(operator.apply(*xs))  # an update: autodiff refuses, but JAX can do it
        wrt = [index for index in differentiable_inputs(op) if is_inexact_tensor(op.inputs[index])]
        inputs = [x if index in wrt else lax.stop_gradient(x) for index, x in enumerate(xs)]
        if not wrt or operator.writes[1:] or type(operator).grad is Operator.grad:
            return as_values(operator.apply(*inputs))
        return _with_gradient(op, operator.apply, functools.partial(_written, op), inputs)


def _inlined(operator: Operator, *xs: Array) -> Sequence[Array]:
    """Apply an operator, and inline the definition of each of xljax's own primitives."""
    traced = jax.make_jaxpr(operator.apply)(*xs)
    values = dict(zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *xs]))

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in traced.eqns:
        primitive, params, inputs = equation.primitive, equation.params, map(read, equation.invars)
        if primitive in DEFINITIONS:
            results = DEFINITIONS[primitive](*map(jnp.asarray, inputs), **params)
        else:
            results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        values.update(zip(equation.outvars, as_values(results)))
    return [*map(read, traced.jaxpr.outvars)]


def _collective(operator: Operator, replicas: int, xs: Sequence[Array]) -> Sequence[Array]:
    if replicas > 1:
        return _inlined(operator, *xs)
    alone = jax.vmap(lambda: _inlined(operator, *xs), axis_name=REPLICA_AXIS, axis_size=1)
    return [y[0] for y in alone()]


def _all_reduce(op: Op, xs: Sequence[Array]) -> Sequence[Array]:
    assert isinstance(op.operator, AllReduce)
    forward = functools.partial(_inlined, op.operator)
    if op.operator.op != "add":
        return forward(*xs)

    def pull_back(wrt: list[int], given: list[int], xs: Any, ys: Any, dys: Any) -> list[Array]:
        dxs = _inlined(op.operator.adjoint(op), *dys)  # type: ignore[arg-type]
        return [dxs[index] for index in wrt]

    return _with_gradient(op, forward, pull_back, xs)


def _written(
    op: Op, wrt: list[int], given: list[int], xs: Any, ys: Any, dys: list[Array]
) -> list[Array]:
    """Return the gradients of the inputs `wrt`, computed by the operator's own `grad`."""
    dxs: dict[int, Array] = {}
    is_per_operand = isinstance(op.operator.saves, tuple)
    for part in [[index] for index in wrt] if is_per_operand else [differentiable_inputs(op)]:
        operator, saved = gradient_operator(op, part, given)
        values = [*(xs[index] for index in saved.inputs), *(ys[index] for index in saved.outputs)]
        dxs |= dict(zip(part, operator.apply(*dys, *values)))
    return [dxs[index].astype(xs[index].dtype) for index in wrt]


def _with_gradient(
    op: Op,
    forward: Callable[..., Any],
    pull_back: Callable[..., list[Array]],
    inputs: Sequence[Any],
) -> Sequence[Array]:
    """Apply `forward`, with `pull_back` as its gradient and the transpose of that as its JVP."""
    given = [index for index, t in enumerate(op.results) if is_inexact_tensor(t)]
    types, float64 = [t.dtype.as_jax() for t in op.results], jax.config.read("jax_enable_x64")

    @jax.custom_jvp
    def function(*xs: Array) -> list[Array]:
        return [y.astype(dtype) for y, dtype in zip(as_values(forward(*xs)), types, strict=True)]

    def tangents(xs: Sequence[Array], dxs: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        wrt = [i for i, dx in enumerate(dxs) if not isinstance(dx, SymbolicZero | None)]
        with neutral_arithmetic(float64):
            ys = function(*xs)
            linear = functools.partial(pull_back, wrt, given, xs, ys)
            # Unlike `linear_transpose`, this copes with scatters to repeated indices.
            _, push = jax.vjp(linear, [jnp.zeros_like(ys[index]) for index in given])
            dys = dict(zip(given, push([dxs[index] for index in wrt])[0]))
        return ys, [dys.get(i, np.zeros(y.shape, jax.dtypes.float0)) for i, y in enumerate(ys)]

    function.defjvp(tangents, symbolic_zeros=True)
    return function(*inputs)
