"""The factory for the JAX primitives that carry IPUs, streams, buffers and groups in a jaxpr."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

REPLICA_AXIS = "replica"
"""The name of the mapped axis along which replicas lie."""

DEFINITIONS: dict[Primitive, Callable[..., Any]] = {}
"""Each of our primitives, with the function that it lowers to."""


def _like_operand(operand: Any, **_: Any) -> Any:
    return operand


def reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    """Return an abstract value like `aval`, of another shape."""
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=PartitionSpec()))


def define(
    name: str,
    function: Callable[..., Any],
    abstract_eval: Callable[..., Any] = _like_operand,
    *,
    multiple_results: bool = False,
) -> Primitive:
    """Return a primitive that prints as `name[params]` and lowers to the ops of `function`.

    Both callables take the operands and then the parameters, by keyword.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(function)
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=multiple_results))
    DEFINITIONS[primitive] = function
    return primitive


def identity(name: str) -> Primitive:
    """Return a primitive that returns its operand.

    It is left out of `DEFINITIONS`, so packing uses its batching rule and does not inline it.
    """
    primitive = define(name, lambda x: x)
    del DEFINITIONS[primitive]
    return primitive


def _first_of_pack(operands: Any, axes: Any) -> tuple[Any, None]:
    return lax.index_in_dim(operands[0], 0, axes[0], keepdims=False), None


assume_equal_p = identity("assume_equal")
"""Marks a value that is certainly equal on all replicas, so packed replicas hold it once."""
batching.primitive_batchers[assume_equal_p] = _first_of_pack
