"""Pairing variables with the arrays of a file by name, and explaining what is left over."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from xljax.errors import CheckpointError, ProgramWarning
from xljax.ir.source import user_source
from xljax.ir.storage.variables import Variable
from xljax.runtime.checkpoints.files import StoredArray

Names: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
"""Maps a variable's name to its name in a file, or to None if it is not to be loaded."""


class LoadResult(NamedTuple):
    """What `Session.load` could not match. Both lists are empty after a strict load.

    `missing` names the variables that got no value, and `unused` the arrays that no variable took.
    """

    missing: list[str]
    """The names of the variables that got no value."""
    unused: list[str]
    """The names of the file's arrays that no variable took."""


class Matching:
    """The array for each variable that has one, and what is left over on both sides."""

    def __init__(
        self,
        variables: Mapping[str, Variable],
        sought: Mapping[str, str | None],
        arrays: Mapping[str, StoredArray],
    ) -> None:
        self._variables, self._sought = variables, sought
        named = {name: theirs for name, theirs in sought.items() if theirs is not None}
        self._absent = [theirs for theirs in named.values() if theirs not in arrays]
        self.pairs = {variables[n]: arrays[t] for n, t in named.items() if t in arrays}
        self.result = LoadResult(
            [name for name, variable in variables.items() if variable not in self.pairs],
            sorted({a.name for a in arrays.values()} - {a.name for a in self.pairs.values()}),
        )

    def check(self, strict: bool) -> None:
        """Raise if anything is unmatched in a strict load, or if nothing is matched in any load."""
        if any(self.result) and (strict or not self.pairs):
            lenient = " To load those that both have, pass `strict=False`." * bool(self.pairs)
            rename = " For arrays of other names, such as tied weights, pass `names`."
            raise CheckpointError(
                f"Its variables are not the program's.{lenient}{rename * bool(self._absent)}"
                f"{self._leftovers()}"
            )

    def warn_if_misnamed(self, path: str) -> None:
        """Warn if some variables found no array while some arrays found no variable."""
        if self._absent and self.result.unused:
            message = (
                f"{path!r} gives only {len(self.pairs)} of {len(self._variables)} variables a "
                "value, and has arrays that are not used. If they are named differently, pass "
                f"`names`.{self._leftovers()}"
            )
            warnings.warn_explicit(message, ProgramWarning, *user_source())

    def _leftovers(self) -> str:
        missing = [
            self._variables[name].describe()
            + f" as `{self._sought[name]}`" * (self._sought[name] not in (name, None))
            for name in self.result.missing
        ]
        return (
            f"\n  Not in the file: {_some(missing)}"
            f"\n  Not in the program: {_some([f'`{name}`' for name in self.result.unused])}"
            f"{_prefix_hint(self._absent, self.result.unused)}"
        )


def names_in_file(variables: Collection[str], names: Names | None) -> dict[str, str | None]:
    """Return the name to look for in a file, for each variable's name."""
    where = f"`names` ({user_source()})"
    if isinstance(names, Mapping):
        if unknown := [repr(name) for name in names if name not in variables]:
            raise ValueError(
                f"{where} maps the names of variables to those in the file, but these are not the "
                f"names of variables: {_some(unknown)}."
            )
        sought = {name: names.get(name, name) for name in variables}
    elif names is None or callable(names):
        sought = {name: name if names is None else names(name) for name in variables}
    else:
        raise TypeError(f"{where} must be a mapping or a function, not {names!r}.")
    for name, theirs in sought.items():
        if not isinstance(theirs, str | None):
            raise TypeError(f"{where} must give a string or None for `{name}`, not {theirs!r}.")
    return sought


def _prefix_hint(absent: Collection[str], unused: Collection[str]) -> str:
    """If most of the names on one side differ from the other's only in a prefix, say so."""
    prefix_of = {rest: prefix for name in unused for prefix, rest in _splits(name)}
    examples = collections.defaultdict(list)
    for name in absent:
        for ours, rest in _splits(name):
            if rest in prefix_of:
                examples[ours, prefix_of[rest]].append(f"`{name}` may be `{prefix_of[rest]}{rest}`")
                break
    best = max(examples.values(), key=len, default=[])
    if 2 * len(best) <= min(len(absent), len(unused)):
        return ""
    return f"\n  The names seem to differ in a prefix: {best[0]}."


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a name into a prefix of whole scopes and the rest, shortest first."""
    return ((name[: cut.end()], name[cut.end() :]) for cut in re.finditer(r"^|[./]", name))


def _some(names: list[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(names[:most]) + more or "none"
