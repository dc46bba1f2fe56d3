"""The record from which `Ir.transaction` undoes a failed edit."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_ABSENT, _ALL = object(), object()


class Journal:
    """An undo log, which records the old state of all that changes in an open transaction.

    Whatever changes a program calls `save` before it touches an object's attributes, lists or sets,
    and changes dicts through `put` and `pop`. So the cost follows the edit, not the program's size.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[dict[Any, Any], Any, Any]] = []
        """Each holds a dict, a key or `_ALL`, and the old value or `_ABSENT`."""
        self._open: list[tuple[int, set[int]]] = []
        """For each transaction, where its entries start, and the dicts that it has saved whole."""
        self.edits = 0
        """A count that rises with each change, in a transaction or not."""

    def begin(self) -> None:
        """Open a transaction, inside any that is open."""
        self._open.append((len(self._entries), set()))

    def commit(self) -> None:
        """Close the innermost transaction. An outer one can still undo its changes."""
        self._open.pop()
        if not self._open:
            self._entries.clear()

    def roll_back(self) -> None:
        """Close the innermost transaction, and undo its changes."""
        start, _ = self._open.pop()
        while len(self._entries) > start:
            table, key, old = self._entries.pop()
            if key is _ALL:
                table.clear()
                table.update(old)
            elif old is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = old

    def save(self, owner: object) -> None:
        """Record an object's attributes, with the contents of those that are lists or sets."""
        self.edits += 1
        if self._is_unsaved(table := vars(owner)):
            old = {k: v.copy() if type(v) in (list, set) else v for k, v in table.items()}
            self._entries.append((table, _ALL, old))

    def put(self, table: dict[Any, Any], key: Hashable, value: Any = None) -> None:
        """Set an item of a dict."""
        self.edits += 1
        if self._open:
            self._entries.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def pop(self, table: dict[Any, Any], key: Hashable) -> None:
        """Remove an item of a dict, if it is there. An undo puts it back in its place."""
        self.edits += 1
        if self._is_unsaved(table):
            self._entries.append((table, _ALL, table.copy()))
        table.pop(key, None)

    def _is_unsaved(self, table: dict[Any, Any]) -> bool:
        if not self._open or id(table) in (saved := self._open[-1][1]):
            return False
        saved.add(id(table))
        return True
