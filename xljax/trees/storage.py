"""Pytrees of arrays as variables, and back."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from xljax import ops
from xljax.device.replicas import cpu_devices
from xljax.ir.aliasing import Aliases
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context, in_sequence, in_transaction
from xljax.ir.building.promotion import fitted
from xljax.ir.host.data import to_device_type
from xljax.ir.spec import Shape
from xljax.ir.storage.variables import Variable, variable
from xljax.ir.tensor import Tensor
from xljax.ops.var_updates.copy import CopyVarUpdate
from xljax.runtime.session import Session


@dataclass(frozen=True)
class Remote:
    """A leaf that hides a remote variable, which cannot be the input of a graph."""

    variable: Variable


@in_transaction
def variables(
    tree: Any, name: str, *, split: Mapping[str, int | None] | None = None, **options: Any
) -> Any:
    """Return a pytree with a new variable in place of each array. Other leaves are kept.

    Args:
        tree: A pytree of NumPy, JAX or PyTorch arrays, such as an Equinox module or a
            `state_dict`. Typed random keys are held as their integers, and are keys again in a
            custom op.
        name: The start of each variable's name. Its key path follows: `name.layers.0.weight`.
        split: For `fnmatch` patterns of key paths without `name`, such as `"*.up.weight"`, the
            axis along which those leaves are split among the groups of `replica_grouping`. The
            first pattern that matches a leaf wins. A leaf that matches none, or whose axis is
            None, is shared by all replicas.
        options: Further arguments of `xljax.variable`, such as `replica_grouping`, for all leaves.
            A `dtype` does not apply to typed random keys.

    Raises:
        ValueError: If a pattern matches no leaf, or its axis cannot be split evenly.

    Examples:
        >>> model = {"layers": [{"w": np.ones((4, 2))}], "activation": "relu"}
        >>> with xljax.Ir().main_graph:
        ...     params = trees.variables(model, "model")
        >>> params["layers"][0]["w"].name, params["activation"]
        ('model.layers.0.w', 'relu')
    """
    are_keys = [*map(pytrees.is_key, pytrees.leaves_of(tree, pytrees.is_array))]
    tree = pytrees.unwrap_keys(tree)
    arrays, made = pytrees.by_place(tree, pytrees.is_array), []
    chosen = first_matches(split or {}, [place.name() for place in arrays], "split")
    for (place, array), pattern, is_key in zip(arrays.items(), chosen, are_keys):
        own = dict(options)
        if is_key:
            own.pop("dtype", None)
        if split is not None:
            own["split_axis"] = None if pattern is None else split[pattern]
            if own["split_axis"] is None:
                own["replica_grouping"] = None
        try:
            made.append(variable(array, name=place.name(name), **own))
        except (TypeError, ValueError) as error:
            if pattern is None:
                raise
            raise type(error)(f"{error} It matches {pattern!r} in `split`.") from None
    return pytrees.with_leaves(tree, made, pytrees.is_array)


def first_matches(
    patterns: Mapping[str, Any], paths: Sequence[str], parameter: str
) -> list[str | None]:
    """Return the first pattern that matches each path. Each pattern has to match some path."""
    where = f"`{parameter}` ({get_current_context().source()})"
    if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
        raise TypeError(f"{where} must be a dict whose keys are patterns, not {patterns!r:.60}.")
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
            similar = ", ".join(map(repr, difflib.get_close_matches(pattern, paths, 4, 0)))
            raise ValueError(
                f"The pattern {pattern!r} in {where} matches no leaf. It has to match a whole key "
                f"path, such as {similar}."
            )
    return [next((p for p in patterns if fnmatch.fnmatchcase(path, p)), None) for path in paths]


def read(session: Session, tree: Any) -> Any:
    """Return a pytree with the current value of each variable, as a JAX array, in its place.

    The arrays are on a CPU, but not committed to it, so JAX moves them to where they are used.

    Args:
        session: The session that runs the variables' program.
        tree: A pytree of variables or constants, such as `trees.variables` returns. The shard of a
            `replica_sharded_variable` stands for the whole variable. Leaves that are not tensors
            are kept.

    Raises:
        TypeError: If `session` is not a Session, or a tensor is neither variable nor constant.
    """
    if not isinstance(session, Session):
        raise TypeError(f"`read` takes a Session and then a pytree, but got {session!r:.60} first.")

    def is_held(leaf: Any) -> bool:
        return isinstance(leaf, Tensor | Remote)

    leaves = pytrees.leaves_of(tree, is_held)
    tensors = whole_variables([x.variable if isinstance(x, Remote) else x for x in leaves])
    data = session.get_tensors_data(tensors)
    with on_host(), jax.enable_x64(True):  # or JAX would narrow float64
        arrays = [jax.device_put(to_device_type(np.array(data[t]), t.dtype)) for t in tensors]
        return pytrees.wrap_keys(pytrees.with_leaves(tree, arrays, is_held))


def whole_variables(tensors: Sequence[Tensor]) -> list[Any]:
    """Return tensors with each shard of a `replica_sharded_variable` replaced by that variable."""
    irs = {t.ir for t in tensors if t.meta_shape}
    wholes = {v._shard: v for ir in irs for v in ir.main_graph.variables}
    return [wholes.get(t, t) for t in tensors]


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Put the block's new JAX arrays on a CPU, as the default device may be a busy GPU."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    has_cpu = not platforms or "cpu" in platforms.split(",")
    devices = jax.local_devices(backend="cpu") if has_cpu else cpu_devices(1)
    with jax.default_device(devices[0]), jax.set_mesh(None):
        yield


@in_transaction
def assign_(tree: Any, values: Any) -> None:
    """Overwrite each tensor of a pytree with its counterpart, as for a model's new statistics.

    The ops that already take a tensor run before it is overwritten, also outside `in_sequence`.
    All values are read before any is written, so tensors can be swapped.

    Args:
        tree: The tensors to overwrite.
        values: A pytree with tensors at the same key paths, or a flat sequence of them in order.

    Raises:
        ValueError: If a value is missing, is unexpected or has another shape than its target.
        TypeError: If a value has another dtype than its target.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     pair = {"a": xljax.variable(1), "b": xljax.variable(2)}
        ...     trees.assign_(pair, {"a": pair["b"], "b": pair["a"]})
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> jax.tree.map(int, trees.read(session, pair))
        {'a': 2, 'b': 1}
    """
    targets = pytrees.leaves_of(tree)
    sources = counterparts(tree, pytrees.is_tensor, values, "values")
    sources = [fitted(source, target.dtype) for target, source in zip(targets, sources)]
    for target, source in zip(targets, sources):
        if target.dtype is not source.dtype:
            raise TypeError(
                f"{target.describe()} cannot be given {source.describe()}, of another dtype "
                f"({get_current_context().source()})."
            )
    aliases, overwritten = Aliases(), dict[Tensor, list[tuple[Tensor, Tensor]]]()
    for target, source in zip(targets, sources):
        for root in aliases.roots(target):
            for other, value in overwritten.setdefault(root, []):
                if (other is not target or value is not source) and aliases.overlap(other, target):
                    target.ir._warn(
                        f"`assign_` gives {target.describe()} two values, {value.describe()} and "
                        f"{source.describe()}, so one is lost."
                    )
            overwritten[root].append((target, source))
    with in_sequence():
        pairs = [
            (target, ops.identity(t) if overwritten.keys() & aliases.roots(t) else t)
            for target, t in zip(targets, sources)
            if t is not target
        ]
        for target, source in pairs:
            readers = list(target.consumers)
            update = CopyVarUpdate(in_place=True).emit(target, source)
            for reader in readers:
                if reader.phase is update.phase:
                    update.graph.order(reader, update)


def counterparts(
    tree: Any,
    wanted: Callable[[Any], bool],
    other: Any,
    parameter: str,
    shapes: Mapping[Tensor, Collection[Shape]] | None = None,
) -> Sequence[Tensor]:
    """Return the tensor of `other` that matches each wanted leaf of `tree`, or raise.

    Both must be in the current graph and have the same shape. If `shapes` is given, it lists the
    shapes that each leaf's counterpart may have, and the leaf itself may be in any graph.
    """
    context = get_current_context()
    where = f"`{parameter}` ({context.source()})"
    own = pytrees.by_place(tree, wanted)
    is_flat = type(other) in (list, tuple) and all(map(pytrees.is_tensor, other))
    if is_flat and len(other) == len(own):
        found = dict(zip(own, other))
    elif isinstance(other, Mapping) and other and all(map(pytrees.is_tensor, other)):
        found = {place: other[t] for place, t in own.items() if t in other}  # a pipeline's `grads`
    else:
        found = pytrees.by_place(other)
    expected = own | pytrees.by_place(tree)
    for place in found:
        if place not in expected:
            raise ValueError(
                f"{where} has a tensor at `{place.name()}`, where none is expected. "
                f"Its keys are {list(place.steps)}."
            )
    for place, t in own.items():
        if place not in found:
            raise ValueError(f"{where} has no tensor at `{place.name()}`, for {t.describe()}.")
        if shapes is None:
            check_operand(context.graph, "The target", t)
        check_operand(context.graph, parameter, found[place])
        if found[place].shape not in (shapes[t] if shapes else [t.shape]):
            raise ValueError(
                f"{where} has {found[place].describe()} for {t.describe()}, of another shape."
            )
    return [found[place] for place in own]
