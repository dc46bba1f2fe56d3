"""Pytrees of arrays as variables, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from xljax import ops
from xljax.ir import pytrees
from xljax.ir.builder import check_operand
from xljax.ir.context import get_current_context, in_sequence
from xljax.ir.tensor import Tensor
from xljax.ir.variables import variable
from xljax.ops.var_updates.copy import CopyVarUpdate
from xljax.runtime.session import Session


def variables(tree: Any, name: str, **options: Any) -> Any:
    """Return a pytree with a new variable in place of each array. Other leaves are kept.

    Args:
        tree: A pytree of NumPy or JAX arrays, such as an Equinox module or Flax's parameters.
            Typed random keys are held as their integers, and are keys again in a custom op.
        name: The start of each variable's name. Its key path follows: `name.layers.0.weight`.
        options: Further arguments of `xljax.variable`, such as `replica_grouping`, for all leaves.
    """
    context = get_current_context()
    tree, made = pytrees.unwrap_keys(tree), []
    arrays = pytrees.leaves_of(tree, pytrees.is_array)
    try:
        for path, array in zip(pytrees.paths_of(tree, pytrees.is_array, name), arrays):
            made.append(variable(array, name=path, **options))
    except BaseException:
        for t in made:
            context.graph.remove_tensor(t)
        raise
    return pytrees.with_leaves(tree, made, pytrees.is_array)


def read(session: Session, tree: Any) -> Any:
    """Return a pytree with the current value of each variable, as a JAX array, in its place."""
    if not isinstance(session, Session):
        raise TypeError(f"`read` takes a Session and then a pytree, but got {session!r:.60} first.")
    tensors = pytrees.leaves_of(tree)
    data = session.get_tensors_data(tensors)
    with jax.enable_x64(True):  # or JAX would narrow float64
        arrays = [jax.device_put(_on_device(np.array(data[t]), t)) for t in tensors]
    return pytrees.wrap_keys(pytrees.with_leaves(tree, arrays))


def _on_device(array: np.ndarray, t: Tensor) -> np.ndarray:
    return array.view(t.dtype.as_jax()) if t.dtype.is_float8 else array.astype(t.dtype.as_jax())


def assign_(tree: Any, values: Any) -> None:
    """Overwrite each tensor of a pytree with its counterpart, as for a model's new statistics.

    The ops that already take a tensor run before it is overwritten, also outside `in_sequence`.

    Args:
        tree: The tensors to overwrite.
        values: A pytree with tensors at the same key paths, or a flat sequence of them in order.
    """
    targets = pytrees.leaves_of(tree)
    sources = counterparts(tree, pytrees.is_tensor, values, "values")
    for target, source in zip(targets, sources):
        if target.dtype is not source.dtype:
            raise TypeError(
                f"{target.describe()} cannot be given {source.describe()}, of another dtype "
                f"({get_current_context().source()})."
            )
    overwritten = set(targets)
    with in_sequence():
        pairs = [
            (target, ops.identity(source) if source in overwritten else source)
            for target, source in zip(targets, sources)
            if source is not target
        ]
        for target, source in pairs:
            readers = list(target.consumers)
            update = CopyVarUpdate(in_place=True).emit(target, source)
            for reader in readers:
                if reader.phase is update.phase:
                    update.graph.order(reader, update)


def counterparts(
    tree: Any, wanted: Callable[[Any], bool], other: Any, parameter: str
) -> Sequence[Tensor]:
    """Return the tensor of `other` for each wanted leaf, once both are known to fit the graph."""
    context = get_current_context()
    where = f"`{parameter}` ({context.source()})"
    own, paths = pytrees.leaves_of(tree, wanted), pytrees.paths_of(tree, wanted)
    found = dict(zip(pytrees.paths_of(other), pytrees.leaves_of(other)))
    is_flat = type(other) in (list, tuple) and all(map(pytrees.is_tensor, other))
    if is_flat and len(other) == len(own):
        found = dict(zip(paths, other))
    if extra := found.keys() - {*paths, *pytrees.paths_of(tree)}:
        raise ValueError(f"{where} has a tensor at `{min(extra)}`, where none is expected.")
    for path, t in zip(paths, own):
        if path not in found:
            raise ValueError(f"{where} has no tensor at `{path}`, for {t.describe()}.")
        check_operand(context.graph, "The target", t)
        check_operand(context.graph, parameter, found[path])
        if found[path].shape != t.shape:
            raise ValueError(
                f"{where} has {found[path].describe()} for {t.describe()}, of another shape."
            )
    return [found[path] for path in paths]
