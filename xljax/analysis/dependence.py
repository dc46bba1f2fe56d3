"""Finding the variables that each tensor and buffer is computed from when weights are uploaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import TypeAlias

from xljax.analysis.interpreter import Analysis, Entries
from xljax.ir.schedule import Schedules, by_phase
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.variables import Variable

Variables: TypeAlias = frozenset[Variable]


class _Dependence(Analysis[Variables]):
    fixed = frozenset()

    def join(self, first: Variables, second: Variables) -> Variables:
        return first | second

    def uploaded(self, variable: Variable) -> Variables:
        return frozenset([variable])


def derived_from(schedules: Schedules) -> dict[Hashable, Variables]:
    """Return, for each tensor and buffer, the variables that it depends on after an upload."""
    analysis = _Dependence(schedules)
    analysis.unknown = frozenset(analysis.main.variables)
    upload = by_phase(schedules[analysis.main]).get(ExecutionContext.WeightsFromHostFragment, [])
    analysis.follow(upload, facts := analysis.start())
    sources: dict[Hashable, Variables] = defaultdict(frozenset)
    for key, variables in facts.items():
        sources[key.buffer if isinstance(key, Entries) else key] |= variables
    return sources
