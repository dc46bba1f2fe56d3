"""Gradient graphs against finite differences."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from xljax.ir.graph import Graph
from xljax.ir.schedule import ops_called_by
from xljax.ir.source import user_source
from xljax.ir.tensor import Tensor
from xljax.jax_config import neutral_arithmetic
from xljax.ops.arguments import require_choice
from xljax.primitives import REPLICA_AXIS
from xljax.testing.sharing import shared_labels
from xljax.testing.widening import evaluate_widened, wide_type
from xljax.tracing.to_jax import as_argument, flat_arguments, trace_graph
from xljax.transforms.gradients.autodiff import autodiff
from xljax.transforms.gradients.info import GradGraphInfo
from xljax.transforms.gradients.modes import CollectiveGradients

_STEP = 1e-6
_NOISE = 1e-7
"""The error that rounding may cause in a slope, relative to the size of the outputs that change."""

Function = Callable[..., list[np.ndarray]]


def check_gradients(
    graph: Graph | GradGraphInfo,
    *inputs: Any,
    rtol: float | None = None,
    atol: float = 1e-7,
    max_elements: int = 500,
    seed: int = 0,
    collectives: CollectiveGradients | None = None,
) -> None:
    """Raise AssertionError unless a graph's gradients agree with finite differences.

    The outputs get random gradients, and each element of each floating-point input is perturbed
    in turn. Both graphs are evaluated in float64, so this tests the rules and not their rounding.
    Elements at a kink, where there is no derivative, are skipped. The Ir is left as it was.

    A graph with collectives is evaluated on all replicas, and the loss is the sum of theirs.
    However, PopXL's gradients and the two `identical` all-reduces assume that a group of replicas
    shares one loss, and count it once. The inputs that must be equal for that to hold are drawn
    and perturbed for the whole group at once, and each member must get their whole gradient.

    Args:
        graph: A graph that `to_jax` accepts, to check what `transforms.autodiff` gives for its
            floating-point inputs. Or a GradGraphInfo, to check just the gradients that it gives.
        inputs: The forward graph's arguments, as for `to_jax`. By default, floating-point inputs
            are drawn from a normal distribution and others are zero. With collectives, an array
            may have a leading axis for the replicas, and otherwise each replica gets a copy.
        rtol: The error allowed, relative to each element or, if that is more, to a hundredth of
            the input's largest gradient. It is 1e-4 by default, or 1e-2 for narrower inputs than
            float32, since constants stay rounded to their type.
        atol: An absolute error that is allowed in addition.
        max_elements: The most elements to check in one input. They are chosen at random.
        seed: The seed for the inputs, the outputs' gradients and the choice of elements.
        collectives: The mode of `autodiff` to check. By default, it is `"popxl"` for a graph, and
            for a GradGraphInfo the one that it was derived in.

    Raises:
        AssertionError: If a gradient is wrong. The message gives each input's worst element.
        ValueError: If an output is not finite at these inputs, there is no derivative to check, or
            `max_elements` is not positive.
        TypeError: If `graph` is of neither kind, or the inputs do not fit it.
        ProgramError: If `autodiff` or `to_jax` refuses the graph, as when no gradient reaches one
            of its floating-point inputs. To check only the others, pass a GradGraphInfo.

    Examples:
        >>> graph = xljax.Ir().create_graph(ops.sin, xljax.TensorSpec((3,), xljax.float32))
        >>> xljax.testing.check_gradients(graph)
    """
    if not isinstance(graph, Graph | GradGraphInfo):
        raise TypeError(
            f"`check_gradients` ({user_source()}) takes a Graph or a GradGraphInfo, "
            f"but got {graph!r:.60}. Use `ir.create_graph`."
        )
    if max_elements < 1:
        raise ValueError(f"`max_elements` ({user_source()}) must be positive.")
    if collectives is None:
        collectives = "popxl" if isinstance(graph, Graph) else graph._collectives
    require_choice("collectives", collectives, CollectiveGradients)
    forward = graph if isinstance(graph, Graph) else graph.forward_graph
    where, rng = f"{forward.describe()} ({user_source()})", np.random.default_rng(seed)
    with neutral_arithmetic(True), np.errstate(invalid="ignore"):
        replicas = _replicas([forward] if isinstance(graph, Graph) else [forward, graph.graph])
        xs = _given(inputs, forward.inputs, replicas, where)
        with _restored(forward):
            if isinstance(info := graph, Graph):
                varied = filter(_is_real, forward.inputs)
                info = autodiff(forward, grads_required=varied, collectives=collectives)
            checked = _checked_inputs(info, where)
            losses = [c.fwd_tensor for c in info.expected_inputs if c.is_gradient]
            labels = dict.fromkeys([*forward.inputs, *losses], np.arange(replicas))
            if replicas > 1:
                labels = shared_labels(forward, losses, collectives, xs)
            xs = xs or [_drawn(t, labels[t], rng) for t in forward.inputs]
            function, dys, gradients = _evaluate(info, xs, labels, rng)
        if not all(np.isfinite(y).all() for y in function(*xs)):
            raise ValueError(f"An output of {where} is not finite. Pass inputs in its domain.")
        if rtol is None:
            narrow = any(t.dtype.as_jax().itemsize < 4 for t in forward.inputs if _is_real(t))
            rtol = 1e-2 if narrow else 1e-4
        comparisons = []
        for t in checked:
            chosen = rng.permutation(replicas * t.nelms)[:max_elements]
            slopes = _slopes(function, xs, dys, forward.inputs.index(t), chosen, labels[t])
            comparisons.append(_compare(t, chosen, gradients[t], slopes, rtol, atol))
    if not any(count for count, _ in comparisons):
        raise ValueError(f"{where} has no derivative at any element. Pass other inputs.")
    if problems := [problem for _, problem in comparisons if problem]:
        heading = f"The gradients of {where} disagree with finite differences."
        raise AssertionError(
            "\n".join([heading, *problems, *_notes(labels, replicas, collectives)])
        )


class _Slopes(NamedTuple):
    """For each chosen element, the slope on either side and the rounding error in those slopes."""

    left: np.ndarray
    right: np.ndarray
    noise: np.ndarray


def _is_real(t: Tensor) -> bool:
    return t.dtype.is_floating_point


def _replicas(graphs: Iterable[Graph]) -> int:
    """Return how many replicas to evaluate: all if there are collectives, and otherwise one."""
    for op in (op for graph in graphs for op in graph.ops):
        if any(each.operator.collective for each in (op, *ops_called_by(op))):
            return op.graph.ir.replication_factor
    return 1


def _given(
    inputs: Sequence[Any], parameters: Sequence[Tensor], replicas: int, where: str
) -> list[np.ndarray]:
    """Return the given inputs, if any, widened to 64 bits and with a row for each replica."""
    xs = []
    for value, t in zip(flat_arguments(inputs, parameters, where) if inputs else (), parameters):
        has_rows = replicas > 1 and np.shape(value) == (replicas, *t.shape)
        rows = [as_argument(value[k] if has_rows else value, t, where) for k in range(replicas)]
        xs.append(np.stack(rows).astype(wide_type(rows[0].dtype)))
    return xs


def _drawn(t: Tensor, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows = (rng.normal(size=(len(labels), *t.shape)) * _is_real(t)).astype(t.dtype.as_jax())
    return rows[labels].astype(wide_type(rows.dtype))


class _Done(Exception):
    """Ends a transaction that is not to be kept."""


@contextlib.contextmanager
def _restored(graph: Graph) -> Iterator[None]:
    """Undo the block's edits of the graph's Ir when the block ends."""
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


def _in_float64(graph: Graph, results: Sequence[Tensor], replicas: int) -> Function:
    function = functools.partial(evaluate_widened, trace_graph(graph, graph.inputs, results).jaxpr)
    if replicas > 1:
        mapped = jax.jit(jax.vmap(function, axis_name=REPLICA_AXIS, axis_size=replicas))
        return lambda *xs: [*map(np.asarray, mapped(*xs))]
    compiled = jax.jit(function)  # without `vmap`, which not every callback supports
    return lambda *xs: [np.asarray(y)[None] for y in compiled(*(x[0] for x in xs))]


def _evaluate(
    info: GradGraphInfo,
    xs: list[np.ndarray],
    labels: Mapping[Tensor, np.ndarray],
    rng: np.random.Generator,
) -> tuple[Function, list[np.ndarray], Mapping[Tensor, np.ndarray]]:
    """Run both graphs with random gradients for the losses.

    Return the function that computes the losses, the gradients that those were given, and the
    gradients of the inputs.
    """
    forward, connections, replicas = info.forward_graph, info.expected_inputs, len(xs[0])
    everything = _in_float64(forward, info.inputs, replicas)
    # A caller has the original value of an input, unless it passes that by reference.
    copied = {t: x for t, x in zip(forward.inputs, xs) if t not in forward._by_ref_inputs}
    seeded = [index for index, c in enumerate(connections) if c.is_gradient]
    arguments = [copied.get(t, value) for t, value in zip(info.inputs, everything(*xs))]
    for index in seeded:
        arguments[index] = _drawn(info.inputs[index], labels[info.inputs[index]], rng)
    gradients = _in_float64(info.graph, info.graph.outputs, replicas)(*arguments)
    real = [index for index in seeded if _is_real(info.inputs[index])]

    def function(*values: np.ndarray) -> list[np.ndarray]:
        results = everything(*values)
        return [results[index] for index in real]

    dys = [arguments[index].copy() for index in real]
    for index, dy in zip(real, dys):
        dy[labels[info.inputs[index]] != np.arange(replicas)] = 0  # a shared loss counts once
    return function, dys, dict(zip(info.outputs, gradients))


def _slopes(
    function: Function,
    xs: list[np.ndarray],
    dys: list[np.ndarray],
    wrt: int,
    chosen: np.ndarray,
    labels: np.ndarray,
) -> _Slopes:
    ys, x = function(*xs), xs[wrt]
    typical = np.abs(x[np.isfinite(x)]).max(initial=0) or 1.0

    def moved(element: int, direction: int) -> tuple[float, float]:
        step = direction * _STEP * max(min(abs(x.flat[element]), typical), typical / 10)
        shifted, (replica, *index) = x.copy(), np.unravel_index(element, x.shape)
        shifted[labels == labels[replica], *index] += step
        new = function(*xs[:wrt], shifted, *xs[wrt + 1 :])
        change = sum(np.sum((a - y) * dy) for a, y, dy in zip(new, ys, dys))
        size = sum(np.sum(abs(y * dy) * (a != y)) for a, y, dy in zip(new, ys, dys))
        return change / step, _NOISE * size * _STEP / abs(step)

    left, right = (np.array([moved(element, d) for element in chosen]) for d in (-1, 1))
    return _Slopes(left[:, 0], right[:, 0], np.fmax(left[:, 1], right[:, 1]))


def _compare(
    t: Tensor, chosen: np.ndarray, gradient: np.ndarray, slopes: _Slopes, rtol: float, atol: float
) -> tuple[int, str | None]:
    """Return how many elements have a derivative and, if any is wrong, a message on the worst."""
    actual, expected = gradient.ravel()[chosen], (slopes.left + slopes.right) / 2
    scale = np.maximum(abs(expected), abs(np.nan_to_num(expected)).max() / 100)
    bend, slack = abs(slopes.left - slopes.right), atol + slopes.noise
    smooth = bend <= slack + scale / 100
    error = np.nan_to_num(abs(actual - expected), nan=np.inf)
    if not (wrong := smooth & (error > slack + bend + rtol * scale)).any():
        return smooth.sum(), None
    worst = np.where(wrong, error, -1).argmax()
    replica, *index = map(int, np.unravel_index(chosen[worst], gradient.shape))
    place = f"{index} on replica {replica}" if len(gradient) > 1 else index
    return smooth.sum(), (
        f"{t.describe()}: {wrong.sum()} of the {smooth.sum()} elements checked are wrong. "
        f"The worst, at {place}, is {actual[worst]:.6g} where the slope is {expected[worst]:.6g}."
    )


def _notes(
    labels: Mapping[Tensor, np.ndarray], replicas: int, collectives: CollectiveGradients
) -> Iterator[str]:
    """Yield the lines that explain which loss was differentiated, if there are replicas."""
    if replicas == 1:
        return
    yield "The slopes are those of the sum of all replicas' losses."
    if shared := [f"`{t.name}`" for t, own in labels.items() if len(set(own)) < replicas]:
        yield f"Groups are taken to share {', '.join(shared)}, and a shared loss counts once."
    if collectives == "popxl":
        yield 'If the members of a group have different losses, use `collectives="exact"`.'
