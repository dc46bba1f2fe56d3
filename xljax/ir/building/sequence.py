"""The ordering edges that `in_sequence` adds."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xljax.ir.op import Op


class Chain:
    """The end of a sequence: its last ordered op, and the unordered ones made since."""

    def __init__(self) -> None:
        self._last: list[Op] = []
        self._loose: dict[Op, None] = {}  # not a list, which each transaction would copy

    @property
    def ends(self) -> list[Op]:
        """The ops that later ones may be ordered after."""
        return [*self._last, *self._loose]

    def add(self, op: Op, ordered: bool) -> None:
        """Put an op after the last ordered one and, if it is ordered itself, after all others."""
        op.graph._journal.save(self)
        for earlier in self.ends if ordered else self._last:
            if earlier is not op and op.graph.has_op(earlier):
                op.graph.order(earlier, op)
        if ordered:
            self._last, self._loose = [op], {}
        else:
            op.graph._journal.put(self._loose, op)

    def replace(self, old: Collection[Op], new: Op, ordered: bool) -> None:
        """Replace the ops `old` with `new`, which takes the place of the last of them."""
        new.graph._journal.save(self)
        self._last, loose = (
            [*dict.fromkeys(new if op in old else op for op in reversed(ops))][::-1]
            for ops in (self._last, self._loose)
        )
        self._loose = dict.fromkeys(loose)
        if ordered and loose[-1:] == [new]:
            self.add(new, ordered)

    def drop(self, op: Op) -> None:
        """Remove an op that is about to be erased. Later ops will run after its predecessors."""
        op.graph._journal.save(self)
        if op in self._last:
            self._last = [*(other for other in self._last if other is not op), *op.after]
        else:
            op.graph._journal.pop(self._loose, op)
