"""`custom_op`, which turns a JAX function into an op."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from xljax.dataflow.opening import runnable
from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context
from xljax.ir.building.inference import describe_use
from xljax.ir.building.promotion import fitted, is_lenient
from xljax.ir.graph import Graph
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.custom import Custom, explained, trace


def custom_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function into an op, with its shapes and gradient. Use it as a decorator.

    Each call traces `fn` and adds one op. Arguments, by position or keyword, are pytrees: their
    tensors are the op's operands, and reach `fn` as JAX arrays. All other leaves reach it as they
    are, so numbers and strings are static attributes and arrays are constants. In the result,
    each array becomes a tensor and other leaves stay.

    Floating-point operands get the gradient that `jax.vjp` gives, so `jax.custom_vjp` and
    `jax.custom_jvp` are honoured.

    The collectives of `jax.lax` work over the axis `"replica"`, and keep JAX's gradients. A value
    that `jax.ad_checkpoint.checkpoint_name` names can be watched under that name.

    Args:
        fn: A pure function. It may itself be a pytree of tensors, such as an Equinox module.

    Returns:
        A function that adds the op to the current graph. Without any tensor, it just calls `fn`.

    Raises:
        TypeError: If `fn` is not callable.
        ProgramError: From a call, if JAX cannot trace `fn`. The graph is then as it was.

    Examples:
        >>> @xljax.custom_op
        ... def largest(x, count):
        ...     return jnp.sort(x)[-count:]
        >>> with xljax.Ir().main_graph as main:
        ...     y = largest(xljax.variable([3.0, 1.0, 2.0]), count=2)
        >>> with xljax.Session(main.ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [2.0, 3.0]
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
    """Trace a call of `fn`, add its op to the current graph, and return its result as tensors."""
    context = get_current_context()
    with context.graph.ir.transaction():
        try:
            custom, tensors, returned = trace_op(fn, args, kwargs, context.graph)
        except ProgramError:
            # If this Ir lets bfloat16 stand for float32, try again with such operands widened.
            given = fn, args, kwargs
            if not any(map(is_lenient, tensors := pytrees.leaves_of(given))):
                raise
            widened = [fitted(t, dtypes.float32) for t in tensors]
            fn, args, kwargs = pytrees.with_leaves(given, widened)
            custom, tensors, returned = trace_op(fn, args, kwargs, context.graph)
        op = runnable(custom, context.graph.ir, context.settings()).emit(*tensors)
    return pytrees.with_leaves(returned, op.results, pytrees.is_array)


def trace_op(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    graph: Graph | None = None,
) -> tuple[Custom, list[Tensor], Any]:
    """Trace a call of `fn` without adding an op. If `graph` is given, the tensors must be in it.

    Returns:
        The operator, the tensors that are its operands, and the pytree that `fn` returned, which
            has an array in the place of each output.
    """
    context = get_current_context()
    trees = [fn, *args, *kwargs.values()]
    roots = ["self", *pytrees.argument_names(fn, len(args)), *kwargs]
    parameters = [p for tree, root in zip(trees, roots) for p in pytrees.paths_of(tree, root=root)]
    tensors = pytrees.leaves_of(trees)
    for parameter, t in zip(parameters, tensors) if graph else ():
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
    with explained("traced", describe_use(described, tensors, context.source())):
        jaxpr = trace(flat, inputs, context.graph.ir.replication_factor)
        outputs = tuple(TensorSpec(y.shape, y.dtype) for y in jaxpr.out_avals)
    if dropped:
        context.graph.ir._warn(
            f"`{title}` changes `{dropped[0]}`, but only in its own copy of the pytree. Return the "
            "new value, and store it with `trees.assign_`."
        )
    return Custom(title, tuple(parameters), jaxpr, inputs, outputs), tensors, returned[0]
