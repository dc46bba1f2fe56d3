"""The check that each in-place op is ordered against the other uses of what it overwrites."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases, view_operator
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor


class _Access(NamedTuple):
    op: Op
    tensor: Tensor
    writes: bool


def check_unambiguous(ops: Sequence[Op]) -> None:
    """Raise if a write and another use of its elements have no path of edges between them.

    `ops` are those of one phase of a graph, in schedule order.
    """
    aliases = Aliases()
    accesses = {op: list(_accesses(op, aliases)) for op in ops}
    written = {
        root
        for own in accesses.values()
        for a in own
        if a.writes
        for root in aliases.roots(a.tensor)
    }
    if not written:
        return

    # Sets of accesses are bitsets, in which bit i stands for `seen[i]`.
    seen: list[_Access] = []
    ordered_before: dict[Op, int] = {}
    uses: dict[Tensor, int] = defaultdict(int)
    writes: dict[Tensor, int] = defaultdict(int)
    for op in ops:
        known = 0
        for predecessor in op.predecessors():
            known |= ordered_before.get(predecessor, 0)
        for access in accesses[op]:
            for root in written.intersection(aliases.roots(access.tensor)):
                for rival in _members((uses if access.writes else writes)[root] & ~known):
                    if aliases.overlap(seen[rival].tensor, access.tensor):
                        raise ProgramError(_message(seen[rival], access))
                bit = 1 << len(seen)
                seen.append(access)
                known |= bit
                uses[root] |= bit
                if access.writes:
                    writes[root] |= bit
        ordered_before[op] = known


def _accesses(op: Op, aliases: Aliases) -> Iterator[_Access]:
    if op.is_clone or (op.outputs and view_operator(op.results[0])):
        return
    # As in PopXL, a call that takes a tensor by reference counts only as reading it.
    targets = op.operator.aliases.values()
    for index, t in enumerate(op.inputs):
        if t is None or aliases.is_constant(t):
            continue
        if index in targets or not op.operator.only_target_is_ordered:
            yield _Access(op, t, index in targets)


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
