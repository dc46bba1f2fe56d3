"""Building ops by hand: created, connected by tensor id, and then set up."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import xljax
from popart._internal.ir.constructors import constructors, fitted
from popart._internal.ir.moving import clone_op
from popart._internal.ir.op_names import name_of
from popart._internal.ir.sited_constructors import Site
from popart._internal.ir.tensor import UNSET
from xljax.errors import InternalError, ProgramError
from xljax.ir import settings
from xljax.ir.building.context import get_current_context
from xljax.ir.building.inference import infer_outputs
from xljax.ir.op import Op
from xljax.ir.source import user_source
from xljax.ops.control_flow.operators import Call, Calling, Repeat


class NumInputs:
    def __init__(self, min: int = 0, max: int | None = None) -> None:
        self.min, self.max = min, min if max is None else max


@dataclass
class OperatorIdentifier:
    """An op's label. `opType()` returns its `type`, but only the class decides what the op does."""

    domain: str
    type: str
    version: int
    inputs: NumInputs = field(default_factory=NumInputs)
    outputs: int = 0


class Settings(settings.Settings):
    """Settings that put an op on IPU 0's compute tiles, in the normal phase. `name` is ignored."""

    __slots__ = ()

    def __new__(cls, graph: Any, name: str) -> Self:
        phase = settings.ExecutionContext.Normal
        return super().__new__(cls, settings.Placement(), phase, (), user_source())


def type_of(op: Op) -> str:
    """Return the type that an op was created with or, if it has none, the usual one of its class.

    An op loses the given type when its class changes, as when it is made in-place.
    """
    name = name_of(op.operator)
    return vars(op).get("_given_types", {}).get(name, name.type)


def add_unset_tensor(graph: xljax.Graph, tensor_id: str) -> xljax.Tensor:
    return graph.add_tensor(xljax.Tensor, tensor_id, UNSET, user_source())


def found_or_added(graph: xljax.Graph, tensor_id: str) -> xljax.Tensor:
    """Return the tensor with this id. If there is none, add one that has no info yet."""
    try:
        return graph.get_tensor(tensor_id)
    except ProgramError:
        return add_unset_tensor(graph, tensor_id)


def create(graph: xljax.Graph, class_name: str, /, *args: Any, **kwargs: Any) -> Op:
    """Add an op that is not connected."""
    op = _add(graph, class_name, args, kwargs)
    get_current_context().announce(op)
    return op


def create_connected(
    graph: xljax.Graph,
    class_name: str,
    ins: Mapping[int, str],
    outs: Mapping[int, str],
    /,
    *args: Any,
    **kwargs: Any,
) -> Op:
    """Add an op, with those outputs that do not exist yet. If it raises, nothing is added."""
    with graph.ir.transaction():
        return complete(_add(graph, class_name, args, kwargs), ins, outs)


def complete(op: Op, ins: Mapping[int, str], outs: Mapping[int, str]) -> Op:
    """Connect a new op, set it up and announce it. Call this in the transaction that added it."""
    for index, tensor_id in ins.items():
        connect_input(op, index, tensor_id)
    for index, tensor_id in outs.items():
        connect_output(op, index, found_or_added(op.graph, tensor_id).id)
    _infer(op)
    get_current_context().announce(op)
    return op


def clone(op: Op, graph: xljax.Graph) -> Op:
    new = clone_op(op, graph)
    vars(new)["_given_types"] = vars(op).get("_given_types", {})
    return new


def _add(graph: xljax.Graph, class_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    # PopART's classes differ in where they take these two, and in underscores around names.
    common = (OperatorIdentifier, settings.Settings)
    given = [*args, *kwargs.values()]
    where = [value for value in given if isinstance(value, settings.Settings)]
    if len(where) != 1:
        raise TypeError(f"Creating a {class_name} ({user_source()}) takes one `settings`.")
    operator = constructors()[class_name](
        Site(graph.ir, where[0].placement.ipu),
        *(value for value in args if not isinstance(value, common)),
        **{k.strip("_"): value for k, value in kwargs.items() if not isinstance(value, common)},
    )
    op = graph.add_op(operator, where[0]._replace(source=get_current_context().source()))
    for opid in given:
        if isinstance(opid, OperatorIdentifier):
            vars(op)["_given_types"] = {name_of(operator): opid.type}
    return op


def connect_input(op: Op, index: int, tensor_id: str) -> None:
    tensor = op.graph.get_tensor(tensor_id)
    op.graph.connect(op, index, tensor)
    # A graph input that is declared without a meta shape can still be given a shard.
    parameter = op.parameter_at(index)
    whole = xljax.TensorSpec(tensor.shape, tensor.dtype)
    if tensor.meta_shape and parameter is not None and parameter.spec == whole:
        op.graph.amend(parameter, spec=tensor.spec)


def connect_output(op: Op, index: int, tensor_id: str) -> None:
    tensor = op.graph.get_tensor(tensor_id)
    check_producible(op, tensor)
    operator, old = op.operator, op.output_at(index)
    # Here a call gains an output as soon as its graph does, whereas in PopART this method adds it.
    # So an unused output is replaced.
    if operator.callees and old is not None and not old.consumers and tensor.producer is None:
        if isinstance(operator, Repeat) and index == operator.carried:
            op.graph.amend(op, operator=dataclasses.replace(operator, carried=index + 1))
        op.graph._disconnect_output(op, index)
    op.graph.connect_output(op, index, tensor)
    if (spec := op.operator.result_spec(index)) is not None:
        op.graph.amend(tensor, spec=spec)


def create_output(op: Op, index: int, tensor_id: str) -> None:
    """Connect a new tensor. A name without the graph's id is scoped, and made unique."""
    graph = op.graph
    if not (graph.is_main or tensor_id.startswith(f"{graph.id}/")):
        tensor_id = graph.fresh_tensor_id(tensor_id)
    with graph.ir.transaction():
        connect_output(op, index, add_unset_tensor(graph, tensor_id).id)


def check_producible(op: Op, tensor: xljax.Tensor) -> None:
    if isinstance(tensor, xljax.Variable | xljax.Constant):
        raise InternalError(f"{tensor.describe()} holds data, so {op.describe()} cannot make it.")


def set_up(op: Op) -> None:
    """Overwrite the outputs' info with what follows from the inputs', or from the called graph."""
    if isinstance(op.operator, Calling):  # its inputs may be incomplete until it is compiled
        count = len(op.outputs) if isinstance(op.operator, Call) else None
        op.graph._set_result_specs(op, op.operator.result_specs()[:count])
    else:
        _infer(op)


def _infer(op: Op) -> None:
    operator = op.operator
    if operator.optional and not operator.callees:
        op.inputs += [None] * (len(operator.operands) - len(op.inputs))
    for index, tensor in enumerate(op.inputs):
        if tensor is None and operator.operand_name(index) not in operator.optional:
            raise ProgramError(f"Input {index} of {op.describe()} is not connected.")
        if tensor is not None and tensor.spec is UNSET:
            raise ProgramError(f"The input `{tensor.id}` of {op.describe()} has no info yet.")
    try:
        operator = fitted(operator, op.inputs)
        count = len(infer_outputs(operator, op.inputs, op.source))
    except (TypeError, ValueError) as error:
        raise ProgramError(f"The inputs do not fit {op.describe()}: {error}") from None
    if len(op.outputs) > count:
        raise ProgramError(f"{op.describe()} has no output {len(op.outputs) - 1}.")
    op.graph.amend(op, operator=operator)
    op.graph.infer(op)
