"""A graph as a pure JAX function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import AbstractMesh, use_abstract_mesh

from xljax.analysis.checks.lost_writes import warn_of_lost_writes
from xljax.analysis.checks.nesting import check_nesting
from xljax.analysis.checks.validation import validate
from xljax.errors import ProgramError
from xljax.ir.aliasing import written_among
from xljax.ir.building import pytrees
from xljax.ir.graph import Graph
from xljax.ir.host.data import as_array, convert, stands_for, to_device_type
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.tensor import Tensor
from xljax.jax_config import neutral_arithmetic
from xljax.ops.control_flow.operators import Call, Calling
from xljax.ops.custom import OpenedCall
from xljax.primitives import REPLICA_AXIS
from xljax.tracing.interpreter import Frame, ProgramTracer
from xljax.tracing.plain_jax import Plain
from xljax.tracing.program import needs_float64
from xljax.tracing.usage import NO_PROBES, Usage


def to_jax(graph: Graph) -> Callable[..., tuple[Array, ...]]:
    """Return a graph, as it is now, as a pure function for `jax.jit`, `grad`, `vmap` or `export`.

    Prints and the checks that a run makes are left out. With several replicas, a graph with
    collectives must be called under a `jax.vmap` or `jax.shard_map` axis named `"replica"`. A
    graph that computes in float64 must be called under `jax.enable_x64(True)`.

    Args:
        graph: The graph to convert. The function takes an array for each of its inputs or, for the
            main graph, for each of its `variables`. A pytree stands for its arrays.

    Returns:
        A function that returns a tuple: the graph's outputs, and then the final value of each
            argument that the graph overwrites.

    Raises:
        ProgramError: If the graph is invalid, or if it or a graph that it calls uses a stream or a
            remote buffer, or has ops that run only when weights are transferred.
        TypeError: If `graph` is not a Graph. From a call, if the arguments do not fit the inputs.
        ValueError: From a call, if the axis of the replicas is missing or float64 is not enabled.

    Examples:
        >>> graph = xljax.Ir().create_graph(lambda x: x * x, xljax.TensorSpec((), xljax.float32))
        >>> square = xljax.to_jax(graph)
        >>> square(3.0)
        (Array(9., dtype=float32),)
        >>> float(jax.grad(lambda x: square(x)[0])(3.0))
        6.0
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"`to_jax` ({user_source()}) takes a Graph, but got {graph!r:.60}.")
    parameters = graph.variables if graph.is_main else graph.inputs
    traced = trace_graph(graph, parameters, [*graph.outputs, *written_among(parameters, graph)])
    compiled = jax.jit(jaxpr_as_fun(traced.jaxpr))

    def function(*args: Any) -> tuple[Array, ...]:
        where = f"{graph.describe()} ({user_source()})"
        if traced.float64 and not jax.config.read("jax_enable_x64"):
            raise ValueError(f"{where} computes in float64. Call it under `jax.enable_x64(True)`.")
        if traced.collective is not None:
            _check_axis(traced.collective, traced.replicas, where)
        values = flat_arguments(args, parameters, where)
        return tuple(compiled(*(as_argument(x, t, where) for x, t in zip(values, parameters))))

    function.__name__ = function.__qualname__ = graph.id or "main"
    return function


@dataclasses.dataclass(frozen=True)
class TracedGraph:
    """A graph's jaxpr, and whether it needs float64 or an axis of replicas from its caller."""

    jaxpr: ClosedJaxpr
    float64: bool
    replicas: int
    collective: Op | None
    """An op that needs the axis of the replicas."""


def trace_graph(
    graph: Graph, parameters: Sequence[Tensor], results: Sequence[Tensor]
) -> TracedGraph:
    """Trace a graph as plain JAX, from the values of `parameters` to those of `results`."""
    check_nesting(graph)
    schedules, replicas = validate(graph.ir, graph), graph.ir.replication_factor
    for op in _all_ops(schedules):
        if op.operator.resources:
            problem = "uses a stream or a remote buffer. Make it outside, and pass the value"
        elif op.phase is not ExecutionContext.Normal:
            problem = f"is not part of a run, but of {op.phase.name}"
        else:
            continue
        raise ProgramError(
            f"{graph.describe()} cannot be a pure function ({user_source()}): "
            f"{op.describe()} in {op.graph.describe()} {problem}."
        )
    warn_of_lost_writes(schedules, also_read=results)
    plain = {own: [*map(_as_plain, ops)] for own, ops in schedules.items()}

    def function(*values: Array) -> list[Array]:
        frame = Frame(
            ProgramTracer(Usage(plain, 1, NO_PROBES, None)), dict(zip(parameters, values)), {}
        )
        frame.run(plain[graph])
        return [*map(frame.storage.read, results)]

    float64 = needs_float64(schedules)
    with neutral_arithmetic(float64), use_abstract_mesh(AbstractMesh((), ())):
        make_jaxpr = jax.make_jaxpr(function, axis_env=[(REPLICA_AXIS, replicas)])
        jaxpr = make_jaxpr(*(t.spec.as_jax() for t in parameters))
    collectives = (op for op in _all_ops(schedules) if op.operator.collective)
    return TracedGraph(jaxpr, float64, replicas, next(collectives, None) if replicas > 1 else None)


def flat_arguments(args: Sequence[Any], parameters: Sequence[Tensor], where: str) -> list[Any]:
    """Flatten any pytrees among the arguments, and return one value for each parameter."""
    values: list[Any] = []
    for arg in pytrees.unwrap_keys(args):
        is_leaf = jax.tree_util.all_leaves([arg])
        values += [arg] if is_leaf else pytrees.leaves_of(arg, pytrees.is_array)
    if len(values) != len(parameters):
        names = ", ".join(t.name for t in parameters)
        raise TypeError(
            f"{where} takes {len(parameters)} array{'s' * (len(parameters) != 1)} ({names}), "
            f"not {len(values)}. A list is a pytree, of which only the arrays count."
        )
    return values


def as_argument(value: Any, t: Tensor, where: str) -> Array:
    """Convert a value to a parameter's type. JAX's arrays convert less freely than host data."""
    dtype, is_host = t.dtype.as_jax(), not isinstance(value, jax.Array)
    value = as_array(value) if is_host else value
    is_exact = value.dtype.kind in "iu" and dtype.kind in "iu"
    is_alike = is_exact or np.can_cast(value.dtype, dtype, "same_kind")
    if stands_for(value.dtype, t.dtype) or (is_alike and (is_host or jax.typeof(value).weak_type)):
        try:
            value = to_device_type(convert(value, t.dtype), t.dtype) if is_host else value
        except ValueError as error:
            raise ValueError(f"{where} takes {t.describe()}. {error}") from None
        value = value.astype(dtype)
    if (value.shape, value.dtype) != (t.shape, dtype):
        raise TypeError(f"{where} takes {t.describe()}, not {value.dtype}{list(value.shape)}.")
    return jnp.asarray(value)


def _all_ops(schedules: Mapping[Graph, Sequence[Op]]) -> Iterator[Op]:
    return (op for ops in schedules.values() for op in ops)


def _as_plain(op: Op) -> Op:
    """Return a copy of an op that needs none of the state of a run."""
    operator = op.operator
    if isinstance(operator, OpenedCall) or not isinstance(operator, Calling):
        operator = Plain(op)
    elif isinstance(operator, Call):
        operator = dataclasses.replace(operator, isolated=False)
    plain = Op(op.graph, op.id, operator, op.settings)
    plain.inputs, plain.outputs = op.inputs, op.outputs
    return plain


def _check_axis(collective: Op, replicas: int, where: str) -> None:
    try:
        size = lax.axis_size(REPLICA_AXIS)
    except NameError:
        size = None
    if size != replicas:
        raise ValueError(
            f"{where} holds {collective.describe()}. Map it over an axis of size {replicas} "
            f'named "{REPLICA_AXIS}", as with `jax.vmap(f, axis_name="{REPLICA_AXIS}")`.'
        )
