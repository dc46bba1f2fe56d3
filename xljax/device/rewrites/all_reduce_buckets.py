"""Merging small all-reduces, for which waiting for the other devices costs more than the data."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from xljax.device.rewrites.interpreter import Flat, Rewrite, Step, Value
from xljax.ops.collectives.reducing import all_reduce_p

LARGEST_MERGED = 2**15
"""The most elements of a merged operand. Copying a larger one costs more than merging saves."""


class Bucketing(Rewrite):
    """Merges the small all-reduces that do not depend on each other.

    Each round runs all other steps that are ready, and then the all-reduces that are ready.
    Reordering is safe as long as producers come first and the effects keep their order.
    """

    def changes(self, equation: JaxprEqn) -> bool:
        return equation.primitive is all_reduce_p

    def run_all(self, flat: Flat) -> None:
        ready_in: dict[Value, int] = {}
        others: dict[int, list[Step]] = defaultdict(list)
        buckets: dict[int, dict[Hashable, list[Step]]] = defaultdict(lambda: defaultdict(list))
        last_effect = 0
        for step in flat.steps:
            round_ = max((ready_in.get(value, 0) for value in step.inputs), default=0)
            if step.equation.effects:
                round_ = last_effect = max(round_, last_effect)
            if (kind := _bucket(step)) is None:
                others[round_].append(step)
            else:
                buckets[round_][kind].append(step)
            ready_in.update(dict.fromkeys(step.outputs, round_ + (kind is not None)))

        for round_ in range(len(buckets) + 1):
            super().run_all(flat._replace(steps=others[round_]))
            for members in buckets[round_].values():
                with members[0].in_place_of_original():
                    _run_as_one(members)


def _bucket(step: Step) -> Hashable | None:
    """Return what all-reduces must share to be merged, or None for a step that is not merged."""
    equation = step.equation
    if equation.primitive is not all_reduce_p:
        return None
    operand: Any = equation.invars[0].aval
    kind = equation.params["op"], equation.params["group"], operand.dtype
    return kind if operand.size <= LARGEST_MERGED else None


def _run_as_one(members: list[Step]) -> None:
    operands = [jnp.asarray(step.arrays[0]) for step in members]
    joined = jnp.concatenate([operand.ravel() for operand in operands])
    reduced = all_reduce_p.bind(joined, **members[0].equation.params)
    ends = np.array([*itertools.accumulate(operand.size for operand in operands)])
    for step, operand, piece in zip(members, operands, jnp.split(reduced, ends[:-1])):
        step.finish(piece.reshape(operand.shape))
