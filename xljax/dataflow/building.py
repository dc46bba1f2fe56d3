"""Adding nodes to a block, from jaxprs and from JAX functions."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from xljax.dataflow import expansions
from xljax.dataflow.collectives import COLLECTIVES, as_operator, uses_replicas
from xljax.dataflow.lines import Line, line_of
from xljax.dataflow.nodes import Block, Node, Origin, Step, Steps, Type, Value
from xljax.ir.building.pytrees import is_key
from xljax.ir.operator import Operator
from xljax.ir.settings import Settings
from xljax.jax_config import neutral_config
from xljax.ops.control_flow.operators import Call, Conditional, Repeat
from xljax.ops.copies import Detach

NO_GRAPH: Any = None
"""The placeholder for the graph in a node's call, loop or conditional, which has blocks instead."""

_CALLS = {"jit", "closed_call", "call"}
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "remat2"}
_HINTS = {"copy", "copy_p", "device_put", "sharding_constraint", "pvary", "stop_gradient"}
"""Primitives that return their operand's value. They are dropped unless gradients must be kept."""
_PRODUCTS = {"dot_general": "matmul", "conv_general_dilated": "conv"}

Origins: TypeAlias = Callable[[Line, str], Origin]
"""Gives the origin of an equation, from its line and the name of its primitive."""


class Reader:
    """The options and caches that the blocks of one program share while they are built.

    Args:
        replicas: The number of replicas, which is the size of the axis of JAX's collectives.
        keeps_rules: Whether the blocks must have the same gradient as the jaxprs. If so, a function
            with a custom derivative or under `jax.checkpoint` stays one step, and is not inlined.
        keeps_names: Whether a value named with `checkpoint_name` gets that name, and is computed
            even if nothing uses it.
    """

    def __init__(
        self, replicas: int = 1, keeps_rules: bool = False, keeps_names: bool = True
    ) -> None:
        self.replicas, self.keeps_rules, self.keeps_names = replicas, keeps_rules, keeps_names
        self.opens_control_flow = True
        """Whether `scan` and `cond` become loops and conditionals, or stay steps."""
        self.steps = Steps()
        self._constants: dict[Hashable, Value] = {}
        self._jaxprs: dict[Hashable, ClosedJaxpr] = {}
        self._equations: dict[int, tuple[JaxprEqn, Step, Line]] = {}

    def constant(self, data: Any, dtype: Any = None) -> Value:
        """Return the value of a constant. Equal data gives the same `Value`."""
        array = np.asarray(data, dtype)
        content = array.tobytes()
        key = array.dtype, array.shape, hashlib.sha256(content).digest() if array.ndim else content
        if key not in self._constants:
            self._constants[key] = Value(Type(array.shape, array.dtype), data=array)
        return self._constants[key]

    def traced(
        self, key: Hashable, function: Callable[..., Any], types: Sequence[Type], wide: bool = False
    ) -> ClosedJaxpr:
        """Return a function's jaxpr for arguments of `types`, cached by `key` and those types.

        64-bit mode is on if `wide` is true or any of the types needs it.
        """
        if (jaxpr := self._jaxprs.get(key := (key, *types))) is None:
            with neutral_config(wide or any(map(is_wide, types))):
                like = [jax.ShapeDtypeStruct(*t) for t in types]
                jaxpr = self._jaxprs[key] = jax.make_jaxpr(lambda *xs: function(*xs))(*like)
        return jaxpr

    def parse(self, equation: JaxprEqn) -> tuple[Step, Line]:
        """Return an equation's step and line."""
        if (known := self._equations.get(id(equation))) is None:
            inputs, outputs = map(type_of, equation.invars), map(type_of, equation.outvars)
            is_collective = uses_replicas(equation)
            flags = len(equation.effects) > is_collective, is_collective
            step = self.steps.get(equation.primitive, equation.params, inputs, outputs, *flags)
            known = self._equations[id(equation)] = equation, step, line_of(equation)
        return known[1:]


def type_of(variable: Any) -> Type:
    """Return the type of a jaxpr's variable or literal."""
    return Type(variable.aval.shape, variable.aval.dtype)


def is_wide(t: Type) -> bool:
    """Return whether a type exists only while JAX allows 64 bits."""
    return isinstance(t.dtype, np.dtype) and t.dtype.name.endswith(("t64", "x128"))


def by_line(title: str, settings: Settings) -> Origins:
    """Return the `Origins` for a custom op: one origin for each source line and each product."""
    origins: dict[Line, Origin] = {}

    def origin_of(line: Line, primitive: str) -> Origin:
        if primitive in _PRODUCTS or line not in origins:
            name = _PRODUCTS.get(primitive) or line.function or title.removesuffix("_grad")
            own = settings._replace(
                scope=settings.scope + line.scope, source=line.source or settings.source
            )
            origin = Origin(name + "_grad" * line.is_gradient, own)
            return origin if primitive in _PRODUCTS else origins.setdefault(line, origin)
        return origins[line]

    return origin_of


class Builder:
    """Collects the nodes of a block while it is being built."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.nodes: list[Node] = []
        self.merges = True
        """Whether a step of a user's function reuses the results of an equal earlier node."""
        self._computed: dict[Hashable, Sequence[Value]] = {}

    def add(
        self,
        action: Step | Operator,
        inputs: Sequence[Value],
        outputs: Iterable[Type],
        origin: Origin,
        *blocks: Block,
    ) -> list[Value]:
        """Add a node, and return its outputs."""
        results = [*map(Value, outputs)]
        self.nodes.append(Node(action, inputs, results, origin, blocks))
        return results

    def apply(
        self, function: Callable[..., Any], inputs: Sequence[Value], origin: Origin, *static: Any
    ) -> list[Value]:
        """Add the nodes of `function(*static, *inputs)`, whose `static` arguments are hashable."""
        types = [v.type for v in inputs]
        jaxpr = self.reader.traced((function, static), lambda *xs: function(*static, *xs), types)
        return self.read(jaxpr, inputs, lambda *_: origin)

    def read(
        self,
        jaxpr: Jaxpr | ClosedJaxpr,
        inputs: Sequence[Value],
        origins: Origins,
        outer: Line | None = None,
    ) -> list[Value]:
        """Add the nodes of a jaxpr, with its calls inlined, and return its results.

        Args:
            jaxpr: The function to read.
            inputs: The values of its arguments.
            origins: Gives the origin of each equation.
            outer: For a user's function, the line of its call, or `Line()` at the top level.
                Without it, source lines are not tracked and equal steps are not merged.
        """
        body: Any = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(body.invars, inputs, strict=True))
        for variable, data in zip(body.constvars, getattr(jaxpr, "consts", ())):
            values[variable] = self._constant(data, variable, origins(outer or Line(), ""))

        def value_of(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return self.reader.constant(atom.val, type_of(atom).dtype)
            return values[atom]

        for equation in body.eqns:
            step, line = self.reader.parse(equation)
            operands = [*map(value_of, equation.invars)]
            results = self._step(step, operands, origins, outer and line.inside(outer))
            values.update(zip(equation.outvars, results))
        return [*map(value_of, body.outvars)]

    def _constant(self, data: Any, variable: Any, origin: Origin) -> Value:
        if not is_key(data):
            return self.reader.constant(data, variable.aval.dtype)
        with jax.ensure_compile_time_eval():  # `debug_nans` calls this inside a JAX trace
            bits = self.reader.constant(jax.random.key_data(data))
        return self.apply(expansions.wrap_key, [bits], origin, data.dtype)[0]

    def _step(
        self, step: Step, inputs: Sequence[Value], origins: Origins, line: Line | None
    ) -> Sequence[Value]:
        """Add the nodes for one equation, and return its results."""
        name, reader, params = step.name, self.reader, step.params
        is_transparent = not reader.keeps_rules
        if name in _HINTS and is_transparent:
            return inputs
        if name == "stop_gradient" and jnp.issubdtype(step.inputs[0].dtype, jnp.inexact):
            # As an op of its own, it shows `autodiff` that no gradient flows through it.
            return self.add(Detach(), inputs, step.outputs, origins(line or Line(), name))
        if name in _CALLS or (name in _WITH_RULES and is_transparent):
            inner = next(params[key] for key in ("jaxpr", "call_jaxpr") if key in params)
            if not (params.get("differentiated") and params["prevent_cse"]):
                return self.read(inner, inputs, origins, line)
            block = self._block("checkpoint", inner, origins, line)
            origin = origins(line or Line(), name)
            return self.add(Call(NO_GRAPH, True), inputs, step.outputs, origin, block)
        if is_transparent and (expansion := expansions.of(step)):
            jaxpr = reader.traced(step, expansion, step.inputs, any(map(is_wide, step.outputs)))
            return self.read(jaxpr, inputs, origins, line)
        key = step, *inputs
        if line and self.merges and key in self._computed:
            return self._computed[key]
        origin = origins(line or Line(), name)
        if name == "scan" and params["length"] and reader.opens_control_flow:
            results = self._scan(step, inputs, origins, line)
        elif name == "cond" and len(params["branches"]) > 1 and reader.opens_control_flow:
            blocks = [self._block("branch", b, origins, line) for b in params["branches"]]
            results = self._switch(blocks, 0, [*inputs[1:], inputs[0]], origin)
        elif name in COLLECTIVES:
            results = as_operator(self, step, inputs, origin)
        else:
            if step.has_effects and reader.keeps_rules:  # or its line's gradient would repeat it
                origin = Origin(origin.title, origin.settings)
            results = self.add(step, inputs, step.outputs, origin)
            origin.work += step.work
            if name == "name" and reader.keeps_names:  # of `jax.ad_checkpoint.checkpoint_name`
                results[0].name, results[0].is_wanted = params["name"], True
        if line and self.merges and not step.has_effects:
            self._computed[key] = results
        return results

    def _block(self, name: str, jaxpr: Any, origins: Origins, line: Line | None) -> Block:
        inner = Builder(self.reader)
        inputs = [Value(type_of(v)) for v in getattr(jaxpr, "jaxpr", jaxpr).invars]
        return Block(name, inputs, inner.nodes, inner.read(jaxpr, inputs, origins, line))

    def _switch(
        self, blocks: Sequence[Block], first: int, inputs: Sequence[Value], origin: Origin
    ) -> list[Value]:
        """Add a `lax.switch` as nested two-way conditionals.

        The last input is the index of the branch, and `first` is the index of `blocks[0]`.
        """
        own, *others = blocks
        if len(others) > 1:
            inner, parameters = Builder(self.reader), [Value(v.type) for v in inputs]
            results = inner._switch(others, first + 1, parameters, origin)
            others = [Block("branches", parameters, inner.nodes, results)]
            own = Block(own.name, [*own.inputs, Value(inputs[-1].type)], own.nodes, own.outputs)
        is_later = self.apply(_exceeds, inputs[-1:], origin, first)
        arguments = [*inputs[: len(own.inputs)], *is_later]
        types = (v.type for v in own.outputs)
        return self.add(Conditional(NO_GRAPH, NO_GRAPH, 0), arguments, types, origin, *others, own)

    def _scan(
        self, step: Step, inputs: Sequence[Value], origins: Origins, line: Line | None
    ) -> list[Value]:
        """Add a `lax.scan` as a loop, whose body indexes the scanned arrays by iteration number."""
        (body,), length = jaxprs_in_params(step.params), step.params["length"]
        backwards, origin = step.params["reverse"], origins(line or Line(), "scan")
        # JAX's parameters for these counts vary by version, so compare types: a scanned array has
        # one axis fewer inside the body, while constants and carries keep their types.
        whole = sum(t == type_of(v) for t, v in zip(step.inputs, body.invars))
        carried = sum(t == type_of(v) for t, v in zip(step.outputs, body.outvars))
        order = [
            *range(whole - carried, whole),
            *range(whole - carried),
            *range(whole, len(inputs)),
        ]

        inner, counter = Builder(self.reader), Value(Type((), np.dtype(np.int32)))
        parameters = [Value(v.type, v.name) for v in inputs]
        rows = [inner.apply(_row, [v, counter], origin, backwards)[0] for v in parameters[whole:]]
        results = inner.read(step.params["jaxpr"], parameters[:whole] + rows, origins, line)
        block = Block("scan", [*(parameters[i] for i in order), counter], inner.nodes, results)
        loop = Repeat(NO_GRAPH, length, carried)
        outputs = self.add(loop, [inputs[i] for i in order], step.outputs, origin, block)
        stacks = [
            self.apply(_reversed, [v], origin)[0] if backwards else v for v in outputs[carried:]
        ]
        return outputs[:carried] + stacks


def _exceeds(bound: int, index: Array) -> Array:
    return index > bound


def _row(backwards: bool, rows: Array, number: Array) -> Array:
    index = jnp.int32(len(rows) - 1) - number if backwards else number
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def _reversed(rows: Array) -> Array:
    return lax.rev(rows, [0])
