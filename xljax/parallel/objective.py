"""A user's loss function with its checked arguments, and its trace for one micro-batch."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.tree_util import DictKey, SequenceKey

from xljax.dataflow.building import Reader, is_wide
from xljax.dataflow.nodes import Type
from xljax.errors import ProgramWarning
from xljax.ir.building import pytrees
from xljax.ir.source import user_source
from xljax.ir.storage.variables import Placeholder
from xljax.ops.custom_rules import traced
from xljax.parallel.plan import Loss, Plan, misfit


class Traced(NamedTuple):
    """The loss of one micro-batch as a jaxpr.

    It takes the arrays of the model, the batch, the state and the key, in that order. It returns
    the value, the weight, the arrays of the new state, and those of the metrics.
    """

    jaxpr: ClosedJaxpr
    metrics: Any
    """The pytree of the metrics, with a placeholder for each array."""


@dataclass
class Objective:
    """The loss and its arguments: all that describes training apart from the optimiser and plan.

    The pytrees hold NumPy arrays, or placeholders where only the types matter, as for the batch. A
    random key is held as a `RandomKey` around its raw data.
    """

    loss: Callable[..., Any]
    model: Any
    batch: Any
    state: Any
    key: Any
    is_trained: list[bool]
    """Whether each array of the model is trained."""
    batch_ranks: list[int]
    """The rank of each array of the batch, not counting the last axis of a key's raw data."""
    is_weak: list[bool]
    """Whether each argument of the jaxpr was a Python number, which JAX gives a weak type."""
    reader: Reader = field(default_factory=lambda: Reader(keeps_rules=True))
    _traced: dict[Any, Traced] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        loss: Any,
        model: Any,
        batch: Any,
        state: Any,
        key: Any,
        trainable: Any,
        is_abstract: bool,
    ) -> Objective:
        """Check a user's arguments, and return their objective.

        If `is_abstract` is true, only the shapes and dtypes of the arrays are kept.
        """
        if not callable(loss):
            raise TypeError(f"`loss` ({user_source()}) must be a function, not {loss!r:.60}.")
        if not is_abstract and pytrees.leaves_of((model, state, key), _is_struct):
            raise TypeError(
                f"A Trainer ({user_source()}) needs the values of a model and its state. To size "
                "plans from `jax.ShapeDtypeStruct`s, use `parallel.compare`."
            )
        model = jax.tree.map(lambda x: _placeholder(x) if _is_struct(x) else x, model)
        converted = jax.tree.map_with_path(_as_parameter, model)
        given = zip(
            *map(
                jax.tree.leaves,
                ((model, batch, state, key), (converted, with_arrays((batch, state)), key)),
            )
        )
        is_weak = [
            x is not y and not isinstance(x, np.generic)
            for x, y in given
            if pytrees.is_array(y) or _is_struct(y)
        ]
        flags, batch = _trained(converted, trainable), on_host(with_arrays(batch), True)
        model, state, key = on_host((converted, with_arrays(state), key), is_abstract)
        self = cls(loss, model, batch, state, key, flags, _ranks(batch), is_weak)
        self.reader.opens_control_flow = False  # JAX differentiates `scan` more cheaply than we do
        return self

    def forget_values(self) -> None:
        """Replace the arrays with placeholders, to free their memory."""
        self.model, self.state, self.key = on_host((self.model, self.state, self.key), True)

    def rows(self, plan: Plan) -> list[Type]:
        """Return the type of each of the batch's arrays in one micro-batch."""
        types, count, first = [], plan.micro_batches, None
        arrays = pytrees.by_place(self.batch, pytrees.is_array)
        for (place, array), rank in zip(arrays.items(), self.batch_ranks):
            shape, name = array.shape, f"`{place.name('batch')}`"
            if rank and count > 1:
                first = first or (name, len(array))
                if len(array) != first[1]:
                    raise misfit(
                        "micro_batches",
                        f"cuts the rows of a batch, but {first[0]} has {first[1]} and {name} has "
                        f"{len(array)}. Put what has no rows in the model or the state",
                    )
                if len(array) % count:
                    problem = f"is {count}, which does not divide the {len(array)} rows of {name}"
                    raise misfit("micro_batches", problem)
                shape = (len(array) // count, *shape[1:])
            types.append(Type(shape, array.dtype))
        return types

    def trace(self, plan: Plan) -> Traced:
        """Trace the loss for a plan's size of micro-batch and its `dtype`. Traces are cached."""
        model = [Type(x.shape, x.dtype) for x in arrays_of(self.model)]
        types = [Type(t.shape, computed_in(plan, t.dtype)) for t in (*model, *self.rows(plan))]
        types += (Type(x.shape, x.dtype) for x in arrays_of((self.state, self.key)))
        if (key := tuple(types)) not in self._traced:
            metrics: list[Any] = []
            like = [
                jax.ShapeDtypeStruct(*t, weak_type=weak) for t, weak in zip(types, self.is_weak)
            ]
            where = f"The loss `{pytrees.name_of(self.loss)}` ({user_source()})"
            is_64 = jax.config.read("jax_enable_x64") or any(map(is_wide, types))
            with jax.enable_x64(is_64), jax.set_mesh(None):
                jaxpr = traced(functools.partial(self._flat, where, metrics), like, replicas=1)
            self._traced[key] = Traced(jaxpr, *metrics)
        return self._traced[key]

    def _flat(self, where: str, found: list[Any], *arrays: Array) -> list[Array]:
        """Call the loss on flat arrays, check its result, and flatten that as `Traced` describes.

        The pytree of the metrics is appended to `found`. `where` names the loss in errors.
        """
        trees = self.model, self.batch, self.state, self.key
        model, batch, state, key = pytrees.wrap_keys(
            pytrees.with_leaves(trees, arrays, pytrees.is_array)
        )
        given = {name: x for name, x in (("state", state), ("key", key)) if x is not None}
        before = pytrees.by_place({"model": model, **given}, pytrees.is_array)
        result = self.loss(model, batch, **given)
        if lost := pytrees.replaced_leaves(before, {"model": model, **given}, result):
            message = (
                f"{where} changes `{next(iter(lost)).name()}`, but only in its own copy, so the "
                "change is lost. Give the Trainer such arrays, like batch statistics and the "
                "counters of random streams, as its `state`, and return the new ones in a "
                "`parallel.Loss`. With Flax NNX, `nnx.split(model, nnx.Param, ...)` separates them."
            )
            warnings.warn_explicit(message, ProgramWarning, *user_source())
        result = result if isinstance(result, Loss) else Loss(result)
        for name, x in (("value", result.value), ("weight", result.weight)):
            if not isinstance(x, numbers.Real) and not (pytrees.is_array(x) and x.ndim == 0):
                raise TypeError(
                    f"{where} must give one number as its {name}, but gives {x!r:.100}. For more "
                    "results, return a `parallel.Loss`."
                )
        new = pytrees.unwrap_keys(with_arrays(state if result.state is None else result.state))
        old, now = (
            {
                place: (x.shape, jnp.issubdtype(x.dtype, jnp.inexact))
                for place, x in pytrees.by_place(tree, pytrees.is_array).items()
            }
            for tree in (self.state, new)
        )
        if old != now:
            name = next(p for p in (*old, *now) if old.get(p) != now.get(p)).name("state")
            raise ValueError(
                f"{where} must give a state with the structure, shapes and kinds of number of the "
                f"Trainer's `state`, but they differ at `{name}`."
            )
        found.append(on_host(metrics := with_arrays(result.metrics), True))
        means = [*map(_as_float, (result.value, result.weight, *arrays_of(metrics)))]
        kept = (x.astype(like.dtype) for x, like in zip(arrays_of(new), arrays_of(self.state)))
        return [*means[:2], *kept, *means[2:]]


def computed_in(plan: Plan, dtype: Any) -> Any:
    """Return the dtype in which the loss gets an array of the model or the batch."""
    return plan.dtype.as_jax() if plan.dtype and jnp.issubdtype(dtype, jnp.floating) else dtype


def arrays_of(tree: Any) -> list[Any]:
    """Return the arrays among the leaves of a pytree."""
    return pytrees.leaves_of(tree, pytrees.is_array)


def with_arrays(tree: Any) -> Any:
    """Return a pytree with an array for each Python number, as `jax.jit` would see it."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, numbers.Number) else x, tree)


def on_host(tree: Any, is_abstract: bool) -> Any:
    """Return a pytree with NumPy arrays of the dtypes that JAX would use.

    If `is_abstract` is true, it has placeholders instead, which take no memory.
    """

    def converted(x: Any) -> Any:
        if not (pytrees.is_array(x) or _is_struct(x)):
            return x
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        if is_abstract:
            return Placeholder.like(jax.ShapeDtypeStruct(x.shape, dtype))
        return np.asarray(x, dtype)

    keyed = jax.tree.map(lambda x: _placeholder(x) if _is_struct(x) else x, tree)
    return jax.tree.map(converted, pytrees.for_jax(pytrees.unwrap_keys(keyed)))


def _as_parameter(path: Any, leaf: Any) -> Any:
    """Turn a Python float into an array if only dicts, lists and tuples contain it.

    JAX would train such a float. One in a module, such as a dropout rate, is a fixed setting.
    """
    is_plain = all(isinstance(step, DictKey | SequenceKey) for step in path)
    return (
        np.asarray(leaf)
        if isinstance(leaf, float) and is_plain and not pytrees.is_array(leaf)
        else leaf
    )


def _ranks(batch: Any) -> list[int]:
    """Return the rank of each array of a batch, or of the array of keys that it encodes."""
    nodes = jax.tree.leaves(batch, is_leaf=lambda x: isinstance(x, pytrees.RandomKey))
    held = ((x.data, 1) if isinstance(x, pytrees.RandomKey) else (x, 0) for x in nodes)
    return [x.ndim - hidden for x, hidden in held if pytrees.is_array(x)]


def _is_struct(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _placeholder(like: jax.ShapeDtypeStruct) -> Any:
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    return jnp.zeros(like.shape, like.dtype) if is_key else Placeholder.like(like)


def _as_float(x: Any) -> Array:
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _trained(model: Any, trainable: Any) -> list[bool]:
    """Return whether each array of a model is trained."""
    flags: list[bool] = []
    where = f"`trainable` ({user_source()})"

    def note(choice: Any, subtree: Any) -> None:
        if isinstance(choice, type):  # a class of nodes to train, such as `nnx.Param`
            for node in jax.tree.leaves(subtree, is_leaf=lambda x: isinstance(x, choice)):
                note(isinstance(node, choice), node)
            return
        for x in arrays_of(subtree):
            if not isinstance(
                flag := choice(x) if callable(choice) else choice, bool | np.bool_ | None
            ):
                raise TypeError(
                    f"{where} must give True or False for each array, not {flag!r:.60}."
                )
            is_float = not pytrees.is_key(x) and jnp.issubdtype(
                pytrees.for_jax(x).dtype, jnp.inexact
            )
            flags.append(is_float and bool(flag))

    try:
        jax.tree.map(
            note, True if trainable is None else trainable, model, is_leaf=lambda x: x is None
        )
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{where} must be a function of a leaf, or booleans in the model's structure. "
            f"{reason:.200}"
        ) from None
    if not any(flags):
        cause = f"The model ({user_source()}) has" if trainable is None else f"{where} chooses"
        raise ValueError(f"{cause} no floating-point array to train.")
    return flags
