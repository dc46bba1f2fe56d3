"""Python functions as graphs: their tensor arguments become inputs, their results outputs."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from xljax.ir import dtypes
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context
from xljax.ir.building.module import Module
from xljax.ir.building.signatures import signature_of
from xljax.ir.spec import TensorSpec, declared_spec
from xljax.ir.tensor import Tensor, TensorByRef

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.ir import Ir


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph, which each call of the graph must then supply.

    Args:
        shape: The input's shape.
        dtype: The type of its elements.
        name: The tensor's name.
        by_ref: Whether in-place ops on the input change the caller's tensor, and not a copy.
        meta_shape: If the input is one replica's shard of a tensor, the shape of the whole.

    Returns:
        The tensor that stands for the input inside the graph.

    Raises:
        TypeError: The shape is not a sequence of integers.
        ValueError: A size is negative, or the dtype is unknown.

    Examples:
        >>> with xljax.Ir().create_empty_graph("row_sums") as graph:
        ...     x = xljax.graph_input((2, 3), xljax.float32, "x")
        ...     xljax.graph_output(ops.sum(x, axis=1))
        >>> [t.shape for t in graph.inputs + graph.outputs]
        [(2, 3), (2,)]
    """
    context = get_current_context()
    spec = declared_spec(shape, dtype, meta_shape)
    tensor = context.graph.add_input(name, spec, context.source(), context.scope)
    if by_ref:
        context.graph._by_ref_inputs.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Append `t` to the outputs of the current graph. See `graph_input` for an example.

    Raises:
        TypeError: `t` is not a tensor.
        ValueError: It belongs to another graph.
    """
    graph = get_current_context().graph
    check_operand(graph, "output", t)
    graph.add_output(t)


def build_graph(ir: Ir, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
    """Run `fn` once inside a new graph. If it raises, the Ir is as it was."""
    if isinstance(fn, Module):
        name, signature = type(fn).__qualname__, signature_of(fn.build)
    elif callable(fn) and hasattr(fn, "__qualname__"):
        name, signature = fn.__qualname__, signature_of(fn)
    else:
        raise TypeError(f"A graph is built from a function or a Module, not from {fn!r}.")
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"The arguments ({get_current_context().source()}) do not fit "
            f"`{name}{signature}`: {error}."
        ) from None
    bound.apply_defaults()

    with ir.transaction(), ir.create_empty_graph(name.replace(".<locals>", "")) as graph:
        for parameter, value in bound.arguments.items():
            bound.arguments[parameter] = _to_inputs(signature.parameters[parameter], value)
        for output in _to_outputs(name, fn(*bound.args, **bound.kwargs)):
            graph_output(output)
    return graph


def _to_inputs(parameter: inspect.Parameter, value: Any) -> Any:
    """Return an argument with new graph inputs in place of its tensors and specs."""

    def new_input(name: str, like: Tensor | TensorSpec) -> Tensor:
        spec = like.spec if isinstance(like, Tensor) else like
        return graph_input(**spec, name=name, by_ref=_is_by_ref(parameter.annotation))

    if isinstance(value, Tensor | TensorSpec):
        return new_input(parameter.name, value)
    if parameter.kind is parameter.VAR_KEYWORD:
        named = value
    elif isinstance(value, list | tuple):
        named = {f"{parameter.name}_{index}": item for index, item in enumerate(value)}
    else:
        return value

    are_tensors = [isinstance(item, Tensor | TensorSpec) for item in named.values()]
    if not any(are_tensors):
        return value
    if not all(are_tensors):
        raise TypeError(
            f"The argument `{parameter.name}` ({get_current_context().source()}) mixes tensors "
            "with other values. Pass them in separate parameters."
        )
    inputs = {name: new_input(name, item) for name, item in named.items()}
    return inputs if parameter.kind is parameter.VAR_KEYWORD else list(inputs.values())


def _is_by_ref(annotation: Any) -> bool:
    if isinstance(annotation, typing.ForwardRef):
        # Python 3.14 sets aside the parts that it could evaluate, and leaves placeholders.
        parts = getattr(annotation, "__extra_names__", None) or {}
        return any(map(_is_by_ref, (annotation.__forward_arg__, *parts.values())))
    if isinstance(annotation, str):
        return bool(re.search(rf"\b{TensorByRef.__name__}\b", annotation))
    return annotation is TensorByRef or any(map(_is_by_ref, typing.get_args(annotation)))


def _to_outputs(name: str, returned: Any) -> list[Tensor]:
    if returned is None:
        return []
    several = isinstance(returned, Iterable) and getattr(returned, "shape", None) != ()
    outputs = list(returned) if several else [returned]
    for output in outputs:
        if not isinstance(output, Tensor):
            inside = f" in a {type(returned).__name__}" if several else ""
            raise ValueError(
                f"A graph's function must return None, a Tensor or a flat iterable of Tensors, but "
                f"`{name}` ({get_current_context().source()}) gave a {type(output).__name__}"
                f"{inside}. For other results, such as a dict, use `trees.create_graph`."
            )
    return outputs
