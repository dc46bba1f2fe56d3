"""Carrying out a plan: nodes get their local shapes, and collectives convert between layouts.

- Split to replicated is an all-gather, and partial to replicated an all-reduce.
- Partial to split is a reduce-scatter, and replicated to split a local slice.
- One split dimension to another is an all-to-all.
- Replicated to partial zeroes the value on all replicas but the first.

Any other conversion goes through the replicated value. Each collective records why it is needed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from xljax.dataflow.building import NO_GRAPH, Builder, Reader
from xljax.dataflow.collectives import reshaped
from xljax.dataflow.nodes import Block, Node, Origin, Step, Type, Value, blocks_in
from xljax.dataflow.parts import is_held_as_is
from xljax.ir.settings import Settings
from xljax.ops.collectives.exchanging import ReplicatedAllToAll
from xljax.ops.collectives.gathering import TiledAllGather, TiledSlice
from xljax.ops.collectives.ranks import ReplicaIndex
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import TiledReduceScatter
from xljax.ops.control_flow.operators import Call, Conditional, Repeat
from xljax.transforms.partitioning import local
from xljax.transforms.partitioning.layouts import PARTIAL, SAME, Axis, Layout, needs_whole
from xljax.transforms.partitioning.planning import Kind, Layouts, Plan
from xljax.transforms.partitioning.ways import Way

_LARGE = 2**18
"""Gathering at least this many bytes for lack of a rule gives a warning."""
_LAYER_MATRICES = 8
"""A recomputed block with at most this many split matrices keeps them once they are gathered.

It is then about one layer, whose forward and backward passes can share the gathered weights.
"""


class Rewriter:
    """Turns the plans for one axis into the blocks that each replica runs."""

    def __init__(self, reader: Reader, axis: Axis, settings: Settings) -> None:
        self.reader, self.axis = reader, axis
        self.settings = settings
        """The settings of collectives that cannot be attributed to a line of the user's."""
        self.warnings: dict[Any, str] = {}
        """The messages to warn with, by the source line that they are about."""
        self._blocks: dict[Hashable, Block] = {}
        self.local_type = functools.cache(self.axis.local)
        self.local_step = functools.cache(self._local_step)

    def _local_step(self, step: Step, way: Way) -> tuple[Step, Any]:
        """Return a step with its local sizes, and its replacement from `local.by_rank`, if any."""
        operands = [*map(self.local_type, step.inputs, way.inputs)]
        results = [*map(self.local_type, step.outputs, way.outputs)]
        params = local.local_params(step, [t.shape for t in (*operands, *results)])
        own = self.reader.steps.get(step.primitive, params, operands, results)
        return own, local.by_rank(step, way, self.axis)

    def block(self, plan: Plan, given: Layouts, is_recomputed: bool = False) -> Block:
        """Return the block that one replica runs for a plan, with inputs in the `given` layouts."""
        if (key := (plan, given, is_recomputed)) not in self._blocks:
            self._blocks[key] = _Local(self, plan, given, is_recomputed).block()
        return self._blocks[key]


class _Local:
    """Builds the local version of one block, node by node, converting values when needed."""

    def __init__(self, rewriter: Rewriter, plan: Plan, given: Layouts, is_recomputed: bool) -> None:
        self._rewriter, self._plan, self._axis, self._given = rewriter, plan, rewriter.axis, given
        self._builder = Builder(rewriter.reader)
        self._forms: dict[Value, dict[Layout, Value]] = {}
        """For each original value, its local value in each layout so far.

        The first is the layout in which it was produced.
        """
        self._makers: dict[Value, Origin] = {}
        self._ranks: dict[Any, Value] = {}
        """For each placement, the value that holds the replica's index along the axis."""
        self._zeros: set[Value] = set()
        """The arrays that are known to be zero, and so are valid partial sums as they are."""
        self._last_weight: Value | None = None
        inputs = zip(plan.block.inputs, given)
        weights = [
            v for v, x in inputs if x.is_split and plan.kinds[v] is Kind.WEIGHT and v.type.shape[1:]
        ]
        self._keeps_weights = is_recomputed and len(weights) <= _LAYER_MATRICES

    def block(self) -> Block:
        old, plan = self._plan.block, self._plan
        inputs = []
        for v, layout in zip(old.inputs, self._given):
            inputs.append(dataclasses.replace(v, type=self._axis.local(v.type, layout)))
            self._forms[v] = {layout: inputs[-1]}
        for node, way in zip(old.nodes, plan.ways):
            self._add(node, way)
        outputs = [self._get(v, layout, None) for v, layout in zip(old.outputs, plan.outputs)]
        self._warn_of_opaque()
        updates = {k: i for k, i in old.updates.items() if plan.outputs[k] == self._given[i]}
        return Block(old.name, inputs, self._builder.nodes, outputs, updates)

    def _add(self, node: Node, way: Way) -> None:
        """Add the local version of a node, after any conversions of its operands."""
        action, axis, builder = node.action, self._axis, self._builder
        inputs = [self._get(v, layout, node) for v, layout in zip(node.inputs, way.inputs)]
        types = [self._rewriter.local_type(v.type, x) for v, x in zip(node.outputs, way.outputs)]
        if isinstance(action, Step):
            results = self._step(action, way, inputs, types, node.origin)
        else:
            given = (*way.inputs, SAME) if isinstance(action, Repeat) else way.inputs
            is_recomputed = isinstance(action, Call) and action.isolated
            blocks = (
                self._rewriter.block(p, given[: len(p.inputs)], is_recomputed) for p in way.plans
            )
            results = builder.add(action, inputs, types, node.origin, *blocks)
        for v, new, layout in zip(node.outputs, results, way.outputs):
            self._makers[v] = node.origin
            if way.reduction:
                reason = f"{node.origin.describe()} reduces an axis that is split over {axis.title}"
                fields = {"op": way.reduction, "reason": reason}
                new = self._collective(
                    ReplicatedAllReduce, new, new.type, node.origin.settings, **fields
                )
            if new.data is None and new.name is None:
                new.name, new.placement, new.is_wanted = v.name, v.placement, v.is_wanted
            self._forms[v] = {layout: new.stand_for(*v.stands_for)}
        for v, layout in zip(node.outputs, way.outputs):
            # Reduce at once if no use takes the partial sum, as a shard needs less memory.
            if layout == PARTIAL and (needs := self._plan.needs.get(v)) and PARTIAL not in needs:
                total = self._get(v, SAME if len(needs) > 1 else next(iter(needs)), None)
                if v.name and (terms := self._forms[v][PARTIAL]).name == v.name:
                    total.name, terms.name = v.name, f"{v.name}_partial"
                    total.is_wanted = v.is_wanted
                    total.stands_for, terms.stands_for = terms.stands_for, ()

    def _step(
        self, step: Step, way: Way, inputs: list[Value], types: Sequence[Type], origin: Origin
    ) -> Sequence[Value]:
        builder, axis = self._builder, self._axis
        if step.name == "constrain" and not axis.later:
            return inputs  # no later axis needs the constraint
        if step.has_effects and types and all(is_held_as_is(t.dtype) for t in types):
            return self._on_first_replica(step, inputs, origin)
        if way.is_divided:
            step, special = self._rewriter.local_step(step, way)
            if special:
                function, cut = special
                return builder.apply(function, [self._rank(origin), *inputs], origin, step, cut)
        results = builder.add(step, inputs, types, origin)
        if step.name in ("broadcast_in_dim", "convert_element_type") and self._is_zero(*inputs):
            self._zeros.update(results)
        return results

    def _on_first_replica(self, step: Step, inputs: list[Value], origin: Origin) -> list[Value]:
        """Run a step with effects on the first replica only, and send its results to the others.

        A host callback may answer differently each time, and the replicas have to agree.
        """
        builder, blocks = self._builder, list[Block]()
        for name in ("callback", "skipped"):
            inner, own = Builder(builder.reader), [Value(v.type) for v in inputs]
            if blocks:
                results = inner.apply(local.zeros, [], origin, step.outputs)
            else:
                results = inner.add(step, own, step.outputs, origin)
            blocks.append(Block(name, own, inner.nodes, results))
        is_first = builder.apply(local.is_first, [self._rank(origin)], origin)
        action = Conditional(NO_GRAPH, NO_GRAPH, 0)
        results = builder.add(action, inputs + is_first, step.outputs, origin, *blocks)
        fields = {"op": "add", "reason": f"only the first replica runs {origin.describe()}"}
        return [
            self._collective(ReplicatedAllReduce, x, x.type, origin.settings, **fields)
            for x in results
        ]

    def _is_zero(self, v: Value) -> bool:
        return v in self._zeros or (v.data is not None and not v.data.any())

    def _rank(self, origin: Origin) -> Value:
        if (placement := origin.settings.placement) not in self._ranks:
            rank = self._ranks[placement] = Value(Type((), np.dtype(np.int32)))
            operator = ReplicaIndex(self._axis.group, ipu=placement.ipu)
            self._builder.nodes.insert(0, Node(operator, [], [rank], Origin("", origin.settings)))
        return self._ranks[placement]

    def _get(self, v: Value, need: Layout, user: Node | None) -> Value:
        """Return the local value of `v` in the layout `need`, and convert it if necessary.

        Conversions are reused, with one exception that saves memory: only the most recently
        gathered weight is remembered, so any other is gathered again for its next use.
        """
        if (forms := self._forms.get(v)) is None:
            forms = self._forms[v] = {SAME: v}
        if need in forms:
            return forms[need]
        layout, needs = next(iter(forms)), self._plan.needs.get(v, {})
        is_weight = (
            layout.is_split and self._plan.kinds[v] is Kind.WEIGHT and not self._keeps_weights
        )
        if need != SAME and needs_whole(layout, [need] if is_weight else {need, *needs}):
            self._get(v, SAME, user)
        if need == SAME and is_weight:
            if self._last_weight is not None:
                del self._forms[self._last_weight][SAME]
            self._last_weight = v
        layout = SAME if SAME in forms else layout
        forms[need] = self._convert(v, forms[layout], layout, need, user)
        return forms[need]

    def _convert(
        self, v: Value, x: Value, layout: Layout, need: Layout, node: Node | None
    ) -> Value:
        """Add the nodes that take `x`, the local value of `v`, from `layout` to `need`."""
        axis, maker = self._axis, self._makers.get(v)
        is_direct = node is not None and not node.blocks
        user = None if is_direct else self._plan.user_of(v, need)
        user = user or (node.origin if node else None)
        settings = (user or maker or Origin("", self._rewriter.settings)).settings
        placement = v.placement or (maker.settings.placement if maker else settings.placement)
        settings = settings._replace(placement=placement)
        origin = Origin("reshape", settings)
        if need == PARTIAL:
            if self._is_zero(x):
                return x
            origin.title = "once"
            return self._builder.apply(local.once, [self._rank(origin), x], origin)[0]

        reason = self._reason(v, layout, need, user)
        # Collectives know only contiguous shards, so reshape any stretches into a new dimension.
        stretched = sorted({x for x in (layout, need) if x.outer > 1})
        dims = [x.dim + sum(other.dim <= x.dim for other in stretched) for x in (layout, need)]
        result = axis.local(v.type, need)
        x = reshaped(self._builder, x, _unfolded(x.type.shape, stretched), origin)
        unfolded = Type(_unfolded(result.shape, stretched), result.dtype)
        kind: Any
        if need == SAME:
            kind, fields = (TiledAllGather, {"axis": dims[0]}) if layout.is_split else _ALL_REDUCE
        elif layout.is_split:
            kind, fields = ReplicatedAllToAll, {"concat_axis": dims[0], "split_axis": dims[1]}
        else:
            kind, fields = TiledSlice if layout == SAME else TiledReduceScatter, {"axis": dims[1]}
        y = self._collective(kind, x, unfolded, settings, reason=reason, **fields)
        y = reshaped(self._builder, y, result.shape, origin)
        y.placement = v.placement
        return y

    def _collective(
        self, kind: Any, x: Value, result: Type, settings: Settings, **fields: Any
    ) -> Value:
        operator = kind(self._axis.group, ipu=settings.placement.ipu, **fields)
        return self._builder.add(operator, [x], [result], Origin(operator.name, settings))[0]

    def _reason(self, v: Value, layout: Layout, need: Layout, user: Origin | None) -> str:
        """Return the sentence that tells the user why a collective converts `v`."""
        maker, over, block = self._makers.get(v), f"over {self._axis.title}", self._plan.block
        name = (
            f"`{v.name}`" if v.name else f"a result of {maker.describe()}" if maker else "a value"
        )
        states = {SAME: f"the same {over}", PARTIAL: f"a partial sum {over}"}
        state = states.get(layout, f"split along axis {layout.dim} {over}")
        form = "whole" if need == SAME else f"split along axis {need.dim}"
        if user:
            return f"{name} is {state}, and {user.describe()} needs it {form}"
        kept = (block.inputs[i].name for k, i in block.updates.items() if block.outputs[k] is v)
        if variable := next(kept, None):
            return f"{name} is {state}, and `{variable}` is kept {form}"
        return f"{name} is {state}, and the caller of `{block.name}` needs it {form}"

    def _warn_of_opaque(self) -> None:
        for node, v, layout in self._plan.opaque:
            if v.type.nbytes >= _LARGE:
                self._rewriter.warnings[node.origin.settings.source] = (
                    "A large tensor is gathered only because there is no rule to divide "
                    f"`{node.action.name}`: {self._reason(v, layout, SAME, node.origin)}."
                )


def merge_all_reduces(blocks: Sequence[Block]) -> None:
    """Merge back-to-back all-reduces along neighbouring axes of the mesh into one over both.

    Only the partitioner's own all-reduces are merged. They are those that have a `reason`.
    """
    for block in blocks_in(blocks):
        uses = block.count_uses()
        sums: dict[Value, Any] = {}
        merged = set()
        for node in block.nodes:
            if not isinstance(own := node.action, ReplicatedAllReduce) or not own.reason:
                continue
            sums[node.outputs[0]] = node
            if (earlier := sums.get(node.inputs[0])) and uses[node.inputs[0]] == 1:
                inner, outer = sorted(n.action.group for n in (earlier, sums[node.outputs[0]]))
                if own.op == earlier.action.op and inner.stride * inner.size == outer.stride:
                    group = inner._replace(size=inner.size * outer.size)
                    reason = f"{earlier.action.reason}; {own.reason}"
                    node.action = dataclasses.replace(own, group=group, reason=reason)
                    node.inputs = earlier.inputs
                    merged.add(earlier)
        block.nodes = [node for node in block.nodes if node not in merged]


_ALL_REDUCE: tuple[Any, dict[str, Any]] = ReplicatedAllReduce, {"op": "add"}


def _unfolded(shape: tuple[int, ...], layouts: Sequence[Layout]) -> tuple[int, ...]:
    """Return a shape in which the stretches of each layout have a dimension of their own."""
    for dim, outer in reversed(layouts):
        shape = (*shape[:dim], outer, shape[dim] // outer, *shape[dim + 1 :])
    return shape
