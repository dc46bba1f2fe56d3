"""Pytrees whose leaves are tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from xljax.ir.building.signatures import signature_of
from xljax.ir.host.data import is_key as is_key
from xljax.ir.host.data import is_torch_tensor, to_jax_type
from xljax.ir.tensor import Tensor


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RandomKey:
    """A typed random key as plain integers, which a tensor can hold."""

    data: Any
    impl: Any = field(metadata={"static": True})


def unwrap_keys(tree: Any) -> Any:
    """Return a tree with a RandomKey for each typed key."""

    def unwrap(leaf: Any) -> Any:
        if not is_key(leaf):
            return leaf
        return RandomKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))

    return jax.tree.map(unwrap, tree)


def wrap_keys(tree: Any) -> Any:
    """Undo `unwrap_keys`."""

    def wrap(node: Any) -> Any:
        if not isinstance(node, RandomKey):
            return node
        return None if node.data is None else jax.random.wrap_key_data(node.data, impl=node.impl)

    return jax.tree.map(wrap, tree, is_leaf=lambda node: isinstance(node, RandomKey))


def is_array(leaf: Any) -> bool:
    """Return whether a leaf is a NumPy, JAX or PyTorch array. A Python number is not."""
    return isinstance(leaf, np.ndarray | np.generic | jax.Array) or is_torch_tensor(leaf)


def for_jax(tree: Any) -> Any:
    """Return a tree in which the host's arrays have types that JAX takes."""

    def converted(leaf: Any) -> Any:
        return to_jax_type(leaf) if isinstance(leaf, np.ndarray) or is_torch_tensor(leaf) else leaf

    return jax.tree.map(converted, tree)


def is_tensor(leaf: Any) -> bool:
    """Return whether a leaf is a tensor."""
    return isinstance(leaf, Tensor)


def is_inexact_tensor(leaf: Any) -> bool:
    """Return whether a leaf is a floating-point or complex tensor."""
    return is_tensor(leaf) and (leaf.dtype.is_floating_point or leaf.dtype.is_complex)


def leaves_of(tree: Any, wanted: Callable[[Any], bool] = is_tensor) -> list[Any]:
    """Return the wanted leaves, in JAX's order."""
    return [*filter(wanted, jax.tree.leaves(tree))]


def paths_of(tree: Any, wanted: Callable[[Any], bool] = is_tensor, root: str = "") -> list[str]:
    """Return a name for each wanted leaf, such as `root.layers.0.weight`. Two may be the same."""
    return [place.name(root) for place in by_place(tree, wanted)]


class Place(NamedTuple):
    """A leaf's path in a pytree. An attribute and a dict key of the same name are equal steps."""

    steps: tuple[Any, ...]
    repeat: int
    """How many earlier leaves have the same steps. A custom node's keys need not be unique."""

    def name(self, root: str = "") -> str:
        """Return the steps with dots between them."""
        return ".".join(filter(None, (root, ".".join(map(str, self.steps)))))


def by_place(tree: Any, wanted: Callable[[Any], bool] = is_tensor) -> dict[Place, Any]:
    """Return the wanted leaves by their places, in JAX's order."""
    found, counts = {}, Counter[tuple[Any, ...]]()
    for path, leaf in jax.tree.leaves_with_path(tree):
        steps = tuple(map(_step, path))
        if wanted(leaf):
            found[Place(steps, counts[steps])] = leaf
        counts[steps] += 1
    return found


def _step(key: Any) -> Any:
    match key:
        case DictKey(key=step) | GetAttrKey(name=step) | SequenceKey(idx=step):
            return step
        case FlattenedIndexKey(key=step):
            return step
    return str(key)


def replaced_leaves(before: dict[Place, Any], tree: Any, returned: Any) -> dict[Place, Any]:
    """Return the leaves that a function put in a tree in place of others, and did not return.

    Args:
        before: What `by_place` gave for the tree before the function ran.
        tree: The function's own copy of an argument, so its caller never sees these leaves.
        returned: The function's result.
    """
    kept = {id(leaf) for leaf in jax.tree.leaves(returned)}
    after = by_place(tree, lambda leaf: id(leaf) not in kept)
    return {place: new for place, new in after.items() if before.get(place, new) is not new}


def with_leaves(tree: Any, new: Iterable[Any], wanted: Callable[[Any], bool] = is_tensor) -> Any:
    """Return a tree with its wanted leaves replaced, in JAX's order, and the others kept."""
    remaining = iter(new)
    return jax.tree.map(lambda leaf: next(remaining) if wanted(leaf) else leaf, tree)


def only_leaves(tree: Any, new: Iterable[Any], wanted: Callable[[Any], bool]) -> Any:
    """Return a tree with its wanted leaves replaced and None for the others, as for gradients."""
    remaining = iter(new)
    return jax.tree.map(lambda leaf: next(remaining) if wanted(leaf) else None, tree)


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """Return a name for each of a function's first positional arguments."""
    try:
        parameters = list(signature_of(fn).parameters.values())
    except ValueError:  # a built-in function
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"args.{index}" for index in range(count)]


def name_of(fn: Callable[..., Any]) -> str:
    """Return the name of a function, a partial one or a callable object."""
    fn = getattr(fn, "func", fn)
    return getattr(fn, "__name__", type(fn).__name__).strip("<>")
