"""Choosing a way for each node, so that few bytes travel along one axis of the mesh.

A pass forwards gives each node the way that suits its operands, and keeps sums partial. A pass
backwards then moves each collective to where it is cheapest, and divides whatever was computed
whole although only blocks of it are used. Both take time linear in the program.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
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
"""For each output of a block, the layout that it must have, if any."""
Needs: TypeAlias = dict[Layout, list[Node | None]]
"""The layouts in which a value is used, with the nodes that do. None is the block's caller."""

_MOST_TRIES = 4
"""How often a loop is planned in search of layouts that each iteration leaves as it finds them."""


class Kind(enum.IntEnum):
    """What a value follows from. A result is of the last kind that its operands have."""

    CONSTANT = 0
    WEIGHT = 1
    DATA = 2


@dataclass(eq=False)
class Plan:
    """How a block is divided."""

    block: Block
    ways: list[Way]
    layouts: dict[Value, Layout]
    kinds: dict[Value, Kind]
    needs: dict[Value, Needs]
    opaque: Sequence[tuple[Node, Value, Layout]]
    """Each split operand of a node that is computed whole only for lack of a rule."""
    inputs: Layouts = ()
    """What it is best given. Its caller makes those changes of layout that all uses need."""
    outputs: Layouts = ()
    cost: int = 0

    def user_of(self, v: Value, layout: Layout) -> Origin | None:
        """Return what first needs a value in a layout, even if that is in a called block."""
        node = next(filter(None, reversed(self.needs.get(v, {}).get(layout, ()))), None)
        if node is None or not node.blocks:
            return node.origin if node else None
        index, way = node.inputs.index(v), self.ways[self.block.nodes.index(node)]
        inside = (p.user_of(p.block.inputs[index], layout) for p in way.plans if p.inputs[index:])
        return next(filter(None, inside), node.origin)


def transfers(exchange: Exchange) -> list[Exchange]:
    """Return the loads and stores of an exchange."""
    is_merged = isinstance(exchange, MultiExchange)
    members = [m.operator for m in exchange.members] if is_merged else [exchange]  # type: ignore
    return [member for member in members if member.resources]


class Planner:
    """Plans the blocks of one program.

    Args:
        axis: The axis of the mesh.
        stored: The layout of each stream and remote buffer for which it is settled.
        moves_weights: Where a product's weight and data are split in different ways, whether the
            weight is moved to suit the data, or the other way round.
        is_wishful: Whether to plan as if a split could get other stretches for nothing. The needs
            of such a plan show in which stretches the variables are best stored.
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
        """Whether `moves_weights` has decided anything."""
        self.has_missed_stretches = False
        """Whether a node could have kept a split if that had had other stretches."""
        self._ways: dict[Hashable, Ways] = {}
        self._choices: dict[Hashable, Way] = {}
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, block: Block, given: Layouts, kinds: tuple[Kind, ...], wanted: Wanted) -> Plan:
        """Return the plan for a block whose inputs have these layouts."""
        if (key := (block, given, kinds, wanted)) not in self._plans:
            draft = _Draft(self, block, given, kinds, wanted, {})
            # If a sum is needed both in blocks and whole, perhaps blocks would do for all its uses.
            if scattered := draft.scattered():
                other = _Draft(self, block, given, kinds, wanted, scattered)
                draft = other if other.plan.cost < draft.plan.cost else draft
            plan = draft.plan
            # Calls with other operands often come to the same plan, and then share one graph.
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
        """Return the way that is cheapest for operands of these layouts."""
        if (way := self._choices.get(key := (ways, layouts, kinds))) is None:
            way = self._choices[key] = self._choose(ways, layouts, kinds)
        return way

    def _choose(self, ways: Ways, layouts: Layouts, kinds: tuple[Kind, ...]) -> Way:
        split = [index for index, layout in enumerate(layouts) if layout.is_split]
        if not split:
            return (PARTIAL in layouts and ways.linear(layouts)) or ways.whole

        def cost(way: Way) -> tuple[bool, int]:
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
            # Where each replica has its own experts, the data goes to them.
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

    def transfer(self, node: Node, exchange: Exchange, layouts: Layouts) -> Way:
        """Return the way of an exchange. A stream or buffer that is not settled takes any split."""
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
        """Return the way of a call, a loop or a conditional."""
        if isinstance(node.action, Repeat):
            return self._loop(node, given, kinds, wanted)
        if isinstance(node.action, Conditional):
            return self._conditional(node, given[:-1], kinds[:-1], wanted)
        plan = self.plan(node.blocks[0], given, kinds, wanted)
        return Way(plan.inputs, plan.outputs, plans=(plan,))

    def _conditional(self, node: Node, given: Layouts, kinds: Any, wanted: Wanted) -> Way:
        pairs = zip(*(self.plan(block, given, kinds, wanted).outputs for block in node.blocks))
        outputs = tuple(max(pair, key=lambda x: (x.is_split, x == PARTIAL)) for pair in pairs)
        plans = tuple(self.plan(block, given, kinds, outputs) for block in node.blocks)
        inputs = []
        for index, layout in enumerate(given):
            asked = {p.inputs[index] for p in plans if p.needs.get(p.block.inputs[index])}
            inputs.append(asked.pop() if len(asked) == 1 else layout)
        return Way((*inputs, SAME), outputs, plans=plans)

    def _loop(self, node: Node, given: Layouts, kinds: Any, wanted: Wanted) -> Way:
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
                    continue  # a weight stays as it waits
                is_summed = left == PARTIAL and needs.keys() - {PARTIAL}
                entry[index] = _first_step(PARTIAL, needs) if is_summed else left
            if (tuple(entry), tuple(kinds)) == before:
                break
        for output, index in fed_back.items():
            rows[output] = entry[index]
        plan = self.plan(body, tuple(entry), tuple(kinds), tuple(rows))
        carried = set(fed_back.values())
        inputs = [entry[i] if i in carried else plan.inputs[i] for i in range(len(given))]
        # A `scan` that uses a whole weight in each step, as a recurrent net does, gathers it once.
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
    if stack is None or not stack.is_split:
        return stack
    return stack._replace(dim=stack.dim - 1) if stack.dim else None


def _first_step(layout: Layout, needs: Needs) -> Layout:
    """Return the one layout from which a value serves all its uses, which may be its own."""
    if not needs or layout in needs:
        return layout
    if len(needs) == 1:
        return next(iter(needs))
    return SAME if needs_whole(layout, needs) else layout


class _Draft:
    """One pass forwards over a block, and one backwards.

    A partial sum with several uses is reduced, once. Its users see it as whole or as `scattered`.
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
        self._uses = Counter([*(v for node in block.nodes for v in node.inputs), *block.outputs])
        self._seen: dict[Value, Layout] = defaultdict(lambda: SAME)
        self._layouts: dict[Value, Layout] = defaultdict(lambda: SAME)
        self._kinds: dict[Value, Kind] = defaultdict(
            lambda: Kind.CONSTANT, zip(block.inputs, kinds)
        )
        self._needs: dict[Value, Needs] = defaultdict(dict)
        self._reduced: list[Value] = []
        self._of_products: set[Value] = set()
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
                if v.is_wanted and layout == PARTIAL:  # whoever watches it is to see the sum
                    self._needs[v].setdefault(SAME, []).append(None)
        for index in reversed(range(len(ways))):
            ways[index] = self._backwards(block.nodes[index], ways[index])

        self.plan = plan = Plan(block, ways, self._layouts, self._kinds, self._needs, self._opaque)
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
        """Return a split for each partial sum that is needed in that split and also whole."""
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
        planner, action, count = self._planner, node.action, len(node.outputs)
        layouts, kinds = self._operands(node)
        if node.blocks:
            way = planner.enter(node, layouts, kinds, (None,) * count)
            results = [max(p.kinds[p.block.outputs[k]] for p in way.plans) for k in range(count)]
            for output, index in (node.fed_back | node.blocks[0].updates).items():
                results[output] = Kind.WEIGHT if kinds[index] is Kind.WEIGHT else results[output]
        elif isinstance(action, Exchange):
            way = planner.transfer(node, action, layouts)
            loaded = (m.resources[0] for m in transfers(action) if m.loads)
            is_weight = (isinstance(r, RemoteBuffer) and r._residents for r in loaded)
            results = [Kind.WEIGHT if each else Kind.DATA for each in is_weight]
        else:
            way = planner.choose(ways := planner.ways(node), layouts, kinds)
            # Terms may overflow a narrow type though their sum fits. A product's are left to risk
            # that, as they would be by hand.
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
        for v, layout in zip(node.inputs, way.inputs):
            if v.data is None:
                self._needs[v].setdefault(layout, []).insert(0, node)

    def _withdraw(self, node: Node, way: Way) -> None:
        for v, layout in zip(node.inputs, way.inputs):
            if v.data is None:
                (users := self._needs[v][layout]).remove(node)
                if not users:
                    del self._needs[v][layout]

    def _backwards(self, node: Node, way: Way) -> Way:
        needs = [self._needs[v] for v in node.outputs]
        is_served = all(not n or (len(n) == 1 and x in n) for n, x in zip(needs, way.outputs))
        if is_served or isinstance(node.action, Exchange):
            return way
        self._withdraw(node, way)
        if node.blocks:
            # A sum is reduced, and a block is cut, as early as can be. Anything is gathered late.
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
        ways, axis = self._planner.ways(node), self._axis
        if self._planner.is_wishful and way.is_divided:
            needed = stretched(way.outputs[0], self._needs[node.outputs[0]])
            return (needed.is_split and ways.keeping(len(node.inputs), needed)) or way
        if way.is_divided and (
            ways.is_product or node.action.name.startswith(("gather", "scatter"))
        ):
            return way  # a table or a matrix is not gathered to save a few bytes

        def cost(way: Way) -> int:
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
        # Of ways that cost the same the first wins, so one that divides the work is kept or taken.
        return min([way, *others] if way.is_divided else [*others, way], key=cost)

    def _asked(self, v: Value) -> Layout:
        if self._planner.is_wishful and self._layouts[v].is_split:
            return stretched(self._layouts[v], self._needs[v])
        layout, step = self._layouts[v], _first_step(self._layouts[v], self._needs[v])
        is_gathered_late = layout.is_split and not step.is_split and self._kinds[v] is Kind.WEIGHT
        return layout if is_gathered_late else step

    def _total(self, v: Value) -> int:
        layout, needs = self._layouts[v], self._needs[v]
        is_regathered = layout.is_split and self._kinds[v] is Kind.WEIGHT and SAME in needs
        return self._axis.cost(v.type, layout, needs) * (len(needs[SAME]) if is_regathered else 1)

    def _own_cost(self, node: Node, way: Way) -> int:
        if way.plans:
            times = node.action.count if isinstance(node.action, Repeat) else 1
            return times * max(plan.cost for plan in way.plans)
        if way.reduction:
            return 2 * sum(v.type.nbytes for v in node.outputs)
        is_repeated = (
            isinstance(step := node.action, Step) and step.is_product and not way.is_divided
        )
        return 4 * step.work if is_repeated else 0  # type: ignore[union-attr]
