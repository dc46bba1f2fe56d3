"""The reverse sweep over one graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.placement import placement_of
from xljax.ir.schedule import schedule
from xljax.ir.settings import ExecutionContext, Placement, Settings
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Conditional
from xljax.transforms.gradients.info import GradGraphInfo, gradients_of, values_of
from xljax.transforms.gradients.modes import CollectiveGradients, as_differentiated
from xljax.transforms.gradients.replay import Replay
from xljax.transforms.gradients.rules import Request, differentiable_inputs, pull_back
from xljax.transforms.gradients.writer import Writer


class Backward:
    """Builds the gradient graph of one graph."""

    def __init__(
        self,
        forward: Graph,
        info_of: Callable[[Graph], GradGraphInfo],
        collectives: CollectiveGradients,
    ) -> None:
        self._forward, self._info_of, self._collectives = forward, info_of, collectives
        self._crossed: dict[Op, None] = {}
        self._graph = forward.ir.add_derived_graph(forward, "bwd", glue=forward._is_glue)
        self._graph._is_gradient = True
        self._terms: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._gradients: dict[Tensor, Tensor] = {}
        self._saved: dict[Tensor, Tensor] = {}
        self._visible = {*forward.inputs, *forward.outputs}
        self._value = self._save
        if any(isinstance(site.operator, Conditional) for site in forward.call_sites):
            # Both branches must keep the same outputs, so a branch cannot gain any.
            self._value = Replay(self._graph, self._visible.__contains__, self._save).value

    def build(
        self, provided: Sequence[Tensor], required: Sequence[Tensor], *, exact: bool
    ) -> GradGraphInfo:
        """Build the gradient graph, and return its description.

        With `exact`, the graph takes and returns all the listed gradients, and a required tensor
        that no gradient reaches is an error. Otherwise such tensors and unused inputs are dropped.
        This has nothing to do with the exact gradients of collectives.
        """
        names = {t: f"Gradient___{t.name}" for t in required}
        seeds = [
            (t, self._new_tensor(f"{t.name}_seed" if t in names else f"Gradient___{t.name}", t))
            for t in provided
        ]
        for t, seed in seeds:
            if t.dtype is not dtypes.bool:
                self._terms[t].append(seed)

        ops = [as_differentiated(op, self._collectives) for op in schedule(self._forward)]
        active = dependents(required, ops)
        for op in reversed(ops):
            self._sweep(op, active, names)

        if exact and (missing := [t.describe() for t in required if t not in self._terms]):
            raise ProgramError(
                f"No gradient reaches {', '.join(missing)} in {self._forward.describe()} "
                f"({get_current_context().source()}). List only the tensors that the outputs "
                "depend on differentiably in `grads_required`."
            )
        required = [t for t in required if t in self._terms]
        for t in required:
            self._graph.add_output(self._gradient(t, names[t]))
        unused = [seed for _, seed in seeds if not seed.consumers]
        # The zeros from a loop of no iterations use no seed, but callers still pass one.
        if not exact and (len(unused) < len(seeds) or not required):
            for seed in unused:
                self._graph.remove_tensor(seed)
        return self._finish([pair for pair in seeds if pair[1] in self._graph], required)

    def _sweep(self, op: Op, active: set[Tensor], names: dict[Tensor, str]) -> None:
        reached = [(index, t) for index, t in enumerate(op.results) if t in self._terms]
        if not reached:
            return
        if op.operator.stops_gradient_unexpectedly and active.intersection(op.operands):
            op.graph.ir._warn(
                f"No gradient flows back through {op.describe()}, as in PopXL. "
                'Detach its operand if that is what you mean, or pass `collectives="exact"`.',
                op.source,
            )
        wanted = dict.fromkeys(i for i in differentiable_inputs(op) if op.inputs[i] in active)
        if not wanted:
            return
        dys = {index: self._gradient(t, names.get(t)) for index, t in reached}
        writer = Writer(self._graph, op.settings)
        request = Request(op, wanted, dys, writer, self._value, self._enter)
        if op.operator.collective is not None:
            self._crossed[op] = None
        for index, dx in pull_back(request).items():
            if index in wanted:
                self._terms[op.operand(index)].append(dx)

    def _enter(self, callee: Graph) -> GradGraphInfo:
        info = self._info_of(callee)
        self._crossed |= dict.fromkeys(info._crossed)
        return info

    def _gradient(self, t: Tensor, name: str | None) -> Tensor:
        """Return the sum of the contributions to a tensor's gradient. Call it after the last."""
        if t not in self._gradients:
            terms = self._terms[t]
            placement = placement_of(terms[-1]) or placement_of(t) or Placement()
            settings = Settings(placement, ExecutionContext.Normal, (), t.source)
            self._gradients[t] = Writer(self._graph, settings).total(terms, t.spec, name)
        return self._gradients[t]

    def _save(self, t: Tensor) -> Tensor:
        if t not in self._saved:
            self._saved[t] = self._new_tensor(t.name, t)
        return self._saved[t]

    def _new_tensor(self, name: str, like: Tensor) -> Tensor:
        tensor_id = self._graph.fresh_tensor_id(name)
        return self._graph.add_tensor(Tensor, tensor_id, like.spec, like.source)

    def _finish(
        self, seeds: list[tuple[Tensor, Tensor]], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        saved = sorted(self._saved, key=lambda t: t.id)
        for _, seed in seeds:
            self._graph.mark_input(seed)
        for t in saved:
            self._graph.mark_input(self._saved[t])
            if t not in self._visible:
                self._forward.add_output(t)
        inputs = gradients_of(t for t, _ in seeds) + values_of(saved)
        outputs = gradients_of(required)
        return GradGraphInfo._create(
            self._graph, self._forward, inputs, outputs, self._collectives, self._crossed
        )


def dependents(required: Iterable[Tensor], ops: Sequence[Op]) -> set[Tensor]:
    """Return the tensors whose gradients can contribute to those of `required`."""
    active = set(required)
    for op in ops:
        sources = map(op.operand, differentiable_inputs(op))
        # A gradient is followed up to an op that stops it unexpectedly, in order to warn there.
        warns = op.operator.stops_gradient_unexpectedly
        if not active.isdisjoint(op.operands if warns else sources):
            active.update(op.results)
    return active
