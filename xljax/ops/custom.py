"""JAX functions as ops."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context
from xljax.ir.building.inference import describe_use
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec
from xljax.jaxprs import equations_in
from xljax.ops.custom_rules import traced, with_rules_traced

_DTYPES = {t.as_jax(): t for t in (dtypes.float8_143, dtypes.float8_152)}


@dataclass(frozen=True)
class Custom(Operator):
    """A function that has been traced already, so that later changes in Python do not reach it."""

    title: str = field(repr=False)
    parameters: tuple[str, ...] = field(repr=False)
    jaxpr: ClosedJaxpr = field(repr=False)
    input_specs: tuple[TensorSpec, ...] = field(repr=False)
    output_specs: tuple[TensorSpec, ...] = field(repr=False)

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
        return self.has_effects or any(name.endswith(("ffi_call", "_callback")) for name in names)

    @functools.cached_property
    def sources(self) -> list[list[int] | None]:
        jaxpr, outside = self.jaxpr.jaxpr, 1 << len(self.input_specs)
        masks: dict[Any, int] = {variable: 1 << i for i, variable in enumerate(jaxpr.invars)}

        def mask_of(atom: Any) -> int:
            return 0 if isinstance(atom, Literal) else masks.get(atom, 0)

        for equation in jaxpr.eqns:
            mask = functools.reduce(
                or_, map(mask_of, equation.invars), outside * bool(equation.effects)
            )
            masks |= dict.fromkeys(equation.outvars, mask)
        return [
            None if mask & outside else [i for i in range(mask.bit_length()) if mask >> i & 1]
            for mask in map(mask_of, jaxpr.outvars)
        ]

    def gradient(self, op: Op, wrt: Sequence[int], given: Sequence[int]) -> Custom:
        """Return the operator from the `given` outputs' gradients and all inputs to `wrt`'s."""

        def pull_back(*values: Array) -> list[Array]:
            dys, xs = values[: len(given)], values[len(given) :]

            def forward(*varied: Array) -> list[Array]:
                replaced = dict(zip(wrt, varied))
                ys = self.apply(*(replaced.get(index, x) for index, x in enumerate(xs)))
                return [ys[index] for index in given]

            return list(jax.vjp(forward, *(xs[index] for index in wrt))[1](list(dys)))

        inputs = (*(self.output_specs[index] for index in given), *self.input_specs)
        with _explained("differentiated", describe_use(self, op.inputs, op.source)):
            jaxpr = _trace(pull_back, inputs)
        parameters = (*(f"gradient_{index}" for index in given), *self.parameters)
        outputs = tuple(op.operand(index).spec for index in wrt)
        return Custom(f"{self.title}_grad", parameters, jaxpr, inputs, outputs)


def custom_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function into an op, with its shapes and gradient. Use it as a decorator.

    Each call traces `fn` and adds one op. Arguments, by position or keyword, are pytrees: their
    tensors are the op's operands, and reach `fn` as JAX arrays. All other leaves reach it as they
    are, so numbers and strings are static attributes and arrays are constants. In the result,
    each array becomes a tensor and other leaves stay.

    Floating-point operands get the gradient that `jax.vjp` gives, so `jax.custom_vjp` and
    `jax.custom_jvp` are honoured. Called without any tensor, the op is just `fn`.

    Args:
        fn: A pure function. It may itself be a pytree of tensors, such as an Equinox module.

    Raises:
        ProgramError: From a call, if JAX cannot trace `fn`. The graph is then as it was.
    """
    if not callable(fn):
        raise TypeError(
            f"`custom_op` ({get_current_context().source()}) takes a function, but got {fn!r:.60}."
        )

    @functools.wraps(fn, updated=())
    def op(*args: Any, **kwargs: Any) -> Any:
        if not pytrees.leaves_of((fn, args, kwargs)):
            return fn(*args, **kwargs)
        return _emit(fn, args, kwargs)

    return op


def _emit(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    context = get_current_context()
    trees = [fn, *args, *kwargs.values()]
    roots = ["self", *pytrees.argument_names(fn, len(args)), *kwargs]
    parameters = [p for tree, root in zip(trees, roots) for p in pytrees.paths_of(tree, root=root)]
    tensors = pytrees.leaves_of(trees)
    for parameter, t in zip(parameters, tensors):
        check_operand(context.graph, parameter, t)
    returned, dropped = [], list[str]()

    def flat(*xs: Array) -> list[Array]:
        own, *values = copies = pytrees.wrap_keys(pytrees.with_leaves(pytrees.for_jax(trees), xs))
        originals = [pytrees.by_place(tree, pytrees.is_array) for tree in copies]
        result = own(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))
        if captured := pytrees.leaves_of(result):
            raise TypeError(f"It returns the Tensor {captured[0].describe()}.")
        for root, tree, before in zip(roots, copies, originals):
            dropped.extend(p.name(root) for p in pytrees.replaced_leaves(before, tree, result))
        returned.append(pytrees.for_jax(pytrees.unwrap_keys(result)))
        return pytrees.leaves_of(returned, pytrees.is_array)

    title, inputs = pytrees.name_of(fn), tuple(t.spec for t in tensors)
    described = Custom(title, tuple(parameters), None, inputs, ())  # type: ignore[arg-type]
    with _explained("traced", describe_use(described, tensors, context.source())):
        jaxpr = _trace(flat, inputs)
        outputs = tuple(TensorSpec(y.shape, _DTYPES.get(y.dtype, y.dtype)) for y in jaxpr.out_avals)
    if dropped:
        context.graph.ir._warn(
            f"`{title}` changes `{dropped[0]}`, but only in its own copy of the pytree. Return the "
            "new value, and store it with `trees.assign_`."
        )
    op = Custom(title, tuple(parameters), jaxpr, inputs, outputs).emit(*tensors)
    return pytrees.with_leaves(returned[0], op.results, pytrees.is_array)


def _trace(function: Callable[..., Any], specs: Sequence[TensorSpec]) -> ClosedJaxpr:
    """Trace in 64 bits only if an operand has them."""
    float64 = any(spec.dtype in (dtypes.float64, dtypes.complex128) for spec in specs)
    with jax.enable_x64(float64), jax.set_mesh(None):
        return with_rules_traced(traced(function, [spec.as_jax() for spec in specs]))


@contextlib.contextmanager
def _explained(verb: str, use: str) -> Iterator[None]:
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
