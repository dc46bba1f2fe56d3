"""How a value lies along one axis of a mesh, and what it costs to change that."""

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
    """`SAME`, `PARTIAL`, or split along a dimension, which may be `outer` stretches as in a Cut."""

    dim: int
    outer: int = 1

    @property
    def is_split(self) -> bool:
        """Whether each replica has one block."""
        return self.dim >= 0


SAME = Layout(-1)
"""Each replica along the axis has the whole value."""
PARTIAL = Layout(-2)
"""The value is the sum of what the replicas have."""


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a mesh."""

    names: tuple[str, ...]
    """Several, if neighbouring axes always split the same dimension and so act as one."""
    group: Groups
    later: Mapping[str, int]
    """The sizes of the axes that the program is still to be divided along."""

    @property
    def title(self) -> str:
        """What messages call it."""
        return " and ".join(f"`{name}`" for name in self.names)

    @property
    def size(self) -> int:
        """The number of replicas along the axis."""
        return self.group.size

    def cut(self, layout: Layout) -> Cut:
        """Return the cut of a split layout."""
        return Cut(layout.dim, self.size, layout.outer)

    def local(self, t: Type, layout: Layout) -> Type:
        """Return the type of what one replica holds."""
        return Type(self.cut(layout).local(t.shape), t.dtype) if layout.is_split else t

    def layout_of(self, spec: Spec) -> Layout:
        """Return the layout that a spec gives along this axis."""
        for dim, names in enumerate(spec):
            if names and self.names[0] in names:
                major = names[: names.index(self.names[0])]
                return Layout(dim, math.prod(self.later.get(name, 1) for name in major))
        return SAME

    def cost(self, t: Type, layout: Layout, needs: Collection[Layout]) -> int:
        """Return the bytes that it takes to give a value in all the needed layouts."""
        if layout == SAME or not (others := [need for need in needs if need != layout]):
            return 0
        if needs_whole(layout, others):
            return t.nbytes * (1 + (layout == PARTIAL))
        return t.nbytes if layout == PARTIAL else len(others) * t.nbytes // self.size


def needs_whole(layout: Layout, needs: Iterable[Layout]) -> bool:
    """Return whether the way from a layout to some others leads through the whole value."""
    others = [need for need in needs if need != layout]
    if layout == PARTIAL and len(others) > 1:
        return True
    return any(not need.is_split or need.dim == layout.dim for need in others)


def stretched(layout: Layout, needs: Iterable[Layout]) -> Layout:
    """Return the need that splits the same dimension in the most stretches, or else the layout."""
    return max([layout, *(need for need in needs if layout.is_split and need.dim == layout.dim)])


def axes_of(mesh: Mapping[str, int], specs: Iterable[Spec]) -> list[Axis]:
    """Return those axes of a mesh that have several places. The last changes fastest."""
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
