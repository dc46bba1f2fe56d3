"""Partitioning the blocks of a program, and choosing the layouts that its user has left open."""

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
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.splits import Cut, Split
from xljax.ir.storage.streams import Stream
from xljax.ops.exchange import Exchange, RemoteExchange
from xljax.ops.marks import Spec
from xljax.transforms.partitioning.layouts import PARTIAL, SAME, Axis, Layout, axes_of, stretched
from xljax.transforms.partitioning.planning import Kind, Plan, Planner, transfers
from xljax.transforms.partitioning.rewriting import Rewriter, merge_all_reduces
from xljax.transforms.partitioning.ways import Way


class Partitioned(NamedTuple):
    """What one replica runs, and how each key is split."""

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
        reader: What has read the blocks.
        blocks: Each takes the values of `state`, and its outputs are updates of those.
        state: A key for each input.
        mesh: The size of each axis.
        specs: How some keys, streams and remote buffers are split. Any other is split if all its
            uses need that, and is otherwise whole.
        settings: Those of the collectives whose cause has no line.
        kind: What the inputs are. Weights are whole on the host, so any stretches will do.
        sharding_axes: Those along which split weights go to the data, even if that costs more.
    """
    cuts: dict[Any, dict[Axis, Cut]] = defaultdict(dict)
    steps = (node.action for node in nodes_in(blocks) if isinstance(node.action, Step))
    constraints = [step.params["spec"] for step in steps if step.name == "constrain"]
    for axis in (axes := axes_of(mesh, [*specs.values(), *constraints])):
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
        rewriter, entry = Rewriter(reader, best.planner, settings), best.entry()
        blocks = [rewriter.block(plan, entry) for plan in best.plans]
        for source, message in rewriter.warnings.items():
            warnings.warn_explicit(message, ProgramWarning, *source)
        for key, layout in best.layouts.items():
            if layout.is_split:
                cuts[key][axis] = axis.cut(layout)
    if axes[1:]:
        merge_all_reduces(blocks)
    return Partitioned(blocks, cuts)


def split_on_mesh(ir: Ir, cuts: Mapping[Axis, Cut]) -> Split:
    """Return the split that makes some cuts, each along an axis of a mesh."""
    blocks = np.zeros(ir.replication_factor, int)
    for axis in cuts:
        blocks = blocks * axis.size + axis.group.rank_of(np.arange(len(blocks)))
    return Split(tuple(cuts.values()), ir.replica_grouping_from_assignments(blocks.tolist()))


class _Settled:
    """The plans for one axis, with a layout for all state, streams and buffers."""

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
        """Return the given layouts in the stretches that their uses need.

        One matrix for queries, keys and values is best stored with a block of each on a replica.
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
        return tuple(self.layouts.get(key, SAME) for key in self._state)

    def _plan(self, planner: Planner) -> list[Plan]:
        kept = [self.layouts.get(key) for key in self._state]
        return [
            planner.plan(b, self.entry(), self._kinds, tuple(kept[i] for i in b.updates.values()))
            for b in self._blocks
        ]

    def _suggestions(self) -> dict[Any, set[Layout]]:
        """Return the layouts in which each open key is written, and in which a weight is used."""
        found: dict[Any, set[Layout]] = defaultdict(set)
        for plan in self.plans:
            for key, v in zip(self._state, plan.block.inputs):
                found[key].update(need for need in plan.needs.get(v, ()) if need != PARTIAL)
            for output, index in plan.block.updates.items():
                # A whole value can be cut for nothing, but any other must fit or be changed.
                if (layout := plan.outputs[output]) != SAME:
                    found[self._state[index]].add(layout)
        for plan, node, way in _transfers_in(self.plans):
            stored, loaded = iter(way.inputs), iter(node.outputs)
            for member in transfers(node.action):  # type: ignore[arg-type]
                resource = member.resources[0]
                if not member.loads:
                    found[resource].add(next(stored))
                elif (needs := plan.needs.get(next(loaded))) and _holds_weights(resource):
                    found[resource].update(needs)
                if isinstance(member, RemoteExchange):
                    next(stored)
        return {key: each for key, each in found.items() if each and key not in self.layouts}


def _holds_weights(resource: Any) -> bool:
    return isinstance(resource, RemoteBuffer) and bool(resource._residents)


def _transfers_in(plans: Sequence[Plan]) -> Iterator[tuple[Plan, Node, Way]]:
    pending, seen = list(plans), set(plans)
    for plan in pending:
        for node, way in zip(plan.block.nodes, plan.ways):
            if isinstance(node.action, Exchange):
                yield plan, node, way
            for inner in way.plans:
                if inner not in seen:
                    seen.add(inner)
                    pending.append(inner)
