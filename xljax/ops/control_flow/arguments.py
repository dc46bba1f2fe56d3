"""Matching what a caller passes with a graph's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from typing import Any, TypeAlias

import jax

from xljax.errors import ProgramError
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand, undone
from xljax.ir.building.context import get_current_context, get_current_graph, in_sequence
from xljax.ir.building.promotion import fitted, fitted_result, needs_cast
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops.var_updates.copy import CopyVarUpdate

InputsDict: TypeAlias = Mapping[Tensor, Any]
"""A called graph's inputs, each with the caller's tensor or host data for it."""


def bind(graph: Graph, positional: Iterable[Any], named: InputsDict | None) -> list[Tensor]:
    """Return the argument for each input of `graph`, as a tensor of the current graph."""
    values = match_inputs(graph, positional, named)
    return [as_argument(parameter, value) for parameter, value in zip(graph.inputs, values)]


def match_inputs(graph: Graph, positional: Iterable[Any], named: InputsDict | None) -> list[Any]:
    """Return the value that is given for each input of `graph`."""
    where = f"({get_current_context().source()})"
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph {where}, but got {graph!r}. Use `ir.create_graph`.")
    if graph.ir is not get_current_graph().ir:
        raise ValueError(f"{graph.describe()} belongs to another Ir {where}.")
    if graph.ir._graphs.get(graph.id) is not graph:
        raise undone(graph.describe())
    if graph.is_main:
        raise ValueError(f"The main graph cannot be called {where}.")
    where = f"{graph.describe()} {where}"

    values = [value for item in positional for value in _flattened(item)]
    if len(values) > len(graph.inputs):
        raise ValueError(
            f"Too many inputs have been provided to {where}: "
            f"it takes {len(graph.inputs)}, but got {len(values)}."
        )
    given = dict(zip(graph.inputs, values))
    parameters = set(graph.inputs)
    for parameter, value in (named or {}).items():
        if not isinstance(parameter, Tensor) or parameter not in parameters:
            raise ValueError(
                f"The key {parameter!r} of `inputs_dict` is not in the called graph's inputs, "
                f"for {where}."
            )
        if parameter in given:
            raise ValueError(
                f"Graph input tensor is specified twice, by position and in `inputs_dict`: "
                f"{parameter.describe()} of {where}."
            )
        given[parameter] = value
    if missing := [t.describe() for t in graph.inputs if t not in given]:
        raise ValueError(
            f"Not enough inputs have been provided to {where}. Missing: {', '.join(missing)}."
        )
    return [given[parameter] for parameter in graph.inputs]


def by_reference(graph: Graph, arguments: Sequence[Tensor]) -> tuple[int, ...]:
    """Return the indices of the inputs that are copied back to their arguments."""
    first_index: dict[Tensor, int] = {}
    for index, (parameter, argument) in enumerate(zip(graph.inputs, arguments)):
        if parameter in graph._by_ref_inputs and first_index.setdefault(argument, index) != index:
            raise ProgramError(
                f"{argument.describe()} is passed by reference twice to {graph.describe()} "
                f"({get_current_context().source()}), so one copy's writes would be lost."
            )
    return tuple(first_index.values())


@contextlib.contextmanager
def with_stand_ins(graph: Graph, arguments: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the arguments to pass to `graph`, with stand-ins for some by-reference ones.

    A stand-in is a cast between bfloat16 and float32, to the dtype of the graph's input. After the
    block, each is cast back and written to the caller's tensor.
    """
    dtypes = {index: graph.inputs[index].dtype for index in by_reference(graph, arguments)}
    mixed = [index for index, dtype in dtypes.items() if needs_cast(arguments[index], dtype)]
    with in_sequence() if mixed else contextlib.nullcontext():
        passed = [fitted_result(t, dtypes[i]) if i in mixed else t for i, t in enumerate(arguments)]
        yield passed
        for index in mixed:
            copy_back(passed[index], arguments[index])


def copy_back(stand_in: Tensor, target: Tensor) -> Op:
    """Overwrite `target` with the cast passed in its place. Return the op that reads the cast."""
    value = fitted_result(stand_in, target.dtype)
    CopyVarUpdate(in_place=True).emit(target, value)
    assert value.producer is not None
    return value.producer


def _flattened(item: Any) -> Iterable[Any]:
    if is_tree(item):
        return pytrees.leaves_of(item)
    is_one_value = hasattr(item, "shape") or isinstance(item, str) or not isinstance(item, Iterable)
    return [item] if is_one_value else item


def is_tree(item: Any) -> bool:
    """Return whether an argument is a pytree, such as a model, whose tensors are the inputs."""
    if isinstance(item, Iterator | ValuesView):
        return False  # JAX warns if it is asked about these
    if pytrees.leaves_of(item, lambda leaf: isinstance(leaf, RemoteBuffer | Stream)):
        return True  # a tree drops these leaves, since a graph needs no input for them
    if isinstance(item, list | tuple):
        return any(map(_is_only_in_trees, item))
    if isinstance(item, dict):
        return not any(isinstance(key, Tensor) for key in item)
    return item is not None and not jax.tree_util.all_leaves([item])


def _is_only_in_trees(part: Any) -> bool:
    """Return whether an item of a list is neither a tensor nor host data for one."""
    if isinstance(part, Tensor):
        return False
    return part is None or isinstance(part, str) or callable(part) or bool(pytrees.leaves_of(part))


def as_argument(parameter: Tensor, value: Any) -> Tensor:
    """Return the value for a graph's input as a tensor of the current graph."""
    if not isinstance(value, Tensor):
        return constant(value, parameter.dtype, parameter.name)
    check_operand(get_current_graph(), f"The argument for `{parameter.name}`,", value)
    return value if parameter in parameter.graph._by_ref_inputs else fitted(value, parameter.dtype)
