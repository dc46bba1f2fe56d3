"""Warnings for reading or saving a variable that differs between the replicas of a group."""

from __future__ import annotations

from collections.abc import Iterable

from xljax.ir.ir import Ir
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor

_MOST_NAMED = 5


def warn_of_reading(ir: Ir, tensors: Iterable[Tensor]) -> None:
    """Warn once if a read of these tensors leaves out members that differ from the first."""
    partial = (t for t in tensors if isinstance(t, Variable) and t.replica_data is None)
    _warn(ir, partial, "only the first member's value is returned")


def warn_of_saving(ir: Ir) -> None:
    """Warn once if a checkpoint leaves out members that differ from the first."""
    _warn(ir, ir.main_graph.variables, "a checkpoint holds only the first member's value")


def _warn(ir: Ir, variables: Iterable[Variable], consequence: str) -> None:
    differences = ir._host_copies.differences
    if not (drifted := [v for v in dict.fromkeys(variables) if v in differences]):
        return
    first, *others = drifted
    names = [f"`{variable.name}`" for variable in others[:_MOST_NAMED]]
    names += [f"{len(others) - _MOST_NAMED:,} more"] * (len(others) > _MOST_NAMED)
    ir._warn(
        f"The replicas of {first.describe()} differ within a group, and {consequence}. "
        f"{differences[first]} "
        + (f"The same goes for {', '.join(names)}. " if names else "")
        + "A Session with `check_replicas=True` says where the difference comes from. If each "
        "replica should have its own value, create the variable with "
        "`replica_grouping=ir.replica_grouping(group_size=1)`."
    )
