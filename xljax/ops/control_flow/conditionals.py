"""Running one of two graphs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from xljax.ir.building.context import get_current_context, in_transaction
from xljax.ir.graph import Graph
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require
from xljax.ops.control_flow.arguments import InputsDict, bind
from xljax.ops.control_flow.operators import Conditional
from xljax.ops.control_flow.sites import ConditionalSiteInfo


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict | None = None,
    else_inputs_dict: InputsDict | None = None,
) -> tuple[Tensor, ...]:
    """Call `then_branch` if `cond` is true and else `else_branch`, and return its outputs.

    Each replica decides for itself. The branches take their inputs by value, as for `call`, and
    their outputs must match in shape and dtype.
    """
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs


@in_transaction
def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict | None = None,
    else_inputs_dict: InputsDict | None = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """Run one of two graphs as `conditional` does, and return the call site instead of the outputs.

    The inputs are always checked, whatever `check_inputs` says.
    """
    require(cond=cond)
    first = _bind_branch(then_branch, then_inputs, then_inputs_dict)
    second = _bind_branch(else_branch, else_inputs, else_inputs_dict)
    operator = Conditional(then_branch, else_branch, len(first))
    return ConditionalSiteInfo(operator.emit(cond, *first, *second))


def _bind_branch(branch: Graph, inputs: Any, inputs_dict: InputsDict | None) -> list[Tensor]:
    if inputs is None or isinstance(inputs, Tensor):
        inputs = [] if inputs is None else [inputs]
    arguments = bind(branch, inputs, inputs_dict)
    for parameter in branch._by_ref_inputs:
        raise NotImplementedError(
            f"A branch of `conditional` ({get_current_context().source()}) cannot take "
            f"{parameter.describe()} by reference. Return the new value instead."
        )
    return arguments
