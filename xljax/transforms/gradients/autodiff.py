"""Reverse-mode differentiation of graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from xljax.analysis.checks.nesting import check_nesting
from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require_choice
from xljax.ops.control_flow.operators import Call
from xljax.ops.custom import OpenedCall
from xljax.transforms.gradients.backward import Backward
from xljax.transforms.gradients.info import GradGraphInfo
from xljax.transforms.gradients.modes import CollectiveGradients, warn_of_mixing
from xljax.transforms.gradients.replay import check_not_modifying


@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: Literal[False] = False,
    collectives: CollectiveGradients = "popxl",
) -> GradGraphInfo: ...


@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    *,
    return_all_grad_graphs: Literal[True],
    collectives: CollectiveGradients = "popxl",
) -> dict[Graph, GradGraphInfo]: ...


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
    collectives: CollectiveGradients = "popxl",
) -> GradGraphInfo | dict[Graph, GradGraphInfo]:
    """Build a graph that computes the gradients of `graph`.

    The new graph takes the provided gradients and then the forward values that it needs, sorted
    by id. Those that are not yet inputs or outputs of `graph` are **appended to its outputs**,
    at existing call sites too. It returns the required gradients, in the order given. If
    `autodiff` raises, no graph has changed.

    Args:
        graph: The forward graph. It may hold views, but no op that overwrites a tensor.
        grads_provided: The tensors of `graph` whose gradients are passed in. By default, these are
            all its outputs.
        grads_required: The tensors of `graph` whose gradients are returned. By default, these are
            all its inputs.
        called_graphs_grad_info: For some graphs that `graph` calls, the gradients to use instead
            of deriving them.
        return_all_grad_graphs: Whether to return the gradients of the called graphs too.
        collectives: `"popxl"` gives collectives PopXL's gradients. `"exact"` gives them their
            transposes, so that each replica gets the derivative of the sum of all replicas' losses
            by its own inputs. The two `identical` all-reduces count a repeated loss once in both
            modes, and mixing them with an exact sum or gather over the same group gives a warning.
            A supplied gradient keeps the mode that it was derived in.

    Returns:
        A `GradGraphInfo` or, with `return_all_grad_graphs`, a dict of them by forward graph.

    Raises:
        ProgramError: If no gradient is required, no gradient reaches a required tensor, a listed
            tensor is not in `graph`, an op overwrites a tensor, or a supplied gradient does not
            belong to its graph.
        TypeError: If `graph` is not a Graph, a single tensor is given in place of a list, or
            `called_graphs_grad_info` is not a dict.
        ValueError: If `collectives` is neither mode.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     x = xljax.variable(3.0)
        ...     square = main.ir.create_graph(lambda x: x * x, x)
        ...     info = transforms.autodiff(square)
        ...     site = ops.call_with_info(square, x)
        ...     (dx,) = ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))
        >>> with xljax.Session(main.ir, watch=[dx]) as session:
        ...     _ = session.run()
        >>> float(session.watched[dx])
        6.0
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"`autodiff` takes a Graph, but got {graph!r}. Use `ir.create_graph`.")
    require_choice("collectives", collectives, CollectiveGradients)
    provided = _listed(graph, "grads_provided", grads_provided, graph.outputs)
    required = _listed(graph, "grads_required", grads_required, graph.inputs)
    if not required:
        raise ProgramError(
            f"No gradient of {graph.describe()} is required ({get_current_context().source()})."
        )
    supplied: Any = called_graphs_grad_info or {}
    if isinstance(supplied, Iterator):  # pairs, as from `zip`, which the check would use up
        supplied = [*supplied]
    if isinstance(supplied, GradGraphInfo) or any(isinstance(x, GradGraphInfo) for x in supplied):
        raise TypeError(
            f"`called_graphs_grad_info` ({get_current_context().source()}) takes a dict from each "
            "called graph to its GradGraphInfo, such as `{info.forward_graph: info}`."
        )
    infos = derive(graph, provided, required, supplied, exact=True, collectives=collectives)
    return infos if return_all_grad_graphs else infos[graph]


def derive(
    graph: Graph,
    provided: Sequence[Tensor],
    required: Sequence[Tensor],
    supplied: Mapping[Graph, GradGraphInfo],
    *,
    exact: bool,
    collectives: CollectiveGradients = "popxl",
) -> dict[Graph, GradGraphInfo]:
    """Return the gradients of a graph and its callees. See `Backward.build` for `exact`."""
    check_nesting(graph)
    infos = dict(supplied)

    def differentiate(forward: Graph) -> Backward:
        check_not_modifying(forward)
        # As in PopXL, every called graph is differentiated. Loops and branches are differentiated
        # only if a gradient reaches them.
        for op in forward.ops:
            if isinstance(op.operator, Call) and not isinstance(op.operator, OpenedCall):
                info_of(op.operator.graph)
        return Backward(forward, info_of, collectives)

    def info_of(callee: Graph) -> GradGraphInfo:
        if callee not in infos:
            if not callee.safe_to_differentiate:
                raise ProgramError(
                    f"{callee.describe()} has been marked as unsafe to autodiff. "
                    "Supply its gradient in `called_graphs_grad_info`."
                )
            outputs = list(dict.fromkeys(callee.outputs))
            infos[callee] = differentiate(callee).build(outputs, callee.inputs, exact=False)
        return _checked(infos[callee], callee)

    with graph.ir.transaction():
        infos[graph] = differentiate(graph).build(provided, required, exact=exact)
        warn_of_mixing(infos[graph]._crossed)
    return infos


def _checked(info: GradGraphInfo, callee: Graph) -> GradGraphInfo:
    """Return a callee's gradient, or raise if using it would drop or mix up gradients."""
    if not isinstance(info, GradGraphInfo) or info.forward_graph is not callee:
        problem = "is not a GradGraphInfo of that graph"
    elif info.expected_outputs and info.graph.output_at(len(info.expected_outputs) - 1) is None:
        problem = f"lists outputs that have been removed from {info.graph.describe()}"
    else:
        return info
    raise ProgramError(
        f"The entry for {callee.describe()} in `called_graphs_grad_info` "
        f"({get_current_context().source()}) {problem}."
    )


def _listed(
    graph: Graph, parameter: str, tensors: Iterable[Tensor] | None, default: Iterable[Tensor]
) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(
            f"`{parameter}` ({get_current_context().source()}) takes a list, "
            f"but got just {tensors.describe()}."
        )
    listed = list(default if tensors is None else tensors)
    for t in listed:
        if t not in graph:
            raise ProgramError(
                f"`{parameter}` ({get_current_context().source()}) lists {t.describe()}, which is "
                f"not in {graph.describe()}. Use the graph's own tensors, not a caller's."
            )
    return listed
