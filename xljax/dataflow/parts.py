"""Operators that are made of a few steps, and the tensors that hold the values between them.

Some of JAX's dtypes, such as those of random keys, are not dtypes of tensors. A value of such a
dtype is encoded in an ordinary tensor when it leaves a `Part`, and decoded in the next.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xljax.dataflow.building import is_wide
from xljax.dataflow.nodes import Node, Step, Type, Value
from xljax.ir import dtypes
from xljax.ir.op import Op
from xljax.ir.spec import TensorSpec
from xljax.jax_config import neutral_config
from xljax.ops.custom import Custom
from xljax.ops.custom_rules import traced


@dataclass(frozen=True)
class Part(Custom):
    """An operator that runs some steps: a line of a custom op, or one replica's share of any op."""

    overwrites: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    """Pairs of indices `(output, input)`, for the outputs that overwrite an input in place."""
    original: Op | None = field(default=None, repr=False, compare=False)
    """The op that it was read from, if that is one of xljax's own ops."""
    share: Fraction = field(default=Fraction(1), repr=False)
    """The fraction of the original op's work that it does."""
    is_wide: bool = field(default=False, repr=False)
    has_product: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        return self.title + "_" * bool(self.overwrites)

    @property
    def needs_float64(self) -> bool:
        return self.is_wide

    @functools.cached_property
    def aliases(self) -> Mapping[int, int]:
        return dict(self.overwrites)

    @property
    def writes(self) -> Sequence[int]:
        return [index for _, index in self.overwrites]


class Parts:
    """Makes a `Part` from nodes. Equal parts, as in equal layers, are traced once and shared."""

    def __init__(self) -> None:
        self._parts: dict[Hashable, Part] = {}

    def get(
        self, title: str, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Part:
        """Return the operator that computes `outputs` from `inputs` by running `nodes`.

        Any other value that they use must be a constant, and is embedded in the operator.
        """
        slots: dict[Value, Hashable] = {v: i for i, v in enumerate(inputs)}
        key: list[Hashable] = [title, *(v.type for v in inputs)]
        for node in nodes:
            key.append((node.action, *(slots.get(v, v) for v in node.inputs)))
            slots.update((v, (len(key), i)) for i, v in enumerate(node.outputs))
        key += (slots.get(v, v) for v in outputs)
        if (part := self._parts.get(known := tuple(key))) is None:
            part = self._parts[known] = _traced_part(title, nodes, inputs, outputs)
        return part


def _traced_part(
    title: str, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Part:
    def function(*tensors: Array) -> list[Array]:
        values = {v: _decoded(x, v.type) for v, x in zip(inputs, tensors)}
        for node in nodes:
            assert isinstance(node.action, Step)
            operands = (values.get(v, v.data) for v in node.inputs)
            values.update(zip(node.outputs, evaluate(node.action, *operands)))
        return [_encoded(values.get(v, v.data), v.type) for v in outputs]

    given, results = (tuple(spec_of(v.type) for v in each) for each in (inputs, outputs))
    inner = (v for node in nodes for v in (*node.inputs, *node.outputs))
    wide = any(is_wide(v.type) for v in (*inputs, *inner, *outputs))
    with neutral_config(wide):
        jaxpr = traced(function, [spec.as_jax() for spec in given], replicas=1)
    parameters = tuple(f"operand_{index}" for index in range(len(given)))
    has_product = any(node.action.is_product for node in nodes)  # type: ignore[union-attr]
    return Part(title, parameters, jaxpr, given, results, is_wide=wide, has_product=has_product)


def evaluate(step: Step, *operands: Any, **params: Any) -> Sequence[Array]:
    """Apply a step to JAX arrays and return its results. `params` override its parameters."""
    primitive = step.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params({**step.params, **params}))
    return results if primitive.multiple_results else [results]


@functools.lru_cache(4096)
def spec_of(t: Type) -> TensorSpec:
    """Return the spec of the tensor that holds a value without loss."""
    if is_held_as_is(t.dtype):
        return TensorSpec(t.shape, t.dtype)
    with neutral_config(is_wide(t)):
        held = jax.eval_shape(lambda x: _encoded(x, t), jax.ShapeDtypeStruct(*t))
    return TensorSpec(held.shape, held.dtype)


@functools.cache
def is_held_as_is(dtype: Any) -> bool:
    """Return whether a tensor can hold a JAX dtype on the device without encoding it."""
    try:
        return isinstance(dtype, np.dtype) and dtypes.dtype.as_dtype(dtype).as_jax() == dtype
    except ValueError:
        return False


def _encoded(x: Any, t: Type) -> Array:
    """Return a value of type `t` as an array of a dtype that a tensor can have."""
    if is_held_as_is(t.dtype):
        return jnp.asarray(x)
    if jnp.issubdtype(t.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    if t.dtype == jax.dtypes.float0:
        return jnp.zeros(t.shape, bool)
    if is_wide(t):
        return lax.bitcast_convert_type(x, jnp.uint32)
    return x.astype(jnp.float32 if jnp.issubdtype(t.dtype, jnp.floating) else jnp.int8)


def _decoded(x: Array, t: Type) -> Any:
    """Undo `_encoded`."""
    if is_held_as_is(t.dtype):
        return x
    if jnp.issubdtype(t.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, dtype=t.dtype)
    if t.dtype == jax.dtypes.float0:
        return np.zeros(*t)
    return lax.bitcast_convert_type(x, t.dtype) if is_wide(t) else x.astype(t.dtype)
