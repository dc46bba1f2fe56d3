"""The check that each in-place op is ordered against the other uses of what it overwrites."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, is_view
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor

# Comparing pairs takes quadratic time, but cutting a large tensor into cells has to sort it.
_MOST_IN_PAIRS = 32


class _Access(NamedTuple):
    op: Op
    tensor: Tensor
    writes: bool


class _Conflict(NamedTuple):
    """An access to some storage, and a bitset of the earlier accesses not ordered with it."""

    access: int
    rivals: int


def check_unambiguous(ops: Sequence[Op]) -> None:
    """Raise if a write and another use of its elements have no path of edges between them.

    `ops` are those of one phase of a graph, in schedule order.
    """
    aliases = Aliases()
    accesses, conflicts = _unordered(ops, aliases)
    clashes = (_first_clash(root, own, accesses, aliases) for root, own in conflicts.items())
    if clash := min(filter(None, clashes), default=None):
        raise ProgramError(
            _message(accesses[clash.rivals.bit_length() - 1], accesses[clash.access])
        )


def _unordered(
    ops: Sequence[Op], aliases: Aliases
) -> tuple[list[_Access], dict[Tensor, list[_Conflict]]]:
    """List the accesses to storage that is written, and the conflicts of each root tensor.

    A set of accesses is an integer, in which bit `i` stands for access `i` of the list.
    """
    accesses = {op: list(_accesses(op, aliases)) for op in ops}
    targets = (access.tensor for own in accesses.values() for access in own if access.writes)
    written = {root for t in targets for root in aliases.roots(t)}
    seen: list[_Access] = []
    conflicts: dict[Tensor, list[_Conflict]] = defaultdict(list)
    ordered_before: dict[Op, int] = {}
    uses: dict[Tensor, int] = defaultdict(int)
    writes: dict[Tensor, int] = defaultdict(int)
    for op in ops if written else ():
        known = _union(ordered_before.get(predecessor, 0) for predecessor in op.predecessors())
        for access in accesses[op]:
            for root in filter(written.__contains__, aliases.roots(access.tensor)):
                if rivals := (uses if access.writes else writes)[root] & ~known:
                    conflicts[root].append(_Conflict(len(seen), rivals))
                bit = 1 << len(seen)
                seen.append(access)
                known |= bit
                uses[root] |= bit
                if access.writes:
                    writes[root] |= bit
        ordered_before[op] = known
    return seen, conflicts


def _first_clash(
    root: Tensor, conflicts: Sequence[_Conflict], accesses: Sequence[_Access], aliases: Aliases
) -> _Conflict | None:
    """Return the first conflict whose accesses really overlap. Its rivals are those that do."""
    involved = _union(1 << access | rivals for access, rivals in conflicts)
    tensors = {index: accesses[index].tensor for index in _members(involved)}
    if len(tensors) <= _MOST_IN_PAIRS:
        for access, rivals in conflicts:
            for rival in _members(rivals):
                if aliases.overlap(tensors[rival], tensors[access]):
                    return _Conflict(access, 1 << rival)
        return None
    cells = aliases.cells(tensors.values(), root)
    in_cell: dict[int, int] = defaultdict(int)
    for index, t in tensors.items():
        for cell in cells[t]:
            in_cell[cell] |= 1 << index
    for access, rivals in conflicts:
        if overlapping := rivals & _union(in_cell[cell] for cell in cells[tensors[access]]):
            return _Conflict(access, overlapping)
    return None


def _accesses(op: Op, aliases: Aliases) -> Iterator[_Access]:
    if op.is_clone or is_view(op):
        return
    # As in PopXL, a call that takes a tensor by reference counts only as reading it.
    targets = op.operator.aliases.values()
    for index, t in enumerate(op.inputs):
        if t is None or aliases.is_constant(t):
            continue
        if index in targets or not op.operator.only_target_is_ordered:
            yield _Access(op, t, index in targets)


def _union(bitsets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bitsets, 0)


def _members(bitset: int) -> Iterator[int]:
    while bitset:
        index = bitset.bit_length() - 1
        yield index
        bitset ^= 1 << index


def _message(first: _Access, second: _Access) -> str:
    write, other = (first, second) if first.writes else (second, first)
    what = "it" if other.tensor is write.tensor else f"its alias {other.tensor.describe()}"
    return (
        f"Inplacing ambiguity detected. In {write.op.graph.describe()}, {write.op.describe()} "
        f"modifies {write.tensor.describe()} and {other.op.describe()} "
        f"{'also modifies' if other.writes else 'reads'} {what}, but nothing says which runs "
        "first. Put both in one `with in_sequence():` block, or give the later op the tensor "
        "that the in-place op returns."
    )
