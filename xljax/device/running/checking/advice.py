"""Where a change to the program would stop a difference."""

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
    """A value that should have been equal on the replicas of each label."""

    replicas: tuple[int, int]
    labels: Labels
    analyse: Callable[..., Origins]
    follow: Callable[[Origins], Sequence[Strands]]
    """Runs an analysis, and gives its facts about the value."""
    is_operand: bool = False
    """Whether the user has declared it equal, and so may have meant to feed equal data."""


def on_origins(start: Step, strand: Strand, case: Case) -> Iterator[str]:
    """Yield advice on the sources of a difference, beyond the one at which its path starts."""
    origins = sorted(strand.origins, key=lambda o: (o is not start.subject, name_of(o)))
    if others := [mention(o) for o in origins if o is not start.subject]:
        yield f"A difference also comes from {listed(others)}."
    sources = listed([*map(mention, origins)]) if origins else ""
    if origins and all(map(is_seed, origins)):
        yield (
            "Replicas that are to draw the same random numbers need the same seed: give them "
            f"equal values in {sources}."
        )
    elif case.is_operand and origins and all(isinstance(origin, Stream) for origin in origins):
        yield f"If the members are to work on the same data, give them equal values in {sources}."


def on_collectives(way: Sequence[Step], case: Case) -> Iterator[str]:
    """Yield where a collective would stop the difference, verified by rerunning the analysis."""
    steps = [step for step in way if step.move in (Move.COMPUTE, Move.RETURN)]
    if isinstance(origin := way[0].subject, Variable):
        yield from _on_split_product(origin, steps, case)
    aliases = Aliases()
    sums = [index for index, step in enumerate(steps) if _adds_up(step, aliases)]
    if any(_op_of(step).graph._is_gradient for step in steps):
        # An op that makes many results from gradients is an optimiser, which needs whole ones.
        sums = [i for i in sums if not _is_optimizer(_op_of(steps[i]))]
    # A sum over one replica's part of something is usually what lacks the others' parts.
    unwritten = [index for index, step in enumerate(steps) if not writes(step, aliases)]
    start, reachable = max(sums or unwritten, default=0), _open_steps(way)
    places = [step for step in steps[start:] if step in reachable]
    if not places and steps and not _op_of(steps[-1]).graph._is_gradient:
        places = reachable[-1:]
    for step in dict.fromkeys([*places[:_MOST_TRIES], *places[-2:]]):
        what, results = result_of(step, aliases), _op_of(step).results
        if (group := _stopping_group([step.tensor], case)) is None and len(results) > 1:
            what, group = f"{what} and of each other result", _stopping_group(results, case)
        if group is not None:
            where = f"{what} after {op_name(step, case.replicas)} ({line_of(step)}), {group},"
            if not sums and _is_piece(origin):
                yield f"A `replicated_all_gather` of {where} would give each member the whole."
            else:
                yield f"A `replicated_all_reduce` of {where} would stop it."
            return


def _on_split_product(split: Variable, steps: Sequence[Step], case: Case) -> Iterator[str]:
    """Yield which of the two collectives of tensor parallelism a variable's product lacks."""
    if not steps or steps[0].move is not Move.COMPUTE:
        return
    entry, op = steps[0], _op_of(steps[0])
    if isinstance(op.operator, Grad) and isinstance(op.operator.forward, Product):
        advice = (
            f"If a shared value meets the split `{split.name}` at {op.source}, pass it through "
            "`replicated_all_reduce_identical_inputs` first, which sums its gradient."
        )
    elif op.operator.name == "matmul" and split.split_axis == _contracted_axis(entry):
        advice = (
            f"The product with the split `{split.name}` at {op.source} is each member's part of a "
            "sum. Pass it through `replicated_all_reduce_identical_grad_inputs`."
        )
    else:
        return
    if _stopping_group([entry.tensor], case) is not None:
        yield advice


def _contracted_axis(product: Step) -> int:
    """Return the axis over which a matmul sums the operand that brought it a difference, or -1."""
    left, right = _op_of(product).operands
    brought = product.previous.tensor if product.previous else None
    return left.rank - 1 if brought is left else max(right.rank - 2, 0) if brought is right else -1


def _stopping_group(tensors: Collection[Tensor | None], case: Case) -> str | None:
    """Return the smallest groups over which some tensors could be reduced, if that helps."""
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
    return len(op.results) > 1 and not op.graph._is_gradient


def _op_of(step: Step) -> Op:
    assert isinstance(step.subject, Op)
    return step.subject


def _open_steps(way: Sequence[Step]) -> list[Step]:
    """Return the steps after which the user can add an op: not those in a transform's graphs.

    All ops that a transform makes have its line, so they lie between a call and a return on it.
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
    if isinstance(origin, Op):
        return origin.operator.collective is not None and bool(origin.operands)
    slot = origin.remote_slot if isinstance(origin, Variable) else None
    return origin._split is not None or (slot is not None and slot.sharded)
