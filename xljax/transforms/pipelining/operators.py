"""The loop of a pipeline, whose passes work on different micro-batches at once."""

from __future__ import annotations

from dataclasses import dataclass, field

from xljax.ops.control_flow.operators import Call, Repeat


class Cycles(Repeat):
    """A loop over micro-batches, whose iterations overlap. Its graph holds only `Pass` ops.

    The graph follows one micro-batch through all passes, and each pass runs `count` times, so
    analyses read this as any other loop. Only the tracer staggers the passes. The loop carries all
    their results, each of which is taken one cycle after it is made.
    """


@dataclass(frozen=True)
class Pass(Call):
    """A call that works on micro-batch `c - lag` in cycle `c`. In a cycle, stages run in order."""

    stage: int = field(kw_only=True)
    lag: int = field(kw_only=True)
