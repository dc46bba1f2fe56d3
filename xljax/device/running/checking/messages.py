"""The messages of `check_replicas`: what differs, by which path, and where to stop it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xljax.analysis.equality import Labels, labels_of
from xljax.analysis.origins import Origins, Strand, Strands
from xljax.device.running.checking import ways
from xljax.device.running.checking.advice import Case, on_collectives, on_origins
from xljax.device.running.checking.differences import Difference
from xljax.device.running.checking.ways import listed
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.variables import Variable
from xljax.ops.collectives.transport import Groups

_SHARED_SUM = "replicated_all_reduce_identical_grad_inputs"

_NO_WAY = (
    "All streams and variables that this value depends on are equal on those replicas. So an op "
    "has computed different results from equal operands, as some do on a GPU. Use `watch` to find "
    "that op."
)
_LOST_WAY = "The difference cannot be traced, as the calls and loops are nested too deeply."
_EDITED = "The difference cannot be traced, as the Ir was edited after it was compiled."


def of_variables(
    drifted: Mapping[Variable, Difference],
    declared: Mapping[Variable, Labels],
    analyse: Callable[..., Origins],
) -> str:
    """Return the message for variables that differ between replicas. It traces only the first."""
    (variable, difference), *others = drifted.items()
    what = (
        f"The variable {variable.describe()} should be equal on the replicas that share it, but "
        f"it differs at the end of the run. The run has been undone.\n{difference}"
    )
    if others:
        what += f"\nThe replicas also differ in {listed([f'`{v.name}`' for v, _ in others])}."
    case = Case(
        difference.replicas,
        declared[variable],
        analyse,
        lambda origins: [origins.follow_run(ExecutionContext.Normal)[variable]],
    )
    otherwise = (
        f"If each replica should have its own `{variable.name}`, create it with "
        "`replica_grouping=ir.replica_grouping(group_size=1)`, or set `check_replicas` to a list "
        "of the other variables."
    )
    return _message(what, case, [], [otherwise])


def of_operand(
    op: Op,
    groups: Groups,
    difference: Difference,
    phase: ExecutionContext,
    analyse: Callable[..., Origins],
) -> str:
    """Return the message for a collective whose members were given different operands."""

    def follow(origins: Origins) -> Sequence[Strands]:
        origins.follow_run(phase)
        return origins.operands[op]

    t, advice = op.operand(0), []
    subject = f"The operand {t.describe()} of {op.describe()}"
    if op.graph._is_gradient and op.operator.name.endswith("identical_inputs"):
        subject = f"The gradient {t.describe()} that reaches `{_SHARED_SUM}` ({op.source})"
        advice.append(
            "That collective assumes that all replicas of a group compute the same loss from its "
            "result. If each has its own loss, use `replicated_all_reduce` there, and "
            'differentiate with `collectives="exact"`.'
        )
    elif op.graph._is_gradient:
        subject = f"The gradient {t.describe()} that reaches `replicated_all_gather` ({op.source})"
        advice.append(
            "By default, the gradient of an all-gather keeps each replica's own part and drops the "
            "other parts, as in PopXL. That is right only if all replicas compute the same loss. "
            'If each has its own loss, differentiate with `collectives="exact"`, which sums the '
            "parts in a reduce-scatter."
        )
    what = (
        f"{subject} should be equal on all {groups.size} replicas of a group, but it differs. "
        f"The run has been undone.\n{difference}"
    )
    labels = labels_of(r - groups.rank_of(r) * groups.stride for r in range(groups.replicas))
    return _message(
        what,
        Case(difference.replicas, labels, analyse, follow, is_operand=not op.graph._is_gradient),
        advice,
        [],
    )


def _message(what: str, case: Case, first: list[str], last: list[str]) -> str:
    """Return `what`, the path of the difference, and a list of advice.

    The advice that follows from the path comes between the items `first` and `last`.
    """
    try:
        strand = _culprit(case)
        if strand is None or strand.step is None:
            rows, advice = [], [_NO_WAY if strand is None else _LOST_WAY]
        else:
            way = strand.step.way()
            rows = ways.table(way, case.replicas)
            advice = [*on_origins(way[0], strand, case), *on_collectives(way, case)]
    except (LookupError, AttributeError):
        rows, advice = [], [_EDITED]
    return "\n".join([what, *rows, *(f"- {each}" for each in (*first, *advice, *last))])


def _culprit(case: Case) -> Strand | None:
    """Return the shortest path by which the two replicas differ, with the origins of all paths."""
    first, second = case.replicas
    for fact in case.follow(case.analyse()):
        if strands := [s for s in fact if s.labels[first] != s.labels[second]]:
            origins = frozenset().union(*(strand.origins for strand in strands))
            return min(strands, key=lambda strand: strand.length)._replace(origins=origins)
    return None
