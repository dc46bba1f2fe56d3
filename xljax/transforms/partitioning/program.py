"""Partitioning the blocks of a program, and choosing the layouts that its user has left open."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xljax.dataflow.building import Reader
from xljax.dataflow.nodes import Block, Node
from xljax.errors import ProgramWarning
from xljax.ir.ir import Ir
from xljax.ir.settings import Settings
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ir.storage.splits import Cut, Split
from xljax.ir.storage.streams import Stream
from xljax.ops.exchange import Exchange, RemoteExchange
from xljax.ops.marks import Spec
from xljax.transforms.partitioning.layouts import PARTIAL, SAME, Axis, Layout, axes_of
from xljax.transforms.partitioning.planning import Kind, Plan, Planner, transfers
from xljax.transforms.partitioning.rewriting import Rewriter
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
        kind: What the inputs are.
        sharding_axes: Those along which split weights go to the data, even if that costs more.
    """
    cuts: dict[Any, dict[Axis, Cut]] = defaultdict(dict)
    for axis in axes_of(mesh):
        given = {key: axis.layout_of(spec) for key, spec in specs.items()}
        options = [_Settled(axis, blocks, state, given, kind, moves_weights=True)]
        if options[0].planner.has_moved_weights and axis.name not in sharding_axes:
            options.append(_Settled(axis, blocks, state, given, kind, moves_weights=False))
        best = min(options, key=lambda option: sum(plan.cost for plan in option.plans))
        rewriter, entry = Rewriter(reader, best.planner, settings), best.entry()
        blocks = [rewriter.block(plan, entry) for plan in best.plans]
        for source, message in rewriter.warnings.items():
            warnings.warn_explicit(message, ProgramWarning, *source)
        for key, layout in best.layouts.items():
            if layout.is_split:
                cuts[key][axis] = axis.cut(layout)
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
        given: Mapping[Any, Layout],
        kind: Kind,
        moves_weights: bool,
    ) -> None:
        self._blocks, self._state, self._kinds = blocks, state, (kind,) * len(state)
        self.layouts = dict(given)
        self.planner = Planner(axis, given, moves_weights)
        self.plans = self._plan()
        suggested = self._suggestions()
        self.layouts |= {
            key: min(each) if len(each) == 1 else SAME for key, each in suggested.items()
        }
        self.layouts = {key: x if x.is_split else SAME for key, x in self.layouts.items()}
        is_open = [key for key, each in suggested.items() if each != {SAME}]
        if any(len(suggested[key]) > 1 or not isinstance(key, Stream) for key in is_open):
            self.planner = Planner(axis, self.layouts, moves_weights)
            self.plans = self._plan()

    def entry(self) -> tuple[Layout, ...]:
        return tuple(self.layouts.get(key, SAME) for key in self._state)

    def _plan(self) -> list[Plan]:
        kept = [self.layouts.get(key) for key in self._state]
        return [
            self.planner.plan(
                b, self.entry(), self._kinds, tuple(kept[i] for i in b.updates.values())
            )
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
