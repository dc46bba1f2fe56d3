"""The operators that only gradient graphs hold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.operator import Operator, Saves, as_values
from xljax.ir.spec import TensorSpec
from xljax.ops.bases import Elementwise
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.precision import is_inexact, widened


@dataclass(frozen=True)
class Grad(Operator):
    """The gradient of any operator. It takes the `given` gradients, then the saved values."""

    forward: Operator
    input_specs: tuple[TensorSpec | None, ...]
    output_specs: tuple[TensorSpec, ...]
    wrt: tuple[int, ...]
    """The forward inputs whose gradients are the outputs."""
    given: tuple[int, ...]
    """The forward outputs that have gradients."""
    saved: tuple[int, ...]
    """The forward inputs that are saved. Any further saved values are forward outputs."""

    @property
    def name(self) -> str:
        return f"{self.forward.name.rstrip('_')}_grad"

    @property
    def collective(self) -> ReplicaCollective | None:
        collective = self.forward.collective
        return collective if collective and collective.gradient_communicates else None

    @property
    def is_per_operand(self) -> bool:
        """Whether each forward input has a gradient op of its own."""
        return isinstance(self.forward.saves, tuple)

    @property
    def _is_derived(self) -> bool:
        """Whether the forward operator leaves its gradient to `jax.vjp`."""
        return type(self.forward).grad is Operator.grad

    @property
    def needs_float64(self) -> bool:
        # JAX differentiates only floats, and float64 holds every 32-bit integer exactly.
        return self._is_derived and bool(self._integer_inputs())

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        return [spec for index in self.wrt if (spec := self.input_specs[index]) is not None]

    def apply(self, *values: Array) -> list[Array]:
        dys, saved = values[: len(self.given)], values[len(self.given) :]
        if self._is_derived:
            return self._derived(dys, saved)
        return [_unbroadcast(dx, spec) for dx, spec in zip(self._written(dys, saved), self.infer())]

    def _written(self, dys: Sequence[Array], saved: Sequence[Array]) -> Sequence[Array]:
        all_dys = _with_zeros(dict(zip(self.given, dys)), self.output_specs)
        if self.is_per_operand:
            return [self.forward.grad(*all_dys, *saved, wrt=self.wrt[0])]
        dxs = as_values(self.forward.grad(*all_dys, *saved))
        indices = self.forward.differentiable or range(len(dxs))
        return [dxs[indices.index(index)] for index in self.wrt]

    def _derived(self, dys: Sequence[Array], saved: Sequence[Array]) -> list[Array]:
        # What was not saved does not affect the gradient, so zeros can stand in for it.
        inputs = _with_zeros(dict(zip(self.saved, saved)), self.input_specs)
        for index in self._integer_inputs():
            inputs[index] = inputs[index].astype(jnp.float64)

        def forward(*varied: Array) -> list[Array | None]:
            replaced = dict(zip(self.wrt, varied))
            ys = as_values(self.forward.apply(*(replaced.get(i, x) for i, x in enumerate(inputs))))
            return [ys[index] if is_inexact(ys[index]) else None for index in self.given]

        ys, pullback = jax.vjp(forward, *(inputs[index] for index in self.wrt))
        return list(pullback([y if y is None else dy.astype(y.dtype) for y, dy in zip(ys, dys)]))

    def _integer_inputs(self) -> list[int]:
        return [
            index
            for index, spec in enumerate(self.input_specs)
            if spec is not None and spec.dtype.is_int and self.forward.has_gradient(index, spec)
        ]


def _with_zeros(known: dict[int, Array], specs: Sequence[TensorSpec | None]) -> list[Any]:
    return [
        known.get(index) if spec is None or index in known else spec.zeros()
        for index, spec in enumerate(specs)
    ]


def _unbroadcast(dx: Array, spec: TensorSpec) -> Array:
    if dx.shape == spec.shape:
        return dx
    padded = (1,) * (dx.ndim - spec.rank) + spec.shape
    axes = [axis for axis, size in enumerate(padded) if size != dx.shape[axis]]
    return lax.reduce_sum(widened(dx), axes).reshape(spec.shape)


@dataclass(frozen=True)
class AddN(Elementwise):
    """The sum of the contributions to one gradient."""

    spec: TensorSpec
    saves = Saves.NOTHING

    def infer(self, *terms: TensorSpec) -> TensorSpec:
        if any((t.shape, t.dtype) != (self.spec.shape, self.spec.dtype) for t in terms):
            raise ProgramError(f"Each contribution to this gradient must be {self.spec}.")
        return self.spec

    def apply(self, *terms: Array) -> Array:
        return terms[0] if len(terms) == 1 else functools.reduce(lax.add, map(widened, terms))


@dataclass(frozen=True)
class Unstack(Operator):
    """Reads a forward loop's stacked values in reverse: iteration 0 gets the last row."""

    spec: TensorSpec
    differentiable = (0,)
    saves = Saves.CONTROLS

    def infer(self, stack: TensorSpec, iteration: TensorSpec) -> TensorSpec:
        return self.spec

    def apply(self, stack: Array, iteration: Array) -> Array:
        return lax.dynamic_index_in_dim(stack, len(stack) - 1 - iteration, keepdims=False)
