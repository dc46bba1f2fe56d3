"""Calls from a run to the host.

A callback that raises would take the run's state with it, and leave the other replicas waiting at
their next collective for ever. So callbacks only post to a Mailbox, which the engine empties when
the run has ended.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun, primitives
from jax.interpreters import mlir

from xljax.errors import RunError
from xljax.jaxprs import map_equations, map_inside, with_params
from xljax.ops.printing import PrintTensor
from xljax.primitives import REPLICA_AXIS


class Mailbox:
    """Collects the prints and errors of a run's callbacks. The running engine holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.prints: list[tuple[int, Callable[[], str]]] = []
        self.errors: list[RunError] = []

    def empty(self) -> None:
        """Write what a run printed, by replica and then in order, and raise its first error."""
        prints, errors, self.prints, self.errors = self.prints, self.errors, [], []
        if prints:
            lines = (text() for _, text in sorted(prints, key=lambda item: item[0]))
            print("".join(f"{line}\n" for line in lines), end="", flush=True)
        if errors:
            raise errors[0]


def guarded(jaxpr: ClosedJaxpr, mailbox: Mailbox, use: str) -> ClosedJaxpr:
    """Return a jaxpr whose callbacks post their errors to a mailbox instead of raising them.

    After the first error, all callbacks return zeros.
    """

    def guard(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name in (
            "pure_callback",
            "io_callback",
            "debug_callback",
            "buffer_callback",
        ):
            types = [variable.aval for variable in equation.outvars]
            fills_buffers = equation.primitive.name == "buffer_callback"  # and must return None
            callback = _Guard(
                equation.params["callback"], None if fills_buffers else types, mailbox, use
            )
            return with_params(equation, callback=callback)
        new = map_inside(guard, equation)
        if new is not equation and equation.primitive is primitives.while_p:
            return with_params(new, cond_jaxpr=_until_error(new.params["cond_jaxpr"], mailbox))
        return new

    return map_equations(guard, jaxpr)


class _Guard:
    def __init__(
        self, callback: Callable[..., Any], types: Sequence[Any] | None, mailbox: Mailbox, use: str
    ) -> None:
        self._callback, self._types, self._mailbox, self._use = callback, types, mailbox, use

    def __call__(self, *arguments: Any) -> Any:
        try:
            if not self._mailbox.errors:
                returned = self._callback(*arguments)
                return None if self._types is None else _checked(returned, self._types)
        except BaseException as cause:
            error = RunError(f"A host callback raised {cause!r}. {self._use}")
            error.__cause__ = cause
            self._mailbox.errors.append(error)
        return self._types and [np.zeros(like.shape, like.dtype) for like in self._types]


def _checked(returned: Any, types: Sequence[Any]) -> list[np.ndarray]:
    """Check a callback's results. JAX does so too, but raises where we cannot catch the error."""
    arrays = [*map(np.asarray, returned or ())]
    got = [(a.shape, jax.dtypes.canonicalize_dtype(a.dtype)) for a in arrays]
    if got != (expected := [(like.shape, like.dtype) for like in types]):
        raise TypeError(f"It returned arrays of {got}, but declared {expected}.")
    return arrays


def _until_error(condition: ClosedJaxpr, mailbox: Mailbox) -> ClosedJaxpr:
    """Return a loop's condition that fails after an error, as zeros might never end the loop."""

    def goes_on(*values: Array) -> Array:
        (holds,) = jaxpr_as_fun(condition)(*values)
        like = jax.ShapeDtypeStruct(holds.shape, holds.dtype)
        return jax.pure_callback(lambda x: np.asarray(x) & (not mailbox.errors), like, holds)

    return jax.make_jaxpr(jax.jit(goes_on))(*condition.in_avals)


def send_print(operator: PrintTensor, x: Array, turn: Array, mailbox: Mailbox) -> Array:
    """Trace a print. It takes the token `turn` and returns a new one, which orders the prints."""
    style, labelled = operator.style, lax.axis_size(REPLICA_AXIS) > 1
    if summarised := style.summarises(x.size):
        x = _edges(x, style.edge_items)
    shape, dtype = x.shape, x.dtype

    def receive(turn: np.ndarray, replica: np.ndarray, *data: np.ndarray) -> list[np.ndarray]:
        number, values = int(replica), np.array(data, dtype).reshape(shape)
        label = f" (replica {number})" * labelled
        mailbox.prints.append((number, lambda: operator.text(values, summarised, label)))
        return [turn]

    send = sequential_vmap(lambda *operands: _print_p.bind(*operands, receive=receive))
    return send(turn, lax.axis_index(REPLICA_AXIS), *[x] * bool(x.size))


def _edges(x: Array, count: int) -> Array:
    """Keep the ends of each long axis, and one item between them for the summary to leave out."""
    for axis, size in enumerate(x.shape):
        if size > 2 * count + 1:
            x = x.take(np.r_[: count + 1, size - count : size], axis)
    return x


def _lower_print(context: Any, *operands: Any, receive: Callable[..., Any]) -> Any:
    # `jax.debug.callback` would need JAX's own CPU backend, which `JAX_PLATFORMS` can leave out.
    types = context.avals_in, context.avals_out
    return mlir.emit_python_callback(
        context, receive, None, list(operands), *types, has_side_effect=True, returns_token=False
    )[0]


_print_p = Primitive("print_tensor")
_print_p.def_abstract_eval(lambda turn, *_, receive: turn)
mlir.register_lowering(_print_p, _lower_print, cacheable=False)
