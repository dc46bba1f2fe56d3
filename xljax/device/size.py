"""How many ops XLA has to compile, and a warning where they are too many."""

from __future__ import annotations

from xljax.ir.settings import ExecutionContext
from xljax.tracing.usage import Usage


class Size:
    def __init__(self, usage: Usage, is_packed: bool) -> None:
        self._usage = usage

    def of_phase(self, phase: ExecutionContext) -> int:
        return sum(map(len, self._usage.schedules.values()))

    def warn_if_large(self) -> None:
        pass
