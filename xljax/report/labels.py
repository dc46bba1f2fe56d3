"""The words and the shape of each node of a picture."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xljax.dataflow import parts
from xljax.ir.op import Op
from xljax.ir.settings import ExecutionContext
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.control_flow.operators import Conditional, Repeat
from xljax.ops.copies import Identity, Init, Move
from xljax.ops.exchange import HostExchange, MultiExchange, RemoteExchange, transfers_of
from xljax.report.pairing import custom_of
from xljax.report.parts import Entry, Output, Part, entries_through
from xljax.report.text import buffer_name, is_literal, operand_text
from xljax.report.words import listed


class Label(NamedTuple):
    """What a node says, and its Graphviz shape."""

    shape: str
    title: str
    details: Sequence[str]
    overwrites: bool = False


def label_of(part: Part) -> Label:
    """Return the label of a part that is drawn as one node."""
    match part.item:
        case Op() as op:
            return _of_op(op, part)
        case Output(t):
            return Label("plain", "output", [f"{t.name}: {t.spec}"])
        case Variable(remote_slot=slot) as t:
            home = [] if slot is None else [f"in {buffer_name(slot.buffer)}"]
            return Label("ellipse", t.name, [f"variable {t.spec}", *home])
        case Constant() as t:
            return Label("plain", t.name, [f"constant {t.spec}"])
        case Tensor() as t:
            return Label("plain", t.name, [f"input {t.spec}"])
        case Entry():
            return Label("box3d", title_of(part), [_contents(part)])
    names = Counter(map(_name_of, part.items()))
    commonest = listed([name for name, _ in names.most_common()], most=2 + (len(names) == 3))
    if scopes := [child.title for child in part.children if child.title]:
        commonest = scopes[0] + f" to {scopes[-1]}" * (scopes[-1] != scopes[0])
    shape = "ellipse" if set(part.counts) == {"variable"} else "box3d"
    return Label(shape, part.title or commonest, [_contents(part)])


def title_of(part: Part) -> str:
    """Return the name of a scope or a custom op, or of a called graph with how it is called."""
    if not isinstance(entry := part.item, Entry):
        return part.title
    if custom := custom_of(entry.site):
        return custom.name
    name, operator = entries_through(entry)[-1].callee.graph.id, entry.site.operator
    if isinstance(operator, Conditional):
        return f"{'then' if entry.callee == operator.callees[0] else 'else'} {name}"
    return f"repeat {operator.count:,} x {name}" if isinstance(operator, Repeat) else f"call {name}"


def ipu_names(ipus: Iterable[int | None]) -> str:
    """Return a phrase such as `IPU 2`, `IPUs 0, 2` or `IPUs 0 to 7`."""
    numbers = sorted(ipu for ipu in ipus if ipu is not None)
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"IPUs {numbers[0]} to {numbers[-1]}"
    return f"IPU{'s' * (len(numbers) > 1)} {listed([*map(str, numbers)], 4)}" if numbers else ""


def _of_op(op: Op, part: Part) -> Label:
    operator, results = op.operator, [t for t in op.outputs if t is not None]
    named = isinstance(operator, Identity | Init)  # the user chooses the names of their results
    types = listed([f"{t.name}: " * named + str(t.spec) for t in results], most=1)
    shape, title, details = "box", operator.name, [types]
    if isinstance(operator, MultiExchange):
        members = [f"{t.operator.name} {_resource(t.operator)}" for t in transfers_of(op)]
        shape, title, details = "cds", "merged exchange", [listed(members, most=2)]
    elif isinstance(operator, HostExchange | RemoteExchange):
        shape = "cds" if isinstance(operator, HostExchange) else "cylinder"
        title, details = f"{title} {_resource(operator)}", [str(operator.resources[0].spec)]
    elif isinstance(operator, Move):
        source = operator.source
        origin = f"{source.tile_set} tiles" if source.ipu in part.ipus else ipu_names([source.ipu])
        shape, title = "cds", f"{title} from {origin}"
    elif part.counts["collective"]:
        shape = "octagon"
        if isinstance(operator, ReplicaCollective):
            size = operator.groups_among(op.graph.ir.replication_factor).size
            details.append(_counted(size, "replica"))
        details.append(getattr(operator, "reason", ""))
    elif isinstance(operator, parts.Part) and not operator.original:
        details.append(str(op.source))  # all lines of a function have the same title
    elif literals := [operand_text(t) for t in op.operands if is_literal(t)]:
        title += f" ({listed(literals, most=2)})"
    if op.phase is not ExecutionContext.Normal:
        details.append(op.phase.name.removesuffix("Fragment"))
    overwrites = bool(operator.writes)
    return Label(shape, title, details + ["in place"] * overwrites, overwrites)


def _resource(operator: object) -> str:
    if isinstance(operator, HostExchange):
        return operator.stream.tensor_id
    return buffer_name(operator.buffer) if isinstance(operator, RemoteExchange) else ""


def _name_of(item: object) -> str:
    match item:
        case Op():
            return item.operator.name
        case Entry() if custom := custom_of(item.site):
            return custom.name
        case Entry():
            return entries_through(item)[-1].callee.graph.id
        case Tensor():
            return item.name.rpartition("/")[2]
    return "outputs"


def _contents(part: Part) -> str:
    counts = sorted(part.counts.items(), key=lambda pair: pair[0] != "op")
    return ", ".join(_counted(count, noun) for noun, count in counts) or "empty"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
