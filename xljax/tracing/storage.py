"""The current value of each tensor of a graph while it is traced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, fold, view_operator
from xljax.ir.host.data import to_device_type
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor


class Storage:
    """Holds a value for each tensor that owns storage, and derives those of views from them.

    A write to a view goes back through its producers to the owners. Other views of those are then
    read anew.
    """

    def __init__(self, aliases: Aliases, initial: Mapping[Tensor, Array]) -> None:
        self._aliases = aliases
        self._values = dict(initial)
        self._remembered_views: dict[Tensor, list[Tensor]] = defaultdict(list)

    def read(self, t: Tensor) -> Array:
        """Return what a tensor's storage holds now."""
        base = self._aliases.base(t)
        if base in self._values:
            return self._values[base]
        return fold(base, self._values, self._aliases.parents, self._derive)

    def write(self, t: Tensor, value: Array) -> None:
        """Give a tensor's storage its first value, or a new one."""
        pending = [(self._aliases.base(t), value)]
        while pending:
            base, value = pending.pop()
            if self._values.get(base) is value:
                continue
            if (operator := view_operator(base)) is None:
                self._set(base, value)
            elif self._aliases.is_tangled(base):
                self._scatter(base, value)
            else:
                parents = self._aliases.parents(base)
                pending += zip(parents, operator.write_back(value, *map(self.read, parents)))

    def _set(self, root: Tensor, value: Array) -> None:
        if isinstance(root, Constant):
            return
        self._values[root] = value
        stale = self._remembered_views.pop(root, [])
        while stale:
            self._values.pop(view := stale.pop(), None)
            stale += self._remembered_views.pop(view, [])

    def _scatter(self, view: Tensor, value: Array) -> None:
        """Write a view element by element, because its pieces overlap in their storage."""
        for root in self._aliases.roots(view):
            indices = self._aliases.elements(view, root).ravel()
            # An element that the view holds twice takes the later value.
            targets, from_end = np.unique(indices[::-1], return_index=True)
            targets, sources = targets[targets >= 0], len(indices) - 1 - from_end[targets >= 0]
            flat = self.read(root).ravel().at[targets].set(value.ravel()[sources])
            self._set(root, flat.reshape(root.shape))

    def _derive(self, base: Tensor, parents: list[Array]) -> Array:
        if operator := view_operator(base):
            for parent in self._aliases.parents(base):
                self._remembered_views[parent].append(base)
            return operator.apply(*parents)
        assert isinstance(base, Constant)
        try:
            return jnp.asarray(to_device_type(base.host_data, base.dtype))
        except ValueError as error:
            raise ProgramError(f"The device cannot hold {base.describe()}. {error}") from None
