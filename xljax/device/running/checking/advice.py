"""Advice on how to change a program so that its replicas no longer differ."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from xljax.analysis.equality import Equal, Labels, after_collective, classes_of
from xljax.analysis.origins import Move, Origin, Origins, Step, Strand, Strands
from xljax.device.running.checking.ways import (
    is_seed,
    line_of,
    listed,
    mention,
    name_of,
    op_name,
    result_of,
    writes,
)
from xljax.ir.aliasing import Aliases
from xljax.ir.op import Op
from xljax.ir.operator import View
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.transport import Groups
from xljax.ops.products import Product
from xljax.transforms.gradients.operators import Grad

_MOST_TRIES = 6


class Case(NamedTuple):
    """A value that differs between replicas, and the means to trace that difference."""

    replicas: tuple[int, int]
    """Two replicas on which it differs."""
    labels: Labels
    """Replicas with the same label should have had the same value."""
    analyse: Callable[..., Origins]
    """Makes an analysis, optionally one that assumes some tensors to be equal on all replicas."""
    follow: Callable[[Origins], Sequence[Strands]]
    """Runs an analysis, and gives its facts about the value."""
    is_operand: bool = False
    """Whether it is a collective's operand, so that unequal inputs may be the mistake."""


def on_origins(start: Step, strand: Strand, case: Case) -> Iterator[str]:
    """Yield a list of the difference's other sources, and advice on seeds or on unequal inputs."""
    origins = sorted(strand.origins, key=lambda o: (o is not start.subject, name_of(o)))
    if others := [mention(o) for o in origins if o is not start.subject]:
        yield f"A difference also comes from {listed(others)}."
    sources = listed([*map(mention, origins)]) if origins else ""
    if origins and all(map(is_seed, origins)):
        yield (
            "If the replicas should draw the same random numbers, give them the same seed in "
            f"{sources}."
        )
    elif case.is_operand and origins and all(isinstance(origin, Stream) for origin in origins):
        yield f"If the replicas should work on the same data, give them equal values in {sources}."


def on_collectives(way: Sequence[Step], case: Case) -> Iterator[str]:
    """Yield advice on where to add a collective. Rerunning the analysis verifies that it helps."""
    steps = [step for step in way if step.move in (Move.COMPUTE, Move.RETURN)]
    if isinstance(origin := way[0].subject, Variable):
        yield from _on_split_product(origin, steps, case)
    aliases = Aliases()
    sums = [index for index, step in enumerate(steps) if _adds_up(step, aliases)]
    if any(_op_of(step).graph._is_gradient for step in steps):
        # An optimiser needs gradients that are already reduced, so look for a place before it.
        sums = [i for i in sums if not _is_optimizer(_op_of(steps[i]))]
    # Start at the last sum on the path, which has usually added only one replica's terms.
    unwritten = [index for index, step in enumerate(steps) if not writes(step, aliases)]
    start, reachable = max(sums or unwritten, default=0), _open_steps(way)
    places = [step for step in steps[start:] if step in reachable]
    if not places and steps and not _op_of(steps[-1]).graph._is_gradient:
        places = reachable[-1:]
    for step in dict.fromkeys([*places[:_MOST_TRIES], *places[-2:]]):
        what, results = result_of(step, aliases), _op_of(step).results
        if (group := _stopping_group([step.tensor], case)) is None and len(results) > 1:
            what, group = f"{what} and to each other result", _stopping_group(results, case)
        if group is not None:
            where = f"{group} to {what}, after {op_name(step, case.replicas)} ({line_of(step)})"
            if not sums and _is_piece(origin):
                yield f"To give each replica all parts, apply `replicated_all_gather` {where}."
            else:
                yield f"To remove the difference, apply `replicated_all_reduce` {where}."
            return


def _on_split_product(split: Variable, steps: Sequence[Step], case: Case) -> Iterator[str]:
    """Yield advice if a product with a split variable lacks a collective of tensor parallelism."""
    if not steps or steps[0].move is not Move.COMPUTE:
        return
    entry, op = steps[0], _op_of(steps[0])
    if isinstance(op.operator, Grad) and isinstance(op.operator.forward, Product):
        advice = (
            f"If the split variable `{split.name}` is multiplied at {op.source} with a value that "
            "the replicas share, pass that value through `replicated_all_reduce_identical_inputs` "
            "first, which sums its gradient."
        )
    elif op.operator.name == "matmul" and split.split_axis == _contracted_axis(entry):
        advice = (
            f"The product with the split variable `{split.name}` at {op.source} is only a partial "
            "sum on each replica. Pass it through `replicated_all_reduce_identical_grad_inputs`."
        )
    else:
        return
    if _stopping_group([entry.tensor], case) is not None:
        yield advice


def _contracted_axis(product: Step) -> int:
    """Return the contracted axis of the matmul's operand that differs, or -1 if it is unknown."""
    left, right = _op_of(product).operands
    brought = product.previous.tensor if product.previous else None
    return left.rank - 1 if brought is left else max(right.rank - 2, 0) if brought is right else -1


def _stopping_group(tensors: Collection[Tensor | None], case: Case) -> str | None:
    """Describe the smallest groups over which reducing `tensors` removes the difference.

    Return None if no reduction of them removes it.
    """
    origins, classes = case.analyse(tensors), classes_of(case.labels)
    if not all(Equal(s.labels).within(classes) for fact in case.follow(origins) for s in fact):
        return None
    count = len(case.labels)
    for size, stride in itertools.product(range(2, count), range(1, count)):
        if count % (size * stride) == 0:
            groups = Groups(count, stride, size)
            if Equal(after_collective(origins.removed, groups, True, False)).within(classes):
                return f"over `ir.replica_grouping(stride={stride}, group_size={size})`"
    return "over all replicas"


def _adds_up(step: Step, aliases: Aliases) -> bool:
    """Return whether a step may sum over data: a product, a reduction or any gradient op."""
    op, result, brought = _op_of(step), step.tensor, step.previous.tensor if step.previous else None
    if step.move is not Move.COMPUTE or isinstance(op.operator, View) or op.operator.collective:
        return False
    if op.graph._is_gradient or isinstance(op.operator, Product):
        return True
    if brought is None or result is None:
        return False
    roots = set(aliases.roots(brought))
    return any(result.nelms < t.nelms for t in op.operands if roots & set(aliases.roots(t)))


def _is_optimizer(op: Op) -> bool:
    """Guess that an op which turns gradients into several results is an optimiser's step."""
    return len(op.results) > 1 and not op.graph._is_gradient


def _op_of(step: Step) -> Op:
    assert isinstance(step.subject, Op)
    return step.subject


def _open_steps(way: Sequence[Step]) -> list[Step]:
    """Return the steps after which the user can add an op, which excludes a transform's graphs.

    The ops that a transform makes have the source line of the transform's call. So they are those
    between entering a graph and returning from it on one line.
    """
    found = []
    for _, run in itertools.groupby(way, line_of):
        steps = [*run]
        for index, step in enumerate(steps):
            if step.move not in (Move.COMPUTE, Move.RETURN):
                continue
            graph = _op_of(step).graph
            is_entered = step.move is Move.COMPUTE and any(
                s.move is Move.ENTER for s in steps[:index]
            )
            is_left = any(s.move is Move.RETURN for s in steps[index + 1 :])
            found += [step] * (not (is_entered or is_left or graph._is_gradient or graph._is_glue))
    return found


def _is_piece(origin: Origin) -> bool:
    """Return whether a source gives each replica a part of one value, as a slice or shard does."""
    if isinstance(origin, Op):
        return origin.operator.collective is not None and bool(origin.operands)
    slot = origin.remote_slot if isinstance(origin, Variable) else None
    return origin._split is not None or (slot is not None and slot.sharded)
