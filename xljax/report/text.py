"""Graphs as text that reads like the program which built them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xljax.ir import dtypes
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.settings import ExecutionContext
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.collectives.transport import Groups
from xljax.ops.control_flow.operators import Calling
from xljax.ops.copies import Init, Move
from xljax.ops.exchange import Exchange, MultiExchange, Transfer, transfers_of
from xljax.report.words import one_line
from xljax.transforms.gradients.operators import AddN, Grad, Unstack

_INDENT = "    "
_IMPLIED = {"in_place", "modified", "carried", "then_count", "reason"}


def format_ir(ir: Ir) -> str:
    """Return all graphs as functions, the main one last."""
    header = f"# replicas: {ir.replication_factor}, host transfers: {ir.num_host_transfers}"
    return "\n\n".join([header, *map(format_graph, (*ir.graphs[1:], ir.main_graph))])


def format_graph(graph: Graph) -> str:
    """Return a graph as a function, with its ops in program order."""
    parameters = (
        f"{t.name}: {t.spec}" + " by ref" * (t in graph._by_ref_inputs) for t in graph.inputs
    )
    lines = [_declaration(t) for t in (*graph.variables, *graph.constants) if not is_literal(t)]
    for contexts, block in itertools.groupby(in_program_order(graph), _contexts):
        statements = [line for op in block for line in _statement(op)]
        lines += [f"with {contexts}:", *_indented(statements)] if contexts else statements
    if graph.outputs:
        lines.append(f"return {', '.join(map(operand_text, graph.outputs))}")
    signature = f"def {graph.id or 'main'}({', '.join(parameters)}):"
    return "\n".join([signature, *_indented(lines or ["pass"])])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (_INDENT + line for line in lines)


def _declaration(t: Tensor) -> str:
    slot = t.remote_slot if isinstance(t, Variable) else None
    if slot is not None:
        return f"{t.name}: {t.spec} = remote_variable({_value(slot.buffer)}, {slot.offset})"
    return f"{t.name}: {t.spec} = {'variable' if isinstance(t, Variable) else 'constant'}(...)"


def is_literal(t: Tensor) -> bool:
    """Return whether a tensor is a constant that shows as a number."""
    return isinstance(t, Constant) and not t.shape and not t.dtype.is_float8


def in_program_order(graph: Graph) -> list[Op]:
    """Return the ops to show. Unlike a schedule, this exists for an invalid graph too."""
    implied = implied_ops(graph.ops)
    shown = (op for op in graph.ops if op not in implied)
    return sorted(shown, key=lambda op: (op.phase, op.position))


def implied_ops(ops: Iterable[Op]) -> set[Op]:
    """Return the `Init` ops that the loads among some ops made for themselves."""
    destinations = (
        op.input_at(transfer.first_input)
        for op in ops
        for transfer in transfers_of(op)
        if transfer.operator.loads and not transfer.operator.in_place
    )
    producers = (t.producer for t in destinations if t is not None and len(t.consumers) == 1)
    return {op for op in producers if op is not None and isinstance(op.operator, Init)}


def buffer_name(buffer: RemoteBuffer) -> str:
    """Return what to call a remote buffer, which has no name of its own."""
    return f"buffer_{buffer.remote_buffer_id}"


def _contexts(op: Op) -> str:
    phase = [f"execution_context({op.phase.name})"] * (op.phase is not ExecutionContext.Normal)
    ipu = [f"ipu({op.placement.ipu})"] * (op.placement.ipu != 0)
    return ", ".join(phase + ipu + ["io_tiles()"] * (op.placement.tile_set == "io"))


def _statement(op: Op) -> list[str]:
    operator = op.operator
    if isinstance(operator, MultiExchange):
        return ["with merge_exchange():", *_indented(_transfer(op, t) for t in operator.members)]
    if isinstance(operator, Exchange):
        return [_transfer(op, *transfers_of(op))]
    arguments = [
        f"by_ref({operand_text(t)})"
        if operator.callees and index in operator.writes
        else operand_text(t)
        for index, t in enumerate(op.inputs)
        if t is not None
    ]
    attributes = _attributes(operator)
    if isinstance(operator, Calling):
        graphs = [callee.graph.id for callee in operator.callees]
        arguments, attributes = graphs + arguments, attributes[len(graphs) :]
    reason = operator.reason if isinstance(operator, ReplicaCollective | AllReduce) else ""
    comment = f"{op.source}: {one_line(reason)}" if reason else str(op.source)
    return [_assignment(op.outputs, operator, arguments + attributes, comment)]


def _transfer(op: Op, transfer: Transfer) -> str:
    operator = transfer.operator
    data = op.inputs[transfer.first_input :][: len(operator.operands)]
    shown = data[1:] if operator.loads and not operator.in_place else data[::-1]
    arguments = [*(a.partition("=")[2] for a in _attributes(operator)), *map(operand_text, shown)]
    ipu, tile_set = transfer.placement
    elsewhere = [f"on IPU {ipu}, {tile_set} tiles"] * (transfer.placement != op.placement)
    comment = " ".join([str(transfer.source), *elsewhere])
    outputs = op.outputs[transfer.first_output :][: operator.loads]
    return _assignment(outputs, operator, arguments, comment)


def _assignment(
    outputs: Iterable[Tensor | None], operator: Operator, arguments: list[str], comment: str
) -> str:
    targets = ", ".join(f"{t.name}: {t.spec}" for t in outputs if t is not None)
    return f"{targets}{' = ' * bool(targets)}{operator.name}({', '.join(arguments)})  # {comment}"


def operand_text(t: Tensor | None) -> str:
    """Return a tensor's name, or a literal's value."""
    if isinstance(t, Constant) and is_literal(t):
        return str(np.asarray(t.host_data)[()])
    return "None" if t is None else t.name


def _attributes(operator: Operator) -> list[str]:
    if isinstance(operator, Grad):
        return [f"wrt={operator.forward.operand_name(operator.wrt[0])}"] * operator.is_per_operand
    if isinstance(operator, Move):
        return [f"ipu={operator.destination.ipu}"]
    if isinstance(operator, Init | AddN | Unstack):
        return []
    return [
        f"{field.name}={_value(value)}"
        for field in dataclasses.fields(operator)
        if field.repr
        and field.name not in _IMPLIED
        and (value := getattr(operator, field.name)) is not None
        and value is not field.default
    ]


def _value(value: Any) -> str:
    match value:
        case Stream():
            return value.tensor_id
        case RemoteBuffer():
            return buffer_name(value)
        case Graph():
            return value.id
        case Groups(replicas, stride, size):
            apart = f" by {stride}" * (stride > 1 and size > 1)
            return "all" if size == replicas else f"{size} of {replicas}{apart}"
        case dtypes.dtype():
            return value.name
        case TensorSpec():
            return str(value)
    return repr(value)
