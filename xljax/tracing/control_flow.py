"""Tracing calls, loops and conditionals. Each carries only the state that it changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from xljax.ir.op import Op
from xljax.ir.operator import Callee
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import LOOP_HEADER, Call, Conditional, Repeat
from xljax.primitives import assume_equal_p
from xljax.tracing import accesses, agreement
from xljax.tracing.state import Signal, State
from xljax.tracing.storage import Storage

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame

Branch: TypeAlias = Callable[[State], list[Array]]


def call(frame: Frame, op: Op, operator: Call, inputs: Sequence[Any]) -> list[Array]:
    """Return a call's outputs, then the final values of the inputs that are copied back."""

    def body(state: State) -> list[Array]:
        outputs, final = frame.tracer.call(operator.graph, inputs, state)
        return outputs[: len(op.outputs)] + [final[index] for index in operator.modified]

    if not operator.isolated:
        return body(frame.state)
    skip = _zeros([*op.results, *map(op.operand, operator.modified)])
    return _choose(frame, op, assume_equal_p.bind(frame.state[Signal.LIVE]), skip, body)


def conditional(frame: Frame, op: Op, operator: Conditional, inputs: Sequence[Any]) -> list[Array]:
    """Return the outputs of this replica's branch, then what each `modified` input holds after it.

    The inputs of the two branches may overlap, so each writes its own and then reads them all.
    """
    aliases = frame.tracer.aliases
    targets = [aliases.base(op.operand(index)) for index in operator.modified]
    distinct = dict.fromkeys(targets)
    before = {root: frame.storage.read(root) for t in distinct for root in aliases.roots(t)}

    def branch(callee: Callee, state: State) -> list[Array]:
        arguments = inputs[callee.first_input :][: len(callee.graph.inputs)]
        outputs, final = frame.tracer.call(callee.graph, arguments, state)
        storage = Storage(aliases, before)
        for outer, inner in operator.copied_back(callee).items():
            storage.write(op.operand(outer), final[inner])
        return [*outputs[: len(op.outputs)], *map(storage.read, distinct)]

    def neither(state: State) -> list[Array]:
        return [*_zeros(op.results)(state), *map(Storage(aliases, before).read, distinct)]

    if_true, if_false = (functools.partial(branch, callee) for callee in operator.callees)
    condition = inputs[0].reshape(()).astype(bool)
    if frame.tracer.usage.agreements.is_unanimous(op):
        condition = assume_equal_p.bind(condition)
    if groupings := frame.tracer.usage.agreements.needed_by(op):
        index = jnp.where(
            agreement.verify(frame, op, condition, groupings), condition, jnp.int32(2)
        )
        values = _choose(frame, op, index, if_false, if_true, neither)
    else:
        values = _choose(frame, op, condition, if_false, if_true)
    after = dict(zip(distinct, values[len(op.outputs) :]))
    return [*values[: len(op.outputs)], *(after[t] for t in targets)]


def _zeros(like: Sequence[Tensor]) -> Branch:
    return lambda _: [t.spec.zeros() for t in like]


def _choose(frame: Frame, op: Op, index: Array, *branches: Branch) -> list[Array]:
    changed = frame.tracer.usage.footprint(op).changed

    def pure(branch: Branch, old: list[Array]) -> tuple[list[Array], list[Array]]:
        state = frame.state | dict(zip(changed, old))
        return branch(state), [state[key] for key in changed]

    stores = not frame.tracer.usage.in_place.isdisjoint(changed)
    results, new = (accesses.switch_in_place if stores else lax.switch)(
        index.astype(jnp.int32),
        [functools.partial(pure, branch) for branch in branches],
        [frame.state[key] for key in changed],
    )
    frame.state.update(zip(changed, new))
    return results


def repeat(frame: Frame, op: Op, loop: Repeat, inputs: Sequence[Any]) -> list[Array]:
    """Return a loop's outputs, then the final values of the inputs that are copied back."""
    changed = frame.tracer.usage.footprint(op).changed
    carried = range(LOOP_HEADER, LOOP_HEADER + loop.carried)
    counter = loop.graph.inputs[0]
    counts = bool(counter.consumers) or counter in loop.graph.outputs

    def iteration(carry: Any, _: None) -> tuple[Any, list[Array]]:
        number, fed_back, written, old = carry
        # A carried input takes the last output, even if it is also passed by reference.
        arguments = dict(enumerate(inputs)) | written | dict(zip(carried, fed_back))
        arguments |= {0: number if counts else jnp.int32(0), 1: jnp.bool_(True)}
        state = frame.state | dict(zip(changed, old))
        outputs, final = frame.tracer.inline(loop.graph, list(arguments.values()), state)
        written = {index: final[index] for index in loop.modified}
        number = number + 1 if counts else None
        new = [state[key] for key in changed]
        return (number, outputs[1 : 1 + loop.carried], written, new), outputs[1 + loop.carried :]

    start = (
        jnp.int32(0) if counts else None,
        [inputs[index] for index in carried],
        {index: inputs[index] for index in loop.modified},
        [frame.state[key] for key in changed],
    )
    if loop.count == 1:  # XLA's time grows steeply with the depth of loops
        end, rows = iteration(start, None)
        stacked = [row[None] for row in rows]
    else:
        end, stacked = lax.scan(iteration, start, length=loop.count)
    _, results, written, new = end
    frame.state.update(zip(changed, new))
    return [*results, *stacked, *(written[index] for index in loop.modified)]
