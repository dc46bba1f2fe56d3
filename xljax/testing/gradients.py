"""Gradient graphs against finite differences."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from xljax.errors import ProgramError
from xljax.ir.graph import Graph
from xljax.ir.source import user_source
from xljax.ir.tensor import Tensor
from xljax.jax_config import neutral_arithmetic
from xljax.testing.widening import evaluate_widened, wide_type
from xljax.tracing.to_jax import as_arguments, trace_graph
from xljax.transforms.gradients.autodiff import autodiff
from xljax.transforms.gradients.info import GradGraphInfo

_STEP = 1e-6
_NOISE = 1e-7
"""The error that rounding may cause in a slope, for each unit in the values that it is from."""

Function = Callable[..., list[np.ndarray]]


def check_gradients(
    graph: Graph | GradGraphInfo,
    *inputs: Any,
    rtol: float | None = None,
    atol: float = 1e-7,
    max_elements: int = 500,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless a graph's gradients agree with finite differences.

    The outputs get random gradients, and each element of each floating-point input is moved in
    turn. Both graphs are evaluated in float64, so this tests the rules and not their rounding.
    Elements at a kink, where there is no derivative, are passed over. The Ir is left as it was.

    Args:
        graph: A graph that `to_jax` accepts, to check what `transforms.autodiff` gives for its
            floating-point inputs. Or a GradGraphInfo, to check just the gradients that it gives.
        inputs: The forward graph's arguments, as for `to_jax`. By default, floating-point inputs
            are drawn from a normal distribution and others are zero.
        rtol: The error allowed, relative to each element or, if that is more, to a hundredth of
            the input's largest gradient. It is 1e-4 by default, or 1e-2 for narrower inputs than
            float32, since constants stay rounded to their type.
        atol: An absolute error that is allowed in addition.
        max_elements: Of a larger input, so many elements are chosen at random.
        seed: For all that is random.
    """
    if not isinstance(graph, Graph | GradGraphInfo):
        raise TypeError(
            f"`check_gradients` ({user_source()}) takes a Graph or a GradGraphInfo, "
            f"but got {graph!r:.60}. Use `ir.create_graph`."
        )
    if max_elements < 1:
        raise ValueError(f"`max_elements` ({user_source()}) must be positive.")
    forward = graph if isinstance(graph, Graph) else graph.forward_graph
    where, rng = f"{forward.describe()} ({user_source()})", np.random.default_rng(seed)
    with neutral_arithmetic(True), np.errstate(invalid="ignore"):
        arguments = as_arguments(inputs or _drawn(forward.inputs, rng), forward.inputs, where)
        xs = [np.array(x, wide_type(x.dtype)) for x in arguments]
        with _restored(forward):
            varied = filter(_is_real, forward.inputs)
            info = autodiff(graph, grads_required=varied) if isinstance(graph, Graph) else graph
            checked = _checked_inputs(info, where)
            function, dys, gradients = _evaluate(info, xs, rng)
        if not all(np.isfinite(y).all() for y in function(*xs)):
            raise ValueError(f"An output of {where} is not finite. Pass inputs in its domain.")
        if rtol is None:
            narrow = any(t.dtype.as_jax().itemsize < 4 for t in forward.inputs if _is_real(t))
            rtol = 1e-2 if narrow else 1e-4
        comparisons = []
        for t in checked:
            chosen = rng.permutation(t.nelms)[:max_elements]
            slopes = _slopes(function, xs, dys, forward.inputs.index(t), chosen)
            comparisons.append(_compare(t, chosen, gradients[t], slopes, rtol, atol))
    if not any(count for count, _ in comparisons):
        raise ValueError(f"{where} has no derivative at any element. Pass other inputs.")
    if problems := [problem for _, problem in comparisons if problem]:
        heading = f"The gradients of {where} disagree with finite differences."
        raise AssertionError("\n".join([heading, *problems]))


class _Slopes(NamedTuple):
    """For each chosen element, the slope on either side and how far off those may be."""

    left: np.ndarray
    right: np.ndarray
    noise: np.ndarray


def _is_real(t: Tensor) -> bool:
    return t.dtype.is_floating_point


def _drawn(tensors: Sequence[Tensor], rng: np.random.Generator) -> list[np.ndarray]:
    return [
        np.asarray(rng.normal(size=t.shape) * _is_real(t)).astype(t.dtype.as_jax()) for t in tensors
    ]


class _Done(Exception):
    """Ends a transaction that is not to be kept."""


@contextlib.contextmanager
def _restored(graph: Graph) -> Iterator[None]:
    """Undo `autodiff` afterwards."""
    with contextlib.suppress(_Done), graph.ir.transaction():
        yield
        raise _Done


def _checked_inputs(info: GradGraphInfo, where: str) -> list[Tensor]:
    if len(info.graph.inputs) != len(info.expected_inputs):
        raise ValueError(f"The gradient of {where} has inputs that `expected_inputs` lacks.")
    checked = [t for t in info.outputs if _is_real(t) and t in info.forward_graph.inputs]
    if not any(t.nelms for t in checked):
        raise ValueError(f"No floating-point input of {where} has a gradient to check.")
    return [t for t in checked if t.nelms]


def _in_float64(graph: Graph, results: Sequence[Tensor]) -> Function:
    traced = trace_graph(graph, graph.inputs, results)
    if traced.collective is not None:
        raise ProgramError(
            f"Gradients are checked on one replica ({user_source()}), but {graph.describe()} "
            f"holds {traced.collective.describe()}. Build it in an Ir of one replica."
        )
    compiled = jax.jit(functools.partial(evaluate_widened, traced.jaxpr))
    return lambda *xs: [*map(np.asarray, compiled(*xs))]


def _evaluate(
    info: GradGraphInfo, xs: list[np.ndarray], rng: np.random.Generator
) -> tuple[Function, list[np.ndarray], Mapping[Tensor, np.ndarray]]:
    """Return the function for the tensors that get gradients, those gradients, and the inputs'."""
    forward, connections = info.forward_graph, info.expected_inputs
    everything = _in_float64(forward, info.inputs)
    # A caller has the original value of an input, unless it passes that by reference.
    copied = {t: x for t, x in zip(forward.inputs, xs) if t not in forward._by_ref_inputs}
    seeded = [index for index, c in enumerate(connections) if c.is_gradient]
    arguments = [copied.get(t, value) for t, value in zip(info.inputs, everything(*xs))]
    for index, dy in zip(seeded, _drawn([info.inputs[index] for index in seeded], rng)):
        arguments[index] = dy.astype(wide_type(dy.dtype))
    gradients = _in_float64(info.graph, info.graph.outputs)(*arguments)
    real = [index for index in seeded if _is_real(info.inputs[index])]

    def function(*values: np.ndarray) -> list[np.ndarray]:
        results = everything(*values)
        return [results[index] for index in real]

    return function, [arguments[index] for index in real], dict(zip(info.outputs, gradients))


def _slopes(
    function: Function, xs: list[np.ndarray], dys: list[np.ndarray], wrt: int, chosen: np.ndarray
) -> _Slopes:
    ys, x = function(*xs), xs[wrt]
    typical = np.abs(x[np.isfinite(x)]).max(initial=0) or 1.0

    def moved(element: int, direction: int) -> tuple[float, float]:
        step = direction * _STEP * max(min(abs(x.flat[element]), typical), typical / 10)
        shifted = x.copy()
        shifted.flat[element] += step
        new = function(*xs[:wrt], shifted, *xs[wrt + 1 :])
        change = sum(np.sum((a - y) * dy) for a, y, dy in zip(new, ys, dys))
        size = sum(np.sum(abs(y * dy) * (a != y)) for a, y, dy in zip(new, ys, dys))
        return change / step, _NOISE * size * _STEP / abs(step)

    left, right = (np.array([moved(element, d) for element in chosen]) for d in (-1, 1))
    return _Slopes(left[:, 0], right[:, 0], np.fmax(left[:, 1], right[:, 1]))


def _compare(
    t: Tensor, chosen: np.ndarray, gradient: np.ndarray, slopes: _Slopes, rtol: float, atol: float
) -> tuple[int, str | None]:
    """Return how many elements have a derivative, and a line about the worst if any is wrong."""
    actual, expected = gradient.ravel()[chosen], (slopes.left + slopes.right) / 2
    scale = np.maximum(abs(expected), abs(np.nan_to_num(expected)).max() / 100)
    bend, slack = abs(slopes.left - slopes.right), atol + slopes.noise
    smooth = bend <= slack + scale / 100
    error = np.nan_to_num(abs(actual - expected), nan=np.inf)
    if not (wrong := smooth & (error > slack + bend + rtol * scale)).any():
        return smooth.sum(), None
    worst = np.where(wrong, error, -1).argmax()
    index = [*map(int, np.unravel_index(chosen[worst], t.shape))]
    return smooth.sum(), (
        f"{t.describe()}: {wrong.sum()} of the {smooth.sum()} elements checked are wrong. "
        f"The worst, at {index}, is {actual[worst]:.6g} where the slope is {expected[worst]:.6g}."
    )
