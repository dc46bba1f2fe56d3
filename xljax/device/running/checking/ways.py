"""The path that a difference took through the program, in the user's names and lines."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xljax.analysis.origins import Move, Origin, Step
from xljax.ir import dtypes
from xljax.ir.aliasing import Aliases
from xljax.ir.op import Op
from xljax.ir.schedule import ops_called_by
from xljax.ir.source import Source
from xljax.ir.storage.streams import Stream
from xljax.ir.tensor import Tensor
from xljax.ops.exchange import RemoteStore, Transfer, transfers_of
from xljax.transforms.gradients.operators import AddN

_MOST_ROWS, _MOST_NAMES = 40, 5


def table(way: Sequence[Step], replicas: tuple[int, int]) -> list[str]:
    """Return the lines that show a path, merging similar steps on one of the user's lines."""
    aliases, rows = Aliases(), []
    shown = [step for step in way if not _is_summing(step) or step is way[-1]]
    for (source, move), run in itertools.groupby(shown, lambda step: (line_of(step), step.move)):
        steps = [*run]
        if move is Move.COMPUTE:
            text = _computed(steps, replicas, aliases)
        else:
            text = _told(steps, aliases)
        rows.append((str(source), text))
        if move is Move.BRANCH:
            after = next(iter(way[way.index(steps[-1]) + 1 :]), None)
            rows += _branch_writes(steps[-1], after, aliases)
    if (hidden := len(rows) - _MOST_ROWS) > 1:
        rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [("...", f"{hidden:,} more steps")]
    width = max(len(source) for source, _ in rows)
    return ["How the difference spread:", *(f"  {s:{width}}  {text}" for s, text in rows)]


def _computed(steps: Sequence[Step], replicas: tuple[int, int], aliases: Aliases) -> str:
    """Describe the ops on one line through which a difference passes."""
    *earlier, last = (op_name(step, replicas) for step in steps)
    verb = "writes" if writes(steps[-1], aliases) else "gives"
    effect = f"{verb} {result_of(steps[-1], aliases)}"
    if others := [name for name in dict.fromkeys(earlier) if name != last]:
        return f"it passes through {listed(others)} to {last}, which {effect}"
    return f"{last} {effect}"


def _told(steps: Sequence[Step], aliases: Aliases) -> str:
    """Describe steps that compute nothing. Of nested calls, only the outermost is named."""
    step = steps[-1] if steps[0].move is Move.RETURN else steps[0]
    subject = step.subject
    if step.move is Move.START:
        return _origin(subject)
    if not isinstance(subject, Op):
        return f"`{name_of(subject)}` already differed after an earlier run"
    name = f"`{subject.operator.name}`"
    if step.move is Move.ENTER and (parameter := steps[-1].tensor) is not None:
        return f"{name} passes it to the {_graph(parameter)} as `{parameter.name}`"
    if step.move is Move.RETURN:
        verb = "copies it back to" if writes(step, aliases) else "returns it as"
        return f"{name} {verb} {result_of(step, aliases)}"
    if step.move is Move.BRANCH:
        return f"{name} takes different branches on different replicas"
    return f"{name} stores it in a remote buffer"


def _branch_writes(fork: Step, after: Step | None, aliases: Aliases) -> list[tuple[str, str]]:
    """Return rows for the ops in a conditional's branches that write the value which differs."""
    op = fork.subject
    assert isinstance(op, Op)
    if after is None or after.subject is not op or after.tensor is None:
        writers = [each for each in ops_called_by(op) if any(map(_stores, transfers_of(each)))]
    else:
        writers, pending = [], [(op, after.tensor)]
        while pending:
            writer, t = pending.pop()
            roots = set(aliases.roots(t))
            indices = [
                i for i in writer.operator.writes if roots & {*aliases.roots(writer.operand(i))}
            ]
            writers += [writer] * (bool(indices) and not writer.operator.callees)
            for inner in map(writer.parameter_at, indices):
                pending += [] if inner is None else [(each, inner) for each in inner.graph.ops]
    named = sorted({(each.source, each.operator.name) for each in writers})[:_MOST_NAMES]
    return [(str(source), f"`{name}` writes in one of the branches") for source, name in named]


def _stores(transfer: Transfer) -> bool:
    return isinstance(transfer.operator, RemoteStore)


def _origin(origin: Origin) -> str:
    if isinstance(origin, Op):
        if origin.operator.collective:
            return f"the result of `{origin.operator.name}` depends on the replica's rank"
        return f"the result of `{origin.operator.name}` may differ between replicas"
    if isinstance(origin, Stream):
        given = "seeds" if is_seed(origin) else "data"
        return f"the stream `{name_of(origin)}` gives the replicas different {given}"
    if origin._split is not None and origin._split.cuts:
        return f"the variable `{origin.name}` is split among the replicas"
    if origin.remote_slot is not None and origin.remote_slot.sharded:
        return f"the variable `{origin.name}` is sharded over the replicas"
    held = "seeds" if is_seed(origin) else "values"
    return f"the variable `{origin.name}` holds different {held} on different replicas"


def op_name(step: Step, replicas: tuple[int, int]) -> str:
    """Return the name of a step's op, with a note if its groups separate the two replicas."""
    op = step.subject
    assert isinstance(op, Op)
    loads = (t.operator.name for t in transfers_of(op) if t.output(op) is step.tensor)
    name = f"`{next(loads, op.operator.name)}`"
    if (collective := op.operator.collective) is not None and collective.communicates:
        members = collective.groups_among(op.graph.ir.replication_factor).members().tolist()
        if not any(set(replicas) <= set(group) for group in members):
            return f"{name} (with replicas {replicas[0]} and {replicas[1]} in different groups)"
    return name


def line_of(step: Step) -> Source:
    """Return the user's line for a step."""
    if isinstance(subject := step.subject, Stream):
        return subject.tensor.source
    if not isinstance(subject, Op) or step.tensor is None:
        return subject.source
    loads = (t.source for t in transfers_of(subject) if t.output(subject) is step.tensor)
    return next(loads, subject.source)


def _is_summing(step: Step) -> bool:
    """Return whether a step is an addition that autodiff made to accumulate a gradient."""
    return isinstance(step.subject, Op) and isinstance(step.subject.operator, AddN)


def writes(step: Step, aliases: Aliases) -> bool:
    """Return whether a step overwrites a tensor that was there before."""
    t = step.tensor
    return t is not None and (t.producer is not step.subject or aliases.base(t) is not t)


def result_of(step: Step, aliases: Aliases) -> str:
    """Return the name of the tensor that a step makes or overwrites."""
    assert step.tensor is not None
    return f"`{aliases.base(step.tensor).name}`"


def _graph(parameter: Tensor) -> str:
    kind = "gradient graph" if parameter.graph._is_gradient else "graph"
    return f"{kind} {parameter.graph.describe()}"


def is_seed(origin: Origin) -> bool:
    """Return whether a stream or a variable has the type of a random seed."""
    return not isinstance(origin, Op) and (origin.shape, origin.dtype) == ((2,), dtypes.uint32)


def name_of(origin: Origin) -> str:
    """Return the name of a stream, a variable or an op."""
    if isinstance(origin, Op):
        return origin.operator.name
    return origin.tensor.name if isinstance(origin, Stream) else origin.name


def mention(origin: Origin) -> str:
    """Return the kind, name and line of an origin."""
    if isinstance(origin, Op):
        return origin.describe()
    if isinstance(origin, Stream):
        return f"the stream `{name_of(origin)}` ({origin.tensor.source})"
    return f"the variable `{origin.name}` ({origin.source})"


def listed(items: Sequence[str]) -> str:
    """Return the first few items as in "a, b and c"."""
    if len(items) > _MOST_NAMES + 1:
        items = [*items[:_MOST_NAMES], f"{len(items) - _MOST_NAMES:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
