"""Evaluating a custom op so that a NaN or an infinity can be traced to the line that made it.

Each floating-point value has a scalar tag: `_FINITE`, or the number of the line to blame. A line
passes on the lowest tag of its operands, so a NaN that is masked on the way is never blamed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from xljax.dataflow import parts
from xljax.dataflow.building import Builder, Reader, by_line, type_of
from xljax.dataflow.lines import Line
from xljax.dataflow.nodes import Block, Node, Origin, Step, Value
from xljax.ir.settings import Settings
from xljax.ops.control_flow.operators import Conditional, Repeat

_PASSED_ON = np.uint32(2**30)
"""Added to the tag of a line that only passes on an infinity of an operand or a constant."""
_GIVEN, _FINITE = np.uint32(2**31 - 2), np.uint32(2**31 - 1)


class _Tagged(NamedTuple):
    array: Any
    tag: Any


class Culprits:
    """Finds the line of one custom op that first made a NaN or an infinity.

    Args:
        title: The op's name.
        settings: The op's settings. Their source line is given for code that is not the user's.
    """

    def __init__(self, title: str, settings: Settings) -> None:
        self._reader, self._origins = Reader(keeps_names=False), by_line(title, settings)
        self._numbers: dict[str, int] = {}
        self.details = [""]
        """The text to add to the error, for each number that `evaluate` can return."""

    def evaluate(self, jaxpr: ClosedJaxpr, xs: Sequence[Array]) -> tuple[list[Array], Array]:
        """Return a function's results, and the number of the detail that explains them."""
        results = self._run(self._block_of(jaxpr), [_Tagged(x, _given(x)) for x in xs])
        tag = _lowest(result.tag for result in results)
        number = jnp.where(tag >= _GIVEN, np.uint32(0), tag % _PASSED_ON)
        return [jnp.asarray(result.array) for result in results], number

    def _block_of(self, jaxpr: Any, outer: Origin | None = None) -> Block:
        builder, inputs = Builder(self._reader), [Value(type_of(v)) for v in jaxpr.jaxpr.invars]
        line = Line(outer.settings.source, outer.title) if outer else Line()
        return Block("", inputs, builder.nodes, builder.read(jaxpr, inputs, self._origins, line))

    def _run(self, block: Block, arguments: Sequence[_Tagged]) -> list[_Tagged]:
        arrays = {v: argument.array for v, argument in zip(block.inputs, arguments, strict=True)}
        tags = {v: argument.tag for v, argument in zip(block.inputs, arguments)}

        def tagged(v: Value) -> _Tagged:
            return (
                _Tagged(arrays[v], tags[v]) if v.data is None else _Tagged(v.data, _given(v.data))
            )

        # Only what leaves a line is tested, which keeps the program small.
        lines = [[*run] for _, run in itertools.groupby(block.nodes, _line_of)]
        last_use = {v: i for i, line in enumerate(lines) for node in line for v in node.inputs}
        last_use |= dict.fromkeys(block.outputs, len(lines))
        for index, line in enumerate(lines):
            if _has_control_flow(node := line[0]):
                results = self._control_flow(node, [*map(tagged, node.inputs)])
                for v, result in zip(node.outputs, results, strict=True):
                    arrays[v], tags[v] = result
                continue
            sources: dict[Value, dict[Value, None]] = {}
            for node in line:
                assert isinstance(node.action, Step)
                operands = (arrays.get(v, v.data) for v in node.inputs)
                arrays.update(zip(node.outputs, parts.evaluate(node.action, *operands)))
                behind = {u: None for v in node.inputs for u in sources.get(v, [v])}
                sources |= dict.fromkeys(node.outputs, behind)
            for v in (v for v in sources if last_use.get(v, index) > index):
                tags[v] = _FINITE
                if _has_floats(arrays[v]):
                    inherited = _lowest(tagged(u).tag for u in sources[v])
                    tags[v] = _tag(arrays[v], inherited, self._number(node.origin))
        return [*map(tagged, block.outputs)]

    def _number(self, origin: Origin) -> np.uint32:
        """Return the index in `details` for a NaN from a line. The next one is for an infinity."""
        if (line := origin.describe()) not in self._numbers:
            self._numbers[line] = len(self.details)
            self.details += (
                f" Inside the op, {kind} first arose in {line}."
                for kind in ("a NaN", "an infinity")
            )
        return np.uint32(self._numbers[line])

    def _control_flow(self, node: Node, operands: list[_Tagged]) -> list[_Tagged]:
        match node.action:
            case Conditional():
                then, otherwise = (functools.partial(self._run, block) for block in node.blocks)
                return lax.cond(operands[-1].array, then, otherwise, operands[:-1])
            case Repeat(count=count, carried=carried):

                def iterate(carry: list[_Tagged], number: Array) -> tuple[Any, Any]:
                    arguments = [*carry, *operands[carried:], _Tagged(number, _FINITE)]
                    results = self._run(node.blocks[0], arguments)
                    return results[:carried], results[carried:]

                numbers = jnp.arange(count, dtype=jnp.int32)
                final, stacks = lax.scan(iterate, operands[:carried], numbers)
                return [*final, *(_Tagged(stack, tags.min()) for stack, tags in stacks)]
            case Step(params=params):
                test, body = (
                    self._block_of(params[f"{k}_jaxpr"], node.origin) for k in ("cond", "body")
                )
                fixed, start = operands[: -len(node.outputs)], operands[-len(node.outputs) :]
                first = len(test.inputs) - len(start)
                return lax.while_loop(
                    lambda carry: self._run(test, fixed[:first] + carry)[0].array,
                    lambda carry: self._run(body, fixed[first:] + carry),
                    start,
                )
        return self._run(node.blocks[0], operands)


def _has_control_flow(node: Node) -> bool:
    """Return whether to search a node's bodies. A `while` with a batched condition is one step."""
    if isinstance(step := node.action, Step) and step.name == "while" and step.outputs:
        return not step.params["cond_jaxpr"].out_avals[0].shape
    return bool(node.blocks)


def _line_of(node: Node) -> Node | Origin:
    return node if _has_control_flow(node) else node.origin


def _has_floats(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _given(x: Any) -> Any:
    """Return the tag of an operand or a constant. A NaN is blamed on the first line to use it."""
    if not _has_floats(x):
        return _FINITE
    if isinstance(x, np.ndarray):
        return _GIVEN if np.isinf(x).any() else _FINITE
    return jnp.where(jnp.isinf(x).any(), _GIVEN, _FINITE)


def _lowest(tags: Iterable[Any]) -> Any:
    return functools.reduce(lax.min, [tag for tag in tags if tag is not _FINITE] or [_FINITE])


@jax.jit
def _tag(x: Array, inherited: Array, number: Array) -> Array:
    passed_on = jnp.minimum(inherited, _PASSED_ON + number + 1)
    of_infinity = jnp.where(inherited == _FINITE, number + 1, passed_on)
    of_nan = jnp.where(inherited < _PASSED_ON, inherited, number)
    tags = jnp.where(x != x, of_nan, jnp.where(jnp.isinf(x), of_infinity, _FINITE))
    return tags.min(initial=_FINITE)
