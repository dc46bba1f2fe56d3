"""Building ops by hand: created, connected by tensor id, and then set up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import xljax
from popart._internal.ir.constructors import constructors, fitted
from popart._internal.ir.op_names import name_of
from popart._internal.ir.tensor import UNSET
from xljax.errors import InternalError, ProgramError
from xljax.ir import settings
from xljax.ir.context import get_current_context
from xljax.ir.inference import infer_outputs
from xljax.ir.op import Op
from xljax.ir.source import user_source


class NumInputs:
    def __init__(self, min: int = 0, max: int | None = None) -> None:
        self.min, self.max = min, min if max is None else max


@dataclass
class OperatorIdentifier:
    """A label. Only `type` shows, as `opType()`: what an op does follows from its class."""

    domain: str
    type: str
    version: int
    inputs: NumInputs = field(default_factory=NumInputs)
    outputs: int = 0


class Settings(settings.Settings):
    """IPU 0's compute tiles, during a run. The name is a hint: messages give the caller's line."""

    __slots__ = ()

    def __new__(cls, graph: Any, name: str) -> Self:
        phase = settings.ExecutionContext.Normal
        return super().__new__(cls, settings.Placement(), phase, (), user_source())


def type_of(op: Op) -> str:
    """Return the type that an op was given, unless its class has changed, and else the usual."""
    name = name_of(op.operator)
    return vars(op).get("_given_types", {}).get(name, name.type)


def add_unset_tensor(graph: xljax.Graph, tensor_id: str) -> xljax.Tensor:
    return graph.add_tensor(xljax.Tensor, tensor_id, UNSET, user_source())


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
    op, created = _add(graph, class_name, args, kwargs), []
    try:
        for index, tensor_id in ins.items():
            connect_input(op, index, tensor_id)
        for index, tensor_id in outs.items():
            try:
                graph.get_tensor(tensor_id)
            except ProgramError:
                created.append(add_unset_tensor(graph, tensor_id))
            connect_output(op, index, tensor_id)
        set_up(op)
    except Exception:
        graph.erase(op)
        for tensor in created:
            graph.remove_tensor(tensor)
        raise
    get_current_context().announce(op)
    return op


def _add(graph: xljax.Graph, class_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    # PopART's classes differ in where they take these two, and in underscores around names.
    common = (OperatorIdentifier, settings.Settings)
    given = [*args, *kwargs.values()]
    where = [value for value in given if isinstance(value, settings.Settings)]
    if len(where) != 1:
        raise TypeError(f"Creating a {class_name} ({user_source()}) takes one `settings`.")
    operator = constructors()[class_name](
        *(value for value in args if not isinstance(value, common)),
        **{k.strip("_"): value for k, value in kwargs.items() if not isinstance(value, common)},
    )
    op = graph.add_op(operator, where[0]._replace(source=get_current_context().source()))
    for opid in given:
        if isinstance(opid, OperatorIdentifier):
            vars(op)["_given_types"] = {name_of(operator): opid.type}
    return op


def connect_input(op: Op, index: int, tensor_id: str) -> None:
    op.graph.connect(op, _index(op, index), op.graph.get_tensor(tensor_id))


def connect_output(op: Op, index: int, tensor_id: str) -> None:
    tensor = op.graph.get_tensor(tensor_id)
    if isinstance(tensor, xljax.Variable | xljax.Constant):
        raise InternalError(f"{tensor.describe()} holds data, so {op.describe()} cannot make it.")
    op.graph.connect_output(op, _index(op, index), tensor)


def _index(op: Op, index: int) -> int:
    if index < 0:
        raise InternalError(f"{op.describe()} has no index {index}.")
    return index


def set_up(op: Op) -> None:
    """Overwrite the outputs' info with what follows from the inputs'."""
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
    op.operator = operator
    op.graph.infer(op)
