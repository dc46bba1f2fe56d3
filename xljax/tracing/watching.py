"""Recording each value that a chosen tensor is given in a run."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from xljax.analysis.checks.validation import lacks_value
from xljax.errors import ProgramError
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.schedule import reachable_graphs
from xljax.ir.settings import ExecutionContext
from xljax.ir.source import user_source
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Repeat
from xljax.tracing.state import Cursor, with_row

if TYPE_CHECKING:
    from xljax.tracing.interpreter import Frame


def resolve(ir: Ir, watch: Iterable[Tensor | str]) -> dict[Tensor | str, Tensor]:
    """Return the tensor that each of the user's tensors, ids or names stands for."""
    is_single = isinstance(watch, Tensor | str) or not isinstance(watch, Iterable)
    wanted: list[Any] = [watch] if is_single else list(watch)
    if not wanted:
        return {}
    tensors = dict.fromkeys(t for graph in reachable_graphs(ir.main_graph) for t in graph.tensors)
    found = [_named(tensors, w) if isinstance(w, str) else _own(ir, w) for w in wanted]
    for t in found:
        _check_watchable(ir, t, tensors)
    return dict(zip(wanted, found))


def is_held(t: Tensor) -> bool:
    """Return whether a tensor of the main graph exists before a run, as variables and shards do."""
    return t.producer is None or _phase_of(t) is ExecutionContext.WeightsFromHostFragment


def record(frame: Frame, tensors: Iterable[Tensor]) -> None:
    """Append the present values of those tensors that are watched to their recordings."""
    state, recordings = frame.state, frame.tracer.usage.recordings
    for t in tensors:
        # A loop may have no iterations, and uploads and downloads have no recordings.
        if (recording := recordings.get(t)) and recording.rows and recording in state:
            row, value = state[Cursor(recording)], frame.storage.read(t)
            state[recording] = with_row(state[recording], value, row)
            state[Cursor(recording)] = row + 1


def _phase_of(t: Tensor) -> ExecutionContext:
    return t.producer.phase if t.producer and t.graph.is_main else ExecutionContext.Normal


def _own(ir: Ir, t: Any) -> Any:
    """Map a tensor of the program from which `ir` was partitioned to its counterpart in `ir`."""
    if not isinstance(t, Tensor) or t.ir is not next((key.ir for key in ir._handles), None):
        return t
    matches = [ir._handles[t]] if t in ir._handles else ir._counterparts.get(t, [])
    if len(matches) == 1:
        return matches[0]
    problem = "no tensor with its value. `print(ir)` shows its tensors"
    if matches:
        problem = f"several copies. Give the id of one: {', '.join(repr(c.id) for c in matches)}"
    raise ValueError(
        f"{t.describe()} cannot be watched ({user_source()}), as the partitioned program has "
        f"{problem}."
    )


def _nameable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t not in t.ir._streams and not _wraps_a_loop(t.graph)]


def _named(tensors: Collection[Tensor], name: str) -> Tensor:
    """Return the tensor with this id, or else the only one with this name."""
    tensors = _nameable(tensors)
    matches = [t for t in tensors if t.id == name] or [t for t in tensors if t.name == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        ids = ", ".join(repr(t.id) for t in matches)
        raise ValueError(f"To watch {name!r} ({user_source()}), give the tensor or its id: {ids}.")
    similar = sorted({repr(t.name) for t in tensors if name in t.name})[:5]
    raise ValueError(
        f"There is no tensor named {name!r} to watch ({user_source()})"
        + (f", but there is {' and '.join(similar)}" if similar else "")
        + ". `print(ir)` shows the names. You can also give the tensor itself."
    )


def _wraps_a_loop(graph: Graph) -> bool:
    """Return whether a graph is a loop body that only calls others, and so repeats their names."""
    is_body = any(isinstance(site.operator, Repeat) for site in graph.call_sites)
    return is_body and all(op.operator.callees for op in graph._ops.values())


def _check_watchable(ir: Ir, t: Any, reachable: Collection[Tensor]) -> None:
    if not isinstance(t, Tensor):
        raise TypeError(f"`watch` ({user_source()}) takes tensors or their names, but got {t!r}.")
    if t.ir is not ir:
        problem: str | None = "it belongs to another Ir."
    elif t not in reachable:
        problem = f"the main graph never calls {t.graph.describe()}."
        twins = (c for c in reachable if (c.name, c.source) == (t.name, t.source))
        if ids := ", ".join(repr(c.id) for c in twins):
            problem += f" If it calls a copy, as a pipeline does, give the id of one: {ids}."
    elif _phase_of(t) is ExecutionContext.WeightsToHostFragment:
        problem = "it is made when the weights are read, not in a run."
    else:
        problem = lacks_value(t, set() if t.graph.is_main else set(t.graph.inputs))
    if problem:
        raise ProgramError(f"{t.describe()} cannot be watched ({user_source()}): {problem}")
