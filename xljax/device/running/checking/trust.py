"""Skipping the comparisons of `check_replicas` while the streams' data proves that they pass.

`Equality` can rarely prove a correct program, as it must allow for any data. But it may assume a
stream equal on replicas that have always been given the same data, which the host can test cheaply.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from xljax.analysis.assumptions import unproven
from xljax.analysis.equality import Equality, Labels, labels_of
from xljax.ir.schedule import ops_called_by
from xljax.ir.storage.streams import Stream
from xljax.ops.control_flow.operators import Conditional
from xljax.tracing import Signature
from xljax.tracing.usage import Usage


class Trust:
    """Tracks which replicas have had equal inputs in all runs, and whether checks can then fail."""

    def __init__(self, program: Signature) -> None:
        self._usage = program.usage
        *_, main = program.usage.schedules
        self._ir, unaligned = main.ir, unaligned_streams(program.usage)
        streams = (key for key in program.arguments if isinstance(key, Stream))
        together = (0,) * self._ir.replication_factor
        self._seen: dict[Stream, Labels] = {s: together for s in streams if s not in unaligned}
        self.holds: bool | None = None
        """Whether no comparison can fail, or None before the first run. Once False, it stays so."""

    def update(self, inputs: Mapping[Any, np.ndarray]) -> None:
        """Take account of the inputs of a run that is about to start."""
        if self.holds is False:
            return
        seen = {stream: _refined(old, stream, inputs[stream]) for stream, old in self._seen.items()}
        if self.holds is None or seen != self._seen:
            # A proof about an edited Ir would say nothing about the compiled program.
            is_unedited = self._ir._journal.edits == self._usage.edits
            self.holds = is_unedited and self._proves(seen)
            self._seen = seen

    def _proves(self, seen: Mapping[Stream, Labels]) -> bool:
        usage = self._usage
        equality = Equality(usage.schedules, usage.layouts, usage.has_other_checks, seen)
        return unproven(equality, usage.layouts, usage.assumptions.variables).are_proven


def _refined(labels: Labels, stream: Stream, data: np.ndarray) -> Labels:
    """Return which of the replicas that have agreed so far also agree on this data."""
    if labels == tuple(range(len(labels))):
        return labels
    rows = data.reshape(-1, len(labels), stream.spec.nelms)
    contents = [rows[:, replica].tobytes() for replica in range(len(labels))]
    if all(contents[first] == own for first, own in zip(labels, contents)):
        return labels
    return labels_of(zip(labels, contents))


def unaligned_streams(usage: Usage) -> set[Any]:
    """Return the streams in branches that only some replicas may take, so that rows can differ."""
    return {
        resource
        for ops in usage.schedules.values()
        for op in ops
        if isinstance(op.operator, Conditional) and not usage.agreements.is_unanimous(op)
        for inner in ops_called_by(op)
        for resource in inner.operator.resources
    }
