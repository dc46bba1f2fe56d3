"""Choosing a way for each node, so that few bytes move along one axis of the mesh.

The search is greedy. It makes two passes over a block, each in linear time:

1. The forward pass gives each node the way that best suits the layouts of its operands. Splits thus
   spread from the inputs, and a partial sum stays partial through linear nodes.
2. The backward pass knows the needs of each value, which are the layouts that its users want. If a
   node's results are needed in other layouts, it switches to a way that gives those, unless that
   moves more bytes. Collectives thus move up to where they are cheapest, and a value of which only
   shards are used, such as a mask, is computed in shards.

A plan holds no collectives. They are implied wherever a value's layout differs from a need. Calls,
loops and conditionals are planned recursively. A `Planner` makes and caches the choices for single
nodes and blocks, and a `_Draft` makes the two passes.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from xljax.dataflow.nodes import Block, Node, Origin, Step, Value
from xljax.ir.storage.remote import RemoteBuffer
from xljax.ops.control_flow.operators import Conditional, Repeat
from xljax.ops.exchange import Exchange, MultiExchange, RemoteExchange
from xljax.transforms.partitioning.layouts import (
    PARTIAL,
    SAME,
    Axis,
    Layout,
    needs_whole,
    stretched,
)
from xljax.transforms.partitioning.ways import Way, Ways

Layouts: TypeAlias = tuple[Layout, ...]
Wanted: TypeAlias = tuple[Layout | None, ...]
"""For each output of a block, the layout that it must have, or None to let the planner choose."""
Needs: TypeAlias = dict[Layout, list[Node | None]]
"""The layouts in which a value is needed, each with the nodes that need it.

None in place of a node stands for the block's caller, or for a user who watches the value.
"""

_MOST_TRIES = 4
"""How often a loop's body is planned in search of a fixed point for the layouts that it carries."""


class Kind(enum.IntEnum):
    """What a value is computed from, which decides what moves when two splits conflict.

    A node's result has the greatest kind among its operands, but a product's is always `DATA`. So a
    weight that has been cast or transposed is still a `WEIGHT`, and activations are `DATA`.
    """

    CONSTANT = 0
    WEIGHT = 1
    DATA = 2


@dataclass(eq=False)
class Plan:
    """How a block is divided along one axis. This is not the user's `parallel.Plan`."""

    block: Block
    ways: list[Way]
    """The way of each of the block's nodes, in order."""
    kinds: dict[Value, Kind]
    needs: dict[Value, Needs]
    opaque: Sequence[tuple[Node, Value, Layout]]
    """The split operands that are gathered for lack of a rule, each with its node and layout."""
    inputs: Layouts = ()
    """The layouts in which the block asks for its inputs.

    They may differ from the given ones: a conversion that all uses need is left to the caller.
    """
    outputs: Layouts = ()
    cost: int = 0
    """The bytes that move, plus a penalty for each product that every replica computes whole."""

    def user_of(self, v: Value, layout: Layout) -> Origin | None:
        """Return the origin of the first node that needs `v` in `layout`, looking inside calls."""
        node = next(filter(None, reversed(self.needs.get(v, {}).get(layout, ()))), None)
        if node is None or not node.blocks:
            return node.origin if node else None
        index, way = node.inputs.index(v), self.ways[self.block.nodes.index(node)]
        inside = (p.user_of(p.block.inputs[index], layout) for p in way.plans if p.inputs[index:])
        return next(filter(None, inside), node.origin)


def transfers(exchange: Exchange) -> list[Exchange]:
    """Return the loads and stores of an exchange, which may be several merged into one."""
    is_merged = isinstance(exchange, MultiExchange)
    members = [m.operator for m in exchange.members] if is_merged else [exchange]  # type: ignore
    return [member for member in members if member.resources]


def holds_weights(resource: Any) -> bool:
    """Return whether a stream or buffer is a remote buffer in which variables live."""
    return isinstance(resource, RemoteBuffer) and bool(resource._residents)


class Planner:
    """Plans the blocks of one program along one axis, and caches the results.

    Args:
        axis: The axis of the mesh.
        stored: The layouts of those streams and remote buffers whose layout is already decided.
        moves_weights: What happens if a product's weight and data are split in conflicting ways. If
            true, the weight is converted to suit the data, as in FSDP. If false, the data is
            converted, as in tensor parallelism.
        is_wishful: Whether to pretend that the number of stretches of a split can change for free.
            Such a plan is never carried out. Its needs show how the weights are best stored.
    """

    def __init__(
        self,
        axis: Axis,
        stored: Mapping[Any, Layout],
        moves_weights: bool,
        is_wishful: bool = False,
    ) -> None:
        self.axis, self.stored, self._moves_weights = axis, stored, moves_weights
        self.is_wishful = is_wishful
        self.has_met_conflict = False
        """Whether `moves_weights` has decided a product's way, so its opposite is worth a try."""
        self.has_missed_stretches = False
        """Whether a node could have kept a split with another number of stretches."""
        self._ways: dict[Hashable, Ways] = {}
        self._choices: dict[Hashable, Way] = {}
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, block: Block, given: Layouts, kinds: tuple[Kind, ...], wanted: Wanted) -> Plan:
        """Return the plan for a block.

        Args:
            block: The block.
            given: The layout of each input.
            kinds: The kind of each input.
            wanted: The layout that each output must have, if any.
        """
        if (key := (block, given, kinds, wanted)) not in self._plans:
            draft = _Draft(self, block, given, kinds, wanted, {})
            # A sum is needed both split and whole, so see if a reduce-scatter serves all its uses.
            if scattered := draft.scattered():
                other = _Draft(self, block, given, kinds, wanted, scattered)
                draft = other if other.plan.cost < draft.plan.cost else draft
            plan = draft.plan
            # Calls with different layouts often reach the same plan. They then share one graph.
            outcome = block, kinds, plan.inputs, plan.outputs, *plan.ways
            self._plans[key] = self._plans.setdefault(outcome, plan)
        return self._plans[key]

    def ways(self, node: Node) -> Ways:
        """Return the ways of a node that calls no block."""
        action = node.action
        key = action if isinstance(action, Step) else (action, *(v.type for v in node.inputs))
        if (ways := self._ways.get(key)) is None:
            ways = self._ways[key] = Ways(node, self.axis)
        return ways

    def choose(self, ways: Ways, layouts: Layouts, kinds: tuple[Kind, ...]) -> Way:
        """Return the forward pass's way for a node whose operands have these layouts and kinds."""
        if (way := self._choices.get(key := (ways, layouts, kinds))) is None:
            way = self._choices[key] = self._choose(ways, layouts, kinds)
        return way

    def _choose(self, ways: Ways, layouts: Layouts, kinds: tuple[Kind, ...]) -> Way:
        """Choose a way from the operands alone, without knowing how the results are used.

        If no operand is split, partial sums pass through where they can. If the splits of a weight
        and of data conflict, `moves_weights` decides a product, and any other node follows the
        data. Otherwise the way that moves the fewest bytes wins, but a product is divided if it can
        be.
        """
        split = [index for index, layout in enumerate(layouts) if layout.is_split]
        if not split:
            return (PARTIAL in layouts and ways.linear(layouts)) or ways.whole

        def cost(way: Way) -> tuple[bool, int]:
            """Rank ways that need no conversion first, and then by bytes, with the later sum."""
            moves = zip(ways.inputs, layouts, way.inputs)
            now = sum(self.axis.cost(t, layout, [need]) for t, layout, need in moves)
            is_reduced = way.reduction or PARTIAL in way.outputs
            return now > 0, now + 2 * sum(t.nbytes for t in ways.outputs if is_reduced)

        keeping = {index: way for index in split if (way := ways.keeping(index, layouts[index]))}
        for index in set(split) - keeping.keys():
            if way := next(
                (w for w in ways.divided if w.inputs[index].dim == layouts[index].dim), None
            ):
                self.has_missed_stretches = True
                if self.is_wishful:
                    return way
        if self.is_wishful and keeping and len({_dims(way) for way in keeping.values()}) == 1:
            return max(keeping.values())
        of_data = [way for index, way in keeping.items() if kinds[index] is Kind.DATA]
        of_weights = [way for index, way in keeping.items() if kinds[index] is Kind.WEIGHT]
        if of_data and of_weights and set(of_data).isdisjoint(of_weights):
            # A weight that is split along a batch dimension holds experts, so it stays in place.
            is_batch = SAME not in of_weights[0].inputs and PARTIAL not in of_weights[0].outputs
            self.has_met_conflict |= ways.is_product and not is_batch
            stay = ways.is_product and (is_batch or not self._moves_weights)
            return min(of_weights if stay else of_data, key=cost)
        if of_data and self._moves_weights and Kind.WEIGHT in (kinds[index] for index in split):
            return min(of_data, key=cost)
        candidates = [*keeping.values(), *ways.divided]
        return min(
            candidates if ways.is_product and candidates else [*candidates, ways.whole], key=cost
        )

    def transfer(self, exchange: Exchange, layouts: Layouts) -> Way:
        """Return the way of an exchange with streams or remote buffers.

        If the layout of a stream or buffer is not decided yet, a load is replicated and a store
        keeps the split of its operand. Remote offsets are always replicated.
        """
        inputs, outputs = list[Layout](), []
        for member in transfers(exchange):
            layout = self.stored.get(member.resources[0])
            if member.loads:
                outputs.append(layout or SAME)
            else:
                own = layouts[len(inputs)]
                inputs.append(layout or (own if own.is_split else SAME))
            inputs += [SAME] * isinstance(member, RemoteExchange)
        return Way(tuple(inputs), tuple(outputs))

    def enter(self, node: Node, given: Layouts, kinds: tuple[Kind, ...], wanted: Wanted) -> Way:
        """Plan the blocks of a call, a loop or a conditional, and return the node's way."""
        if isinstance(node.action, Repeat):
            return self._loop(node, given, kinds, wanted)
        if isinstance(node.action, Conditional):
            return self._conditional(node, given[:-1], kinds[:-1], wanted)
        plan = self.plan(node.blocks[0], given, kinds, wanted)
        return Way(plan.inputs, plan.outputs, plans=(plan,))

    def _conditional(self, node: Node, given: Layouts, kinds: Any, wanted: Wanted) -> Way:
        """Plan each branch alone, and then both again so that their outputs have equal layouts."""
        pairs = zip(*(self.plan(block, given, kinds, wanted).outputs for block in node.blocks))
        outputs = tuple(max(pair, key=lambda x: (x.is_split, x == PARTIAL)) for pair in pairs)
        plans = tuple(self.plan(block, given, kinds, outputs) for block in node.blocks)
        inputs = []
        for index, layout in enumerate(given):
            asked = {p.inputs[index] for p in plans if p.needs.get(p.block.inputs[index])}
            inputs.append(asked.pop() if len(asked) == 1 else layout)
        return Way((*inputs, SAME), outputs, plans=plans)

    def _loop(self, node: Node, given: Layouts, kinds: Any, wanted: Wanted) -> Way:
        """Plan a loop's body until each carried value leaves in the layout in which it enters.

        If no such fixed point is found, the body converts its outputs back. An accumulator can be
        carried as a partial sum, and is then reduced only once, after the loop.
        """
        (body,), fed_back = node.blocks, node.fed_back
        entry, kinds = [*given, SAME], [*kinds, Kind.CONSTANT]
        rows = [None if k in fed_back else _row(layout) for k, layout in enumerate(wanted)]
        for _ in range(_MOST_TRIES):
            before = tuple(entry), tuple(kinds)
            plan = self.plan(body, *before, tuple(rows))
            for output, index in fed_back.items():
                needs, left = plan.needs.get(body.inputs[index], {}), plan.outputs[output]
                if kinds[index] is not Kind.WEIGHT:
                    kinds[index] = max(kinds[index], plan.kinds[body.outputs[output]])
                elif entry[index].is_split or SAME in needs:
                    entry[index] = stretched(entry[index], needs if self.is_wishful else ())
                    continue  # a weight keeps the layout in which it is stored
                is_summed = left == PARTIAL and needs.keys() - {PARTIAL}
                entry[index] = _first_step(PARTIAL, needs) if is_summed else left
            if (tuple(entry), tuple(kinds)) == before:
                break
        for output, index in fed_back.items():
            rows[output] = entry[index]
        plan = self.plan(body, tuple(entry), tuple(kinds), tuple(rows))
        carried = set(fed_back.values())
        inputs = [entry[i] if i in carried else plan.inputs[i] for i in range(len(given))]
        # If a `scan` needs an operand whole, as a recurrent net does, gather it before the loop.
        for i, v in enumerate(body.inputs[:-1]) if node.origin.op is None else ():
            if i not in carried and plan.needs.get(v, {}).keys() == {SAME}:
                inputs[i] = SAME
        outputs = (x if k in fed_back else stacked(x) for k, x in enumerate(plan.outputs))
        return Way(tuple(inputs), tuple(outputs), plans=(plan,))


def _dims(way: Way) -> tuple[int, ...]:
    return tuple(layout.dim for layout in (*way.inputs, *way.outputs))


def stacked(row: Layout) -> Layout:
    """Return the layout of a loop's stacked output, given that of a row."""
    return row._replace(dim=row.dim + 1) if row.is_split else row


def _row(stack: Layout | None) -> Layout | None:
    """Return the layout of one row of a stacked output, or None if the rows are what is split."""
    if stack is None or not stack.is_split:
        return stack
    return stack._replace(dim=stack.dim - 1) if stack.dim else None


def _first_step(layout: Layout, needs: Needs) -> Layout:
    """Return the layout to convert a value to first, from which all its needs are then met.

    It is `layout` itself if some use takes the value as it is, or if the uses share no conversion.
    """
    if not needs or layout in needs:
        return layout
    if len(needs) == 1:
        return next(iter(needs))
    return SAME if needs_whole(layout, needs) else layout


class _Draft:
    """One forward and one backward pass over a block. The result is in `plan`.

    A partial sum with several uses is reduced right away, as otherwise each use might lead to an
    all-reduce of its own. The forward pass treats it as replicated or, if `scattered` gives it a
    layout, as reduce-scattered to that. The other arguments are those of `Planner.plan`.
    """

    def __init__(
        self,
        planner: Planner,
        block: Block,
        given: Layouts,
        kinds: Sequence[Kind],
        wanted: Wanted,
        scattered: Mapping[Value, Layout],
    ) -> None:
        self._planner, self._axis, self._scattered = planner, planner.axis, scattered
        self._uses = block.count_uses()
        self._seen: dict[Value, Layout] = defaultdict(lambda: SAME)
        """The layout that the forward pass assumes for each value when it plans the users."""
        self._layouts: dict[Value, Layout] = defaultdict(lambda: SAME)
        """The layout in which each value is produced."""
        self._kinds: dict[Value, Kind] = defaultdict(
            lambda: Kind.CONSTANT, zip(block.inputs, kinds)
        )
        self._needs: dict[Value, Needs] = defaultdict(dict)
        self._reduced: list[Value] = []
        """The partial sums that are reduced right away because they have several uses."""
        self._of_products: set[Value] = set()
        """The partial sums that come from a matrix product or a convolution."""
        self._opaque: list[tuple[Node, Value, Layout]] = []
        for v, layout in zip(block.inputs, given):
            self._set(v, layout)
        ways = [*map(self._forwards, block.nodes)]
        outputs = tuple(layout or self._seen[v] for v, layout in zip(block.outputs, wanted))
        for v, layout, is_fixed in zip(block.outputs, outputs, wanted):
            if is_fixed or self._uses[v] > 1:
                self._needs[v].setdefault(layout, []).append(None)
        for node, way in zip(block.nodes, ways):
            self._register(node, way)
            for v, layout in zip(node.outputs, way.outputs):
                if v.is_wanted and layout == PARTIAL:  # a user who watches it expects the total
                    self._needs[v].setdefault(SAME, []).append(None)
        for index in reversed(range(len(ways))):
            ways[index] = self._backwards(block.nodes[index], ways[index])

        self.plan = plan = Plan(block, ways, self._kinds, self._needs, self._opaque)
        plan.inputs = tuple(map(self._asked, block.inputs))
        plan.outputs = tuple(
            fixed if self._needs[v] else self._layouts[v]
            for v, fixed in zip(block.outputs, outputs)
        )
        self._layouts.update(zip(block.inputs, plan.inputs))
        plan.cost = sum(map(self._total, self._needs)) + sum(map(self._own_cost, block.nodes, ways))
        plan.cost += sum(
            self._axis.cost(v.type, old, [new])
            for v, old, new in zip(block.inputs, given, plan.inputs)
        )

    def scattered(self) -> dict[Value, Layout]:
        """Return the reduced sums that are needed both whole and in one split, with that split."""
        twice = ((v, self._needs[v]) for v in self._reduced if len(self._needs[v]) == 2)
        return {v: max(needs) for v, needs in twice if SAME in needs}

    def _set(self, v: Value, layout: Layout) -> None:
        self._layouts[v] = self._seen[v] = layout
        if layout == PARTIAL and self._uses[v] + v.is_wanted > 1:
            self._reduced.append(v)
            self._seen[v] = self._scattered.get(v, SAME)

    def _operands(self, node: Node) -> tuple[Layouts, tuple[Kind, ...]]:
        seen, kinds = self._seen, self._kinds
        return tuple([seen[v] for v in node.inputs]), tuple([kinds[v] for v in node.inputs])

    def _forwards(self, node: Node) -> Way:
        """Choose a node's way from its operands, and record its results' layouts and kinds."""
        planner, action, count = self._planner, node.action, len(node.outputs)
        layouts, kinds = self._operands(node)
        if node.blocks:
            way = planner.enter(node, layouts, kinds, (None,) * count)
            results = [max(p.kinds[p.block.outputs[k]] for p in way.plans) for k in range(count)]
            for output, index in (node.fed_back | node.blocks[0].updates).items():
                results[output] = Kind.WEIGHT if kinds[index] is Kind.WEIGHT else results[output]
        elif isinstance(action, Exchange):
            way = planner.transfer(action, layouts)
            loaded = (m.resources[0] for m in transfers(action) if m.loads)
            results = [Kind.WEIGHT if holds_weights(r) else Kind.DATA for r in loaded]
        else:
            way = planner.choose(ways := planner.ways(node), layouts, kinds)
            # The terms of a sum may overflow a narrow dtype although the total fits, so reduce them
            # before the cast. Those of a product are cast first, as in hand-written programs.
            if ways.is_product or not self._of_products.isdisjoint(node.inputs):
                self._of_products.update(node.outputs if PARTIAL in way.outputs else ())
            elif ways.narrows and PARTIAL in way.outputs:
                way = ways.whole
            if ways.is_opaque:
                self._opaque += ((node, v, x) for v, x in zip(node.inputs, layouts) if x.is_split)
            results = [Kind.DATA if ways.is_product else max(kinds, default=Kind.CONSTANT)] * count
        for v, layout, kind in zip(node.outputs, way.outputs, results):
            self._set(v, layout)
            self._kinds[v] = kind
        return way

    def _register(self, node: Node, way: Way) -> None:
        """Add what a way needs of a node's operands to their needs."""
        for v, layout in zip(node.inputs, way.inputs):
            if v.data is None:
                self._needs[v].setdefault(layout, []).insert(0, node)

    def _withdraw(self, node: Node, way: Way) -> None:
        """Undo `_register`."""
        for v, layout in zip(node.inputs, way.inputs):
            if v.data is None:
                (users := self._needs[v][layout]).remove(node)
                if not users:
                    del self._needs[v][layout]

    def _backwards(self, node: Node, way: Way) -> Way:
        """Return a node's final way, now that the needs of its results are known."""
        needs = [self._needs[v] for v in node.outputs]
        is_served = all(not n or (len(n) == 1 and x in n) for n, x in zip(needs, way.outputs))
        if is_served or isinstance(node.action, Exchange):
            return way
        self._withdraw(node, way)
        if node.blocks:
            # Ask the callee to reduce or slice its outputs, which can then happen early. A split
            # output stays split, so that it is gathered as late as possible.
            steps = [*map(_first_step, way.outputs, needs)]
            wanted = tuple(
                old if old.is_split or new == PARTIAL else new
                for old, new in zip(way.outputs, steps)
            )
            if self._planner.is_wishful:
                wanted = tuple(map(stretched, wanted, needs))
            best = self._planner.enter(node, *self._operands(node), wanted)
        else:
            best = self._cheapest(node, way)
        self._register(node, best)
        self._layouts.update(zip(node.outputs, best.outputs))
        return best

    def _cheapest(self, node: Node, way: Way) -> Way:
        """Return the cheapest of `way`, the whole way, and those that give a needed split."""
        ways, axis = self._planner.ways(node), self._axis
        if self._planner.is_wishful and way.is_divided:
            needed = stretched(way.outputs[0], self._needs[node.outputs[0]])
            return (needed.is_split and ways.keeping(len(node.inputs), needed)) or way
        if way.is_divided and (
            ways.is_product or node.action.name.startswith(("gather", "scatter"))
        ):
            return way  # a table or a matrix is not gathered to save a few bytes

        def cost(way: Way) -> int:
            """Return the bytes to convert the results, plus the extra bytes for the operands."""
            total = 2 * sum(v.type.nbytes for v in node.outputs) if way.reduction else 0
            for v, layout in zip(node.outputs, way.outputs):
                total += axis.cost(v.type, layout, self._needs[v])
            for v, layout in dict.fromkeys(zip(node.inputs, way.inputs)):
                others = () if self._kinds[v] is Kind.WEIGHT else self._needs[v]
                total += axis.cost(v.type, self._layouts[v], {layout, *others})
                total -= axis.cost(v.type, self._layouts[v], others)
            return total

        serving = (
            ways.keeping(position, layout)
            for position, v in enumerate(node.outputs, len(node.inputs))
            for layout in self._needs[v]
            if layout.is_split
        )
        others = [*filter(None, serving), ways.whole]
        if any(SAME in self._needs[v] for v in node.outputs):
            others.reverse()
        # `min` takes the first of equally cheap ways, so this order favours dividing the work.
        return min([way, *others] if way.is_divided else [*others, way], key=cost)

    def _asked(self, v: Value) -> Layout:
        """Return the layout in which the block asks for an input.

        A split weight stays split, so that it is gathered only just before it is used.
        """
        if self._planner.is_wishful and self._layouts[v].is_split:
            return stretched(self._layouts[v], self._needs[v])
        layout, step = self._layouts[v], _first_step(self._layouts[v], self._needs[v])
        is_gathered_late = layout.is_split and not step.is_split and self._kinds[v] is Kind.WEIGHT
        return layout if is_gathered_late else step

    def _total(self, v: Value) -> int:
        """Return the bytes to meet all needs of a value. A weight is gathered for each use."""
        layout, needs = self._layouts[v], self._needs[v]
        is_regathered = layout.is_split and self._kinds[v] is Kind.WEIGHT and SAME in needs
        return self._axis.cost(v.type, layout, needs) * (len(needs[SAME]) if is_regathered else 1)

    def _own_cost(self, node: Node, way: Way) -> int:
        """Return a node's cost apart from conversions: its blocks, all-reduce or repeated work."""
        if way.plans:
            times = node.action.count if isinstance(node.action, Repeat) else 1
            return times * max(plan.cost for plan in way.plans)
        if way.reduction:
            return 2 * sum(v.type.nbytes for v in node.outputs)
        is_repeated = (
            isinstance(step := node.action, Step) and step.is_product and not way.is_divided
        )
        return 4 * step.work if is_repeated else 0  # type: ignore[union-attr]
