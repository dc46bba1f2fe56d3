"""The checks that a program must pass to be compiled. It may fail them while it is being built."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xljax.analysis.checks.ambiguity import check_unambiguous
from xljax.errors import ProgramError
from xljax.ir.aliasing import Aliases
from xljax.ir.building.inference import describe_use, infer_outputs
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.schedule import by_phase, reachable_graphs, schedule
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.ir import Ir


def validate(ir: Ir, root: Graph | None = None) -> dict[Graph, list[Op]]:
    """Check `root` or the main graph, and all that it calls. Return their schedules."""
    schedules = {graph: schedule(graph) for graph in reachable_graphs(root or ir.main_graph)}
    for graph, ops in schedules.items():
        inputs = set() if graph.is_main else set(graph.inputs)
        for op in ops:
            _check_op(op, inputs)
        _check_targets(graph, ops)
        for output in graph.outputs:
            if problem := _wrong_graph(output, graph) or lacks_value(output, inputs):
                raise ProgramError(f"An output of {graph.describe()} has no value: {problem}")
        if ir.options.check_inplace_ambiguity:
            for phase in by_phase(ops).values():
                check_unambiguous(phase)
    return schedules


def ipus_of(op: Op) -> set[int | None]:
    """Return the IPUs that an op runs on or moves data between."""
    operator = op.operator
    return {
        op.placement.ipu,
        *(operator.input_placement(op, index).ipu for index in range(len(op.inputs))),
        *(operator.output_placement(op, index).ipu for index in range(len(op.outputs))),
    }


def _check_op(op: Op, graph_inputs: set[Tensor]) -> None:
    def fail(problem: str) -> ProgramError:
        return ProgramError(f"{problem} {describe_use(op.operator, op.inputs, op.source)}")

    if any(ipu is None or ipu < 0 for ipu in ipus_of(op)):
        raise fail("An op must be on an IPU, numbered from 0. Make it inside `with ipu(n):`.")
    for t in op.operands:
        if problem := _wrong_graph(t, op.graph) or lacks_value(t, graph_inputs):
            raise fail(f"An operand has no value: {problem}")
        if t.producer is not None and t.producer.phase > op.phase:
            raise fail(f"{t.describe()} is made in a later phase than {op.phase.name}.")
    if op.operator.callees:  # they may have changed since the op was made
        specs = infer_outputs(op.operator, op.inputs, op.source)
        if len(specs) < len(op.outputs):
            raise fail(f"The op has {len(op.outputs)} outputs, but is given {len(specs)}.")
    if any(t is None for t in op.outputs):
        raise fail("An output is not connected.")
    try:
        op.operator.validate(op)
    except (ProgramError, ValueError) as error:
        raise fail(str(error)) from None


def _check_targets(graph: Graph, ops: list[Op]) -> None:
    """Refuse to read the result of an in-place op whose target is partly a constant."""
    aliases, outputs = Aliases(), set(graph.outputs)
    for op in ops:
        for result in (op.results[index] for index in op.operator.aliases):
            is_read = result.consumers or result in outputs
            for root in aliases.roots(result) if is_read else ():
                if isinstance(root, Constant):
                    raise ProgramError(
                        f"A part of the target is the constant {root.describe()}, which cannot "
                        "hold the result. Concatenate a copy of it instead. "
                        + describe_use(op.operator, op.inputs, op.source)
                    )


def _wrong_graph(t: Tensor, graph: Graph) -> str | None:
    """Return a sentence if an edit has given a graph a tensor of another, and otherwise None."""
    if t.graph is graph:
        return None
    return f"{t.describe()} is in {t.graph.describe()}, and not in {graph.describe()}."


def lacks_value(t: Tensor, graph_inputs: set[Tensor]) -> str | None:
    """Return the reason why a run cannot read a tensor, or None if it can."""
    if isinstance(t, Variable):
        if t.remote_slot is not None:
            return f"{t.describe()} lives in a remote buffer. Load it with `ops.remote_load`."
        if t.graph.is_main:
            return None
    elif t.producer is not None or t in graph_inputs or isinstance(t, Constant):
        return None
    return f"no op produces {t.describe()}, and no call provides it."
