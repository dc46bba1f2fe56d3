"""How a value is distributed along one axis of a mesh, and what it costs to change that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xljax.dataflow.nodes import Type
from xljax.ir.storage.splits import Cut
from xljax.ops.collectives.transport import Groups
from xljax.ops.marks import Spec


class Layout(NamedTuple):
    """How a value is distributed along an axis: `SAME`, `PARTIAL`, or split along `dim`.

    A split dimension is first divided into `outer` equal stretches, and each replica gets one piece
    of every stretch. With 8 elements and 2 replicas, the first replica holds elements 0, 1, 2 and 3
    if `outer` is 1, and elements 0, 1, 4 and 5 if it is 2. Stretches let a split survive a reshape
    or a concatenation, as when one matrix holds attention's queries, keys and values.
    """

    dim: int
    outer: int = 1

    @property
    def is_split(self) -> bool:
        """Whether each replica holds one shard of the value."""
        return self.dim >= 0


SAME = Layout(-1)
"""Each replica along the axis has the whole value."""
PARTIAL = Layout(-2)
"""Each replica has an array of the whole shape, and the value is the sum of those arrays."""


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a mesh."""

    names: tuple[str, ...]
    """Its name. Neighbouring axes that always split a dimension together are merged into one."""
    group: Groups
    """The groups of replicas whose places in the mesh differ only along this axis."""
    later: Mapping[str, int]
    """The sizes of the axes that are partitioned after this one."""

    @property
    def title(self) -> str:
        """The name of the axis in messages."""
        return " and ".join(f"`{name}`" for name in self.names)

    @property
    def size(self) -> int:
        """The number of replicas along the axis."""
        return self.group.size

    def cut(self, layout: Layout) -> Cut:
        """Return a split layout as a `Cut`, the form in which variables and streams record it."""
        return Cut(layout.dim, self.size, layout.outer)

    def local(self, t: Type, layout: Layout) -> Type:
        """Return the type of what one replica holds."""
        return Type(self.cut(layout).local(t.shape), t.dtype) if layout.is_split else t

    def layout_of(self, spec: Spec) -> Layout:
        """Return the layout that a spec gives along this axis.

        If the spec splits the dimension along a later axis first, that axis makes the stretches.
        """
        for dim, names in enumerate(spec):
            if names and self.names[0] in names:
                major = names[: names.index(self.names[0])]
                return Layout(dim, math.prod(self.later.get(name, 1) for name in major))
        return SAME

    def cost(self, t: Type, layout: Layout, needs: Collection[Layout]) -> int:
        """Return the bytes that move to convert a value from `layout` to each layout in `needs`.

        A replicated value is sliced for free. An all-gather or a reduce-scatter costs the size of
        the value, an all-reduce twice that, and an all-to-all the size of one shard.
        """
        if layout == SAME or not (others := [need for need in needs if need != layout]):
            return 0
        if needs_whole(layout, others):
            return t.nbytes * (1 + (layout == PARTIAL))
        return t.nbytes if layout == PARTIAL else len(others) * t.nbytes // self.size


def needs_whole(layout: Layout, needs: Iterable[Layout]) -> bool:
    """Return whether converting from `layout` to `needs` has to produce the whole value first.

    Otherwise one reduce-scatter, or an all-to-all for each need, is enough.
    """
    others = [need for need in needs if need != layout]
    if layout == PARTIAL and len(others) > 1:
        return True
    return any(not need.is_split or need.dim == layout.dim for need in others)


def stretched(layout: Layout, needs: Iterable[Layout]) -> Layout:
    """Return the layout with the most stretches among `layout` and `needs` on its dimension."""
    return max([layout, *(need for need in needs if layout.is_split and need.dim == layout.dim)])


def axes_of(mesh: Mapping[str, int], specs: Iterable[Spec]) -> list[Axis]:
    """Return the axes to partition along, in order. Axes of size 1 are left out.

    Neighbouring axes are merged if `specs` only ever use them together and in that order. Replicas
    are numbered with the last axis changing fastest.
    """
    sizes = {name: size for name, size in mesh.items() if size > 1}
    uses = {tuple(filter(sizes.get, names or ())) for spec in specs for names in spec}
    runs: list[tuple[str, ...]] = []
    for name in sizes:
        pair = (runs[-1][-1], name) if runs else None
        if pair and all(pair in itertools.pairwise(use) for use in uses if set(use) & set(pair)):
            runs[-1] += (name,)
        else:
            runs.append((name,))
    axes, replicas, later = [], math.prod(sizes.values()), sizes
    for run in runs:
        later = {name: size for name, size in later.items() if name not in run}
        group = Groups(replicas, math.prod(later.values()), math.prod(sizes[name] for name in run))
        axes.append(Axis(run, group, later))
    return axes
