"""The partitioner's entry point, which also chooses the layouts that the user has left open.

A few choices affect the whole program, so they are made by planning it in several ways and keeping
the cheapest. For each axis of the mesh, `partition_blocks` does this:

1. It plans with weights that move to suit the data. If that decided a conflict, it also plans with
   data that moves to suit the weights.
2. If a split was lost because it had the wrong number of stretches, it also plans with the weights
   stored in the stretches that their uses need.
3. It rewrites the blocks by the cheapest of these plans.

Each attempt is a `_Settled`. A key is whatever identifies something that is stored: an entry of
`state`, a stream or a remote buffer.
"""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xljax.dataflow.building import Reader
from xljax.dataflow.nodes import Block, Node, Step, nodes_in
from xljax.errors import ProgramWarning
from xljax.ir.ir import Ir
from xljax.ir.settings import Settings
from xljax.ir.storage.splits import Cut, Split
from xljax.ir.storage.streams import Stream
from xljax.ops.exchange import Exchange, RemoteExchange
from xljax.ops.marks import Spec
from xljax.transforms.partitioning.layouts import PARTIAL, SAME, Axis, Layout, axes_of, stretched
from xljax.transforms.partitioning.planning import Kind, Plan, Planner, holds_weights, transfers
from xljax.transforms.partitioning.rewriting import Rewriter, merge_all_reduces
from xljax.transforms.partitioning.ways import Way


class Partitioned(NamedTuple):
    """The blocks that one replica runs and, for each key that is split, its cut along each axis."""

    blocks: Sequence[Block]
    cuts: Mapping[Any, dict[Axis, Cut]]


def partition_blocks(
    reader: Reader,
    blocks: Sequence[Block],
    state: Sequence[Hashable],
    mesh: Mapping[str, int],
    specs: Mapping[Any, Spec],
    settings: Settings,
    *,
    kind: Kind = Kind.WEIGHT,
    sharding_axes: Collection[str] = (),
) -> Partitioned:
    """Divide some blocks along each axis of a mesh.

    Args:
        reader: The reader that made the blocks.
        blocks: The blocks. Each takes the values of `state`, and all its outputs are updates.
        state: A key, such as a variable, for each input of the blocks.
        mesh: The size of each axis.
        specs: How some entries of `state`, streams and remote buffers are split. Any other is split
            if all its uses need the same split, and is otherwise replicated.
        settings: The settings of collectives that cannot be attributed to a line of the user's.
        kind: The kind of the inputs. For `WEIGHT`, the partitioner may choose the stretches of a
            given split, as the user sees only the whole array on the host.
        sharding_axes: The axes along which a split weight is always gathered to suit the data, even
            if moving the data would cost less.
    """
    cuts: dict[Any, dict[Axis, Cut]] = defaultdict(dict)
    for axis in (axes := axes_of(mesh, [*specs.values(), *constraints_in(blocks)])):
        given = {key: axis.layout_of(spec) for key, spec in specs.items()}
        settle = functools.partial(_Settled, axis, blocks, state, kind)
        options = [first := settle(given, moves_weights=True)]
        if first.planner.has_met_conflict and set(axis.names).isdisjoint(sharding_axes):
            options.append(settle(given, moves_weights=False))
        best = min(options, key=_Settled.cost)
        if best.planner.has_missed_stretches and kind is Kind.WEIGHT:
            wished = best.wished_for(given)
            best = (
                best
                if wished == given
                else min(best, settle(wished, best.moves_weights), key=_Settled.cost)
            )
        rewriter, entry = Rewriter(reader, axis, settings), best.entry()
        blocks = [rewriter.block(plan, entry) for plan in best.plans]
        for source, message in rewriter.warnings.items():
            warnings.warn_explicit(message, ProgramWarning, *source)
        for key, layout in best.layouts.items():
            if layout.is_split:
                cuts[key][axis] = axis.cut(layout)
    if axes[1:]:
        merge_all_reduces(blocks)
    return Partitioned(blocks, cuts)


def constraints_in(blocks: Sequence[Block]) -> list[Spec]:
    """Return the spec of each `constrain` in some blocks and in those that they call."""
    steps = (node.action for node in nodes_in(blocks) if isinstance(node.action, Step))
    return [step.params["spec"] for step in steps if step.name == "constrain"]


def split_on_mesh(ir: Ir, cuts: Mapping[Axis, Cut]) -> Split:
    """Return the `Split` of a variable or stream that has these cuts along axes of the mesh."""
    blocks = np.zeros(ir.replication_factor, int)
    for axis in cuts:
        blocks = blocks * axis.size + axis.group.rank_of(np.arange(len(blocks)))
    return Split(tuple(cuts.values()), ir.replica_grouping_from_assignments(blocks.tolist()))


class _Settled:
    """One attempt at an axis: a plan for each block, and a layout for each key.

    A first round of planning treats the keys that are not `given` as replicated, and shows in which
    layouts they are used and written. A key takes a split if all of those agree on it. The blocks
    are then planned again with these layouts, unless that could change nothing.
    """

    def __init__(
        self,
        axis: Axis,
        blocks: Sequence[Block],
        state: Sequence[Hashable],
        kind: Kind,
        given: Mapping[Any, Layout],
        moves_weights: bool,
    ) -> None:
        self._blocks, self._state, self._kinds = blocks, state, (kind,) * len(state)
        self.layouts, self.moves_weights = dict(given), moves_weights
        self.planner = Planner(axis, given, moves_weights)
        self.plans = self._plan(self.planner)
        suggested = self._suggestions()
        self.layouts |= {
            key: min(each) if len(each) == 1 else SAME for key, each in suggested.items()
        }
        self.layouts = {key: x if x.is_split else SAME for key, x in self.layouts.items()}
        is_open = [key for key, each in suggested.items() if each != {SAME}]
        if any(len(suggested[key]) > 1 or not isinstance(key, Stream) for key in is_open):
            self.planner = Planner(axis, self.layouts, moves_weights)
            self.plans = self._plan(self.planner)

    def cost(self) -> int:
        return sum(plan.cost for plan in self.plans)

    def wished_for(self, given: Mapping[Any, Layout]) -> dict[Any, Layout]:
        """Return the given layouts, each with the number of stretches that its uses need.

        For example, a matrix that holds queries, keys and values is best stored in three stretches,
        so that every replica has a shard of each of them.
        """
        planner = Planner(self.planner.axis, self.layouts, self.moves_weights, is_wishful=True)
        plans, needs = self._plan(planner), dict[Any, list[Layout]]()
        for plan in plans:
            for key, layout in zip(self._state, plan.inputs):
                needs.setdefault(key, []).append(layout)
        for plan, node, _ in _transfers_in(plans):
            loads = (member for member in transfers(node.action) if member.loads)  # type: ignore
            for member, v in zip(loads, node.outputs):
                needs.setdefault(member.resources[0], []).extend(plan.needs.get(v, ()))
        return {key: stretched(layout, needs.get(key, ())) for key, layout in given.items()}

    def entry(self) -> tuple[Layout, ...]:
        """Return the layout of each input of the blocks."""
        return tuple(self.layouts.get(key, SAME) for key in self._state)

    def _plan(self, planner: Planner) -> list[Plan]:
        kept = [self.layouts.get(key) for key in self._state]
        return [
            planner.plan(b, self.entry(), self._kinds, tuple(kept[i] for i in b.updates.values()))
            for b in self._blocks
        ]

    def _suggestions(self) -> dict[Any, set[Layout]]:
        """Return the layouts in which each undecided key is written or, as a weight, is used."""
        found: dict[Any, set[Layout]] = defaultdict(set)
        for plan in self.plans:
            for key, v in zip(self._state, plan.block.inputs):
                found[key].update(need for need in plan.needs.get(v, ()) if need != PARTIAL)
            for output, index in plan.block.updates.items():
                # A replicated result can be sliced for free, so it suits any layout.
                if (layout := plan.outputs[output]) != SAME:
                    found[self._state[index]].add(layout)
        for plan, node, way in _transfers_in(self.plans):
            stored, loaded = iter(way.inputs), iter(node.outputs)
            for member in transfers(node.action):  # type: ignore[arg-type]
                resource = member.resources[0]
                if not member.loads:
                    found[resource].add(next(stored))
                elif (needs := plan.needs.get(next(loaded))) and holds_weights(resource):
                    found[resource].update(needs)
                if isinstance(member, RemoteExchange):
                    next(stored)
        return {key: each for key, each in found.items() if each and key not in self.layouts}


def _transfers_in(plans: Sequence[Plan]) -> Iterator[tuple[Plan, Node, Way]]:
    """Yield each exchange with its plan and its way, including those in called blocks."""
    pending, seen = list(plans), set(plans)
    for plan in pending:
        for node, way in zip(plan.block.nodes, plan.ways):
            if isinstance(node.action, Exchange):
                yield plan, node, way
            for inner in way.plans:
                if inner not in seen:
                    seen.add(inner)
                    pending.append(inner)
