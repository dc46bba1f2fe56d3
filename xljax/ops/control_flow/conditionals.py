"""Running one of two graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xljax.ir.building.context import in_transaction
from xljax.ir.graph import Graph
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.control_flow.arguments import InputsDict, bind, by_reference, is_tree
from xljax.ops.control_flow.calls import adapted
from xljax.ops.control_flow.operators import Conditional
from xljax.ops.control_flow.sites import ConditionalSiteInfo


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Any = None,
    else_inputs: Any = None,
    then_inputs_dict: InputsDict | None = None,
    else_inputs_dict: InputsDict | None = None,
) -> tuple[Tensor, ...]:
    """Run `then_branch` if `cond` is true and `else_branch` otherwise, and return the outputs.

    Each replica decides for itself, and the branch that it takes runs as in `call`. So the inputs
    that this branch takes by reference are copied back, and the other branch changes nothing. A
    tensor, or overlapping views of it, may be passed to both.

    Args:
        cond: A boolean or integer tensor with one element.
        then_branch: The graph to run if `cond` is true.
        else_branch: The graph to run otherwise. Its outputs must match those of `then_branch` in
            number, shape and dtype.
        then_inputs: A list of tensors, pytrees of tensors or host data for the first inputs of
            `then_branch`. One tensor or pytree needs no list.
        else_inputs: The same for `else_branch`.
        then_inputs_dict: The values of the other inputs of `then_branch`.
        else_inputs_dict: The same for `else_branch`.

    Returns:
        A tuple with a copy of each output of the branch that ran.

    Raises:
        TypeError: If `cond` is not a tensor, or a branch is not a Graph.
        ValueError: If a branch is given too few or too many inputs, or has more outputs than the
            other.
        ProgramError: If `cond` is not one boolean or integer, a shape or dtype does not match, or
            one branch takes a tensor by reference twice.

    Examples:
        >>> def count(steps: xljax.TensorByRef):
        ...     steps += 1
        >>> with xljax.Ir().main_graph as main:
        ...     steps = xljax.variable(0)
        ...     update, skip = main.ir.create_graph(count, steps), main.ir.create_empty_graph()
        ...     _ = ops.conditional(xljax.constant(True), update, skip, [steps])
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> int(session.get_tensor_data(steps))
        1
    """
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs


@in_transaction
def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Any = None,
    else_inputs: Any = None,
    then_inputs_dict: InputsDict | None = None,
    else_inputs_dict: InputsDict | None = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """Run one of two graphs as `conditional` does, with the same errors, and return the call site.

    Args:
        cond: A boolean or integer tensor with one element.
        then_branch: The graph to run if `cond` is true.
        else_branch: The graph to run otherwise, whose outputs must match those of `then_branch`.
        then_inputs: A list of values for the first inputs of `then_branch`.
        else_inputs: The same for `else_branch`.
        then_inputs_dict: The values for the other inputs of `then_branch`, keyed by those inputs.
        else_inputs_dict: The same for `else_branch`.
        check_inputs: It has no effect: the inputs are always checked.

    Returns:
        The call site, which has the `outputs` and relates the branches' tensors to the caller's.
    """
    require(cond=cond)
    first = _bind_branch(then_branch, then_inputs, then_inputs_dict)
    second = _bind_branch(else_branch, else_inputs, else_inputs_dict)
    then_branch = adapted(then_branch, outputs=else_branch.outputs)
    else_branch = adapted(else_branch, outputs=then_branch.outputs)
    modified = [1 + index for index in by_reference(then_branch, first)]
    modified += [1 + len(first) + index for index in by_reference(else_branch, second)]
    operator = Conditional(then_branch, else_branch, len(first), modified=tuple(modified))
    return ConditionalSiteInfo(operator.emit(cond, *first, *second))


def _bind_branch(branch: Graph, inputs: Any, inputs_dict: InputsDict | None) -> list[Tensor]:
    if inputs is None:
        inputs = []
    elif isinstance(inputs, Tensor) or (not isinstance(inputs, Sequence) and is_tree(inputs)):
        inputs = [inputs]
    return bind(branch, inputs, inputs_dict)
