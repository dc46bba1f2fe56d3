"""Finding in-place updates that never reach the tensor for which they were probably meant."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from xljax.ir.aliasing import Aliases, is_written
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Callee, View
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Calling
from xljax.ops.copies import Identity

_COPYING_OPS = frozenset(
    {"cast", "dynamic_slice", "gather", "io_tile_copy", "ipu_copy", "remote_load"}
    | {"replicated_all_gather", "replicated_slice", "split"}
)
"""Besides slices, reshapes and the like, the ops whose results can be taken for the original."""


def warn_of_lost_writes(
    schedules: Mapping[Graph, Sequence[Op]], also_read: Collection[Tensor] = ()
) -> None:
    """Warn of each lost update. The tensors `also_read` count as read at the end, as outputs do."""
    aliases = Aliases()
    unread: set[Tensor] = set()  # the tensors whose last update nothing in their own graph reads
    for graph, ops in schedules.items():  # callees come first
        copied_back = {
            site.parameter_at(i) for site in graph.call_sites for i in site.operator.writes
        }
        by_value = set(graph.inputs).difference(copied_back) if not graph.is_main else set()
        read_later = set().union(*map(aliases.roots, (*graph.outputs, *also_read)))
        for op in reversed(ops):
            for index in op.operator.writes:
                roots, parameter = aliases.roots(op.operand(index)), op.parameter_at(index)
                # If a callee reads what it wrote, that may be the only purpose of the write.
                is_final = (parameter is None or parameter in unread) and _is_aim(op, index)
                unread.update(t for t in roots if is_final and t not in read_later)
                for problem in _unseen_write(op, index, is_final, roots, by_value, read_later):
                    graph.ir._warn(f"{op.describe()} updates {problem}", op.source)
            for problem in (*_shared_references(op, aliases), *_unused_results(op, read_later)):
                graph.ir._warn(problem, op.source)
            read_later.update(*map(aliases.roots, op.operands))


def _unseen_write(
    op: Op,
    index: int,
    is_final: bool,
    roots: Collection[Tensor],
    by_value: set[Tensor],
    read_later: set[Tensor],
) -> Iterator[str]:
    """Yield the end of a warning for each root that an op's input `index` updates in vain."""
    for t in roots:
        if isinstance(t, Constant):
            # The op's result has storage of its own, so a program may use that instead.
            has_use = any(op.results[output] in read_later for output in op.operator.aliases)
            if _changes(op, index) if t in read_later else is_final and not has_use:
                yield f"the constant {t.describe()}, which never changes. Make it a variable."
        elif t in read_later:
            continue
        elif t in by_value and _is_aim(op, index):
            yield (
                f"{t.describe()} to no effect: {t.graph.describe()} takes that input by value, "
                "and nothing reads it afterwards. "
                "To update the caller's tensor, annotate the parameter with `TensorByRef`."
            )
        elif not (is_final and read_later.isdisjoint(roots)):
            continue
        elif (copier := t.producer) and _makes_a_copy(copier, op):
            yield (
                f"{t.describe()} to no effect: that is a copy, made by `{copier.operator.name}`, "
                "and nothing reads it afterwards. Update the original or a view of it, such as "
                "`ops.slice_` gives, or store the copy."
            )


def _makes_a_copy(op: Op, writer: Op) -> bool:
    """Return whether an op makes a copy that the user may have mistaken for the original.

    A copy from an earlier phase does not count: it persists, so the next run may read it.
    """
    copies = isinstance(op.operator, View) or op.operator.name in _COPYING_OPS
    is_on_purpose = isinstance(op.operator, Identity)
    return copies and not is_on_purpose and op.phase is writer.phase


def _changes(op: Op, index: int) -> bool:
    """Return whether an op really changes an input. A call may copy it back unchanged."""
    return (parameter := op.parameter_at(index)) is None or is_written(parameter)


def _is_aim(op: Op, index: int) -> bool:
    """Return whether an op is there to update an input, and does not just use it as scratch."""
    parameter = op.parameter_at(index)
    if parameter is None or not is_written(parameter):
        return parameter is None
    # Counters, seeds and a loop's own state are passed by reference so that they advance inside.
    is_own_state = op.operator.name == "repeat" and op.operand(index) not in op.graph.inputs
    return not ((parameter.dtype.is_int or is_own_state) and _is_read(parameter))


def _is_read(parameter: Tensor) -> bool:
    """Return whether a graph does anything with an input but update it."""
    seen, pending = {parameter}, [parameter]
    while pending:
        t = pending.pop()
        if t in t.graph.outputs:
            return True
        for op in t.consumers:
            for index in op.indices_of(t):
                if index not in op.operator.writes:
                    return True
                inner = op.parameter_at(index)
                names = set(op.results if inner is None else [inner])
                pending += names - seen
                seen |= names
    return False


def _shared_references(op: Op, aliases: Aliases) -> Iterator[str]:
    """Yield a warning for overlapping by-reference inputs, as one is copied back over the other."""
    if not isinstance(op.operator, Calling):
        return
    sharers: dict[tuple[Callee, Tensor], list[int]] = {}
    for callee in op.operator.callees:  # of which only one runs
        for index in op.operator.copied_back(callee):
            for root in aliases.roots(op.operand(index)):
                sharers.setdefault((callee, root), []).append(index)
    for indices in sharers.values():
        for i, j in itertools.combinations(indices, 2):
            first, second = op.operand(i), op.operand(j)
            if aliases.overlap(first, second) and (_changes(op, i) or _changes(op, j)):
                yield (
                    f"{op.describe()} takes {first.describe()} and {second.describe()} by "
                    "reference, but they share elements, so one is copied back over the other."
                )


def _unused_results(op: Op, read_later: set[Tensor]) -> Iterator[str]:
    """Yield a warning for each result of `-=` or the like that nothing reads."""
    for t in op.results:
        if t._rebinding_message and t not in read_later:
            yield t._rebinding_message
