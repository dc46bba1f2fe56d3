"""The interpreter that evaluates a graph's ops under JAX's tracer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.aliasing import Aliases, is_view, targets_of
from xljax.ir.building.inference import describe_use
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Check, as_values
from xljax.ir.tensor import Tensor
from xljax.ops.bases import Elementwise
from xljax.ops.control_flow.operators import Call, Conditional, Repeat
from xljax.ops.custom import Custom, OpenedCall
from xljax.ops.exchange import Exchange, RemoteStore, transfers_of
from xljax.ops.printing import PrintTensor
from xljax.tracing import (
    barriers,
    callbacks,
    control_flow,
    custom_ops,
    faults,
    non_finite,
    outlining,
    pipelines,
    replica_checks,
    transfers,
    watching,
)
from xljax.tracing.plain_jax import Plain
from xljax.tracing.state import Signal, State
from xljax.tracing.storage import Storage
from xljax.tracing.usage import Usage
from xljax.transforms.gradients.operators import Grad
from xljax.transforms.pipelining.operators import Cycles


class ProgramTracer:
    """What all graphs of a program share while it is traced."""

    def __init__(self, usage: Usage) -> None:
        self.usage, self.schedules = usage, usage.schedules
        self.aliases = Aliases()
        self.faults: list[faults.AnyFault] = []
        self.mailbox = callbacks.Mailbox()
        each = self.schedules.values() if usage.is_whole_program else ()
        self.kept = {t for ops in each for t in barriers.kept_in_memory(ops)}
        self._outlined = outlining.worth_outlining(usage)
        self._functions: dict[Graph, Callable[..., Any]] = {}

    def inline(
        self, graph: Graph, arguments: Sequence[Array], state: State
    ) -> tuple[list[Array], list[Array]]:
        """Trace a graph's ops here. Return its outputs and its inputs' final values."""
        frame = Frame(self, dict(zip(graph.inputs, arguments)), state)
        watching.record(frame, (t for t in self.usage.watched[graph] if t.producer is None))
        frame.run(self.schedules[graph])
        read = frame.storage.read
        return [*map(read, graph.outputs)], [*map(read, graph.inputs)]

    def call(
        self, graph: Graph, arguments: Sequence[Array], state: State
    ) -> tuple[list[Array], list[Array]]:
        """Return a graph's outputs and its inputs' final values, tracing it once under `jit`."""
        keys, changed = self.usage.footprint(graph)

        def function(arguments: list[Array], values: list[Array]) -> Any:
            own = dict(zip(keys, values))
            outputs, final = self.inline(graph, arguments, own)
            written = {
                i: new for i, (old, new) in enumerate(zip(arguments, final)) if new is not old
            }
            return outputs, written, [own[key] for key in changed]

        if graph not in self._functions:
            function.__name__ = graph.id
            self._functions[graph] = outlining.jit(function, outlined=graph in self._outlined)
        outputs, written, new = self._functions[graph](list(arguments), [state[k] for k in keys])
        state.update(zip(changed, new))
        return outputs, [written.get(index, value) for index, value in enumerate(arguments)]


class Frame:
    """One execution of a graph: its tensors' values, and the state, which it updates."""

    def __init__(
        self, tracer: ProgramTracer, initial: Mapping[Tensor, Array], state: State
    ) -> None:
        self.tracer, self.state = tracer, state
        self.storage = Storage(tracer.aliases, initial)
        self._suspects = non_finite.Suspects()

    def run(self, ops: Sequence[Op]) -> None:
        """Trace ops in order, with their IPUs and name scopes in the name stack."""
        for op in ops:
            if not is_view(op):  # a view is read when it is used
                io = ("io_tiles",) * (op.placement.tile_set == "io")
                with jax.named_scope("/".join((f"ipu{op.placement.ipu}", *io, *op.scope))):
                    self._execute(op)
            watching.record(self, op.results)
        self._suspects.judge(self.tracer.faults, self.state)

    def check(self, check: Check) -> None:
        """Trace a check, whose failure is recorded unless an earlier check has failed."""
        fault = faults.Fault(check.error, check.message, check.value.dtype, check.relayed)
        self.record(fault, check.holds, check.value)

    def record(self, fault: faults.AnyFault, holds: Array, value: Array) -> None:
        """Record a fault with an integer `value`, unless `holds` or an earlier check has failed."""
        self._suspects.judge(self.tracer.faults, self.state)
        self.state[Signal.FAULT] = faults.record(
            self.tracer.faults, self.state[Signal.FAULT], fault, holds, value
        )

    def _is_suspect(self, op: Op) -> bool:
        return self.tracer.usage.debug_nans and non_finite.is_suspect(op)

    def _execute(self, op: Op) -> None:
        if op.operator.callees or any(
            isinstance(t.operator, RemoteStore) for t in transfers_of(op)
        ):
            self._suspects.judge(self.tracer.faults, self.state)  # these read the record of faults
        if op in self.tracer.usage.assumptions.operands:
            replica_checks.compare_operand(self, op)
        is_suspect = self._is_suspect(op)
        given = []
        for t, value in zip(targets_of(op), self._evaluate(op), strict=True):
            is_kept = is_suspect or (t in self.tracer.kept and t.producer is op)
            value = _conform(op, value, t)
            given.append((t, barriers.keep_p.bind(value) if is_kept else value))
        if is_suspect:
            self._suspects.add(op, [(t, self.storage.read(t)) for t in op.operands], given)
        for t, value in given:
            self.storage.write(t, value)

    def _evaluate(self, op: Op) -> Sequence[Array]:
        """Return the outputs, then the new values of other inputs that the op writes."""
        operator = op.operator
        if isinstance(operator, Exchange):
            return transfers.exchange(self, op)
        inputs = [None if t is None else self.storage.read(t) for t in op.inputs]
        match operator:
            case OpenedCall() if self.tracer.usage.debug_nans:
                before = self.state[Signal.FAULT]
                results = control_flow.call(self, op, operator, inputs)
                non_finite.excuse_if_finite(results, before, self.state)
                return results
            case Call():
                return control_flow.call(self, op, operator, inputs)
            case Cycles():
                return pipelines.cycles(self, op, operator, inputs)
            case Repeat():
                return control_flow.repeat(self, op, operator, inputs)
            case Conditional():
                with replica_checks.forking(self, op):
                    return control_flow.conditional(self, op, operator, inputs)
            case PrintTensor(print_self=True):
                x, turn = self.storage.read(op.operand(0)), self.state[Signal.TURN]
                self.state[Signal.TURN] = callbacks.send_print(
                    operator, x, turn, self.tracer.mailbox
                )
        try:
            for check in operator.checks(op, *inputs):
                self.check(check)
            if isinstance(operator, Custom):
                suspects = self._suspects if self._is_suspect(op) else None
                return custom_ops.evaluate(op, operator, inputs, self.tracer.mailbox, suspects)
            return as_values(operator.apply(*inputs))
        except Exception as error:
            raise _refusal(op, str(error).partition("\n")[0]) from error


def _conform(op: Op, value: Array, t: Tensor) -> Array:
    """Round a result to its tensor's dtype, and check that it has the shape that was inferred."""
    if value.shape != t.shape:
        raise _refusal(op, f"It gives the shape {value.shape} for {t.describe()}.")
    if value.dtype != t.dtype.as_jax() or jax.typeof(value).weak_type:
        return lax.convert_element_type(value, t.dtype.as_jax())
    if t.dtype is dtypes.bfloat16 and _computes(op):
        # XLA would hand the unrounded result to an op that widens it.
        return lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
    return value


def _computes(op: Op) -> bool:
    """Return whether an op may do arithmetic in its result's own dtype. Sums are widened anyway."""
    operator = op.operator.op.operator if isinstance(op.operator, Plain) else op.operator
    forward = operator.forward if isinstance(operator, Grad) else operator
    return isinstance(forward, Elementwise | Custom)


def _refusal(op: Op, reason: str) -> ProgramError:
    use = describe_use(op.operator, op.inputs, op.source)
    return ProgramError(f"An op cannot be compiled. {use} {reason}")
