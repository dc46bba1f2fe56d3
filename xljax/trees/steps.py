"""An optimiser's step on the whole model, partitioned to match the layout of its variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xljax.dataflow.building import Reader
from xljax.dataflow.opening import block_of
from xljax.dataflow.placing import place
from xljax.dataflow.writing import ProgramWriter
from xljax.ir.building.context import get_current_context
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.settings import Placement
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.operators import Call
from xljax.ops.custom import Custom
from xljax.ops.marks import Spec
from xljax.transforms.partitioning.planning import Kind
from xljax.transforms.partitioning.program import partition_blocks


def add_divided(
    step: Custom,
    operands: Sequence[Tensor],
    specs: Sequence[Spec],
    placements: Sequence[Placement | None],
    mesh: Mapping[str, int],
) -> list[Tensor]:
    """Add a call that does this replica's part of a step, on the IPUs that hold the operands.

    Args:
        step: A function of whole arrays. Its results are new values for its first operands.
        operands: This replica's part of each of the step's operands.
        specs: How each operand is split over the mesh.
        placements: The placement of each operand, or None if it is unknown.
        mesh: The size of each axis of the grid of replicas.
    """
    context = get_current_context()
    ir, settings, count = context.graph.ir, context.settings(), len(step.output_specs)
    reader = Reader(ir.replication_factor)
    # Equal nodes are not merged: shared zeros would tie two parameters' layouts and IPUs together.
    block = block_of(step, settings._replace(scope=()), reader, merges=False)
    block.updates = {index: index for index in range(count)}
    keys = range(len(operands))
    (block,), _ = partition_blocks(
        reader, [block], keys, mesh, dict(zip(keys, specs)), settings, kind=Kind.DATA
    )
    block.updates = {}
    place(block, placements, settings)
    own = [t.spec for t in operands]
    graph = ProgramWriter(ir).graph_of(block, settings, specs=(own, own[:count]))
    return Call(graph).emit(*operands).results


def warn_of_drift(step: Custom, operands: Sequence[Tensor], trained: int) -> None:
    """Warn if a variable's update depends on a value that differs among the replicas sharing it.

    Args:
        step: The optimiser's step. It takes the parameters, the state, the gradients and other
            tensors, and returns new parameters and new state.
        operands: The step's operands, with each gradient replaced by its variable.
        trained: The number of parameters.
    """
    state = range(trained, len(step.output_specs))  # state differs only if its sources do
    held = {i: t for i, t in enumerate(operands) if isinstance(t, Variable) and i not in state}
    varying = {index: t for index, t in held.items() if t._values_on_host > 1}
    for grouping in dict.fromkeys(t.replica_grouping for t in varying.values()):
        causes = {index: t for index, t in varying.items() if t.replica_grouping == grouping}
        count = 0
        while count < len(causes):
            count = len(causes)
            for index, sources in enumerate(step.sources):
                if index not in causes and (reached := causes.keys() & (sources or ())):
                    causes[index] = causes[min(reached)]
        for index in range(trained):
            t = held[index]
            if index in causes and (t._split or not _is_within(t.replica_grouping, grouping)):
                t.ir._warn(
                    f"The update of {t.describe()} depends on {causes[index].describe()}, as it "
                    "does with a global norm. That differs between the replicas which share the "
                    f"first, so they will drift apart. If `{causes[index].name}` holds the parts "
                    "of one array, make it with `split_axis`."
                )
                return


def _is_within(fine: ReplicaGrouping, coarse: ReplicaGrouping) -> bool:
    assignment = coarse.assignment
    return all(len({assignment[replica] for replica in group}) == 1 for group in fine.groups)
