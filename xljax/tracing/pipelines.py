"""Tracing a pipeline as one loop, so that XLA compiles each pass once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jax import Array, lax

from xljax.ir.op import Op
from xljax.ops.control_flow.operators import LOOP_HEADER
from xljax.tracing import control_flow, watching
from xljax.tracing.state import Signal
from xljax.transforms.pipelining.operators import Cycles, Pass

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame


def cycles(frame: Frame, op: Op, loop: Cycles, inputs: Sequence[Any]) -> list[Array]:
    """Return the last values sent between stages, then the inputs that are copied back."""
    tracer, body = frame.tracer, loop.graph
    passes = {call: call.operator for call in body.ops if isinstance(call.operator, Pass)}
    # Staggering the passes costs time, and shows only in the order of prints and host callbacks.
    # So unless two passes have those, the pipeline is an ordinary loop over the micro-batches.
    if sum(Signal.TURN in tracer.usage.footprint(call).keys for call in passes) < 2:
        return control_flow.repeat(frame, op, loop, inputs)

    links, changed = body.outputs[1:], tracer.usage.footprint(op).changed
    memory = [body.inputs[index] for index in loop.modified]
    start = dict(zip(body.inputs, inputs))

    def run(call: Op, received: list[Array], carry: Any) -> Any:
        sent, written, old = carry
        values = start | dict(zip([*links, *memory], [*received, *written]))
        state = frame.state | dict(zip(changed, old))
        inner = type(frame)(tracer, values, state)
        if not passes[call].lag:
            watching.record(inner, body.inputs[LOOP_HEADER:])
        inner.run([call])
        read = inner.storage.read
        sent = [read(t) if t.producer is call else value for t, value in zip(links, sent)]
        return sent, [*map(read, memory)], [state[key] for key in changed]

    def cycle(number: Array, carry: Any) -> Any:
        received = carry[0]
        for call in sorted(passes, key=lambda call: (passes[call].stage, passes[call].lag)):
            lag, turn = passes[call].lag, functools.partial(run, call, received)
            carry = lax.cond((lag <= number) & (number < lag + loop.count), turn, _idle, carry)
        return carry

    count = loop.count + max(each.lag for each in passes.values())
    empty = list(inputs[LOOP_HEADER:][: loop.carried])
    carry = empty, [start[t] for t in memory], [frame.state[key] for key in changed]
    sent, written, new = lax.fori_loop(0, count, cycle, carry)
    frame.state.update(zip(changed, new))
    return [*sent, *written]


def _idle(carry: Any) -> Any:
    return carry
