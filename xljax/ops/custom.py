"""Operators that run a user's JAX function. `xljax.dataflow.custom_ops` adds them to graphs."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.inference import describe_use
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec
from xljax.jaxprs import equations_in, part_of, sources_of
from xljax.ops.control_flow.operators import Call
from xljax.ops.custom_rules import traced, with_rules_traced


@dataclass(frozen=True)
class Custom(Operator):
    """Runs a user's function as a jaxpr, so that later changes to Python state do not affect it."""

    title: str = field(repr=False)
    parameters: tuple[str, ...] = field(repr=False)
    jaxpr: ClosedJaxpr = field(repr=False)
    input_specs: tuple[TensorSpec, ...] = field(repr=False)
    output_specs: tuple[TensorSpec, ...] = field(repr=False)
    forward: Custom | None = field(default=None, kw_only=True, repr=False, compare=False)
    """For a gradient operator, the forward operator. Its inputs are this operator's last inputs."""
    repeated: ClosedJaxpr | None = field(default=None, kw_only=True, repr=False, compare=False)
    """For a gradient operator, the part of its jaxpr that recomputes the forward function."""

    @property
    def name(self) -> str:
        return self.title

    @property
    def has_effects(self) -> bool:  # type: ignore[override]
        return bool(self.jaxpr.effects)

    def operand_name(self, index: int) -> str:
        return self.parameters[index]

    def has_gradient(self, index: int, spec: TensorSpec) -> bool:
        return spec.dtype.is_floating_point or spec.dtype.is_complex

    def infer(self, *inputs: TensorSpec) -> Sequence[TensorSpec]:
        if [t.as_jax() for t in inputs] != [t.as_jax() for t in self.input_specs]:
            raise ProgramError("The function was traced for operands of other types.")
        return self.output_specs

    def apply(self, *xs: Array) -> list[Array]:
        return [*map(jnp.asarray, jaxpr_as_fun(self.jaxpr)(*xs))]

    @functools.cached_property
    def leaves_jax(self) -> bool:
        """Whether the function calls the host or foreign code, either of which may fail."""
        names = (equation.primitive.name for equation in equations_in(self.jaxpr))
        # A `jax.Ref` that the function makes for itself is an effect, but it stays within JAX.
        is_seen = any("MutableArray" not in type(e).__name__ for e in self.jaxpr.effects)
        return is_seen or any(name.endswith(("ffi_call", "_callback")) for name in names)

    @functools.cached_property
    def can_be_opened(self) -> bool:
        """Whether the function can be inlined as ops: all its values must be plain arrays."""
        variables = (v for equation in equations_in(self.jaxpr) for v in equation.outvars)
        return all(type(v.aval) is ShapedArray for v in variables)

    @functools.cached_property
    def _gradients(self) -> dict[tuple[tuple[int, ...], ...], Custom]:
        return {}

    @functools.cached_property
    def sources(self) -> list[list[int] | None]:
        return sources_of(self.jaxpr.jaxpr)

    def gradient(self, op: Op, wrt: Sequence[int], given: Sequence[int]) -> Custom:
        """Return the operator that computes the gradients of the inputs `wrt`.

        It takes the gradients of the outputs `given`, followed by all of the forward inputs.
        """
        if (key := (tuple(wrt), tuple(given))) not in self._gradients:
            self._gradients[key] = self._derive(op, wrt, given)
        return self._gradients[key]

    def _derive(self, op: Op, wrt: Sequence[int], given: Sequence[int]) -> Custom:
        def pull_back(*values: Array) -> list[Array]:
            dys, xs = values[: len(given)], values[len(given) :]

            def forward(*varied: Array) -> tuple[list[Array], list[Array]]:
                replaced = dict(zip(wrt, varied))
                ys = self.apply(*(replaced.get(index, x) for index, x in enumerate(xs)))
                return [ys[index] for index in given], ys

            _, backward, ys = jax.vjp(forward, *(xs[index] for index in wrt), has_aux=True)
            return [*backward(list(dys)), *ys]

        inputs = (*(self.output_specs[index] for index in given), *self.input_specs)
        with explained("differentiated", describe_use(self, op.inputs, op.source)):
            both = trace(pull_back, inputs, op.graph.ir.replication_factor)
        parameters = (*(f"gradient_{index}" for index in given), *self.parameters)
        outputs = tuple(op.operand(index).spec for index in wrt)
        jaxpr = part_of(both, slice(None), slice(len(wrt)))
        repeated = part_of(both, slice(len(given), None), slice(len(wrt), None))
        title = f"{self.title}_grad"
        return Custom(title, parameters, jaxpr, inputs, outputs, forward=self, repeated=repeated)


@dataclass(frozen=True)
class OpenedCall(Call):
    """A custom op that runs as a graph, so that its collectives and named values are ordinary ops.

    The graph lacks the function's custom derivative rules, so `autodiff` differentiates `custom`.
    """

    custom: Custom = field(kw_only=True, repr=False)

    def has_gradient(self, index: int, spec: TensorSpec) -> bool:
        return self.custom.has_gradient(index, spec)

    def output_name(self, index: int, inputs: Sequence[Any]) -> str:
        return self.custom.output_name(index, inputs)


def trace(function: Callable[..., Any], specs: Sequence[TensorSpec], replicas: int) -> ClosedJaxpr:
    """Trace a function with the replica axis bound. 64-bit mode is on only for 64-bit floats."""
    float64 = any(spec.dtype in (dtypes.float64, dtypes.complex128) for spec in specs)
    with jax.enable_x64(float64), jax.set_mesh(None):
        return with_rules_traced(traced(function, [s.as_jax() for s in specs], replicas), replicas)


@contextlib.contextmanager
def explained(verb: str, use: str) -> Iterator[None]:
    """Turn an error of JAX's into one that names the op, its operands and the failing line."""
    try:
        yield
    except Exception as error:
        lines = [
            Source(frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("xljax", "contextlib")
            and "-packages" not in frame.f_code.co_filename
        ]
        at = f" at {lines[-1]}" if lines else ""
        reason = str(error).strip().partition("\n")[0].removesuffix(".")
        if "Tensor" in reason or "xljax." in reason:
            reason += ". Give the op each tensor as an argument, and use only JAX inside it"
        raise ProgramError(
            f"A custom op cannot be {verb}. {type(error).__name__}{at}: {reason}. {use}"
        ) from error
