"""The arguments and results of a program for all replicas together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import Array

from xljax.ir.storage.streams import Stream
from xljax.tracing import Program
from xljax.tracing.state import Key, type_of

Function: TypeAlias = Callable[..., Sequence[Array]]


class Boundary(NamedTuple):
    """The shapes of a program's arguments and results, for all replicas together.

    State gains a leading axis for the replicas, unless they share it. Streams are laid out as the
    host's arrays are, so that a run need not rearrange them.
    """

    replicas: int
    transfers: int
    shared: Collection[Key]

    def axis(self, key: Key) -> int | None:
        """Return the axis of the replicas in an array, if it has one."""
        if self.replicas == 1 or key in self.shared:
            return None
        return int(isinstance(key, Stream) and self.transfers > 1)

    def types(self, keys: Sequence[Key]) -> list[jax.ShapeDtypeStruct]:
        """Return the type of each array."""
        types = []
        for key in keys:
            like = type_of(key)
            shape = list(like.shape[self._is_one_row(key) :])
            if (axis := self.axis(key)) is not None:
                shape.insert(axis, self.replicas)
            types.append(jax.ShapeDtypeStruct(shape, like.dtype))
        return types

    def adapt(self, program: Program, function: Function) -> Function:
        """Wrap one replica's function so that streams with a single row have no axis for rows."""

        def adapted(*arguments: Array) -> list[Array]:
            given = zip(program.arguments, arguments)
            results = function(*(x[None] if self._is_one_row(key) else x for key, x in given))
            return [
                y[0] if self._is_one_row(key) else y for key, y in zip(program.results, results)
            ]

        return adapted

    def _is_one_row(self, key: Key) -> bool:
        return isinstance(key, Stream) and self.transfers == 1
