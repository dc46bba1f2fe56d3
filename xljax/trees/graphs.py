"""Graphs and gradients of functions that take and return pytrees."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from xljax import ops
from xljax.errors import ProgramError
from xljax.ir.aliasing import written_among
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context, get_ir, in_sequence, in_transaction
from xljax.ir.building.from_functions import graph_input, graph_output
from xljax.ir.graph import Graph
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require_choice
from xljax.transforms.gradients.autodiff import derive
from xljax.transforms.gradients.modes import CollectiveGradients


def create_graph(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """Return a new graph of the current Ir, built from a function of pytrees.

    The tensors and TensorSpecs in the arguments become the inputs, in the order given, and the
    tensors in the result become the outputs. `ops.call`, `ops.repeat` and `ops.conditional` take
    the same pytrees, and pair their tensors with the inputs in order. As in Python, an input that
    `fn` overwrites is passed by reference.

    Args:
        fn: The function, which is called once to add the graph's ops.
        args: Its positional arguments. Leaves other than tensors and TensorSpecs reach it as they
            are.
        kwargs: Its keyword arguments, which are treated in the same way.

    Raises:
        TypeError: If `fn` is not callable.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     params = trees.variables({"w": np.ones((4, 2)), "b": np.zeros(2)}, "layer")
        ...     x = xljax.constant(np.ones((3, 4)))
        ...     graph = trees.create_graph(lambda p, x: x @ p["w"] + p["b"], params, x)
        ...     (y,) = ops.call(graph, params, x)
        >>> [t.name for t in graph.inputs], y.shape
        (['p.b', 'p.w', 'x'], (3, 2))
    """
    return _build(fn, args, kwargs)[0]


def value_and_grad(
    fn: Callable[..., Any], has_aux: bool = False, collectives: CollectiveGradients = "popxl"
) -> Callable[..., Any]:
    """Return a function that adds `fn` and its gradient to the current graph, as JAX's does.

    Each call makes a graph of `fn`, applies `transforms.autodiff`, and calls both graphs. The
    gradient is taken with respect to the first argument.

    Args:
        fn: A function of pytrees of tensors, made of any ops, that returns a scalar.
        has_aux: Whether it returns a pair instead: the scalar, and a pytree of other results.
        collectives: Which gradients collectives get, `"popxl"` or `"exact"`, as for `autodiff`.

    Returns:
        A function that takes the arguments of `fn`, and returns the result of `fn` and a pytree
            like the first argument. That pytree holds the gradient of each floating-point tensor,
            which is zero if the result does not depend on it, and None for all other leaves.

    Raises:
        ValueError: If `collectives` is neither mode.
        TypeError: From a call, if the first argument holds no floating-point tensor, or `fn` does
            not return a floating-point scalar.
        ProgramError: From a call, if no gradient reaches the first argument, or `autodiff` refuses
            the graph.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     params = trees.variables({"w": np.array([1.0, 2.0])}, "model")
        ...     loss, grads = trees.value_and_grad(lambda p: ops.sum(p["w"] * p["w"]))(params)
        >>> with xljax.Session(main.ir, watch=[loss, grads["w"]]) as session:
        ...     _ = session.run()
        >>> float(session.watched[loss]), session.watched[grads["w"]].tolist()
        (5.0, [2.0, 4.0])
    """
    require_choice("collectives", collectives, CollectiveGradients)

    @functools.wraps(fn, updated=())
    @in_transaction
    def with_gradient(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        context = get_current_context()
        where = f"`{pytrees.name_of(fn)}` ({context.source()})"
        arguments = pytrees.leaves_of([params, *args, *kwargs.values()])
        for t in arguments:
            check_operand(context.graph, "The argument", t)
        if not pytrees.leaves_of(params, pytrees.is_inexact_tensor):
            raise TypeError(
                f"The first argument of {where} holds no floating-point tensor to differentiate. "
                "Make its arrays variables with `trees.variables`."
            )
        graph, result = _build(fn, (params, *args), kwargs)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        loss = result[0] if has_aux and is_pair else result
        if has_aux != is_pair or not pytrees.is_inexact_tensor(loss) or loss.shape:
            wanted = "a floating-point scalar" + " and one other result" * has_aux
            raise TypeError(f"{where} must return {wanted}, but gives {result!r:.200}.")
        count, own = len(graph.outputs), graph.inputs[: len(pytrees.leaves_of(params))]
        varied = [*filter(pytrees.is_inexact_tensor, own)]
        info = derive(graph, [loss], varied, {}, exact=False, collectives=collectives)[graph]
        if not info.outputs:
            raise ProgramError(f"No gradient of {where} reaches its first argument.")
        with in_sequence():  # so that an update which takes the gradients follows both calls
            site = ops.call_with_info(graph, *arguments)
            dxs = ops.call(info.graph, 1, inputs_dict=info.inputs_dict(site))
        reached = dict(zip(info.outputs, dxs))
        grads = [reached[t] if t in reached else ops.init(**t.spec) for t in varied]
        return (
            pytrees.with_leaves(result, site.outputs[:count]),
            pytrees.only_leaves(params, grads, pytrees.is_inexact_tensor),
        )

    return with_gradient


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | TensorSpec)


def _is_lost_update(callers: Any, new: Any) -> bool:
    """Return whether a function seems to have replaced a leaf to update its caller's tensor."""
    if not isinstance(new, Tensor) or (new.producer and new.producer.operator.writes):
        return False
    return not new.consumers or (isinstance(callers, Variable) and callers.spec == new.spec)


def _build(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Graph, Any]:
    """Return the graph of a function, and what the function returned."""

    def as_inputs(tree: Any, root: str) -> Any:
        leaves = pytrees.leaves_of(tree, _is_input)
        inputs = [
            graph_input(**getattr(leaf, "spec", leaf), name=path)
            for leaf, path in zip(leaves, pytrees.paths_of(tree, _is_input, root))
        ]
        return pytrees.with_leaves(tree, inputs, _is_input) if inputs else tree

    if not callable(fn):
        raise TypeError(f"A graph is built from a function, not from {fn!r:.60}.")
    ir = get_ir()
    with ir.transaction(), ir.create_empty_graph(pytrees.name_of(fn)) as graph:
        roots = [*pytrees.argument_names(fn, len(args)), *kwargs]
        given = [*args, *kwargs.values()]
        trees = [*map(as_inputs, given, roots)]
        originals = [*map(pytrees.by_place, trees)]
        result = fn(*trees[: len(args)], **dict(zip(kwargs, trees[len(args) :])))
        for root, callers, tree, before in zip(
            roots, map(pytrees.by_place, given), trees, originals
        ):
            for place, new in pytrees.replaced_leaves(before, tree, result).items():
                if _is_lost_update(callers.get(place), new):
                    new._rebinding_message = None  # one warning is enough for `tree["w"] -= x`
                    ir._warn(
                        f"`{pytrees.name_of(fn)}` assigns to `{place.name(root)}`, which "
                        "changes only its own copy of the pytree. To overwrite the caller's "
                        "tensor, use `trees.assign_`."
                    )
        for t in pytrees.leaves_of(result):
            graph_output(t)
    graph._by_ref_inputs.update(written_among(graph.inputs, graph))
    return graph, result
